# Two pods take turns on one card. It is held until both have ended.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: team-card
spec:
  devices:
    requests:
    - name: card
      exactly: {deviceClassName: gpu.nvidia.com}
    config:
    - opaque:
        driver: gpu.nvidia.com
        parameters:
          apiVersion: resource.nvidia.com/v1beta1
          kind: GpuConfig
          sharing: {strategy: TimeSlicing}
---
apiVersion: v1
kind: Pod
metadata:
  name: team-0
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
  - {name: gpu, resourceClaimName: team-card}
  containers:
  - name: main
    image: localhost/glibc:1
    resources:
      claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: team-1
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
  - {name: gpu, resourceClaimName: team-card}
  containers:
  - name: main
    image: localhost/glibc:1
    resources:
      claims: [{name: gpu}]
