{{- if .Values.control.enabled }}
# docs/security.md gives the reason for each rule.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuallot-control
  namespace: {{ quote .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuallot-control
rules:
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [pods/binding], verbs: [create]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [""], resources: [limitranges, namespaces, nodes, resourcequotas], verbs: [list, watch]}
- {apiGroups: [""], resources: [resourcequotas/status], verbs: [patch]}
- {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [gpuallot.io], resources: [gpunodes, queues], verbs: [list, watch]}
- {apiGroups: [gpuallot.io], resources: [queues/status], verbs: [patch]}
# The accounts, and each namespace's copy of its own.
- {apiGroups: [gpuallot.io], resources: [gpureports], verbs: [list, watch]}
- {apiGroups: [gpuallot.io], resources: [gpuaccounts], verbs: [get, list, create, update, delete, deletecollection]}
- {apiGroups: [gpuallot.io], resources: [gpuusages], verbs: [get, create, update]}
# Only to learn that Cluster Autoscaler runs.
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch], resourceNames: [cluster-autoscaler-status]}
# Whatever `tickets` says, since claims outlive a change of it.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, create]}
# Allocates tickets, and undoes an allocation that collides with a grant. Later Kubernetes asks for
# the second too.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
# To tell a claim for cards from one for other devices.
- {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, list, watch]}
{{- include "gpuallot.groupRules" . }}
{{- with (include "gpuallot.settings" . | fromJson).peers.schedulerNames }}
# To tell whether another gang scheduler is still installed.
- {apiGroups: [apps], resources: [deployments], verbs: [list, watch]}
{{- if has "volcano" . }}
- {apiGroups: [scheduling.volcano.sh], resources: [podgroups, podgroups/status], verbs: [patch]}
{{- end }}
{{- end }}
---
{{ include "gpuallot.clusterRoleBinding" (list . "gpuallot-control" "control") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuallot-control
  namespace: {{ quote .Release.Namespace }}
rules:
# Argo CD applies no Lease, so control and its scheduler may have to make their own.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, patch], resourceNames: [gpuallot-control, gpuallot-autoscaling, gpuallot-consolidation]}
# Stand-ins. The policy gpuallot-stand-ins holds it to those.
- {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
{{ include "gpuallot.roleBinding" (list . "gpuallot-control" "control") }}
---
# A pod has one account, so the scheduler beside control has control's.
{{ include "gpuallot.clusterRoleBinding" (list . "system:kube-scheduler" "control") }}
---
{{ include "gpuallot.clusterRoleBinding" (list . "system:volume-scheduler" "control") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuallot-election
  namespace: {{ quote .Release.Namespace }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [{{ include "gpuallot.lease" . }}]}
---
{{ include "gpuallot.roleBinding" (list . "gpuallot-election" "control") }}
{{- end }}
