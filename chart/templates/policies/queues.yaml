{{- /* Takes `labels` or `annotations`, and the keys. Whether the update changes any of them. */}}
{{- define "gpuallot.cel.changesKeys" -}}
{{ toJson (last .) }}.exists(k,
  object.metadata.?{{ first . }}[?k] != oldObject.metadata.?{{ first . }}[?k])
{{- end }}

{{- if .Values.control.enabled }}
{{- $names := include "gpuallot.names" . | fromYaml }}
# A pod that could change its queue would move its cards past that queue's limit.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuallot-queues
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  matchConditions:
  - name: changes-its-queue
    expression: |-
      {{- include "gpuallot.cel.changesKeys" (list "labels" $names.queues.labels) | nindent 6 }} ||
      {{- include "gpuallot.cel.changesKeys" (list "annotations" $names.queues.annotations) | nindent 6 }} ||
      has(oldObject.spec.nodeName) &&
      {{- include "gpuallot.cel.changesKeys" (list "labels" $names.queues.kueuesMarks) | nindent 6 }}
  validations:
  # Kueue labels a pod while it holds it back, and until then we don't look at the pod.
  - expression: |-
      oldObject.spec.?schedulingGates.orValue([]).exists(g, g.name.startsWith('kueue.x-k8s.io/')) ||
      !('gpuallot.io/grant' in {{ include "gpuallot.cel.annotations" "oldObject" }} ||
        {{- include "gpuallot.cel.asksForGPUs" (list . (include "gpuallot.resources" . | fromJsonArray)) | nindent 8 }})
    message: a GPU pod's queue can't change; create the pod again
    reason: Forbidden
---
{{ include "gpuallot.policyBinding" "gpuallot-queues" }}
{{- end }}
