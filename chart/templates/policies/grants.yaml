{{- /* Whether the annotation `k` is the grant or part of the demand. */}}
{{- define "gpuallot.cel.isProtected" -}}
{{- $names := include "gpuallot.names" . | fromYaml -}}
(k in {{ prepend $names.demandAnnotations "gpuallot.io/grant" | toJson }} ||
  k.matches('{{ $names.injectorPattern }}') ||
  {{- include "gpuallot.cel.isKaiKey" . | nindent 2 }})
{{- end }}

{{- $names := include "gpuallot.names" . | fromYaml }}
{{- $kai := $names.kai }}
{{- $protected := include "gpuallot.cel.isProtected" . }}
{{- $control := include "gpuallot.cel.username" (list . "control") }}
{{- $agent := include "gpuallot.cel.username" (list . "agent") }}
# Only gpuallot writes a grant, and neither a grant nor a demand ever changes. The API server sees to
# it by itself, so it holds while control is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuallot-grants
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    # A Binding's annotations are copied to its pod.
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  matchConditions:
  - name: has-our-annotations
    expression: |-
      {{ include "gpuallot.cel.annotations" "object" }}.exists(k,
        {{- $protected | nindent 8 }}) ||
      {{ include "gpuallot.cel.annotations" "oldObject" }}.exists(k,
        {{- $protected | nindent 8 }})
  variables:
  - name: new
    expression: |-
      {{ include "gpuallot.cel.annotations" "object" }}
  - name: old
    expression: |-
      {{ include "gpuallot.cel.annotations" "oldObject" }}
  - name: changed
    expression: |-
      variables.new.filter(k,
        !(k in variables.old) &&
        {{- $protected | nindent 8 }}) +
      variables.old.filter(k,
        (!(k in variables.new) || variables.new[k] != variables.old[k]) &&
        {{- $protected | nindent 8 }})
  # The changes that are of the demand. Three kinds are not:
  # - the terms of an adopted pod, which the agent records together with its grant;
  # - KAI's key for memory on a pod that doesn't ask as KAI's do, since others use that key too;
  # - the size that KAI's binder writes for a share whose older annotation is what we go by.
  - name: ofDemand
    expression: |-
      variables.changed.filter(k,
        k != 'gpuallot.io/grant' &&
        !(k == 'gpuallot.io/terms' && 'gpuallot.io/grant' in variables.changed) &&
        (k != '{{ $kai.memory }}' ||
          {{- include "gpuallot.cel.asksAsKai" (list . "object") | nindent 10 }} ||
          {{- include "gpuallot.cel.asksAsKai" (list . "oldObject") | nindent 10 }}) &&
        !(k.matches('{{ $kai.sizePattern }}') &&
          ['{{ $kai.fraction }}', '{{ $kai.memory }}'].exists(older, older in variables.old)))
  - name: writers
    expression: |-
      request.kind.kind == 'Binding' ? [{{ $control }}] :
      request.operation == 'UPDATE' ? [{{ $control }}, {{ $agent }}] :
      ['-']
  validations:
  - expression: |-
      !('gpuallot.io/grant' in variables.changed && 'gpuallot.io/grant' in variables.old)
    message: gpuallot.io/grant never changes; create a new pod to get other cards
    reason: Forbidden
  - expression: |-
      !('gpuallot.io/grant' in variables.changed) || request.userInfo.username in variables.writers
    message: only gpuallot may write gpuallot.io/grant
    reason: Forbidden
  # Volcano's Bindings repeat every annotation of the pod, which a policy can't compare with. Any tenant
  # can give an account that name, but not the right to bind in every namespace.
  # Renamed resources need no mention: a pod that spells one has terms. Of a pod with claims, only
  # the annotation for background shares is read.
  - expression: |-
      size(variables.ofDemand) == 0 ||
      request.kind.kind == 'Binding' &&
        request.userInfo.username.matches('^system:serviceaccount:.*volcano.*scheduler$') &&
        authorizer.group('').resource('pods').subresource('binding').check('create').allowed() ||
      request.kind.kind == 'Pod' && (request.operation == 'CREATE' || !(
        {{- include "gpuallot.cel.asksForGPUs" (list . $names.resources) | nindent 8 }} ||
        {{- include "gpuallot.cel.asksAsKai" (list . "oldObject") | nindent 8 }} ||
        ('gpuallot.io/background' in variables.changed && has(oldObject.spec.resourceClaims)) ||
        'gpuallot.io/terms' in variables.old))
    messageExpression: |-
      variables.ofDemand[0] + ' is part of the GPU demand, which is fixed when the pod is created'
    reason: Forbidden
---
{{ include "gpuallot.policyBinding" "gpuallot-grants" }}
