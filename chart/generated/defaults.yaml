# Written by `make generate`.
apiVersion: gpuallot.io/v1alpha1
kind: Configuration
namespace: gpuallot
policy: fit
sharesPerCard: 32
guard:
  visibility: void
  exemptNamespaces: []
  webhook: true
  deviceVariables: []
agent:
  driverRoot: null
  hostRoot: /
  sysfsRoot: /sys
  kubeletDir: /var/lib/kubelet
  cdiDir: /var/run/cdi
  stateDir: /var/lib/gpuallot
  criSocket: null
  nriSocket: /var/run/nri/nri.sock
  metricsAddress: ''
  metricsPort: 9400
  evictAfterSeconds: 120
  overuse: protect
  overuseSeconds: 30
  cgroupRoot: /sys/fs/cgroup
  injectorAllows:
  - /dev/nvidiactl
  - /dev/nvidia-uvm
  - /dev/nvidia-uvm-tools
  - /dev/nvidia-modeset
  - /dev/dmabuf_import_helper
  rdma: false
  topologyHint: null
  unifiedMemoryMiB: null
  nodeLabels: true
  reportSeconds: 15
  migIdleSeconds: 120
control:
  webhookAddress: ''
  webhookPort: 9443
  certFile: /etc/gpuallot/tls/tls.crt
  keyFile: /etc/gpuallot/tls/tls.key
  extenderPort: 9444
  metricsAddress: ''
  metricsPort: 9395
  routeAllPods: false
  preempt: true
  holdAfterSeconds: 14400
  leaderLease: null
  certificateSecret: null
metrics:
  countersFile: null
  hostLabel: Hostname
  oldLabels: false
  also: []
  windowSeconds: 30
  intervalSeconds: 15
health:
  needs:
    none: []
    restart: []
    reset: []
    reboot: []
    service: []
  hungSeconds: 10
  probeSeconds: 15
  foreignFloorMiB: 256
  scanSeconds: 5
logFormat: text
nvidia:
  decider: scheduler
  config: null
  env: {}
peers:
  keepNodes: {}
  memoryScaling: 1.0
  computeScaling: 1.0
  schedulerNames: []
  resourceNames: {}
  hami:
    defaultMemory: 0
    defaultCores: 0
    defaultGPUNum: 1
    memoryFactor: 1
    gpuCorePolicy: default
    gpuSchedulerPolicy: ''
  volcano:
    memoryFactor: 1
  aliyun:
    memoryUnit: GiB
claims:
  tickets: auto
  namedIn: auto
  pluginLingerSeconds: 600
  wholeCards: false
  nvidiaClasses: true
autoscaling:
  standIns: auto
  pools: []
consolidation:
  minRunSeconds: 30
  movesPerHour: 60
