# Part of a card, which the limiter enforces. It needs the feature gate DRAConsumableCapacity.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small-share
spec:
  spec:
    devices:
      requests:
      - name: card
        exactly:
          deviceClassName: gpu.nvidia.com
          capacity:
            requests: {memory: 4Gi, compute: "25"}
---
apiVersion: v1
kind: Pod
metadata:
  name: share
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: small-share}
  containers:
  - name: main
    image: localhost/glibc:1
    resources:
      claims: [{name: gpu}]
