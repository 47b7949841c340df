# Three pods written for tkestack's gpu-manager. Each asks for 60% of a card and 25 x 256 MiB,
# so on node.yaml two run, on a card each, and the third waits for one of them to end.
apiVersion: v1
kind: Pod
metadata: {name: train-1}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    env:
    - {name: LD_LIBRARY_PATH, value: /usr/local/cuda-10.1/lib64}
    volumeMounts:
    - {name: cuda, mountPath: /usr/local/cuda-10.1, readOnly: true}
    resources:
      limits:
        tencent.com/vcuda-core: 60
        tencent.com/vcuda-memory: 25
  volumes:
  - name: cuda
    hostPath: {path: /usr/local/cuda-10.1}
---
apiVersion: v1
kind: Pod
metadata: {name: train-2}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    env:
    - {name: LD_LIBRARY_PATH, value: /usr/local/cuda-10.1/lib64}
    volumeMounts:
    - {name: cuda, mountPath: /usr/local/cuda-10.1, readOnly: true}
    resources:
      limits:
        tencent.com/vcuda-core: 60
        tencent.com/vcuda-memory: 25
  volumes:
  - name: cuda
    hostPath: {path: /usr/local/cuda-10.1}
---
apiVersion: v1
kind: Pod
metadata: {name: train-3}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: localhost/busybox:1
    env:
    - {name: LD_LIBRARY_PATH, value: /usr/local/cuda-10.1/lib64}
    volumeMounts:
    - {name: cuda, mountPath: /usr/local/cuda-10.1, readOnly: true}
    resources:
      limits:
        tencent.com/vcuda-core: 60
        tencent.com/vcuda-memory: 25
  volumes:
  - name: cuda
    hostPath: {path: /usr/local/cuda-10.1}
