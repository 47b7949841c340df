{{/* It answers the kubelet for claims in the agent's place. Takes the context, a component's name,
an affinity, annotations and its account's component. */}}
{{- define "gpuallot.leftover" -}}
{{- $root := first . -}}
{{- $kubelet := (include "gpuallot.settings" $root | fromJson).agent.kubeletDir -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuallot.metadata" . | nindent 2 }}
  annotations: {{ toJson (index . 3) }}
spec:
  selector:
    matchLabels:
      {{- include "gpuallot.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuallot.labels" . | nindent 8 }}
    spec:
      {{- include "gpuallot.tokenless" (list $root (index . 4)) | nindent 6 }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
      tolerations: {{ toJson $root.Values.agent.tolerations }}
      {{- /* A selector for the operator's clients would keep it from the nodes that it is for. */}}
      nodeSelector: {{ omit $root.Values.agent.nodeSelector "nvidia.com/gpu.deploy.client" | toJson }}
      affinity: {{ index . 2 }}
      containers:
      - name: leftover
        {{- include "gpuallot.image" $root | nindent 8 }}
        command: [python, -m, gpuallot.agent.uninstall.leftover, {{ quote $kubelet }}]
        {{- include "gpuallot.privileged" $root | nindent 8 }}
        volumeMounts:
        - {name: kubelet, mountPath: {{ quote $kubelet }}, readOnly: true, mountPropagation: HostToContainer}
        - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
      volumes:
      - {name: kubelet, hostPath: {path: {{ quote $kubelet }}, type: Directory}}
      - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}}
{{- end }}

{{- $needed := include "gpuallot.wantsClaims" . }}
{{- /* Claims outlive a change of `tickets`. */}}
{{- if and (not $needed) .Release.IsUpgrade (include "gpuallot.servesClaims" .) }}
  {{- $ours := (include "gpuallot.names" . | fromYaml).claimDrivers }}
  {{- range (lookup "resource.k8s.io/v1" "ResourceClaim" "" "").items }}
    {{- range dig "status" "allocation" "devices" "results" list . }}
      {{- $needed = or $needed (has .driver $ours) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if $needed }}
# NVIDIA's operator takes the agent off a node, and then waits for its GPU pods to end.
{{- $paused := list }}
{{- range include "gpuallot.unpaused" . | fromJsonArray }}
  {{- $paused = append $paused (dict "matchExpressions" (list (set . "operator" "In"))) }}
{{- end }}
{{- $terms := dict "nodeSelectorTerms" $paused }}
{{- $where := dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $terms) }}
{{ include "gpuallot.leftover" (list . "paused" (toJson $where) dict "privileged") }}
---
# Made by an uninstall, so that pods with claims can still end. Delete it once they have.
{{- $hook := dict "helm.sh/hook" "post-delete" }}
{{ include "gpuallot.leftover" (list . "leftover" (include "gpuallot.nodeAffinity" .Values.agent) $hook "leftover") }}
{{- include "gpuallot.privilegedAccount" (list . "leftover" (merge (dict "helm.sh/hook-weight" "-1") $hook)) }}
{{- end }}
{{- if or $needed .Values.control.enabled }}
---
# It lifts our gates, removes the Nodes' counts, and then goes. Helm would wait for a Job.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuallot.metadata" (list . "sweeper") | nindent 2 }}
  annotations: {helm.sh/hook: post-delete, helm.sh/hook-weight: "2"}
spec:
  selector:
    matchLabels:
      {{- include "gpuallot.selector" (list . "sweeper") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuallot.labels" (list . "sweeper") | nindent 8 }}
      annotations: { {{- include "gpuallot.restricted" . -}} }
    spec:
      serviceAccountName: gpuallot-sweeper
      {{- include "gpuallot.onControlNodes" . | nindent 6 }}
      containers:
      - name: sweeper
        {{- include "gpuallot.image" . | nindent 8 }}
        command: [python, -m, gpuallot.agent.uninstall.sweeper, {{ quote .Release.Namespace }}]
        resources: {{ toJson .Values.control.resources }}
        {{- include "gpuallot.unprivileged" . | nindent 8 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuallot.metadata" (list . "sweeper") | nindent 2 }}
  annotations: {helm.sh/hook: post-delete}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuallot-sweeper
  annotations: {helm.sh/hook: post-delete}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, patch]}
{{- if include "gpuallot.onOpenShift" . }}
{{ include "gpuallot.anyConstraint" . }}
{{- end }}
- {apiGroups: [""], resources: [nodes], verbs: [list]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
- {apiGroups: [apps], resources: [daemonsets, deployments], verbs: [delete], resourceNames: [gpuallot-leftover, gpuallot-sweeper]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], verbs: [get], resourceNames: [gpuallot-agent]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], verbs: [get, delete], resourceNames: [gpuallot-sweeper]}
# OpenShift lets only those who may delete an object change its owners.
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], verbs: [patch, delete], resourceNames: [gpuallot-sweeper]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuallot-sweeper
  annotations: {helm.sh/hook: post-delete, helm.sh/hook-weight: "1"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuallot-sweeper}
subjects: [{kind: ServiceAccount, name: gpuallot-sweeper, namespace: {{ quote .Release.Namespace }}}]
{{- end }}
