{{- if .Values.control.enabled }}
# Our namespace admits privileged pods and holds the agent's account, so control's right to make pods
# there is only for those that could reach nothing if they ran.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuallot-stand-ins
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  {{- include "gpuallot.madeBy" (list . "control") | nindent 2 }}
  validations:
  - expression: |-
      object.spec.schedulerName == 'gpuallot-stand-in' &&
      !has(object.spec.nodeName) &&
      !object.spec.?automountServiceAccountToken.orValue(true) &&
      !has(object.spec.volumes) &&
      !has(object.spec.initContainers) &&
      !object.spec.?hostNetwork.orValue(false) &&
      !object.spec.?hostPID.orValue(false) &&
      !object.spec.?hostIPC.orValue(false) &&
      object.spec.containers.all(c,
        !c.?securityContext.?allowPrivilegeEscalation.orValue(true) &&
        !c.?securityContext.?capabilities.?add.hasValue() &&
        !has(c.envFrom) &&
        c.?env.orValue([]).all(e, !e.?valueFrom.?secretKeyRef.hasValue()))
    message: control may make only stand-in pods, which have no node, token, volume or privilege
    reason: Forbidden
---
{{ include "gpuallot.policyBinding" "gpuallot-stand-ins" }}
{{- end }}
