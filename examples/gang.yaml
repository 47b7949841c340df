# Both pods are bound together or not at all. While the gang waits, it holds no card.
apiVersion: batch/v1
kind: Job
metadata:
  name: ddp
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {gpuallot.io/gang: ddp}
      annotations: {gpuallot.io/gang-size: "2"}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: localhost/busybox:1
        resources:
          limits: {nvidia.com/gpu: 1}
