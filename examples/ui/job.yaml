# It needs three whole cards at once, which teams.yaml doesn't leave, so it waits.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
  namespace: research
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  template:
    metadata:
      labels: {gpuallot.io/gang: finetune}
      annotations: {gpuallot.io/gang-size: "3"}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: localhost/busybox:1
        resources:
          limits: {nvidia.com/gpu: 1}
