# Two MIG instances of one GPU, one for each container.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-instances
spec:
  spec:
    devices:
      requests:
      - name: small
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
          - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '1g.10gb'"}
      - name: large
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
          - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '3g.40gb'"}
      constraints:
      - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: mig
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
  - {name: instances, resourceClaimTemplateName: two-instances}
  containers:
  - name: small
    image: localhost/glibc:1
    resources:
      claims: [{name: instances, request: small}]
  - name: large
    image: localhost/glibc:1
    resources:
      claims: [{name: instances, request: large}]
