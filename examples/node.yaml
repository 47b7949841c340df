# Two cards of one model whose sizes differ slightly, as real ones do.
apiVersion: gpuallot.io/v1alpha1
kind: GPUNode
metadata: {name: node1}
spec:
  cards:
  - {uuid: GPU-00000000-0000-0000-0000-000000000000, model: GeForce RTX 2080 Ti, memoryMiB: 11019}
  - {uuid: GPU-00000000-0000-0000-0000-000000000001, model: GeForce RTX 2080 Ti, memoryMiB: 10997}
