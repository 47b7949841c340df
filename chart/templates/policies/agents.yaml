{{- /* Whether a map in the metadata changes only in some keys. Takes its name, and a test of the key `k`. */}}
{{- define "gpuallot.cel.changesOnly" -}}
{{- $new := printf "variables.new.metadata.?%s" (first .) }}
{{- $old := printf "variables.old.metadata.?%s" (first .) -}}
{{ $new }}.orValue({}).all(k,
  {{ last . }} ||
  {{ $new }}[?k] == {{ $old }}[?k]) &&
{{ $old }}.orValue({}).all(k,
  {{ last . }} ||
  {{ $new }}[?k] == {{ $old }}[?k])
{{- end }}

{{- $names := include "gpuallot.names" . | fromYaml }}
{{- $annotations := list "gpuallot.io/grant" "gpuallot.io/terms" "gpuallot.io/woken-at" }}
{{- /* OpenShift writes these anew at every change of a pod, whoever makes it. */}}
{{- $annotations = concat $annotations (list "openshift.io/scc" "security.openshift.io/validated-scc-subject-type") }}
# Holds each agent to its own node, which RBAC can't express. One node that is broken into must not be
# able to disturb the others.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuallot-agents
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [gpuallot.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [gpunodes, gpureports]}
    - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
    - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, nodes/status]}
    - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction, events]}
  matchConditions:
  {{- include "gpuallot.madeBy" (list . "agent") | nindent 2 }}
  variables:
  - name: own
    expression: |-
      {{- include "gpuallot.cel.ownNodes" . | nindent 6 }}
  - {name: new, expression: dyn(object)}
  - {name: old, expression: dyn(oldObject)}
  - {name: sides, expression: "[variables.new, variables.old].filter(o, o != null)"}
  validations:
  - expression: size(variables.own) > 0
    message: the agent's credentials name no node; use a pod's token or {{ $names.nodeGroup }}NAME as a group
    reason: Forbidden
  - expression: |-
      request.kind.kind == 'Eviction' ||
      variables.sides.all(o, (
        request.resource.resource == 'events' ? o.?source.?host.orValue('') :
        request.resource.resource in ['pods', 'resourceslices'] ? o.spec.?nodeName.orValue('') :
        o.metadata.name
      ) in variables.own)
    message: an agent may write only its own node's objects
    reason: Forbidden
  # By this label the next policy knows the evictions that it has to check.
  - expression: |-
      !(request.kind.kind == 'Eviction') || 'gpuallot.io/agent' in object.metadata.?labels.orValue({})
    message: an agent's eviction must have the label gpuallot.io/agent
    reason: Forbidden
  - expression: |-
      request.resource.resource != 'pods' || request.kind.kind == 'Eviction' || request.operation == 'DELETE' ||
      variables.new.?spec == variables.old.?spec &&
      variables.new.?metadata.?labels == variables.old.?metadata.?labels &&
      variables.new.?metadata.?finalizers == variables.old.?metadata.?finalizers &&
      variables.new.?metadata.?ownerReferences == variables.old.?metadata.?ownerReferences &&
      {{- include "gpuallot.cel.changesOnly" (list "annotations" (printf "k in %s" (toJson $annotations))) | nindent 6 }}
    message: of a pod, an agent may change only {{ join ", " $annotations }}
    reason: Forbidden
  - expression: |-
      request.resource.resource != 'nodes' ||
      variables.new.?metadata.?annotations == variables.old.?metadata.?annotations &&
      variables.new.?metadata.?finalizers == variables.old.?metadata.?finalizers &&
      variables.new.?metadata.?ownerReferences == variables.old.?metadata.?ownerReferences &&
      variables.new.?status.?conditions.orValue([]).filter(c, c.type != 'GPUUnhealthy') ==
        variables.old.?status.?conditions.orValue([]).filter(c, c.type != 'GPUUnhealthy') &&
      variables.new.?status.?addresses == variables.old.?status.?addresses &&
      variables.new.?status.?daemonEndpoints == variables.old.?status.?daemonEndpoints &&
      {{- include "gpuallot.cel.changesOnly" (list "labels" "k.matches('^(nvidia[.]com|gpuallot[.]io)/')") | nindent 6 }}
    message: of its Node, an agent may change only resources, GPU labels and the condition GPUUnhealthy
    reason: Forbidden
  # A device is known by its pool and name, so another node's pool would use up that node's.
  - expression: |-
      request.resource.resource != 'resourceslices' ||
      variables.sides.all(o,
        o.spec.driver in {{ toJson $names.claimDrivers }} &&
        o.spec.pool.name == o.spec.nodeName)
    message: an agent may write only its own drivers' slices
    reason: Forbidden
  - expression: |-
      request.resource.resource != 'gpunodes' ||
      variables.new.?spec.?cordons.orValue({}) ==
        (oldObject == null ? {} : variables.old.?spec.?cordons.orValue({}))
    message: an agent may not change cordons
    reason: Forbidden
---
{{ include "gpuallot.policyBinding" "gpuallot-agents" }}
---
# An Eviction doesn't name its pod's node, so each pod of the namespace is a param. That is slow, and
# the label spares everyone else's evictions.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuallot-evictions
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
    objectSelector:
      matchExpressions:
      - {key: gpuallot.io/agent, operator: Exists}
  matchConditions:
  - name: is-evicted
    expression: params.metadata.name == request.name
  {{- include "gpuallot.madeBy" (list . "agent") | nindent 2 }}
  validations:
  - expression: |-
      params.spec.?nodeName.orValue('') in
        {{- include "gpuallot.cel.ownNodes" . | nindent 8 }}
    message: an agent may evict only its own node's pods
    reason: Forbidden
---
{{ include "gpuallot.policyBinding" "gpuallot-evictions" }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
