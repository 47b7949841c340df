# One claim for two cards. `trainer` has both, and `evaluator` only the one that it names.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-cards
spec:
  spec:
    devices:
      requests:
      - name: first
        exactly: {deviceClassName: gpu.nvidia.com}
      - name: second
        exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-by-containers
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
  - {name: gpus, resourceClaimTemplateName: two-cards}
  containers:
  - name: trainer
    image: localhost/busybox:1
    resources:
      claims: [{name: gpus}]
  - name: evaluator
    image: localhost/busybox:1
    resources:
      claims: [{name: gpus, request: second}]
