"""Print the Grafana dashboard that the package ships as install/monitoring/dashboard.json."""

import json

SOURCE = {"type": "prometheus", "uid": "${source}"}
MODEL = '{model=~"$model"}'
NAMESPACE = '{namespace=~"$namespace"}'
CARDS = 'topk by (uuid) (1, gpuallot_card_info{node=~"$node", model=~"$model"})'
# Enough to see the outliers among thousands of cards or pods.
MOST = 15


def on_cards(series):
    return f"({series} * on (uuid) group_left (node, gpu) {CARDS})"


def by_card(series):
    return {"{{node}} card {{gpu}}": f"topk({MOST}, {on_cards(series)})"}


def pods(name, *, rate=False):
    series = f"gpuallot_container_{name}{NAMESPACE}"
    series = f"rate({series}[$__rate_interval])" if rate else series
    return f"sum by (namespace, pod) ({on_cards(series)})"


def by_pod(expression):
    return {"{{namespace}}/{{pod}}": f"topk({MOST}, {expression})"}


def by_queue(expression):
    return {"{{queue}}": f"topk({MOST}, sum by (queue) ({expression}))"}


def by_namespace(expression):
    return {"{{namespace}}": f"topk({MOST}, {expression})"}


def card_seconds(kind, function, window, by="namespace"):
    """Only control knows each pod's queue. The agents count where there is no control too."""
    name = f"gpuallot_{'account_' if by == 'queue' else ''}{kind}_card_seconds_total"
    series = f'{name}{{namespace=~"$namespace", model=~"$model"}}'
    return f"sum by ({by}) ({function}({series}[{window}]))"


def cards_in(states):
    return {"": f'sum(gpuallot_cluster_cards{{model=~"$model", state=~"{states}"}})'}


def used(name):
    return f"sum(gpuallot_card_used_{name} and on (uuid) gpuallot_card_info{MODEL})"


def dcgm(field):
    return f'label_replace(max by (UUID) (DCGM_FI_DEV_{field}), "uuid", "$1", "UUID", "(.+)")'


# A pod that uses nothing may have no series of use.
IDLE = (
    f"({pods('granted_memory_bytes')} - {pods('used_memory_bytes')}) "
    f"or {pods('granted_memory_bytes')}"
)
GRANTED, BUSY = (card_seconds(kind, "rate", "5m") for kind in ("granted", "busy"))
IDLE_SECONDS = f"max by (namespace, pod) (gpuallot_pod_idle_seconds{NAMESPACE})"
UNUSED = "clamp_min(gpuallot_queue_quota_cards - gpuallot_queue_granted_cards, 0)"
RECLAIMED = "increase(gpuallot_reclaimed_pods_total[1h])"
LATENCY = "sum by (step, le) (rate(gpuallot_decision_duration_seconds_bucket[$__rate_interval]))"
STATS = {
    "Cards": cards_in(".+"),
    "Free cards": cards_in("free"),
    "Unhealthy cards": cards_in("unhealthy"),
    "Cordoned cards": cards_in("cordoned"),
    "Closed nodes": {"": "sum(1 - gpuallot_node_open)"},
    "Waiting pods": {"": "sum(gpuallot_waiting_pods)"},
}
# Each row's panels: title, unit, and an expression for each legend.
ROWS = {
    "Capacity": [
        (
            "Memory",
            "bytes",
            {
                "usable": f"sum(gpuallot_cluster_memory_bytes{MODEL})",
                "granted": f"sum(gpuallot_cluster_granted_memory_bytes{MODEL})",
                "used": used("memory_bytes"),
                "stranded": f"sum(gpuallot_stranded_memory_bytes{MODEL})",
            },
        ),
        (
            "Compute, in cards",
            "short",
            {
                "cards": cards_in(".+")[""],
                "reserved": f"sum(gpuallot_cluster_granted_compute_cards{MODEL})",
                "used": used("compute_ratio"),
                "stranded": f"sum(gpuallot_stranded_compute_cards{MODEL})",
            },
        ),
        ("Cards", "short", {"{{state}}": f"sum by (state) (gpuallot_cluster_cards{MODEL})"}),
    ],
    "Scheduling": [
        ("Waiting pods", "short", {"{{reason}}": "sum by (reason) (gpuallot_waiting_pods) > 0"}),
        ("Longest wait", "s", {"{{reason}}": "max by (reason) (gpuallot_longest_wait_seconds)"}),
        ("Decisions, 99th percentile", "s", {"{{step}}": f"histogram_quantile(0.99, {LATENCY})"}),
    ],
    f"Teams, the top {MOST}": [
        ("Granted, in cards", "short", by_queue("gpuallot_queue_granted_cards")),
        ("Borrowed, in cards", "short", by_queue("gpuallot_queue_borrowed_cards")),
        ("Quota not used, in cards", "short", by_queue(UNUSED)),
        ("Pods that wait", "short", by_queue("gpuallot_queue_waiting_pods")),
        ("Pods reclaimed in the last hour", "short", by_queue(RECLAIMED)),
        ("Gangs", "short", {"{{state}}": "sum by (state) (gpuallot_gangs)"}),
    ],
    f"Use by team, the top {MOST}": [
        ("Granted by namespace, in cards", "short", by_namespace(GRANTED)),
        ("Busy by namespace, in cards", "short", by_namespace(BUSY)),
        ("Granted and not busy, in cards", "short", by_namespace(f"{GRANTED} - {BUSY}")),
        (
            "Card-hours granted in the last day, by namespace",
            "short",
            by_namespace(f"{card_seconds('granted', 'increase', '1d')} / 3600"),
        ),
        ("Busy by queue, in cards", "short", by_queue(card_seconds("busy", "rate", "5m", "queue"))),
        ("Pods' idle time", "s", by_pod(IDLE_SECONDS)),
    ],
    f"Pods, the top {MOST}": [
        ("Memory used", "bytes", by_pod(pods("used_memory_bytes"))),
        ("Compute used, of one card", "percentunit", by_pod(pods("used_compute_ratio"))),
        ("Memory granted and not used", "bytes", by_pod(IDLE)),
        ("Time throttled", "percentunit", by_pod(pods("throttled_seconds_total", rate=True))),
        ("Allocations refused", "ops", by_pod(pods("refused_allocations_total", rate=True))),
        ("Memory used with no grant", "bytes", by_pod(pods("ungranted_memory_bytes"))),
    ],
    f"Cards, the top {MOST}": [
        ("Memory in use", "bytes", by_card("gpuallot_card_used_memory_bytes")),
        ("Compute in use", "percentunit", by_card("gpuallot_card_used_compute_ratio")),
        ("Temperature", "celsius", by_card(dcgm("GPU_TEMP"))),
        ("Power", "watt", by_card(dcgm("POWER_USAGE"))),
        (
            "Faults",
            "short",
            {"{{node}} card {{gpu}}: {{fault}}, {{recovery}}": on_cards("gpuallot_card_fault")},
        ),
        (
            "Xids in the last hour",
            "short",
            {
                # A counter that is born at 1 has no increase.
                "{{node}} card {{gpu}}: Xid {{xid}}": on_cards(
                    "((gpuallot_card_xids_total unless gpuallot_card_xids_total offset 1h) "
                    "or increase(gpuallot_card_xids_total[1h]) > 0)"
                )
            },
        ),
    ],
}


def panel(kind, title, place, unit="short", queries=None):
    made = {"type": kind, "title": title, "gridPos": dict(zip("xywh", place, strict=True))}
    if queries:
        made["datasource"] = SOURCE
        made["fieldConfig"] = {"defaults": {"unit": unit, "min": 0}, "overrides": []}
        made["targets"] = [
            {"refId": letter, "expr": expression, "legendFormat": legend}
            for letter, (legend, expression) in zip("ABCD", queries.items(), strict=False)
        ]
    return made


def panels():
    for index, (title, queries) in enumerate(STATS.items()):
        plain = {"options": {"colorMode": "none"}}
        yield panel("stat", title, (4 * index, 0, 4, 4), queries=queries) | plain
    top = 4
    for row, graphs in ROWS.items():
        yield panel("row", row, (0, top, 24, 1))
        for index, (title, unit, queries) in enumerate(graphs):
            place = 8 * (index % 3), top + 1 + 8 * (index // 3), 8, 8
            yield panel("timeseries", title, place, unit, queries)
        top = place[1] + 8


def variable(label, series):
    return {
        "name": label,
        "type": "query",
        "datasource": SOURCE,
        "query": f"label_values({series}, {label})",
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        # Else "All" is a pattern that lists a thousand nodes.
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }


variables = [
    {"name": "source", "type": "datasource", "query": "prometheus"},
    variable("model", "gpuallot_cluster_cards"),
    variable("node", "gpuallot_card_info"),
    variable("namespace", "gpuallot_container_granted_memory_bytes"),
]
dashboard = {
    "uid": "gpuallot",
    "title": "gpuallot",
    "tags": ["gpu"],
    "schemaVersion": 39,
    "graphTooltip": 1,
    "refresh": "1m",
    "time": {"from": "now-6h", "to": "now"},
    "templating": {"list": variables},
    "panels": [each | {"id": number} for number, each in enumerate(panels(), 1)],
}
print(json.dumps(dashboard, indent=1))
