# Four ways to ask, on the same ledger. On node.yaml the whole card goes to one pod, and the
# three shares have the other.
apiVersion: v1
kind: Pod
metadata: {name: whole}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: ours
  annotations: {gpuallot.io/models: "2080 Ti, T4"}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      limits: {gpuallot.io/memory: 2Gi, gpuallot.io/compute: 25}
---
apiVersion: v1
kind: Pod
metadata: {name: hami}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 3000, nvidia.com/gpucores: 30}
---
apiVersion: v1
kind: Pod
metadata: {name: tkestack}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      limits: {tencent.com/vcuda-core: 20, tencent.com/vcuda-memory: 8}
