{{/* Rules to read the other programs' objects that describe gangs. */}}
{{- define "gpuallot.groupRules" -}}
{{- range $group, $kinds := (include "gpuallot.names" . | fromYaml).gangs.kinds }}
- {apiGroups: [{{ $group }}], resources: {{ toJson $kinds }}, verbs: [get, list, watch]}
{{- end }}
{{- end }}

{{/* Each gives a role to a program's account. Takes the context, the role's name and a component's. */}}
{{- define "gpuallot.clusterRoleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ index . 1 | replace "system:" "gpuallot-" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ index . 1 | quote }}}
subjects:
- {kind: ServiceAccount, name: gpuallot-{{ last . }}, namespace: {{ quote (first .).Release.Namespace }}}
{{- end }}

{{- define "gpuallot.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ index . 1 }}
  namespace: {{ quote (first .).Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ index . 1 }}}
subjects:
- {kind: ServiceAccount, name: gpuallot-{{ last . }}, namespace: {{ quote (first .).Release.Namespace }}}
{{- end }}
