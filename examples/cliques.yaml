# Five nodes of two cards in two NVLink cliques, and a gang of two. For `gpuallot plan`.
apiVersion: v1
kind: Node
metadata: {name: a1, labels: {nvidia.com/gpu.clique: a}}
---
apiVersion: gpuallot.io/v1alpha1
kind: GPUNode
metadata: {name: a1}
spec:
  cards:
  - {uuid: GPU-a1-0, model: NVIDIA GB200, memoryMiB: 189000}
  - {uuid: GPU-a1-1, model: NVIDIA GB200, memoryMiB: 189000}
---
apiVersion: v1
kind: Node
metadata: {name: a2, labels: {nvidia.com/gpu.clique: a}}
---
apiVersion: gpuallot.io/v1alpha1
kind: GPUNode
metadata: {name: a2}
spec:
  cards:
  - {uuid: GPU-a2-0, model: NVIDIA GB200, memoryMiB: 189000}
  - {uuid: GPU-a2-1, model: NVIDIA GB200, memoryMiB: 189000}
---
apiVersion: v1
kind: Node
metadata: {name: a3, labels: {nvidia.com/gpu.clique: a}}
---
apiVersion: gpuallot.io/v1alpha1
kind: GPUNode
metadata: {name: a3}
spec:
  cards:
  - {uuid: GPU-a3-0, model: NVIDIA GB200, memoryMiB: 189000}
  - {uuid: GPU-a3-1, model: NVIDIA GB200, memoryMiB: 189000}
---
apiVersion: v1
kind: Node
metadata: {name: b1, labels: {nvidia.com/gpu.clique: b}}
---
apiVersion: gpuallot.io/v1alpha1
kind: GPUNode
metadata: {name: b1}
spec:
  cards:
  - {uuid: GPU-b1-0, model: NVIDIA GB200, memoryMiB: 189000}
  - {uuid: GPU-b1-1, model: NVIDIA GB200, memoryMiB: 189000}
---
apiVersion: v1
kind: Node
metadata: {name: b2, labels: {nvidia.com/gpu.clique: b}}
---
apiVersion: gpuallot.io/v1alpha1
kind: GPUNode
metadata: {name: b2}
spec:
  cards:
  - {uuid: GPU-b2-0, model: NVIDIA GB200, memoryMiB: 189000}
  - {uuid: GPU-b2-1, model: NVIDIA GB200, memoryMiB: 189000}
---
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata: {name: train}
spec:
  numNodes: 0
  channel: {resourceClaimTemplate: {name: train-channel}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {gpuallot.io/gang: train}
      annotations: {gpuallot.io/gang-size: "2"}
    spec:
      restartPolicy: Never
      resourceClaims:
      - {name: channel, resourceClaimTemplateName: train-channel}
      containers:
      - name: main
        image: localhost/busybox:1
        resources:
          limits: {nvidia.com/gpu: 2}
          claims: [{name: channel}]
