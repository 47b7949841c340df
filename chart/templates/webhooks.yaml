{{- /* When the API server calls control. It evaluates each condition itself, so a pod that matches
none never waits for us. A webhook is called again, `IfNeeded`, since another may add a container. */}}
{{- if .Values.control.enabled }}
{{- $settings := include "gpuallot.settings" . | fromJson }}
{{- $names := include "gpuallot.names" . | fromYaml }}
{{- $resources := include "gpuallot.resources" . | fromJsonArray }}
{{- $usesClaims := and (include "gpuallot.servesClaims" .) (include "gpuallot.wantsClaims" .) }}
{{- /* What a cluster needs to start must neither wait for us nor be ours to edit. */}}
{{- $system := list "kube-system" .Release.Namespace }}
{{- $exempt := concat $system $settings.guard.exemptNamespaces }}
{{- $optOut := $names.hami.optOut }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuallot
  annotations:
    # Otherwise AKS rewrites each namespaceSelector, and Helm's next upgrade conflicts with it.
    admissions.enforcer/disabled: "true"
    {{- include "gpuallot.injection" . | nindent 4 }}
webhooks:

{{- if and (include "gpuallot.wantsClaims" .) $settings.claims.nvidiaClasses }}
# Turns a device class that is asked for as a resource into a demand, so it comes first.
- name: classes.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list . "/classes") }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: Fail
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: names-our-class
    expression: |-
      {{- include "gpuallot.cel.requests" (printf "k in %s" (toJson $names.classResources)) | nindent 6 }} &&
      !{{ include "gpuallot.cel.selectsKeptNodes" $settings.peers.keepNodes | indent 6 | trim }}
{{- end }}

{{- range $name, $operator := dict "demand" "NotIn" "demand-only" "In" }}
# Checks a pod's demand and adds its tickets. HAMi's opt-out on a namespace keeps its pods from our
# scheduler, not from their tickets, grants or limits: `demand-only` is for those.
- name: {{ $name }}.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list $ (print "/" $name)) }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: Fail
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  namespaceSelector:
    matchExpressions:
    - {key: {{ $optOut.key }}, operator: {{ $operator }}, values: [{{ $optOut.value }}]}
  matchConditions:
  - name: asks-for-gpus
    expression: |-
      {{- include "gpuallot.cel.needsWebhook" $ | nindent 6 }}
{{- end }}

# For a gang's members that ask for no GPU. The webhook above sees to the others.
- name: members.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list . "/members") }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: Fail
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  namespaceSelector:
    matchExpressions:
    - {key: {{ $optOut.key }}, operator: NotIn, values: [{{ $optOut.value }}]}
  matchConditions:
  - name: in-a-gang
    expression: |-
      {{- include "gpuallot.cel.mayBeMember" . | nindent 6 }} &&
      !{{ include "gpuallot.cel.selectsKeptNodes" $settings.peers.keepNodes | indent 6 | trim }} &&
      !(
        {{- include "gpuallot.cel.needsWebhook" . | nindent 8 }})

{{- $suspect := printf "k.matches('%s|%s')" $names.suspectPattern $names.injectorPattern }}
# Warns of a pod, or a workload's template `t`, that seems to ask for GPUs in a way that nothing reads.
# It comes before the guard, which overwrites a variable that it looks at.
- name: advice.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list . "/advice") }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: Never
  failurePolicy: Ignore
  timeoutSeconds: 2
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets]}
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [cronjobs]}
  matchConditions:
  - name: may-ask-for-gpus
    expression: |-
      !(request.namespace in {{ toJson $system }}) &&
      [object.spec.?jobTemplate.?spec.?template.or(object.spec.?template).orValue(object)].exists(t,
        t.?metadata.?annotations.orValue({}).exists(k, {{ $suspect }}) ||
        t.?metadata.?labels.orValue({}).exists(k, {{ $suspect }}) ||
        t.?spec.?nodeSelector.orValue({}).exists(k, {{ $suspect }}) ||
        object.metadata.?annotations.orValue({}).exists(k, {{ $suspect }}) ||
        t.?spec.?resources.?limits.orValue({}).exists(k, {{ $suspect }}) ||
        t.?spec.?resources.?requests.orValue({}).exists(k, {{ $suspect }})
        {{- range list "containers" "initContainers" }} ||
        t.?spec.?{{ . }}.orValue([]).exists(c,
          c.?resources.?limits.orValue({}).exists(k, {{ $suspect }}) ||
          c.?resources.?requests.orValue({}).exists(k, {{ $suspect }}) ||
          c.?env.orValue([]).exists(e,
            e.name == 'NVIDIA_VISIBLE_DEVICES' && !(e.?value.orValue('') in {{ toJson $names.noCards }})))
        {{- end }}
      ) &&
      (request.kind.kind != 'Pod' || !(
        {{- include "gpuallot.cel.needsWebhook" . | nindent 8 }}))

# Corrects what Kueue will count of a Job's GPUs. It fails open, since nothing creates a Job again.
- name: kueue.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list . "/kueue") }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: Ignore
  timeoutSeconds: 5
  rules:
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
  objectSelector:
    matchExpressions:
    - {key: kueue.x-k8s.io/queue-name, operator: Exists}
  matchConditions:
  - name: may-ask-for-gpus
    expression: |-
      [object.spec.template].exists(t,
        t.?metadata.?annotations.orValue({}).exists(k, k.contains('gpu')) ||
        (t.spec.containers + t.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(k, k in {{ toJson $resources }})))

{{- if $usesClaims }}
{{- range $name, $operator := dict "claims" "NotIn" "claims-only" "In" }}
# For pods with claims of their own. It fails open: the claims may be for other devices, and a pod
# that slips past is checked when they are allocated.
- name: {{ $name }}.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list $ (print "/" $name)) }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: Ignore
  timeoutSeconds: 5
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  namespaceSelector:
    matchExpressions:
    - {key: {{ $optOut.key }}, operator: {{ $operator }}, values: [{{ $optOut.value }}]}
  matchConditions:
  - name: has-claims
    expression: |-
      has(object.spec.resourceClaims) && object.spec.resourceClaims.exists(c,
        !c.?resourceClaimName.orValue('').startsWith('gpuallot-ticket-')) ||
      {{- include "gpuallot.cel.requests" "k.startsWith('deviceclass.resource.kubernetes.io/')" | nindent 6 }}
{{- end }}
# Checks the cards that a scheduler allocates to a claim against the grants.
- name: allocations.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list . "/allocations") }}
  admissionReviewVersions: [v1]
  sideEffects: NoneOnDryRun
  reinvocationPolicy: Never
  failurePolicy: Fail
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
  # Our own scheduler has control's account, and its allocations are checked at the bind. But the
  # bind doesn't learn of a claim that the scheduler has only just made for a pod's resources.
  - name: by-another
    expression: |-
      request.userInfo.username != {{ include "gpuallot.cel.username" (list . "control") }} ||
      'resource.kubernetes.io/extended-resource-claim' in object.metadata.?annotations.orValue({})
  # It fails closed, so it leaves out all other devices, and whatever only frees ours.
  - name: takes-our-cards
    expression: |-
      {{ include "gpuallot.cel.allocated" . }}.exists(r,
        r.driver in {{ toJson $names.cardDrivers }} &&
        !r.device.matches('{{ $names.nvidiaDevicePattern }}')) &&
      (!oldObject.?status.?allocation.hasValue() ||
        object.status.?reservedFor.orValue([]).exists(u,
          !(u in oldObject.status.?reservedFor.orValue([]))))

{{- if $settings.claims.nvidiaClasses }}
{{- range $name, $ofNvidia := dict "admin-access" true "admin-access-other" false }}
# Leads a request for admin access to the cards' copies. A class that isn't NVIDIA's may be for other
# devices, whose claims must not wait for us. Updates count, since applying a manifest again would
# undo the change.
- name: {{ $name }}.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list $ (print "/" $name)) }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: {{ ternary "Fail" "Ignore" $ofNvidia }}
  timeoutSeconds: 5
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims]}
  matchConditions:
  - name: asks-admin-access
    expression: |-
      object.spec.?devices.?requests.orValue([]).exists(r,
        r.?exactly.?adminAccess.orValue(false) &&
        {{ ternary "" "!" $ofNvidia }}(r.exactly.deviceClassName in ['gpu.nvidia.com', 'mig.nvidia.com']) &&
        r.exactly.deviceClassName != 'admin.gpuallot.io') &&
      (oldObject == null || object.spec != oldObject.spec)
{{- end }}
{{- end }}
{{- end }}

{{- if and $settings.guard.webhook (ne $settings.guard.visibility "all") }}
# Hides the cards from containers that ask for none. An edit of the spec holds on every node, so it
# spares another manager's plugin and pods, and the parts of NVIDIA's operator, which would lose their
# cards. NRI still sees those, on our own nodes.
- name: guard.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list . "/guard") }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: Ignore
  timeoutSeconds: 2
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  matchConditions:
  - name: ordinary
    expression: |-
      !(request.namespace in {{ toJson $exempt }}) &&
      !{{ include "gpuallot.cel.ofDaemonSet" . }}
      {{- range list "containers" "?initContainers.orValue([])" }} &&
      !object.spec.{{ . }}.exists(c,
        c.?securityContext.?privileged.orValue(false) ||
        c.?resources.?limits.orValue({}).exists(k,
          (k.startsWith('nvidia.com/') || k.contains('gpu')) &&
          !k.startsWith('gpuallot.io/') &&
          !(k in {{ toJson $resources }}) &&
          !k.startsWith('nvidia.com/mig-') &&
          string(c.resources.limits[k]) != '0'))
      {{- end }}
{{- end }}

{{- if $settings.control.routeAllPods }}
# Sends pods without GPUs to our scheduler too.
- name: route.gpuallot.io
  clientConfig: {{ include "gpuallot.clientConfig" (list . "/route") }}
  admissionReviewVersions: [v1]
  sideEffects: None
  reinvocationPolicy: IfNeeded
  failurePolicy: Ignore
  timeoutSeconds: 2
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  namespaceSelector:
    matchExpressions:
    - {key: {{ $optOut.key }}, operator: NotIn, values: [{{ $optOut.value }}]}
  matchConditions:
  - name: plain
    expression: |-
      !(request.namespace in {{ toJson $exempt }}) &&
      !has(object.spec.nodeName) &&
      object.spec.schedulerName == 'default-scheduler' &&
      !{{ include "gpuallot.cel.asksForGPUs" (list . $resources) | indent 6 | trim }} &&
      !{{ include "gpuallot.cel.ofDaemonSet" . }}
{{- end }}
{{- end }}
