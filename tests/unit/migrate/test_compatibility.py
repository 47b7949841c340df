"""Every row of the compatibility table is tried, and every name that the code reads has a row."""

import ast
import json
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pytest
from msgspec.structs import replace

from builders import GPU, container, pod, sidecar, typed_node, uuid
from gpuallot import dialects
from gpuallot.control.webhook.patches import demand_warnings
from gpuallot.dialects import BadDemandError, aliyun, hami, kai, records
from gpuallot.dialects.gangs import spelling
from gpuallot.migrate.rows import ROWS
from gpuallot.migrate.table import Kind
from gpuallot.model.config import Config
from gpuallot.model.ledger import Ledger
from gpuallot.model.nvidia import PluginSettings, SettingError
from gpuallot.model.nvidia_settings import SETTINGS, VARIABLES, parse_settings
from gpuallot.model.pod import Pod
from gpuallot.placement.cards import choose_cards
from gpuallot.replay.dumps import read_dump
from peers import demand_of, env, node, plugin, report_of, stored

ROOT = Path(__file__).parents[3]
NAMED = [
    (manager, row, name) for manager, rows in ROWS.items() for row in rows for name in row.names
]
SHARE = {"nvidia.com/gpumem": 1000, "nvidia.com/gpucores": 30}
PLUGIN_NAMES = {name: s for s in SETTINGS for name in (s.key, *s.variables.split()) if name}
MIG = {"parent": uuid(9), "profile": "1g.5gb", "byProfile": True}
CARDS = (
    {"memoryMiB": 16000, "model": "NVIDIA A100"},
    {"memoryMiB": 16000, "model": "Tesla T4"},
    {"memoryMiB": 4864, "mig": MIG},
)


def rows(*kinds, unless=()):
    chosen = [(m, row, name) for m, row, name in NAMED if row.kind in kinds and name not in unless]
    ids = [f"{manager}-{name}" for manager, _, name in chosen]
    return pytest.mark.parametrize(("manager", "row", "name"), chosen, ids=ids)


def granted(limits=None, annotations=None, **spec):
    """Each card of the last container's grant on an empty node, as `index:MiB:compute`."""
    demand = demand_of(pod("p", limits, annotations=annotations, **spec))
    if demand is None:
        return None
    *_, parts = choose_cards(demand, Ledger(typed_node(*CARDS).spec)).grant.containers.values()
    return " ".join(f"{part.uuid[-1]}:{part.memory_mib}:{part.compute}" for part in parts)


def asked(annotations=None, limits=SHARE, **main):
    return demand_of(pod("p", limits, annotations=annotations, main=main))


def refused(annotations):
    with pytest.raises(BadDemandError):
        asked(annotations)
    return True


def of_main(pattern):
    return pattern.replace("*", "main")


def inert(key, value, limits=SHARE, beside=None):
    """It changes nothing, and the webhook says so."""
    annotations = {key: value, **(beside or {})}
    (warning,) = demand_warnings(pod("p", limits, annotations=annotations))
    return asked(annotations, limits) == asked(beside, limits) and key in warning


def variable(name, *arguments, **keywords):
    (main,) = stored(pod("p", *arguments, **keywords))["spec"]["containers"]
    return {entry["name"]: entry["value"] for entry in main["env"]}[name]


def opted_out(_):
    manifest = pod("p", {GPU: 1, **SHARE})
    manifest["metadata"]["labels"] = {"hami.io/webhook": "ignore"}
    spec = stored(manifest)["spec"]
    ticketed = "gpuallot.io/ticket" in spec["containers"][0]["resources"]["limits"]
    return (
        ticketed
        and "schedulerName" not in spec
        and demand_of(manifest) == asked(limits={GPU: 1, **SHARE})
    )


def card_policies(key):
    each = {
        word: asked({key: word}) for word in ("binpack,numa", "spread", "topology-aware", "mutex")
    }
    return [
        (d.card_policy, d.preferred, d.containers["main"].needs_idle_card) for d in each.values()
    ] == [
        ("pack", ("numa",), False),
        ("spread", (), False),
        (None, ("nvlink",), False),
        (None, (), True),
    ]


def replayed(key):
    registered = node("n", {}, annotations={key: f"{uuid(0)},10,16000,T4,true:"})
    with TemporaryDirectory() as folder:
        (file := Path(folder, "dump.json")).write_text(json.dumps([registered, pod("p", SHARE)]))
        (machine,) = read_dump([file], Config()).machines
    return [card.memory_mib for card in machine.spec.cards] == [16000]


def both(value):
    return [container("main", value), container("other", value)]


# By pattern, what has to hold of each name that a pod can spell.
CLAIMS = {
    GPU: lambda n: granted({n: 2}) == "0:16000:100 1:16000:100",
    "nvidia.com/[*].shared": lambda _: stored(p := pod("p", {f"{GPU}.shared": 1})) == p,
    "nvidia.com/mig-[*]": lambda _: granted({"nvidia.com/mig-1g.5gb": 1}) == "2:4864:100",
    "nvidia.com/gpumem": lambda n: granted({GPU: 2, n: "3k"}) == "0:3000:0 1:3000:0",
    "*-percentage": lambda n: granted({n: 25}) == "0:4000:0",
    "*/*gpu*cores": lambda n: granted({n: 30}) == "0:16000:30" and asked(limits={n: 30}).bursts,
    "nvidia.com/priority": lambda n: (
        granted({GPU: 1, n: 0}) == granted({GPU: 1, n: 1}) == "0:16000:100"
        and (granted(SHARE | {n: 0}), granted(SHARE | {n: 1})) == ("0:1000:30", "0:1000:0")
    ),
    "*/use-gputype": lambda n: granted({GPU: 1}, {n: "t4"}) == "1:16000:100",
    "*/nouse-gputype": lambda n: granted({GPU: 1}, {n: "A10"}) == "1:16000:100",
    "*[-/]use-gpuuuid": lambda n: granted({GPU: 1}, {n: uuid(1)}) == "1:16000:100",
    "*nouse-gpuuuid": lambda n: granted({GPU: 1}, {n: uuid(0)}) == "1:16000:100",
    "*/numa-bind": lambda n: asked({n: "true"}).required == ("numa",),
    "*/node-scheduler-policy": lambda n: (
        [asked({n: word}).policy for word in ("binpack", "spread")] == ["pack", "spread"]
        and asked({n: "spread", "gpuallot.io/policy": "fit"}).policy == "fit"
    ),
    "*/gpu-scheduler-policy": card_policies,
    "*/device-scoring-weights": lambda n: inert(n, "slot=1,core=1,memory=3"),
    "*/vgpu-mode": lambda n: (
        asked({n: "hami-core"}) == asked() and refused({n: "mig"}) and refused({n: "mps"})
    ),
    "hami.io/webhook": opted_out,
    "GPU_CORE_UTILIZATION_POLICY": lambda n: (
        [asked(**env(**{n: word})).bursts for word in ("FORCE", "disable")] == [{}, {"main": 100}]
    ),
    "CUDA_*": lambda n: asked(**env(**{n: "true"})) == asked(),
    "tencent.com/vcuda-*[ey]": lambda _: (
        granted({"tencent.com/vcuda-core": 60, "tencent.com/vcuda-memory": 25}) == "0:6400:60"
    ),
    "tencent.com/vcuda-core-limit": lambda n: (
        asked({n: "80"}, {"tencent.com/vcuda-core": 60, "tencent.com/vcuda-memory": 1}).bursts
        == {"main": 80}
    ),
    "volcano.sh/*gpu-number": lambda n: granted({n: 2}) == "0:16000:100 1:16000:100",
    "volcano.sh/*gpu-memory": lambda n: granted({n: 3000}) == "0:3000:0",
    "*/vgpu-podgroup-policy": lambda n: inert(n, "spread"),
    "aliyun.com/gpu-mem": lambda n: (
        granted({n: 3}) == "0:3072:0" and granted(containers=both({n: 10})) == "1:10240:0"
    ),
    "aliyun.com/gpu-count": lambda n: granted({n: 1}) is None,
    "ALIYUN_*": lambda n: variable(n, {"aliyun.com/gpu-mem": 3}) == "3",
    "gpu-fraction": lambda n: granted(None, {n: "0.125"}, schedulerName="any") == "0:2000:0",
    "gpu-memory": lambda n: granted(None, {n: "2000"}) == "0:2000:0",
    "gpu-fraction-num-devices": lambda n: (
        granted(None, {n: "2", "gpu-memory": "9"}) == "0:9:0 1:9:0"
    ),
    "gpu-fraction-container-name": lambda n: (
        [
            *demand_of(
                pod("p", annotations={n: "other", "gpu-memory": "9"}, containers=both(None))
            ).containers
        ]
        == ["other"]
    ),
    "*.gpu-memory.[rl]*t": lambda n: granted(None, {of_main(n): "3Gi"}) == "0:3072:0",
    "*.gpu-compute.[fm][ia]*d": lambda n: (
        granted(None, keys := {of_main(n): "0.4", "gpu-memory": "9"}) == "0:9:40"
        and bool(asked(keys, None).bursts) == ("min-" in n)
    ),
    "*.portion.limit": lambda n: inert(of_main(n), "0.9", None, {"gpu-fraction": "0.5"}),
    "*.gpu-compute.mode": lambda n: inert(of_main(n), "sm-sharing", None, {"gpu-fraction": "0.5"}),
    "*/mig-profile-preference": lambda n: inert(n, "3g"),
    "*/limit-delivery": lambda n: inert(n, "env"),
    "RUNAI_*": lambda n: n in demand_warnings(pod("p", SHARE, main=env(**{n: "1"})))[0],
    "mps": lambda n: inert(n, "true"),
    "GPU_PORTION": lambda n: variable(n, annotations={"gpu-fraction": "0.5"}) == "1.00",
    "volcano.sh/node-vgpu-register": replayed,
    "counting": lambda _: (
        stored(pod("p", {GPU: 2, **SHARE}))["spec"]["containers"][0]["resources"]["limits"][
            "gpuallot.io/cards"
        ]
        == 2
    ),
    "sidecars": lambda _: (
        granted({hami.MEMORY: 9000}, initContainers=[sidecar("s", {hami.MEMORY: 9000})])
        == "1:9000:0"
    ),
    "gangs": lambda _: (
        stored(pod("p", {GPU: 1}, schedulerName="gang"), schedulerNames=["gang"])["spec"][
            "schedulerName"
        ]
        == "gpuallot"
        and "peers.schedulerNames" in demand_warnings(pod("p", SHARE, schedulerName="gang"))[0]
    ),
}
# Claims about a running node, and the tests that hold them.
ELSEWHERE = {
    "NVIDIA_VISIBLE_DEVICES": "test_the_webhook_rule_guards_without_nri_and_never_blocks",
    "nvidia.com/device-plugin.config": "test_a_label_picks_an_entry_of_a_mounted_config_map",
    **dict.fromkeys(
        (f"nvidia.com/{family}.*" for family in ("gpu", "cuda", "mig", "mps", "gfd")),
        "test_the_most_numerous_model_names_the_node",
    ),
    **dict.fromkeys(
        ("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS"), "test_nvidias_variables"
    ),
    "health": "test_an_xid_closes_its_card_until_a_reset_unless_only_the_program_failed",
    "restarts": "test_a_container_restarts_with_its_cards_while_the_agent_is_down",
    "driver files": "test_under_the_driver_containers_root",
    **dict.fromkeys(
        (f"limits.{hami.MEMORY}", f"limits.{hami.CORES}"),
        "test_quota_counts_granted_amounts_times_cards",
    ),
    **dict.fromkeys(
        (*spelling.VOLCANO_GROUPS, spelling.VOLCANO_TASK, spelling.VOLCANO_INDEX),
        "test_each_dialect_makes_one_gang_of_all_its_pods_in_their_order",
    ),
    **dict.fromkeys(
        (spelling.KAI_MINIMUM, spelling.VOLCANO_MINIMUM), "test_a_job_states_its_minimum"
    ),
    **dict.fromkeys(
        (spelling.KAI_GROUP, spelling.KAI_SUBGROUP), "test_kais_tree_of_subgroups_is_flattened"
    ),
    **dict.fromkeys(
        (spelling.KAI_REQUIRED, spelling.KAI_PREFERRED),
        "test_a_domain_is_the_gangs_or_that_of_the_role_that_asks",
    ),
    spelling.KAI_SEGMENT: "test_what_is_asked_in_vain_gets_one_warning",
    **dict.fromkeys(
        (*spelling.QUEUE_LABELS, *spelling.QUEUE_ANNOTATIONS),
        "test_queues_and_ends_are_read_in_each_dialect_and_inherited_from_a_job",
    ),
    "queues": "test_queues_are_converted_even_where_no_other_manager_is_found",
    "hami.io/device-cordon": "test_hamis_cordon_closes_a_card",
    "hami.io/node-nvidia-register": "test_each_node_is_put_down_to_its_manager",
}
SAMPLES = {
    "policy": ("spread", "spread"),
    "peers.hami.gpuCorePolicy": ("force", "force"),
    "peers.hami.gpuSchedulerPolicy": ("numa", "numa"),
    "peers.aliyun.memoryUnit": ("MiB", "MiB"),
    "peers.schedulerNames": ("theirs", ("theirs",)),
    "guard.visibility": (True, "none"),
    "metrics.also": (True, ("hami-legacy",)),
    "metrics.oldLabels": ("true", True),
}
PLUGIN_SAMPLES = {
    "MIG_STRATEGY": "mixed",
    "DEVICE_LIST_STRATEGY": "cdi-cri",
    "DEVICE_ID_STRATEGY": "index",
    "SHARED_DEVICES_ALLOCATION_POLICY": "packed",
    "CDI_ANNOTATION_PREFIX": "example.com/",
    "DEVICE_DISCOVERY_STRATEGY": "nvml",
    "IMEX_CHANNEL_IDS": "0",
}


def test_the_manuals_page_is_current():
    script = ROOT / "scripts/compatibility.py"
    page = (ROOT / "docs/reference/compatibility.md").read_text()
    assert subprocess.check_output([sys.executable, script], text=True) == page


def test_every_name_that_the_code_reads_has_a_row():
    foreign = re.compile(
        r"(limits\.)?(nvidia\.com|hami\.io|tencent\.com|volcano\.sh|aliyun\.com|run\.ai)/[\w.-]*[\w-]"
        r"|(DP|DCGM_EXPORTER|ALIYUN_COM)_[A-Z_]*[A-Z]"
    )
    literals = {
        each.value
        for file in (ROOT / "src").rglob("*.py")
        for each in ast.walk(ast.parse(file.read_text()))
        if isinstance(each, ast.Constant) and foreign.fullmatch(str(each.value))
    }
    read = {
        *(*literals, *dialects.RESOURCES, *dialects.DEMAND_ANNOTATIONS, *VARIABLES),
        *(*aliyun.VARIABLES, *kai.VARIABLES, kai.MPS, records.KAI_GROUP),
        *(hami.CORE_POLICY, hami.DISABLE_CONTROL),
    }
    patterns = ["gpuallot.io/*", *(name for _, _, name in NAMED)]
    assert len(literals) > 30
    assert {name for name in read if not any(fnmatchcase(name, p) for p in patterns)} == set()


def test_a_difference_says_how_or_why():
    assert [name for _, row, name in NAMED if row.verdict != "same" and not row.text] == []


def test_the_tests_that_rows_rely_on_exist():
    sources = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert [test for test in ELSEWHERE.values() if f"def {test}(" not in sources] == []


@rows(*(set(Kind) - {Kind.SETTING, Kind.RECORD}), unless=(*ELSEWHERE, "unknown keys"))
def test_what_a_pod_can_spell(manager, row, name):
    (claim,) = (claim for pattern, claim in CLAIMS.items() if fnmatchcase(name, pattern))
    assert claim(name)


@rows(Kind.RECORD)
def test_a_record_is_read_unless_it_is_unsupported(manager, row, name):
    text = f"{uuid(0)},NVIDIA,1,0:;" if re.search("devices|ids", name) else "0"
    manifest = pod("p", annotations={name.replace("*", "0"): text})
    others = []
    if name == records.HAMI_MIG:
        allocations = {name: '[{"migUUID": "MIG-0"}]', records.HAMI_DEVICES: "GPU-1,NVIDIA,1,0:;"}
        manifest = pod("p", annotations=allocations)
    if manager == "KAI":
        manifest, reservation = pod("p"), pod("r", annotations={records.KAI_RESERVED: uuid(0)})
        manifest["metadata"]["labels"] = reservation["metadata"]["labels"] = {
            records.KAI_GROUP: "g"
        }
        others = [msgspec.convert(reservation, Pod)]
    record = records.read_record(msgspec.convert(manifest, Pod), ["main"], others)
    if row.verdict == "unsupported":
        assert record is None
    else:
        (card,) = record.containers["main"]
        assert (record.manager, str(card.uuid or card.minor or card.index or 0)[-1]) == (
            manager,
            "0",
        )


@pytest.mark.parametrize("name", PLUGIN_NAMES)
def test_a_setting_of_nvidias_plugin(name):
    (row,) = (row for manager, row, each in NAMED if (manager, each) == ("NVIDIA", name))
    setting = PLUGIN_NAMES[name]
    value = PLUGIN_SAMPLES.get(setting.variables, "true" if setting.kind is bool else "/sample")
    typed = {"true": True, "0": [0]}.get(value, "v1" if name == "version" else value)
    typed = [{"pattern": "*", "name": "gpu"}] if setting.kind is list else typed
    nested = reduce(lambda inner, key: {key: inner}, reversed(name.split(".")), typed)
    given = (nested, {}) if name == setting.key else (None, {name: value})
    if row.verdict == "unsupported":
        with pytest.raises(SettingError, match=name):
            parse_settings(*given)
        return
    settings = parse_settings(*given)
    # How MIG layouts differ depends on the cards, and the tests of MIG hold it.
    differs = bool(settings.notes) or setting.field == "mig_strategy"
    if "Discovery" in str(setting.key):
        with pytest.raises(SettingError, match="tegra"):
            parse_settings(None, {setting.variables: "tegra"})
        differs = True
    assert differs == (row.verdict == "different")
    assert (replace(settings, notes=()) != PluginSettings()) == bool(setting.field)


def test_replicas_and_unknown_keys():
    for strategy in ("timeSlicing", "mps"):
        entry = {"name": GPU, "replicas": 2}
        sharing = {"sharing": {strategy: {"resources": [entry], "renameByDefault": True}}}
        assert [(s.replicas, s.renamed) for s in parse_settings(sharing, {}).sharing] == [(2, True)]
        for key, value in (("rename", "other"), ("devices", [0])):
            file = {"sharing": {strategy: {"resources": [entry | {key: value}]}}}
            (note,) = (settings := parse_settings(file, {})).notes
            assert f".{key}: it has no effect" in note
            assert [(s.resource, s.renamed) for s in settings.sharing] == [(GPU, False)]
    with pytest.raises(SettingError, match="flag: unknown"):
        parse_settings({"flag": {}}, {})


TRIED_ABOVE = {*PLUGIN_NAMES, *VARIABLES, *(n for _, _, n in NAMED if n.startswith("sharing."))}


@rows(Kind.SETTING, unless=TRIED_ABOVE)
def test_migrate_carries_a_setting_over_or_says_why_not(tmp_path, manager, row, name):
    value, expected = SAMPLES.get(row.key, (7, 7))
    if row.key == "peers.resourceNames":
        value, expected = "example.com/x", {"example.com/x": row.usual}
    entry = {"name": "n"}
    if manager == "NVIDIA":
        objects = plugin(manager, **env(**{name: str(value)}))
    elif name.startswith("--"):
        objects = plugin(manager, args=[f"{name}={str(value).lower() if value is True else value}"])
    elif name == "nodeconfig":
        objects = plugin(manager, {"f": {"nodeconfig": [entry | {"devicesplitcount": value}]}})
    elif name.islower() or "MigGeo" in name or name.startswith("mig"):
        # MIG geometries matter only to a node in that mode.
        key = name if name.islower() else "operatingmode"
        objects = plugin(manager, {"f": {"nodeconfig": [entry | {key: value}]}})
    else:
        objects = plugin(manager, {"f": {"nvidia": {name: value}}})
    report = report_of(tmp_path, node("n", {}), *objects)
    told = [change for change in report.differences if change.places]
    if row.key:
        assert reduce(dict.get, row.key.split("."), report.config) == expected
    elif row.verdict == "same":
        assert any(f"{name}={value}" in step.text for step in report.forward)
    alike = row.verdict == "same" or value in row.alike
    assert [change.verdict for change in told] == ([] if alike else [row.verdict])
    assert all(row.text in change.text for change in told)
