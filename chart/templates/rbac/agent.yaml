# docs/security.md gives the reason for each rule. policies/agents.yaml holds an agent to its own node.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuallot-agent
  namespace: {{ quote .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuallot-agent
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
# Unlike a patch of the node itself, it can't change taints.
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [gpuallot.io], resources: [gpunodes], verbs: [list, watch, create, patch]}
- {apiGroups: [gpuallot.io], resources: [gpureports], verbs: [create, patch]}
# Whatever `tickets` says, since claims outlive a change of it. The kubelet names a claim, and not
# what it holds.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
---
{{ include "gpuallot.clusterRoleBinding" (list . "gpuallot-agent" "agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuallot-agent
  namespace: {{ quote .Release.Namespace }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
{{ include "gpuallot.roleBinding" (list . "gpuallot-agent" "agent") }}
