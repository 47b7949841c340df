"""From readings to series: each card counts once, and what isn't known is left out."""

import json
import os
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from builders import typed_node, uuid
from gpuallot.agent.metrics.counters import MAX_BYTES, Counter, choose_counters, parse_counters
from gpuallot.agent.metrics.series import CardView
from gpuallot.agent.metrics.server import AgentMetrics, CardSeries
from gpuallot.files.text import InputError
from gpuallot.limiter.folders import USAGE, Counts, ShareFolders
from gpuallot.model.accounts import (
    HOST,
    UNSEEN,
    ContainerName,
    Entitlement,
    Sample,
    settle,
    ungranted_mib,
)
from gpuallot.model.config import MetricNames, MetricsConfig
from gpuallot.model.grant import GrantedCard
from gpuallot.model.ledger import Charge, Holding, Ledger
from gpuallot.model.report import has_moved
from gpuallot.model.use import Totals, Use
from gpuallot.sandbox.bare import simulated_driver, start_try, with_share
from harness import samples_of
from machines import instance

A, B, C = (ContainerName("team", name, "main") for name in "abc")
SHARE = Entitlement(GrantedCard(uuid(0), 4096, 30))
WHOLE = Entitlement(GrantedCard(uuid(0), 16384, 100, whole=True))
FIELDS = {
    "DCGM_FI_DEV_GPU_TEMP": 61,
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": 123456789012345,
    "DCGM_FI_DRIVER_VERSION": "580.65.06",
}
USED, UTIL = "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_GPU_UTIL"


def sample(uses, extra_mib=0, *, sampled=True):
    total = sum(uses.values(), Use(extra_mib))
    totals = Totals(total.memory_mib, 16384 - total.memory_mib, round(total.compute))
    return Sample(3, totals, uses, sampled)


def page(samples, claims, model="NVIDIA A100", **settings):
    config = MetricsConfig(**settings)
    (card,) = typed_node(
        {"memoryMiB": 16384, "model": model, "pciAddress": "0000:1a:00.0"}
    ).spec.cards
    view = CardView(card, 3, settle(samples, claims), FIELDS, (), {}, 0)
    return CardSeries(config, "node1", choose_counters(config)).page([view]).encode().decode()


def by_pod(text, name):
    return {labels.get("pod"): value for labels, value in samples_of(text, name)}


def test_a_whole_card_reads_as_dcgm_exporter_writes_it():
    text = page([sample({A: Use(900, 55)}, 100)], {A: WHOLE})
    name = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
    assert (
        f'# TYPE {name} counter\n{name}{{gpu="3",UUID="{uuid(0)}",pci_bus_id="00000000:1A:00.0",'
        'device="nvidia3",modelName="NVIDIA A100",Hostname="node1",'
        'DCGM_FI_DRIVER_VERSION="580.65.06",namespace="team",pod="a",container="main"} '
        "123456789012345\n"
    ) in text
    assert (by_pod(text, USED), by_pod(text, UTIL)) == ({"a": 1000}, {"a": 55})
    assert "POWER_USAGE" not in text


def test_a_shared_card_gives_each_pod_its_own_mean():
    first, second = (
        {A: Use(100, 20), B: Use(200, 20)},
        {A: Use(100, 0), B: Use(250, 20), C: Use(5, 80)},
    )
    text = page([sample(first), sample(second)], {A: SHARE, B: SHARE})
    assert by_pod(text, UTIL) == {"a": 10, "b": 20, "c": 40}
    assert by_pod(text, "gpuallot_card_used_compute_ratio") == {None: 0.7}
    assert by_pod(text, "gpuallot_container_ungranted_compute_ratio") == {"c": 0.4}
    assert by_pod(text, "DCGM_FI_DEV_GPU_TEMP") == {None: 61}


def test_what_cannot_be_put_down_to_a_pod_is_not_called_zero():
    unsampled = page([sample({A: Use(100, 70)}, sampled=False)], {A: SHARE})
    assert by_pod(unsampled, UTIL) == {None: 70}
    hidden = sample({UNSEEN: Use(9000, 50)})
    assert by_pod(page([hidden], {A: SHARE}), USED) == {None: 9000}
    assert (ungranted_mib(hidden, {A: SHARE}), ungranted_mib(hidden, {})) == (0, 9000)
    assert "used_memory" not in page([], {A: SHARE})


def test_a_reading_with_no_samples_is_no_part_of_a_mean():
    blind, idle = Sample(3, Totals(100, 0, 80), {A: Use(100)}, False), sample({A: Use(100)})
    assert by_pod(page([blind, sample({A: Use(100, 60)})], {A: SHARE}), UTIL) == {"a": 60}
    account = settle([blind, idle], {A: SHARE})
    assert (account.compute, account.tenants[0].compute) == (40, None)


@pytest.mark.parametrize(("card_mib", "series"), [(700, {None: 700}), (None, {})])
def test_memory_that_the_driver_puts_down_to_no_process_is_not_called_zero(card_mib, series):
    samples = [Sample(3, Totals(card_mib, card_mib, 0, by_process=False), {A: Use()})]
    text = page(samples, {A: SHARE, B: SHARE}, also=tuple(MetricNames))
    assert by_pod(text, USED) == series
    assert not re.search("container_used_memory|vgpu_memory_used|gpu_memory_total", text)
    report = settle(samples, {A: SHARE, B: SHARE}).summary(uuid(0))
    assert [use.memory_mib for use in report.containers] == [None, None]


@given(
    st.dictionaries(
        st.sampled_from([A, B, C, HOST, UNSEEN]),
        st.builds(Use, st.integers(0, 3000), st.integers(0, 20)),
    ),
    st.dictionaries(st.sampled_from([A, B]), st.sampled_from([SHARE, WHOLE, Entitlement(None)])),
    st.integers(0, 99),
    st.text(max_size=20),
)
def test_sums_count_the_card_once_and_no_series_repeats(uses, claims, extra_mib, model):
    one = sample(uses, extra_mib)
    text = page([one], claims, model, also=tuple(MetricNames))
    assert sum(by_pod(text, USED).values()) == one.totals.used_mib
    assert sum(by_pod(text, UTIL).values()) == one.totals.compute
    found = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert len({(s.name, *sorted(s.labels.items())) for s in found}) == len(found)
    assert {s.labels["modelName"] for s in found if s.name == USED} == {model}


def test_a_time_sliced_card_belongs_to_none_of_its_holders():
    text = page([sample({A: Use(900, 55), B: Use(100, 5)})], dict.fromkeys((A, B, C), WHOLE))
    assert by_pod(text, USED) == {"a": 900, "b": 100, "c": 0}
    assert by_pod(text, UTIL) == {"a": 55, "b": 5, "c": 0}
    assert by_pod(text, "DCGM_FI_DEV_GPU_TEMP") == {None: 61}


def metrics_of(ledger, kept=bool):
    return AgentMetrics(
        ledger=lambda: ledger, guard_connected=bool, unguarded=int, more=bytes, kept=kept
    )


def test_a_card_is_granted_once_over_unless_it_is_overcommitted():
    node = typed_node(16384, {"memoryMiB": 16384, "memoryScaling": 2, "computeScaling": 1.5}).spec
    charges = {uuid(0): Charge.of(WHOLE.part), uuid(1): Charge(10000, 50, 1)}
    metrics = metrics_of(Ledger.of(node, [Holding(charges)] * 3))
    for name, values in (
        ("granted_memory_bytes", [16384 << 20, 30000 << 20]),
        ("bookable_memory_bytes", [16384 << 20, 32768 << 20]),
        ("granted_compute_ratio", [1, 1.5]),
        ("bookable_compute_ratio", [1, 1.5]),
    ):
        found = samples_of(metrics.render().decode(), f"gpuallot_card_{name}")
        assert [value for _, value in found] == values


def test_the_agent_says_who_decides():
    ledger = Ledger(typed_node(16384, decider="kubelet").spec)
    for kept, mode in ((lambda: False, "kubelet"), (lambda: True, "kept")):
        text = metrics_of(ledger, kept).render().decode()
        assert samples_of(text, "gpuallot_agent_mode") == [({"mode": mode}, 1)]


def test_compute_instances_of_one_gpu_instance_have_series_of_their_own():
    halves = [instance(0, n, "1c.2g.20gb", gpuInstance=5, computeInstance=n) for n in (0, 1)]
    node, config = typed_node(*halves).spec, MetricsConfig(also=tuple(MetricNames))
    gpu = CardView(node.gpus()[0], 0, settle([], {}), FIELDS, (), {95: 1}, 95)
    account = settle([sample({A: Use(100)}, sampled=False)], {A: WHOLE})
    views = [CardView(card, 0, account, {}, (), {}, 0, gpu) for card in node.cards]
    text = CardSeries(config, "node1", choose_counters(config)).page(views).encode().decode()
    own = {"UUID": uuid(0), "modelName": "NVIDIA A100", "GPU_I_PROFILE": "2g.20gb", "GPU_I_ID": "5"}
    assert [labels["GPU_CI_ID"] for labels, _ in samples_of(text, USED, **own)] == ["0", "1"]
    for name in ("DCGM_FI_DEV_GPU_TEMP", "gpuallot_card_xids_total"):
        ((labels, _),) = samples_of(text, name)
        assert not {"GPU_I_ID", "pod"} & labels.keys()
    assert samples_of(text, "container_gpu_memory_total", gpu_memory="total")[0][1] == 200


def test_other_spellings():
    also = tuple(MetricNames)
    text = page(
        [sample({A: Use(100, 20)})], {A: SHARE}, host_label="both", old_labels=True, also=also
    )
    assert samples_of(text, USED, hostname="node1", Hostname="node1", uuid=uuid(0), pod_name="a")
    for name, labels, value in (
        ("hami_vgpu_memory_limit_bytes", {"pod": "a", "vdevice_index": "0"}, 4096 << 20),
        ("Device_utilization_desc_of_container", {"podname": "a"}, 20),
        ("container_gpu_memory_total", {"pod_name": "a", "gpu_memory": "gpu3"}, 100),
        ("container_request_gpu_utilization", {"req_of_gpu": "total"}, 0.3),
    ):
        assert [found for _, found in samples_of(text, name, **labels)] == [value]


def test_a_report_is_worth_writing_only_when_use_has_moved():
    def cards(**uses):
        named = {ContainerName("team", pod, "main"): use for pod, use in uses.items()}
        return (settle([sample(named)], {}).summary(uuid(0)),)

    before = cards(a=Use(1000, 50))
    assert not has_moved(before, cards(a=Use(1100, 53)))
    for after in (cards(a=Use(1200, 50)), cards(a=Use(1000, 44)), cards(b=Use(1000, 50)), cards()):
        assert has_moved(before, after)


@pytest.mark.parametrize("separator", [", ", ";", "\t", '","'])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_counters_as_people_save_them(tmp_path, caplog, separator, encoding):
    rows = [("# Clocks", "", ""), ("DCGM_FI_DEV_SM_CLOCK", "gauge", "In MHz, roughly.")]
    rows += [("", "", ""), ("DCGM_EXP_P2P_STATUS", "gauge", "Not ours.")]
    ends = '"' * ('"' in separator)
    text = "".join(f"{ends}{separator.join(row)}{ends}\r\n" for row in rows)
    (file := tmp_path / "counters.csv").write_bytes(text.encode(encoding))
    found = choose_counters(MetricsConfig(str(file)))
    assert found == [Counter("DCGM_FI_DEV_SM_CLOCK", "gauge", "In MHz, roughly.")]
    assert "DCGM_EXP_P2P_STATUS" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it lists no field"),
        ("\nDCGM_FI_DEV_SM_CLOCK", "line 2: expected"),
        ("DCGM_FI_DEV_SM_CLOCK, guage, x", 'line 1: the type "guage"'),
        ("DCGM_X, gauge\nDCGM_X, counter", "line 2: DCGM_X is already a gauge"),
        ("#" * (MAX_BYTES + 1), "larger than the limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_bad_counters_name_the_place(tmp_path, text, words):
    (file := tmp_path / "counters.csv").write_text(text)
    with pytest.raises(InputError, match=f"counters.csv: .*{words}"):
        choose_counters(MetricsConfig(str(file)))


@given(st.lists(st.sampled_from(["DCGM_FI_X", "gauge", "label", *',;\t\n"# \\é'])).map("".join))
def test_any_counters_file_is_read_or_refused(text):
    try:
        found = parse_counters(text, "file")
    except InputError:
        return
    assert all(counter.name.isidentifier() and "\n" not in counter.help for counter in found)


def test_the_limiters_counters_are_read_and_a_tenant_cannot_spoil_that(tmp_path):
    granted = [GrantedCard(uuid(0), 1000, 10)]
    with simulated_driver(typed_node(16384).spec, tmp_path / "driver") as env:
        steps = "take plain 5000 take plain 6000 busy 0 0.5 5000000 0"
        start_try(with_share(env, tmp_path, granted), steps).communicate()
    folders = ShareFolders(tmp_path)
    (pod_uid,) = folders.pod_uids()
    counts = folders.counters(pod_uid, {"main": granted})["main", uuid(0)]
    assert (counts.refusals, counts.throttled_seconds > 0) == (2, True)
    (usage,) = tmp_path.glob(f"shares/*/*/{USAGE}")
    os.truncate(usage, 10)
    assert folders.counters(pod_uid, {"main": granted}) == {}
    os.truncate(usage, 2**40)
    assert folders.counters(pod_uid, {"main": granted}) == {("main", uuid(0)): Counts()}


def test_json_logs_have_fields_and_one_line_each():
    code = (
        "import logging; from gpuallot.daemon import start_logging; start_logging('json')\n"
        "log = logging.getLogger('gpuallot.x')\n"
        "log.info('%s at 5%% pod=%s count=%d level=%s: %r', 'Seen', 'a\\nb', 3, 'x', OSError())\n"
        "log.warning('100% plain')"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr
    first, second = map(json.loads, output.splitlines())
    assert first.pop("time").endswith("+00:00")
    assert first == {
        "level": "INFO",
        "logger": "gpuallot.x",
        "message": "Seen at 5%",
        "pod": "a\nb",
        "count": 3,
        "level_": "x",
        "detail": "OSError()",
    }
    assert second["message"] == "100% plain"
