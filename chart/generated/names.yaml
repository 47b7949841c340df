# Written by `make generate`.
resources:
- gpuallot.io/memory
- gpuallot.io/compute
- gpuallot.io/cards
- gpuallot.io/ticket
- nvidia.com/gpu
- tencent.com/vcuda-core
- tencent.com/vcuda-memory
- nvidia.com/gpumem
- nvidia.com/gpumem-percentage
- nvidia.com/gpucores
- nvidia.com/priority
- volcano.sh/vgpu-memory
- volcano.sh/vgpu-memory-percentage
- volcano.sh/vgpu-cores
- volcano.sh/gpu-memory
- volcano.sh/vgpu-number
- volcano.sh/gpu-number
- aliyun.com/gpu-mem
kueueCorrections:
- gpuallot.io/ticket.overcounted-cards
- gpuallot.io/ticket.overcounted-compute
- gpuallot.io/ticket.overcounted-memory
- gpuallot.io/ticket.overcounted-memory-percent
- gpuallot.io/uncounted-cards
- gpuallot.io/uncounted-compute
- gpuallot.io/uncounted-memory
- gpuallot.io/uncounted-memory-percent
demandAnnotations:
- gpuallot.io/models
- gpuallot.io/policy
- gpuallot.io/burst
- gpuallot.io/background
- gpuallot.io/require-links
- gpuallot.io/prefer-links
- gpuallot.io/fabric
- tencent.com/vcuda-core-limit
- nvidia.com/use-gputype
- nvidia.com/nouse-gputype
- nvidia.com/use-gpuuuid
- nvidia.com/nouse-gpuuuid
- nvidia.com/numa-bind
- hami.io/node-scheduler-policy
- hami.io/gpu-scheduler-policy
- volcano.sh/vgpu-use-gpuuuid
- volcano.sh/vgpu-nouse-gpuuuid
- gpu-fraction
- gpu-memory
- gpu-fraction-num-devices
- gpu-fraction-container-name
- gpuallot.io/terms
injectorPattern: ^(devices[.]gke[.]io/container[.]|(devices|cdi-devices|mounts)[.](noderesource[.]dev|nri[.]io)($|/pod$|/container[.]))
suspectPattern: (?i)gpu|gup|cuda|nvidia|allot|hami[.]io|mig-([0-9]|dev|prof)|vram
noCards:
- ''
- void
- none
hami:
  optOut:
    key: hami.io/webhook
    value: ignore
kai:
  scheduler: kai-scheduler
  fraction: gpu-fraction
  memory: gpu-memory
  distinct:
  - gpu-fraction
  - gpu-fraction-num-devices
  mibPattern: 0{0,9}[1-9][0-9]{0,6}
  containerPrefix: nvidia.com/container.
  keyPattern: ^nvidia[.]com/container[.]([^.]+)[.](gpu-memory[.]request|gpu-memory[.]limit|gpu-compute[.]min-guaranteed|gpu-compute[.]max-allowed|gpu-compute[.]fixed)$
  sizePattern: ^nvidia[.]com/container[.]([^.]+)[.](gpu-memory[.]request|gpu-memory[.]limit)$
gangs:
  labels:
  - gpuallot.io/gang
  - kueue.x-k8s.io/pod-group-name
  - scheduling.x-k8s.io/pod-group
  annotations:
  - gpuallot.io/gang-of
  - kueue.x-k8s.io/pod-group-name
  - pod-group-name
  - scheduling.k8s.io/group-name
  - scheduling.volcano.sh/group-name
  kueueFast: kueue.x-k8s.io/pod-group-fast-admission
  kueueParent: kueue.x-k8s.io/pod-suspending-parent
  ownerLabels:
  - jobset.sigs.k8s.io/jobset-name
  - leaderworkerset.sigs.k8s.io/name
  - training.kubeflow.org/job-name
  - ray.io/cluster
  kinds:
    scheduling.x-k8s.io:
    - podgroups
    scheduling.volcano.sh:
    - podgroups
    scheduling.run.ai:
    - podgroups
    scheduling.k8s.io:
    - podgroups
    - workloads
    batch:
    - jobs
    batch.volcano.sh:
    - jobs
    jobset.x-k8s.io:
    - jobsets
    leaderworkerset.x-k8s.io:
    - leaderworkersets
    ray.io:
    - rayclusters
    kubeflow.org:
    - pytorchjobs
    - tfjobs
    - xgboostjobs
    - jaxjobs
    - paddlejobs
    - mpijobs
queues:
  labels:
  - gpuallot.io/queue
  - kai.scheduler/queue
  - runai/queue
  - volcano.sh/queue-name
  - kueue.x-k8s.io/queue-name
  annotations:
  - scheduling.volcano.sh/queue-name
  kueuesMarks:
  - kueue.x-k8s.io/podset
  - kueue.x-k8s.io/managed
classResources:
- deviceclass.resource.kubernetes.io/gpu.nvidia.com
- deviceclass.resource.kubernetes.io/mig.nvidia.com
- deviceclass.resource.kubernetes.io/admin.gpuallot.io
- deviceclass.resource.kubernetes.io/ticket.gpuallot.io
cardDrivers:
- gpu.nvidia.com
- admin.gpuallot.io
claimDrivers:
- gpuallot.io
- gpu.nvidia.com
- admin.gpuallot.io
nvidiaDevicePattern: ^gpu-(vfio-)?[0-9]{1,4}(-mig-.*)?$
nodeGroup: 'gpuallot:node:'
