# Like a CUDA image, this one sets NVIDIA_VISIBLE_DEVICES=all. Neither pod asks for a GPU, so
# neither sees one.
apiVersion: v1
kind: Pod
metadata: {name: no-request}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - {name: main, image: localhost/busybox:1}
---
apiVersion: v1
kind: Pod
metadata: {name: zero-request}
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      limits: {nvidia.com/gpu: 0}
