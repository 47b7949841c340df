{{/* The configuration of the stock kube-scheduler that runs beside control. */}}
{{- define "gpuallot.schedulerFile" -}}
{{- $settings := include "gpuallot.settings" . | fromJson }}
{{- $resources := include "gpuallot.resources" . | fromJsonArray -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  qps: {{ int .Values.scheduler.qps }}
  burst: {{ mul 2 .Values.scheduler.qps }}
# By default it would contend for the Lease of the cluster's own scheduler.
leaderElection:
  leaderElect: true
  resourceNamespace: {{ quote .Release.Namespace }}
  resourceName: {{ include "gpuallot.lease" . }}
# A sample of the nodes can miss the only one with room, and the pod would wait.
percentageOfNodesToScore: 100
profiles:
- schedulerName: gpuallot
  plugins:
    score:
      # These would spread pods by CPU against their GPU policy. What a pod asks for itself, such as a
      # preferred affinity or its own spread constraints, still counts.
      disabled:
      - name: NodeResourcesFit
      - name: NodeResourcesBalancedAllocation
      - name: ImageLocality
  pluginConfig:
  - name: NodeResourcesFit
    args:
      # No node advertises these.
      ignoredResources:
      {{- without $resources "nvidia.com/gpu" "gpuallot.io/ticket" | toYaml | nindent 6 }}
      {{- (include "gpuallot.names" . | fromYaml).kueueCorrections | toYaml | nindent 6 }}
  - name: PodTopologySpread
    args: {defaultingType: List}
# No managedResources: that would overwrite ignoredResources.
extenders:
- urlPrefix: http://127.0.0.1:{{ int $settings.control.extenderPort }}
  filterVerb: choose
  prioritizeVerb: prioritize
  preemptVerb: preempt
  weight: 1
  nodeCacheCapable: true
  httpTimeout: 30s
# An entry has one timeout for all its verbs, and a gang's member waits in its bind for the others.
- urlPrefix: http://127.0.0.1:{{ int $settings.control.extenderPort }}
  bindVerb: bind
  nodeCacheCapable: true
  httpTimeout: 10m
{{- end }}
