# Bound to nobody: an administrator gives it to the users of the commands that only read.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuallot-viewer
rules:
- {apiGroups: [""], resources: [nodes, pods, resourcequotas, limitranges], verbs: [get, list, watch]}
- {apiGroups: [gpuallot.io], resources: [gpunodes, gpureports, gpuaccounts, gpuusages, queues], verbs: [get, list, watch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [events], verbs: [get, list]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
- {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingadmissionpolicies, validatingadmissionpolicybindings]
  verbs: [get, list]
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
{{- include "gpuallot.groupRules" . }}
# For `plan`.
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates, deviceclasses, resourceslices], verbs: [get, list]}
---
# Kubernetes adds this to `view`, and so to `edit` and `admin`. None of them may write a GPUUsage.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuallot-tenant
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
- {apiGroups: [gpuallot.io], resources: [gpuusages], verbs: [get, list, watch]}
---
# Bound to nobody, for the users of `cordon` and `uncordon`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuallot-cordoner
rules:
- {apiGroups: [gpuallot.io], resources: [gpunodes], verbs: [get, list, patch]}
---
# Likewise, for the users of `drain`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuallot-drainer
rules:
- {apiGroups: [gpuallot.io], resources: [gpunodes], verbs: [get, list, patch]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, patch]}
- {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
# Likewise, for the users of `defrag`, who also need gpuallot-viewer.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuallot-defragmenter
  namespace: {{ quote .Release.Namespace }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, patch], resourceNames: [gpuallot-consolidation]}
