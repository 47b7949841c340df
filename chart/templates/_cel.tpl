{{/* Parts of CEL expressions that several webhooks and policies share. The other managers' names
come from generated/names.yaml, so that they are the ones that the code reads. */}}

{{/* The annotations of `object` or `oldObject`, whichever it is given. */}}
{{- define "gpuallot.cel.annotations" -}}
({{ . }} != null && has({{ . }}.metadata.annotations) ? {{ . }}.metadata.annotations : {})
{{- end }}

{{/* Takes the context and a component's name. */}}
{{- define "gpuallot.cel.username" -}}
'system:serviceaccount:{{ (first .).Release.Namespace }}:gpuallot-{{ last . }}'
{{- end }}

{{/* Whether the key `k` is one of KAI's for a container. Every pod's keys are tried, and a match
counts against the expression's budget by its length, so the prefix is tested first. */}}
{{- define "gpuallot.cel.isKaiKey" -}}
{{- $kai := (include "gpuallot.names" . | fromYaml).kai -}}
(k.startsWith('{{ $kai.containerPrefix }}') &&
  k.matches('{{ $kai.keyPattern }}'))
{{- end }}

{{/* Whether a pod asks in KAI's annotations. Takes the context, and `object` or `oldObject`. */}}
{{- define "gpuallot.cel.asksAsKai" -}}
{{- $kai := (include "gpuallot.names" (first .) | fromYaml).kai }}
{{- $annotations := include "gpuallot.cel.annotations" (last .) -}}
(
  {{ toJson $kai.distinct }}.exists(k,
    k in {{ $annotations }}) ||
  '{{ $kai.memory }}' in {{ $annotations }} &&
    {{ $annotations }}['{{ $kai.memory }}']
      .matches('^{{ $kai.mibPattern }}$') ||
  {{ $annotations }}.exists(k,
    {{- include "gpuallot.cel.isKaiKey" (first .) | nindent 4 }})
)
{{- end }}

{{/* Whether the container `c` asks for GPUs. Takes the resources of which a zero asks for nothing. */}}
{{- define "gpuallot.cel.containerAsks" -}}
has(c.resources) && (
  {{- range $i, $side := list "limits" "requests" }}{{ if $i }} ||{{ end }}
  has(c.resources.{{ $side }}) && c.resources.{{ $side }}.exists(k,
    (k in {{ toJson $ }} ||
      k.startsWith('nvidia.com/mig-') && !k.endsWith('.shared'))
    ? string(c.resources.{{ $side }}[k]) != '0'
    : k.startsWith('gpuallot.io/'))
  {{- end }}
)
{{- end }}

{{/* Whether a pod asks for GPUs in any dialect. Takes the context and the resources' names.
A zero asks for nothing, except of our own memory and compute, where it may be a mistake to refuse. */}}
{{- define "gpuallot.cel.asksForGPUs" -}}
{{- $kai := (include "gpuallot.names" (first .) | fromYaml).kai }}
{{- $resources := without (last .) "gpuallot.io/memory" "gpuallot.io/compute" -}}
(
  {{- range list "containers" "initContainers" }}
  has(object.spec.{{ . }}) && object.spec.{{ . }}.exists(c,
    {{- include "gpuallot.cel.containerAsks" $resources | nindent 4 }}) ||
  {{- end }}
  {{- include "gpuallot.cel.asksAsKai" (list (first .) "object") | nindent 2 }} ||
  '{{ $kai.memory }}' in {{ include "gpuallot.cel.annotations" "object" }} &&
    object.spec.schedulerName == '{{ $kai.scheduler }}'
)
{{- end }}

{{/* Whether a pod selects the nodes that stay with their old manager. This is the commonest way to
ask for them, and the webhook itself knows the others. Takes `peers.keepNodes`. */}}
{{- define "gpuallot.cel.selectsKeptNodes" -}}
(
  {{- range $key, $value := . }}
  object.spec.?nodeSelector[?{{ toJson $key }}] == optional.of({{ toJson $value }}) ||
  {{- end }}
  false
)
{{- end }}

{{/* Whether a pod has to pass the webhook. Terms that came with a pod have to go whatever it asks
for: they could make any resource stand for cards. */}}
{{- define "gpuallot.cel.needsWebhook" -}}
{{- $settings := include "gpuallot.settings" . | fromJson }}
{{- $resources := include "gpuallot.resources" . | fromJsonArray -}}
'gpuallot.io/grant' in {{ include "gpuallot.cel.annotations" "object" }} ||
'gpuallot.io/terms' in {{ include "gpuallot.cel.annotations" "object" }} ||
{{ include "gpuallot.cel.asksForGPUs" (list . $resources) }} &&
!{{ include "gpuallot.cel.selectsKeptNodes" $settings.peers.keepNodes }}
{{- end }}

{{/* Whether a pod may be in a gang that is ours, whatever it asks for. Others' pods in the
namespaces that a cluster needs to start must never wait for us. */}}
{{- define "gpuallot.cel.mayBeMember" -}}
{{- $names := include "gpuallot.names" . | fromYaml }}
{{- $peers := (include "gpuallot.settings" . | fromJson).peers }}
{{- $annotations := include "gpuallot.cel.annotations" "object" }}
{{- $labels := "(has(object.metadata.labels) ? object.metadata.labels : {})" -}}
(object.spec.schedulerName in {{ concat (list "default-scheduler" "gpuallot") $peers.schedulerNames | toJson }} ||
  ('-' + object.spec.schedulerName).endsWith('-user-scheduler')) &&
('gpuallot.io/gang' in {{ $labels }} ||
  !(request.namespace in {{ list "kube-system" .Release.Namespace | toJson }}) &&
  !({{ toJson $names.gangs.kueueParent }} in {{ $annotations }}) &&
  !({{ toJson $names.gangs.kueueFast }} in {{ $annotations }} &&
    object.metadata.annotations[{{ toJson $names.gangs.kueueFast }}] == 'true') &&
  (has(object.spec.schedulingGroup) || has(object.spec.workloadRef) ||
    {{ toJson $names.gangs.labels }}.exists(k,
      k in {{ $labels }}) ||
    {{ toJson $names.gangs.annotations }}.exists(k,
      k in {{ $annotations }}) ||
    object.spec.schedulerName == '{{ $names.kai.scheduler }}' &&
    {{ toJson $names.gangs.ownerLabels }}.exists(k,
      k in {{ $labels }})))
{{- end }}

{{/* Whether a pod requests a resource whose name `k` passes the given test. By then the API server
has copied each limit to the requests. */}}
{{- define "gpuallot.cel.requests" -}}
(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
  c.?resources.?requests.orValue({}).exists(k,
    {{ . }} &&
    string(c.resources.requests[k]) != '0'))
{{- end }}

{{- define "gpuallot.cel.ofDaemonSet" -}}
object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'DaemonSet')
{{- end }}

{{/* The devices that a ResourceClaim was given. */}}
{{- define "gpuallot.cel.allocated" -}}
object.?status.?allocation.?devices.?results.orValue([])
{{- end }}

{{/* The node that the agent's credentials name, as a list: by a pod's token, or by a group for an
agent outside a pod. */}}
{{- define "gpuallot.cel.ownNodes" -}}
{{- $group := (include "gpuallot.names" . | fromYaml).nodeGroup -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) +
request.userInfo.?groups.orValue([])
  .filter(g, g.startsWith('{{ $group }}'))
  .map(g, g.substring({{ len $group }}))
{{- end }}
