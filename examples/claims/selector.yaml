# A card chosen by its attributes and its size.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: large-h100
spec:
  spec:
    devices:
      requests:
      - name: card
        exactly:
          deviceClassName: gpu.nvidia.com
          selectors:
          - cel:
              expression: >-
                device.attributes['gpu.nvidia.com'].productName.contains('H100') &&
                device.attributes['gpu.nvidia.com'].driverVersion.isGreaterThan(semver('535.0.0')) &&
                device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('70Gi'))
---
apiVersion: v1
kind: Pod
metadata:
  name: selector
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: large-h100}
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      claims: [{name: gpu}]
