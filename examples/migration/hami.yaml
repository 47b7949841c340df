# A small dump of a cluster that runs HAMi, cut down to what `gpuallot migrate` reads.
apiVersion: v1
kind: Node
metadata:
  name: node1
  labels: {gpu: "on"}
status:
  allocatable: {nvidia.com/gpu: "40"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: hami-device-plugin, namespace: kube-system}
spec:
  template:
    spec:
      nodeSelector: {gpu: "on"}
      containers:
      - name: device-plugin
        image: projecthami/hami:v2.10.0
        command: [nvidia-device-plugin]
        volumeMounts:
        - {name: settings, mountPath: /device-config.yaml, subPath: device-config.yaml}
      volumes:
      - name: settings
        configMap: {name: hami-scheduler-device}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: hami-scheduler-device, namespace: kube-system}
data:
  device-config.yaml: |
    nvidia:
      deviceSplitCount: 20
      deviceMemoryScaling: 1.5
---
apiVersion: v1
kind: Pod
metadata: {name: infer}
spec:
  nodeName: node1
  containers:
  - name: main
    image: localhost/busybox:1
    resources:
      limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 3000, nvidia.com/priority: 1}
