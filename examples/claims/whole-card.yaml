# Each pod that names the template gets a claim, and so a card, of its own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-card
spec:
  spec:
    devices:
      requests:
      - name: card
        exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-card
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: one-card}
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      claims: [{name: gpu}]
