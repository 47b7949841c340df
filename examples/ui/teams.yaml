# The scene of `gpuallot demo --ui`: three teams on the cards of node.yaml.
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: gpuallot.io/v1alpha1
kind: Queue
metadata: {name: vision}
spec: {namespaces: [vision], quota: {cards: 3}}
---
apiVersion: v1
kind: Namespace
metadata: {name: speech}
---
apiVersion: gpuallot.io/v1alpha1
kind: Queue
metadata: {name: speech}
spec: {namespaces: [speech], quota: {cards: 1.5}, limit: {cards: 3}}
---
apiVersion: v1
kind: Namespace
metadata: {name: research}
---
apiVersion: gpuallot.io/v1alpha1
kind: Queue
metadata: {name: research}
spec: {namespaces: [research], quota: {cards: 2.5}}
---
# Training, which uses its whole cards.
apiVersion: apps/v1
kind: Deployment
metadata: {name: detector, namespace: vision, labels: {scene: "true"}}
spec:
  replicas: 2
  selector: {matchLabels: {app: detector}}
  template:
    metadata: {labels: {app: detector}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: localhost/glibc:1
        command: [sh, -c]
        args:
        - cuda-try take plain 71000 busy 0 1000000 20000000 1
        resources:
          limits: {nvidia.com/gpu: 1}
---
# Inference, which comes in bursts.
apiVersion: apps/v1
kind: Deployment
metadata: {name: captioner, namespace: vision, labels: {scene: "true"}}
spec:
  replicas: 3
  selector: {matchLabels: {app: captioner}}
  template:
    metadata: {labels: {app: captioner}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: localhost/glibc:1
        command: [sh, -c]
        args:
        - |
          cuda-try take plain 15500 sleep &
          while cuda-try busy 0 $((10 + RANDOM % 10)) 20000000 1; do sleep $((RANDOM % 4)); done
        resources:
          limits: {gpuallot.io/memory: 20Gi, gpuallot.io/compute: 25}
---
# It asks for far more than it uses.
apiVersion: apps/v1
kind: Deployment
metadata: {name: transcriber, namespace: speech, labels: {scene: "true"}}
spec:
  replicas: 2
  selector: {matchLabels: {app: transcriber}}
  template:
    metadata: {labels: {app: transcriber}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: localhost/glibc:1
        command: [sh, -c]
        args:
        - cuda-try take plain 9000 serve 100000000 200 2 15000000 0 >/dev/null
        resources:
          limits: {gpuallot.io/memory: 48Gi, gpuallot.io/compute: 60}
---
# This takes its team past its quota.
apiVersion: apps/v1
kind: Deployment
metadata: {name: voices, namespace: speech, labels: {scene: "true"}}
spec:
  replicas: 2
  selector: {matchLabels: {app: voices}}
  template:
    metadata: {labels: {app: voices}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: localhost/glibc:1
        command: [sh, -c]
        args:
        - |
          cuda-try take plain 19000 sleep &
          while cuda-try busy 0 $((15 + RANDOM % 15)) 20000000 1; do sleep $((RANDOM % 3)); done
        resources:
          limits: {gpuallot.io/memory: 24Gi, gpuallot.io/compute: 30}
---
# Somebody has gone to lunch.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: notebook, namespace: research, labels: {scene: "true"}}
spec:
  replicas: 1
  selector: {matchLabels: {app: notebook}}
  template:
    metadata: {labels: {app: notebook}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: localhost/glibc:1
        command: [sh, -c]
        args:
        - cuda-try take plain 6000 sleep
        resources:
          limits: {nvidia.com/gpu: 1}
