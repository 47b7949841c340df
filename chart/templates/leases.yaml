{{- if .Values.control.enabled }}
# On this one the leading control tells the commands its settings, and that it runs.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuallot-control
  namespace: {{ quote .Release.Namespace }}
---
# On this one control remembers the node pools that it has seen. It also owns the stand-in pods.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuallot-autoscaling
  namespace: {{ quote .Release.Namespace }}
---
# On this one operators ask for `defrag`, and control records the pods that it is moving.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuallot-consolidation
  namespace: {{ quote .Release.Namespace }}
---
# The scheduler that holds this one leads, and with it the control in its pod.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ include "gpuallot.lease" . }}
  namespace: {{ quote .Release.Namespace }}
{{- end }}
