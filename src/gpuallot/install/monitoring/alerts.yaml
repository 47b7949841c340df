# Prometheus rules for gpuallot. Scrape the agents and control with `honor_labels: true`.
groups:
- name: gpuallot-control
  rules:
  - alert: GPUAllotControlDown
    # A cluster has no control until our scheduler decides for some node.
    expr: |
      (absent(gpuallot_control_ready == 1) or max(gpuallot_control_leader) == 0)
        unless (count(gpuallot_agent_mode) unless count(gpuallot_agent_mode{mode="scheduler"}))
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: Control is away, not ready or without a leader, so new GPU pods are refused or wait.
      description: Running pods are not disturbed. `gpuallot doctor` names the cause.
  - alert: GPUAllotCertificateExpiring
    expr: gpuallot_webhook_certificate_expiry_timestamp_seconds - time() < 7 * 86400
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The webhook's certificate has less than a week left.
      description: Once it expires no GPU pod can be created. Read control's log, or renew a certificate of your own.
  - alert: GPUAllotBindsFailing
    expr: |
      sum(rate(gpuallot_bindings_total{outcome="failed"}[10m]))
        / sum(rate(gpuallot_bindings_total[10m])) > 0.1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: '{{ $value | humanizePercentage }} of binds fail at the API server.'
      description: Look for "not bound" in control's log.
  - alert: GPUAllotDecisionsSlow
    expr: |
      histogram_quantile(0.99,
        sum by (step, le) (rate(gpuallot_decision_duration_seconds_bucket[10m]))) > 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: One {{ $labels.step }} call in a hundred takes over a second.
      description: See whether control is short of CPU, or the API server is slow.
  - alert: GPUAllotPodsNotScheduled
    expr: gpuallot_longest_wait_seconds{reason="queued"} > 300
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: GPU pods wait for a scheduler that has not looked at them.
      description: See that the kube-scheduler beside control runs.
  - alert: GPUAllotPodsWaiting
    # A quota that holds pods back is doing its job.
    expr: gpuallot_longest_wait_seconds{reason!~"queued|quota"} > 3600
    for: 5m
    labels: {severity: info}
    annotations:
      summary: A GPU pod has waited over an hour, for the reason {{ $labels.reason }}.
      description: '`gpuallot top pods` lists such pods, and `gpuallot explain` says what would fit.'
  - alert: GPUAllotCapacityStranded
    expr: |
      sum by (model) (gpuallot_stranded_memory_bytes)
        / sum by (model) (gpuallot_cluster_memory_bytes) > 0.2
      and on () sum(gpuallot_waiting_pods{reason=~"memory|compute|shares|in_use"}) > 0
    for: 1h
    labels: {severity: info}
    annotations:
      summary: Pods wait while {{ $value | humanizePercentage }} of {{ $labels.model }} memory is stranded.
      description: Shares whose sizes divide a card evenly leave less over.
  - alert: GPUAllotNodeClosed
    expr: gpuallot_node_open == 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Node {{ $labels.node }} takes no new GPU pods.
      description: Its agent is away, or has closed it. `gpuallot doctor` names the cause.
  - alert: GPUAllotGangRunsInPart
    expr: gpuallot_gangs{state="partial"} > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Gangs hold cards with fewer members than they need.
      description: '`gpuallot doctor` names them.'
  - alert: GPUAllotQueueInvalid
    expr: gpuallot_queue_valid == 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: Queue {{ $labels.queue }} is not valid, for the reason {{ $labels.reason }}.
      description: '`kubectl describe gpuqueue {{ $labels.queue }}` gives the cause.'
  - alert: GPUAllotQueueUnderQuota
    # Where nobody borrows there is nothing to reclaim, and GPUAllotPodsWaiting tells of the wait.
    expr: |
      gpuallot_queue_quota_cards - gpuallot_queue_granted_cards >= 1
      and gpuallot_queue_waiting_pods > 0
      and on () sum(gpuallot_queue_borrowed_cards) > 0
    for: 1h
    labels: {severity: info}
    annotations:
      summary: Pods of queue {{ $labels.queue }} wait while it is {{ $value }} cards under its quota.
      description: They may ask for more than that. `gpuallot explain` says why nothing is reclaimed.
- name: gpuallot-nodes
  rules:
  - alert: GPUAllotCardUnhealthy
    # Cordoning a card acknowledges this.
    expr: |
      (gpuallot_card_healthy == 0 unless on (uuid) gpuallot_card_cordoned == 1
        unless on (instance) gpuallot_agent_mode{mode="kept"})
        * on (uuid) group_left (node, gpu) topk by (uuid) (1, gpuallot_card_info)
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: Card {{ $labels.gpu }} of {{ $labels.node }} is unhealthy.
      description: '`gpuallot doctor` says whether it needs a reset, a reboot or service.'
  - alert: GPUAllotGuardAway
    expr: gpuallot_guard_connected == 0 unless on (instance) gpuallot_agent_mode{mode="kept"}
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The guard of {{ $labels.instance }} is not connected to NRI.
      description: Under NVIDIA's runtime, containers there may get cards with no grant.
  - alert: GPUAllotUseWithoutGrant
    expr: |
      sum by (namespace, pod, container) (gpuallot_container_ungranted_memory_bytes
        unless on (instance) gpuallot_agent_mode{mode="kept"}) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pod }} uses a card with no grant.'
      description: Give its container {{ $labels.container }} a GPU request, or end it.
  - alert: GPUAllotAllocationsRefused
    expr: |
      sum by (namespace, pod, container)
        (increase(gpuallot_container_refused_allocations_total[10m])) > 0
    for: 15m
    labels: {severity: info}
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pod }} keeps running out of its GPU memory.'
      description: Raise the limit of its container {{ $labels.container }}.
  - alert: GPUAllotUseNotRead
    expr: time() - gpuallot_use_read_timestamp_seconds > 300
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The agent at {{ $labels.instance }} has stopped reading its cards' use.
      description: Its figures are stale, and the driver may be hung. Run `nvidia-smi` there.
  - alert: GPUAllotPodIdle
    # The series is absent while readings are missing.
    expr: max by (namespace, pod) (gpuallot_pod_idle_seconds) > 2 * 3600
    for: 5m
    labels: {severity: info}
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pod }} has held cards with no work for {{ $value | humanizeDuration }}.'
      description: '`gpuallot top --idle-for 2h` lists such pods. The annotation gpuallot.io/idle-timeout lets waiting pods have their room.'
- name: gpuallot-usage
  # Each is a mean number of cards, so its sum over time is card-hours.
  rules:
  - record: namespace_model:gpuallot_granted_card_seconds:rate5m
    expr: sum by (namespace, model) (rate(gpuallot_granted_card_seconds_total[5m]))
  - record: namespace_model:gpuallot_busy_card_seconds:rate5m
    expr: sum by (namespace, model) (rate(gpuallot_busy_card_seconds_total[5m]))
  # Only control knows the queue of a pod that names none.
  - record: queue_model:gpuallot_granted_card_seconds:rate5m
    expr: sum by (queue, model) (rate(gpuallot_account_granted_card_seconds_total[5m]))
  - record: queue_model:gpuallot_busy_card_seconds:rate5m
    expr: sum by (queue, model) (rate(gpuallot_account_busy_card_seconds_total[5m]))
