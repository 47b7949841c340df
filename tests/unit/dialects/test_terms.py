"""Other managers' dialects at their edges, the operator's settings, and whose pod it is."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import GPU, GRANT, TICKET, container, grant_text, pod, typed_pod
from gpuallot.control.webhook.patches import demand_warnings, guard_env, route_demand, route_plain
from gpuallot.dialects import DEMAND_ANNOTATIONS, RESOURCES, BadDemandError, ranger, read_demand
from gpuallot.dialects.terms import adopted_terms, with_default_share, with_hard_caps, with_terms
from gpuallot.model.config import Config, GuardConfig
from gpuallot.model.peers import DefaultShare
from gpuallot.model.pod import Pod
from peers import demand_of, env, patched, peers_config, stored

MEM, PERCENT, CORES = (f"nvidia.com/{n}" for n in ("gpumem", "gpumem-percentage", "gpucores"))
VOLCANO, ALIYUN, MIG = "volcano.sh/vgpu-", "aliyun.com/gpu-mem", "nvidia.com/mig-1g.5gb"
TERMS = "gpuallot.io/terms"
DEFAULTS = {"hami": {"defaultMemory": 2000, "defaultCores": 20, "defaultGPUNum": 2}}
KEEP = {"keepNodes": {"old": "yes"}}


@pytest.mark.parametrize(
    ("limits", "settings", "meaning"),
    [
        ({MEM: 3}, {"hami": {"memoryFactor": 1024}}, "3072 MiB on 1 card"),
        ({MEM: 500}, DEFAULTS, "500 MiB and 20% compute on each of 2 cards"),
        ({GPU: 1, CORES: 50}, DEFAULTS, "2000 MiB and 50% compute on 1 card"),
        ({GPU: 1, CORES: 0}, DEFAULTS, "2000 MiB on 1 card"),
        ({GPU: 1, PERCENT: 100}, DEFAULTS, "1 whole card"),
        ({GPU: 1}, DEFAULTS, "2000 MiB and 20% compute on 1 card"),
        ({GPU: 1}, {"hami": {"defaultMemory": 2000}}, "2000 MiB and 100% compute on 1 card"),
        ({GPU: 1}, {"hami": {"defaultCores": 20, "memoryFactor": 2}}, "1 whole card"),
        ({"gpuallot.io/cards": 1}, DEFAULTS, "1 whole card"),
        ({f"{VOLCANO}memory": 30}, {"volcano": {"memoryFactor": 10}}, "300 MiB on 1 card"),
        ({f"{VOLCANO}memory": 30, f"{VOLCANO}memory-percentage": 50}, {}, "50% memory on 1 card"),
        ({f"{VOLCANO}memory": 30, GPU: 0}, {}, "30 MiB on 1 card"),
        ({f"{VOLCANO}memory": 30, f"{VOLCANO}number": 0}, {}, None),
        ({ALIYUN: 16276}, {"aliyun": {"memoryUnit": "MiB"}}, "16276 MiB on 1 card"),
        ({ALIYUN: 1, GPU: 0}, {}, "1024 MiB on 1 card"),
        ({MIG: 2, GPU: 0, "nvidia.com/mig-2g.10gb": 0}, DEFAULTS, "2 whole cards"),
    ],
)
def test_what_limits_mean_under_settings(limits, settings, meaning):
    demand = demand_of(pod("p", limits), **settings)
    assert (demand and str(demand.containers["main"])) == meaning


@pytest.mark.parametrize(
    ("limits", "annotations", "words"),
    [
        ({ALIYUN: 16276}, {}, "16276 GiB is more than any card has.*memoryUnit to MiB"),
        ({ALIYUN: "4Gi"}, {}, "takes no suffix; for 4294967296 bytes write 4"),
        ({ALIYUN: 1, MEM: 1}, {}, "another dialect"),
        ({f"{VOLCANO}cores": 101}, {}, "not a percentage"),
        ({f"{VOLCANO}number": 2, GPU: 1}, {}, "2 contradicts nvidia.com/gpu: 1"),
        ({"volcano.sh/gpu-memory": 1, f"{VOLCANO}cores": 1}, {}, "can't be combined"),
        ({MIG: 1, GPU: 1}, {}, "which is taken whole"),
        ({MIG: 1, "nvidia.com/mig-2g.10gb": 1}, {}, "one profile"),
        ({GPU: 1}, {"gpu-fraction": "0.5"}, "can't be combined with the annotation gpu-fraction"),
        ({}, {"gpu-fraction": "0.5", "gpu-memory": "1"}, "write one of them"),
        ({}, {"gpu-memory": "4Gi"}, "MiB with no suffix"),
        ({GPU: 1}, {"gpu-memory": "4096"}, "can't be combined with the annotation gpu-memory"),
        ({}, {"gpu-fraction-num-devices": "2"}, "needs gpu-fraction, gpu-memory or"),
        ({}, {"gpu-memory": "1", "gpu-fraction-container-name": "x"}, 'no container "x"'),
        *(({}, {"gpu-fraction": bad}, "between 0 and 1") for bad in ("1", "0", "NaN", "1/2", "")),
    ],
)
def test_refusals(limits, annotations, words):
    with pytest.raises(BadDemandError, match=words):
        route_demand(pod("p", limits, annotations=annotations, schedulerName="kai-scheduler"))


@pytest.mark.parametrize(
    ("text", "limits"),
    [
        *((text, None) for text in ("16GB", "", "0", "17179869184", "4096\n")),
        *(("16384", limits) for limits in ({GPU: 1}, {MEM: 100}, {f"{GPU}.shared": 1})),
    ],
)
def test_gpu_memory_may_mean_something_else(text, limits):
    annotations = {"gpu-memory": text}
    for containers in ([container("main", limits)], [container("log"), container("main", limits)]):
        noted = pod("p", containers=containers, annotations=annotations)
        assert route_demand(noted) == route_demand(pod("p", containers=containers))
        assert len(demand_warnings(noted, offered=bool)) == (text != "0")


@pytest.mark.parametrize("annotations", [{"gpu-memory": "4096"}, {"gpu-fraction": "0.5"}])
def test_a_pod_that_nobody_gave_a_fraction_has_none(annotations):
    def has_one(manifest, **labels):
        manifest["metadata"]["labels"], manifest["status"] = labels, {"phase": "Running"}
        return bool(read_demand(msgspec.convert(manifest, Pod)))

    assert not has_one(pod("earlier", annotations=annotations))
    assert has_one(stored(pod("ours", annotations=annotations)))
    assert has_one(pod("kais", annotations=annotations, schedulerName="kai-scheduler"))
    assert has_one(pod("renamed", annotations=annotations), **{"runai-gpu-group": "g"})


def test_a_pod_that_runs_already_is_not_refused_for_what_is_new_to_us():
    annotations = {"gpu-memory": "16GB", "nvidia.com/vgpu-mode": "mig", GRANT: grant_text()}
    assert read_demand(typed_pod("p", {GPU: 1}, annotations=annotations)).containers["main"].whole
    with pytest.raises(BadDemandError):
        route_demand(pod("copy", {GPU: 1}, annotations=annotations))


def test_terms_are_the_operators_alone_and_only_written_where_they_matter():
    copied = stored(pod("p", {MEM: 3}, annotations={"mine": "x"}), hami={"memoryFactor": 10})
    assert read_demand(msgspec.convert(copied, Pod)).containers["main"].memory_mib == 30
    assert stored(copied)["metadata"]["annotations"] == {"mine": "x"}
    assert "annotations" not in stored(pod("p", {ALIYUN: 1}), **DEFAULTS)["metadata"]
    with pytest.raises(BadDemandError, match="later release"):
        read_demand(typed_pod("p", {MEM: 3}, annotations={TERMS: '{"version": 4}'}))


def test_terms_that_a_reader_of_version_1_would_misread_have_version_2():
    def version(given):
        read_demand(given)
        return json.loads(given.metadata.annotations[TERMS])["version"]

    scaled = with_terms(typed_pod("p", {MEM: 3}), peers_config(hami={"memoryFactor": 10}))
    assert version(scaled) == version(with_hard_caps(scaled, ["main"])) == 1
    renaming = peers_config(resourceNames={"example.com/gpu": GPU})
    renamed = typed_pod("p", {"example.com/gpu": 1})
    assert version(with_terms(renamed, renaming)) == version(adopted_terms(renamed, renaming)) == 2
    shared = with_default_share(scaled, DefaultShare(compute=20))
    assert version(shared) == version(with_hard_caps(shared, ["main"])) == 2
    record = "LimitRanger plugin set: gpuallot.io/memory limit for container main"
    ranged = typed_pod(
        "p", {GPU: 1, "gpuallot.io/memory": "1Gi"}, annotations={ranger.RECORD: record}
    )
    assert version(with_terms(ranged, peers_config())) == 2


def test_an_adopted_pod_gets_the_units_and_none_of_the_defaults():
    peers = peers_config(aliyun={"memoryUnit": "MiB"}, **DEFAULTS)
    for limits, meaning in (({ALIYUN: 8000}, "8000 MiB on 1 card"), ({GPU: 1}, "1 whole card")):
        for forged in ({}, {TERMS: "x"}, {TERMS: '{"version": 1, "defaultCards": 9}'}):
            demand = read_demand(adopted_terms(typed_pod("p", limits, annotations=forged), peers))
            assert str(demand.containers["main"]) == meaning


def test_hamis_default_policies_give_way_to_the_pods_own():
    settings = {"hami": {"gpuSchedulerPolicy": "spread", "gpuCorePolicy": "force"}}
    for annotations, card_policy, bursts in (
        ({}, "spread", {}),
        ({"hami.io/gpu-scheduler-policy": "binpack"}, "pack", {}),
        ({"gpuallot.io/policy": "fit", "gpuallot.io/burst": "true"}, None, {"main": 100}),
    ):
        demand = demand_of(pod("p", {CORES: 30}, annotations=annotations), **settings)
        assert (demand.card_policy, demand.bursts) == (card_policy, bursts)


def test_what_has_no_effect_is_warned_of():
    variables = env(CUDA_DISABLE_CONTROL="true", GPU_CORE_UTILIZATION_POLICY="disable")
    typo = {"hami.io/gpu-scheduler-policy": "binpak"}
    said = demand_warnings(pod("p", {CORES: 30}, annotations=typo, main=variables))
    assert [
        word in each for word, each in zip(("binpak", "CUDA", "GPU_CORE"), said, strict=True)
    ] == [True] * 3
    assert "remove the label" in demand_warnings(pod("p", {MEM: 1}), opted_out=True)[0]
    assert demand_warnings(pod("p", {GPU: 1}, main=variables, schedulerName="other")) == []


def affinity(*values):
    terms = [{"matchExpressions": [{"key": "old", "operator": "In", "values": v}]} for v in values]
    return {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}
        }
    }


@pytest.mark.parametrize(
    ("spec", "stays"),
    [
        ({"nodeSelector": {"old": "yes", "zone": "a"}}, True),
        ({"affinity": affinity(["yes"])}, True),
        ({"nodeName": "kept"}, True),
        ({"schedulerName": "hami-scheduler"}, True),
        ({"nodeSelector": {"old": "no"}}, False),
        ({"affinity": affinity(["yes", "no"])}, False),
        ({"affinity": affinity(["yes"], ["no"])}, False),
        ({"nodeName": "switched"}, False),
        ({"schedulerName": "taken"}, False),
    ],
)
def test_the_old_managers_pods_lose_a_copied_grant_and_terms_and_nothing_else(spec, stays):
    manifest = pod("p", {GPU: 1, MEM: 1}, annotations={GRANT: grant_text(), TERMS: "x"}, **spec)
    peers = peers_config(schedulerNames=["taken"], **KEEP)
    patch = route_demand(
        manifest, peers, node_labels=lambda n: {"old": "yes"} if n == "kept" else {}
    )
    after = patched(manifest, patch)
    assert after["metadata"]["annotations"] == {}
    assert (after["spec"] == manifest["spec"]) is stays
    assert (TICKET in after["spec"]["containers"][0]["resources"]["limits"]) is not stays


def test_the_guard_rule_leaves_replicas_instances_and_kept_nodes_alone():
    held = [
        container(str(i), {name: 1})
        for i, name in enumerate((MIG, f"{MIG}.shared", f"{GPU}.shared"))
    ]
    assert guard_env(pod("p", containers=held), None, "default", GuardConfig()) == []
    kept = pod("p", nodeSelector=KEEP["keepNodes"])
    assert guard_env(kept, None, "default", GuardConfig(), peers_config(**KEEP)) == []
    assert guard_env(kept, None, "default", GuardConfig())


def test_which_plain_pods_are_routed():
    settings = {"control": {"routeAllPods": True}, "guard": {"exemptNamespaces": ["ops"]}}
    config = msgspec.convert(settings | {"peers": KEEP}, Config)
    assert (
        patched(pod("p"), route_plain(pod("p"), "default", config))["spec"]["schedulerName"]
        == "gpuallot"
    )
    assert route_plain(pod("p"), "default", Config()) == []
    for namespace in ("kube-system", "gpuallot", "ops"):
        assert route_plain(pod("p"), namespace, config) == []
    for manifest in (
        *(pod("p", schedulerName="other"), pod("p", nodeName="n"), pod("p", {f"{GPU}.shared": 1})),
        *(pod("p", nodeSelector=KEEP["keepNodes"]), pod("p", {GPU: 1})),
        pod("p", annotations={"kubernetes.io/config.mirror": "x"}),
        pod("p") | {"metadata": {"ownerReferences": [{"kind": "DaemonSet"}]}},
        pod("p") | {"metadata": {"labels": {"hami.io/webhook": "ignore"}}},
    ):
        assert route_plain(manifest, "default", config) == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"keepNodes": {"a b": "c"}}, '"a b=c" is not a label'),
        ({"hami": {"gpuSchedulerPolicy": "binpack, tight"}}, '"tight" is not one of'),
        ({"schedulerNames": ["Hami Scheduler"]}, "schedulerNames"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(msgspec.ValidationError, match=words):
        peers_config(**settings)


texts = st.sampled_from(["0.5", "1e-1", "2", "main", "spread", "true"]) | st.text(max_size=4)


@given(
    st.dictionaries(
        st.sampled_from([*RESOURCES, MIG]), st.sampled_from([0, 1, 2, 100]), max_size=3
    ),
    st.dictionaries(st.sampled_from(DEMAND_ANNOTATIONS), texts, max_size=2),
    st.sampled_from([{}, DEFAULTS, {"hami": {"memoryFactor": 3}, "aliyun": {"memoryUnit": "MiB"}}]),
)
def test_any_pod_is_refused_in_print_or_stored_once_with_one_device(limits, annotations, settings):
    manifest = pod("p", limits, annotations=annotations)
    try:
        route_demand(manifest, peers_config(**settings))
    except BadDemandError as error:
        outcome = str(error).isprintable()
    else:
        held = stored(manifest, **settings)["spec"]["containers"][0]["resources"]["limits"]
        devices = [name for name in (GPU, MIG, TICKET) if held.get(name)]
        outcome = len(devices) == bool(demand_of(manifest, **settings))
    assert outcome
