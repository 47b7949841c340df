{{- $settings := include "gpuallot.settings" . | fromJson }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
{{- range $program := list "agent" (ternary "control" "" .Values.control.enabled) | compact }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuallot.metadata" (list $ (printf "%s-metrics" $program)) | nindent 2 }}
spec:
  clusterIP: None
  # A node that is closed has the most to say.
  publishNotReadyAddresses: true
  selector:
    {{- include "gpuallot.selector" (list $ $program) | nindent 4 }}
  ports:
  - {name: metrics, port: {{ int (get $settings $program).metricsPort }}}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpuallot.metadata" (list . "metrics") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuallot}
  endpoints:
  # The series' namespace, pod and container are the tenants'.
  - {port: metrics, honorLabels: true}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuallot.metadata" (list . "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "generated/alerts.json" | fromJson | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuallot.metadata" (list . "dashboard") | nindent 2 }}
    {{- with $monitoring.dashboardLabels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  gpuallot.json: {{ .Files.Get "generated/dashboard.json" | toJson }}
{{- end }}
