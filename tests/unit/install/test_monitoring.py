"""Control's series, and the alert rules under promtool."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from builders import GPU, GRANT, grant_text, pod, quota, share, typed_node
from gpuallot.control.metrics.collector import ControlMetrics, Decisions
from gpuallot.control.metrics.wait_reasons import Reasons
from gpuallot.model.config import MetricNames
from gpuallot.model.demand import Policy
from gpuallot.model.nvidia import KEPT as KEPT_NODE
from gpuallot.model.pod import Pod
from gpuallot.model.quota import ResourceQuota
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.waiting import Waiting
from harness import samples_of
from queueing import labelled_pod, typed_queue

ROOT = Path(__file__).parents[3]
FILES = ROOT / "src/gpuallot/install/monitoring"
MIB = 2**20
MODEL = 'A"\\\n100'
POD = 'namespace="n",pod="p",container="c"'
CARD = {'gpuallot_card_info{uuid="u",node="n",gpu="0"}': "1+0x99"}
UNHEALTHY = CARD | {'gpuallot_card_healthy{uuid="u"}': "0+0x99"}
STRANDED = {
    'gpuallot_stranded_memory_bytes{model="m"}': "30+0x99",
    'gpuallot_cluster_memory_bytes{model="m"}': "100+0x99",
}
LATENCY = 'gpuallot_decision_duration_seconds_bucket{{step="bind",le="{}"}}'.format
BINDS = 'gpuallot_bindings_total{{outcome="{}"}}'.format
WAIT = 'gpuallot_longest_wait_seconds{{reason="{}"}}'.format


def one(series, firing, quiet):
    return {series: firing}, {series: quiet}


# For each alert: series by the minute on which it fires, and a near miss on which it doesn't.
CASES = {
    "ControlDown": one("gpuallot_control_ready", "1 1 stale", "1+0x85 0 0 1 1 1"),
    "CertificateExpiring": one(
        "gpuallot_webhook_certificate_expiry_timestamp_seconds", "500000+0x99", "700000+0x99"
    ),
    "BindsFailing": (
        {BINDS("failed"): "0+2x99", BINDS("bound"): "0+8x99"},
        {BINDS("failed"): "0+1x99", BINDS("refused"): "0+20x99"},
    ),
    "DecisionsSlow": tuple(
        {LATENCY("1"): fast, LATENCY("10"): "0+100x99", LATENCY("+Inf"): "0+100x99"}
        for fast in ("0+90x99", "0+100x99")
    ),
    "PodsNotScheduled": ({WAIT("queued"): "0+60x99"}, {WAIT("memory"): "0+60x99"}),
    "PodsWaiting": ({WAIT("memory"): "0+60x99"}, {WAIT("quota"): "0+60x99"}),
    "CapacityStranded": tuple(
        STRANDED | {'gpuallot_waiting_pods{reason="memory"}': count}
        for count in ("1+0x99", "0+0x99")
    ),
    "NodeClosed": one('gpuallot_node_open{node="n"}', "0+0x99", "1+0x85 0+0x9"),
    "GangRunsInPart": one('gpuallot_gangs{state="partial"}', "1+0x99", "0+0x85 1+0x9"),
    "QueueInvalid": one('gpuallot_queue_valid{queue="q"}', "0+0x99", "1+0x70 0+0x29"),
    "QueueUnderQuota": tuple(
        {
            'gpuallot_queue_quota_cards{queue="q"}': "4+0x99",
            'gpuallot_queue_granted_cards{queue="q"}': granted,
            'gpuallot_queue_waiting_pods{queue="q"}': "1+0x99",
            'gpuallot_queue_borrowed_cards{queue="other"}': "2+0x99",
        }
        for granted in ("3+0x99", "3.5+0x99")
    ),
    "CardUnhealthy": (UNHEALTHY, UNHEALTHY | {'gpuallot_card_cordoned{uuid="u"}': "1+0x99"}),
    "GuardAway": one("gpuallot_guard_connected", "0+0x99", "1+0x87 0+0x9"),
    "UseWithoutGrant": one(
        f"gpuallot_container_ungranted_memory_bytes{{{POD}}}", "5+0x99", "5+0x80 stale"
    ),
    "AllocationsRefused": one(
        f"gpuallot_container_refused_allocations_total{{{POD}}}", "0+1x99", "0+0x82 1+0x19"
    ),
    "UseNotRead": one("gpuallot_use_read_timestamp_seconds", "60+0x99", "0+60x99"),
    "PodIdle": one('gpuallot_pod_idle_seconds{pod="p"}', "3600+60x99", "3600+60x80 stale"),
}
KEPT, KUBELET, SCHEDULER = (
    {f'gpuallot_agent_mode{{mode="{mode}"}}': "1+0x99"} for mode in ("kept", "kubelet", "scheduler")
)
ELSEWHERE = {'gpuallot_agent_mode{mode="kept",instance="other"}': "1+0x99"}
# The same trouble, beside agents that make it count and agents that don't.
READY, LEADS = {"gpuallot_control_ready": "1+0x99"}, {"gpuallot_control_leader": "1+0x99"}
BY_MODE = [
    (name, CASES[name][0] | counts, CASES[name][0] | spares)
    for name, counts, spares in (
        ("ControlDown", KUBELET | SCHEDULER, KUBELET | ELSEWHERE),
        ("ControlDown", READY | {"gpuallot_control_leader": "0+0x99"}, READY | LEADS),
        *((name, ELSEWHERE, KEPT) for name in ("CardUnhealthy", "GuardAway", "UseWithoutGrant")),
    )
]


@pytest.fixture(scope="module")
def promtool(unavailable):
    if not (program := shutil.which("promtool")):
        unavailable("this needs promtool")

    def run(*arguments, given=None):
        result = subprocess.run(
            [program, *arguments], input=given, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_every_alert_fires_on_its_trouble_and_not_on_a_near_miss(promtool, tmp_path):
    groups = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    names = [rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule]
    assert names == [f"GPUAllot{name}" for name in CASES]
    assert all(f"`{name}`" in (ROOT / "docs/monitoring.md").read_text() for name in names)
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="GPUAllot{name}",alertstate="firing"}})',
                    "eval_time": "90m",
                    "exp_samples": [{"labels": "{}", "value": 1}] * fires,
                }
            ],
        }
        for name, *pair in (*((name, *pair) for name, pair in CASES.items()), *BY_MODE)
        for fires, series in zip((True, False), pair, strict=True)
    ]
    suite = {"rule_files": [str(FILES / "alerts.yaml")], "tests": tests}
    (tmp_path / "tests.yaml").write_text(json.dumps(suite))
    promtool("check", "rules", "--lint-fatal", FILES / "alerts.yaml")
    promtool("test", "rules", tmp_path / "tests.yaml")


def recorded(promtool, tmp_path, file, series, expected):
    """Check the samples of each expression, ten minutes into these series."""
    test = {
        "interval": "1m",
        "input_series": [{"series": key, "values": values} for key, values in series.items()],
        "promql_expr_test": [
            {
                "expr": expression,
                "eval_time": "10m",
                "exp_samples": [{"labels": key, "value": value} for key, value in samples.items()],
            }
            for expression, samples in expected.items()
        ],
    }
    suite = {"rule_files": [str(FILES / file)], "tests": [test]}
    (tmp_path / "tests.yaml").write_text(json.dumps(suite))
    promtool("check", "rules", "--lint-fatal", FILES / file)
    promtool("test", "rules", tmp_path / "tests.yaml")


def test_the_recording_rules_give_mean_cards_over_all_nodes(promtool, tmp_path):
    series, expected = {}, {}
    for team, prefix in (("namespace", "gpuallot"), ("queue", "gpuallot_account")):
        for kind, step in (("granted", 30), ("busy", 15)):
            for node in "ab":
                labels = f'{team}="t",model="m",instance="{node}"'
                series[f"{prefix}_{kind}_card_seconds_total{{{labels}}}"] = f"0+{step}x20"
            name = f"{team}_model:gpuallot_{kind}_card_seconds:rate5m"
            expected[name] = {f'{name}{{{team}="t",model="m"}}': 2 * step / 60}
    recorded(promtool, tmp_path, "alerts.yaml", series, expected)
    assert all(f"`{name}`" in (ROOT / "docs/monitoring.md").read_text() for name in expected)


def test_opencost_gets_each_share_as_its_part_of_a_card(promtool, tmp_path):
    """HAMi's spelling of a share asks for a whole `nvidia.com/gpu` too."""
    where = 'node="n",namespace="ns",container="c",pod="{}"'.format
    requests = 'kube_pod_container_resource_requests{{resource="nvidia_com_gpu",{}}}'.format
    series = {
        f'gpuallot_container_granted_cards{{instance="i",{where("share")}}}': "0.25+0x20",
        f'gpuallot_container_granted_cards{{instance="i",{where("hami")}}}': "0.5+0x20",
        requests(where("hami")): "1+0x20",
        requests(where("not-ours")): "2+0x20",
    }
    cards = {"share": 0.25, "hami": 0.5, "not-ours": 2}
    query = "avg by (container, pod, namespace, node) (avg_over_time(container_gpu_allocation[5m]))"
    samples = {f"{{{where(pod)}}}": value for pod, value in cards.items()}
    recorded(promtool, tmp_path, "opencost.yaml", series, {query: samples})


def test_the_shipped_dashboard_is_what_its_script_makes():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/dashboard.py"], text=True)
    assert (FILES / "dashboard.json").read_text() == made


def control_text(cache, waiting, why, also=(), jobs=None):
    metrics = ControlMetrics(
        cache=cache,
        waiting=waiting,
        jobs=jobs or Jobs(cache),
        why=why,
        decisions=Decisions(),
        problem=lambda: None,
        certificate_expiry=lambda: 0,
        also=also,
        leads=lambda: True,
    )
    return asyncio.run(metrics.route().handler(None)).body.decode()


def scrape(*also):
    cache = Cache(Policy.FIT)
    waiting = Waiting(cache)
    cache.on_gpu_node(None, typed_node(*[{"memoryMiB": 10000, "model": MODEL}] * 2))
    cache.on_agent("node1", alive=True)
    cache.on_quota(None, msgspec.convert(quota({"limits.gpuallot.io/compute": 70}), ResourceQuota))
    held = {GRANT: grant_text(main=[(0, 7000, 60)])}
    for reason, manifest in (
        ("", pod("held", share(7000, 60), annotations=held, nodeName="node1")),
        ("Unschedulable", pod("large", share(20000))),
        ("Unschedulable", pod("larger", share(30000))),
        ("Unschedulable", pod("costly", {GPU: 1})),
        ("Unschedulable", pod("no-cpu", share(5000))),
        ("SchedulingGated", pod("gated", share(5000), schedulingGates=[{"name": "a.io/b"}])),
        ("", pod("new", share(5000))),
    ):
        manifest["metadata"] |= {"uid": str(manifest), "creationTimestamp": "2020-01-01T00:00:00Z"}
        manifest["spec"]["schedulerName"] = "gpuallot"
        manifest["status"] = {"conditions": [{"type": "PodScheduled", "reason": reason}]}
        for listener in (cache, waiting):
            listener.on_pod(None, msgspec.convert(manifest, Pod))
    why = Reasons(cache, waiting)
    asyncio.run(why.refresh())
    return control_text(cache, waiting, why, also)


def series(text, name, label):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {s.labels[label]: s.value for s in samples if s.name == name and s.value}


def test_controls_series(promtool):
    text = scrape()
    waiting = series(text, "gpuallot_waiting_pods", "reason")
    assert waiting == {"memory": 2, "quota": 1, "other": 1, "queued": 1}
    assert series(text, "gpuallot_cluster_cards", "state") == {"free": 1, "shared": 1}
    assert series(text, "gpuallot_stranded_memory_bytes", "model") == {MODEL: 3000 * MIB}
    assert series(text, "gpuallot_stranded_compute_cards", "model") == {MODEL: 0.4}
    assert "hami" not in text
    promtool("check", "metrics", given=text)


def test_the_series_of_queues_and_gangs(promtool):
    cache = Cache(Policy.FIT)
    jobs, waiting = Jobs(cache), Waiting(cache)
    cache.on_gpu_node(None, typed_node(10000))
    mine = typed_queue("mine", 0.5, limit=2, namespaces=["default"])
    cache.set_queues([mine, typed_queue("orphan", parent="gone")])
    held = {GRANT: grant_text(main=[(0, 7000, 60)])}
    for gang, size, grant in (("torn", "2", held), ("short", "2", {}), ("ready", "1", {})):
        manifest = labelled_pod(
            gang,
            share(7000, 60),
            {"gpuallot.io/gang": gang},
            annotations={"gpuallot.io/gang-size": size} | grant,
            nodeName="node1" if grant else "",
            schedulerName="gpuallot",
        )
        manifest["metadata"]["uid"] = gang
        for listener in (cache, jobs):
            listener.on_pod(None, msgspec.convert(manifest, Pod))
    text = control_text(cache, waiting, Reasons(cache, waiting), jobs=jobs)
    figures = {"quota_cards": 0.5, "limit_cards": 2, "borrowed_cards": 0.2, "waiting_pods": 2}
    for name, figure in figures.items():
        assert series(text, f"gpuallot_queue_{name}", "queue") == {"mine": figure}
    assert samples_of(text, "gpuallot_queue_valid", reason="MissingParent")[0][1] == 0
    assert series(text, "gpuallot_gangs", "state") == {"partial": 1, "incomplete": 1, "waiting": 1}
    promtool("check", "metrics", given=text)


def test_a_node_that_stays_with_its_old_manager_is_not_called_closed():
    cache = Cache(Policy.FIT)
    for name, why in (("kept", KEPT_NODE), ("shut", "its agent is stopping")):
        cache.on_gpu_node(None, typed_node(1000, name=name, closed=why))
    waiting = Waiting(cache)
    text = control_text(cache, waiting, Reasons(cache, waiting))
    assert samples_of(text, "gpuallot_node_open") == [({"node": "shut"}, 0)]


def test_hamis_names_keep_hamis_units():
    text = scrape(MetricNames.HAMI, MetricNames.HAMI_LEGACY)
    assert series(text, "hami_gpu_core_allocated_ratio", "device_index") == {"0": 60}
    assert series(text, "nodeGPUMemoryPercentage", "deviceidx") == {"0": 0.7}
    assert series(text, "vGPUMemoryAllocated", "podname") == {"held": 7000 * MIB}
    assert series(text, "hami_resource_quota_used", "quota_name") == {"nvidia.com/gpucores": 60}
