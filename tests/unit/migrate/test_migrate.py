"""`gpuallot migrate` on dumps."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from builders import GPU, GRANT, TICKET, container, deployment, gpu_node, grant_text, pod
from charted import CHART
from gpuallot.files.config import read_config
from gpuallot.files.nvidia import variables
from gpuallot.migrate.reading import read_dump
from gpuallot.migrate.report import make_report
from gpuallot.migrate.text import config_lines, lines, queue_lines
from gpuallot.model.nvidia import KEPT
from gpuallot.sandbox.programs import find_helm
from harness import GPUALLOT
from peers import env, node, plugin, report_of

SLICED = {"sharing": {"timeSlicing": {"resources": [{"name": GPU, "replicas": 4}]}}}
REGISTERED = {"hami.io/node-nvidia-register": "[]"}


def nvidia(files, **fields):
    daemons, *rest = plugin("NVIDIA", files, **fields)
    choosing = env(CONFIG_FILE_SRCDIR="/config", DEFAULT_CONFIG="plain")
    sidecar = container("sidecar", command=["config-manager"], **choosing)
    sidecar["image"] = daemons["spec"]["template"]["spec"]["containers"][0]["image"]
    daemons["spec"]["template"]["spec"]["containers"].insert(0, sidecar)
    return [daemons, *rest]


def commands(steps):
    return [command for step in steps for command in step.commands]


def told(report):
    return {change.name: change for change in report.differences if change.places}


def test_each_node_is_put_down_to_its_manager(tmp_path):
    report = report_of(
        tmp_path,
        *plugin("NVIDIA", selector={"plugin": "nvidia"}),
        node("hami", {GPU: "20"}, annotations=REGISTERED),
        node("was-hami", {GPU: "2"}, {"plugin": "nvidia"}, REGISTERED),
        node("tke", {"tencent.com/vcuda-core": "200", GPU: "0"}),
        node("ours", {GPU: "2", TICKET: "64"}),
        node("cpu", {"cpu": "8"}),
        gpu_node(name="tke", closed=KEPT),
        node("other", {GPU: "2"}) | {"kind": "Machine"},
        pod("whole", {GPU: 1}, nodeName="hami"),
        pod("share", {"tencent.com/vcuda-core": 60, "tencent.com/vcuda-memory": 25}),
        pod("granted", {GPU: 1}, annotations={GRANT: grant_text()}, nodeName="ours"),
        pod("done", {GPU: 1}) | {"status": {"phase": "Succeeded"}},
    )
    assert [(m.name, m.nodes, m.pods) for m in report.managers] == [
        ("NVIDIA", ["was-hami"], 0),
        ("HAMi", ["hami"], 1),
        ("tkestack", ["tke"], 1),
    ]
    assert report.switched == ["ours"]
    assert report.pods[0].demand == "main: 6400 MiB and 60% compute on 1 card"
    assert report.gaps[:2] == [
        'passed over objects of kind "Machine"',
        "no DaemonSet of HAMi's was recognised, so its defaults are assumed",
    ]
    assert (report.config["policy"], report.config["sharesPerCard"]) == ("pack", 10)


def test_records_are_shown_and_a_damaged_one_is_named(tmp_path):
    cores = {"tencent.com/vcuda-core": 200}
    report = report_of(
        tmp_path,
        pod("a", cores, annotations={"tencent.com/predicate-gpu-idx-0": "2,3"}),
        pod("b", {GPU: 1}, annotations={"hami.io/vgpu-devices-allocated": "GPU-0:;"}),
    )
    assert [card.minor for card in report.pods[0].recorded["main"]] == [2, 3]
    assert told(report)["a record"].places == ["Pod default/b"]


def test_nvidias_plugin_alone_becomes_the_agent_alone(tmp_path):
    flags = ["--mig-strategy", "mixed", "-driver-root=$(ROOT)", "--gds-enabled"]
    objects = nvidia({"plain": "", "sliced": SLICED}, args=flags, **env(ROOT="/run/nvidia/driver"))
    nodes = [
        node("a", {GPU: "8"}, {"nvidia.com/device-plugin.config": "sliced"}),
        node("b", {GPU: "2"}),
    ]
    alone = report_of(tmp_path, *objects, *nodes)
    assert alone.config["nvidia"] == {
        "decider": "kubelet",
        "config": "/etc/gpuallot/nvidia",
        "env": {
            "MIG_STRATEGY": "mixed",
            "NVIDIA_DRIVER_ROOT": "/run/nvidia/driver",
            "GDS_ENABLED": "true",
            "DEFAULT_CONFIG": "plain",
        },
    }
    assert told(alone).keys() == {"flags.migStrategy"}
    assert "webhook" not in "".join(lines(alone))
    beside = report_of(tmp_path, *objects, *nodes, *plugin("HAMi", selector={"gpu": "on"}))
    assert "decider" not in beside.config["nvidia"]
    assert "kubectl label --overwrite node a gpuallot.io/decider=kubelet" in commands(
        beside.forward
    )
    cordons = [each for each in commands(beside.forward) if "cordon" in each or "keep-" in each]
    assert [each.split()[1] for each in cordons] == ["cordon", "label", "uncordon"]
    assert "kubectl label --overwrite node NODE gpu=on  # only on a node of HAMi" in commands(
        beside.back
    )


def test_the_agent_alone_refuses_no_pod_and_gets_each_of_a_repeated_flags_values(tmp_path):
    flags = [f"--device-list-strategy={each}" for each in ("envvar", "cdi-cri")]
    both = pod("p", {GPU: 1, "nvidia.com/mig-1g.5gb": 1})
    report = report_of(tmp_path, *plugin("NVIDIA", args=flags), both)
    assert report.config["nvidia"]["env"] == {"DEVICE_LIST_STRATEGY": "envvar,cdi-cri"}
    assert "a demand" not in told(report)


def test_an_older_hami_has_flags_for_its_settings_and_the_legacy_metrics(tmp_path):
    older = plugin("HAMi", image="projecthami/hami:2.4.0", args=["--default-mem=3000"])
    config = report_of(tmp_path, *older).config
    assert config["peers"]["hami"]["defaultMemory"] == 3000
    assert config["metrics"]["also"] == ("hami-legacy",)
    assert report_of(tmp_path, *plugin("HAMi")).config["metrics"]["also"] == ("hami",)


def test_only_the_values_of_a_setting_that_differ_are_named(tmp_path):
    def named(cores, cards):
        files = {"f": {"nvidia": {"gpuCorePolicy": cores}}}
        objects = plugin("HAMi", files, args=[f"--gpu-scheduler-policy={cards}"])
        return [(name, each.verdict) for name, each in told(report_of(tmp_path, *objects)).items()]

    assert named("force", "binpack") == []
    assert named("disable", "topology-aware") == [
        ("gpuCorePolicy=disable", "different"),
        ("--gpu-scheduler-policy=topology-aware", "different"),
    ]


def test_an_annotation_that_only_has_kais_name_is_no_sign_of_it(tmp_path):
    assert report_of(tmp_path, pod("p", annotations={"gpu-memory": "16GB"})).managers == []


def test_what_cannot_be_carried_over_is_named_and_left_out(tmp_path):
    hamis = {"nvidia": {"deviceSplitCount": -1, "defaultGPUNum": 0, "novelty": 1}}
    report = report_of(
        tmp_path,
        *nvidia({"plain": "flags: {migStrategy: half}"}, **env(DEVICE_DISCOVERY_STRATEGY="tegra")),
        *plugin("HAMi", {"device-config.yaml": hamis, "config.json": "{"}, {"gpu": "on"}),
        node("a", {GPU: "8"}, {"nvidia.com/device-plugin.config": "absent"}),
    )
    said = "\n".join(
        f"{c.name}: {c.text}" for c in report.differences if c.verdict == "unsupported"
    )
    for words in (
        "tegra",
        '"half"',
        "absent",
        "deviceSplitCount=-1",
        "defaultGPUNum=0",
        "novelty",
        "config.json",
    ):
        assert words in said
    assert "sharesPerCard" not in report.config
    assert "tegra" not in json.dumps(report.config)


def test_pods_and_templates_that_would_notice_are_named(tmp_path):
    mode = {"nvidia.com/vgpu-mode": "mig"}
    report = report_of(
        tmp_path,
        *plugin("HAMi", **env(NVIDIA_VISIBLE_DEVICES="all")),
        pod("peeks", main=env(NVIDIA_VISIBLE_DEVICES="all")),
        pod("asks", {GPU: 1}, main=env(NVIDIA_VISIBLE_DEVICES="all")),
        deployment(pod("idle", {"nvidia.com/gpumem": 8000}, annotations=mode), replicas=0),
    )
    assert {name: change.places for name, change in told(report).items()} == {
        "NVIDIA_VISIBLE_DEVICES": ["Pod default/peeks", "Pod default/asks"],
        "nvidia.com/vgpu-mode": ["Deployment default/idle"],
        "a demand": ["Deployment default/idle"],
    }


def test_other_programs_are_not_taken_for_managers_and_a_monitor_is_no_second_plugin(tmp_path):
    for image in (
        "rocm/k8s-device-plugin",
        "nvcr.io/nvidia/vgpu-manager",
        "x/kai-scheduler/binder",
    ):
        daemons, *_ = plugin("NVIDIA", image=image)
        assert report_of(tmp_path, daemons).managers == []
    (daemons,) = plugin("Volcano")
    programs = daemons["spec"]["template"]["spec"]["containers"]
    programs.append(programs[0] | {"name": "monitor"})
    assert sum(" patch " in each for each in commands(report_of(tmp_path, daemons).forward)) == 1


def test_the_command_gives_text_json_and_a_file_that_our_reader_takes(tmp_path):
    name = "a; echo \x1b[31m"
    hamis = {"nvidia": {"deviceMemoryScaling": 1.5}}
    objects = [*plugin("HAMi", {"f": hamis}), node(name, {GPU: "10"})]
    (tmp_path / "dump.yaml").write_bytes(
        yaml.dump_all(objects).replace("\n", "\r\n").encode("utf-16")
    )

    def run(*options):
        return subprocess.check_output(
            [*GPUALLOT, "migrate", "dump.yaml", *options], cwd=tmp_path, text=True
        )

    text, report = run(), json.loads(run("-o", "json"))
    assert "\x1b" not in text
    assert "drain" not in text
    assert shlex.split(report["forward"][0]["commands"][0])[-2] == name
    (tmp_path / "config.yaml").write_text(written := run("-o", "config"))
    assert written.startswith("# Note: the input has no Pods")
    assert yaml.safe_load(written) == report["config"]
    assert read_config(tmp_path / "config.yaml").peers.memory_scaling == 1.5


@pytest.mark.parametrize("arguments", [["absent.yaml"], ["--kubeconfig", "absent.yaml"]])
def test_what_cannot_be_read_is_named(tmp_path, arguments):
    result = subprocess.run(
        [*GPUALLOT, "migrate", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert "absent.yaml" in result.stderr


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
values = (
    scalars
    | st.lists(scalars, max_size=2)
    | st.dictionaries(st.text(max_size=2), scalars, max_size=2)
)
keys = st.sampled_from(
    ["defaultMemory", "deviceMemoryScaling", "overwriteEnv", "filterdevices", "x"]
)
flags = st.sampled_from(["--scheduler-name", "--gpu-scheduler-policy", "--mig-strategy", "'"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.dictionaries(keys, values), st.lists(flags | st.text(max_size=5), max_size=4))
def test_whatever_the_settings_are_the_configuration_is_valid(tmp_path, section, arguments):
    file = {"nvidia": section, "nodeconfig": [section | {"name": "n"}]}
    report = report_of(
        tmp_path, node("n", {GPU: "1"}), *plugin("HAMi", {"f": file}, args=arguments)
    )
    (tmp_path / "config.yaml").write_text("\n".join(config_lines(report)))
    assert variables(read_config(tmp_path / "config.yaml").nvidia, {}).keys() <= {"MIG_STRATEGY"}
    assert all(line.isprintable() for line in lines(report))


def test_the_manuals_example():
    root = Path(__file__).parents[3]
    report = make_report(read_dump([root / "examples/migration/hami.yaml"]))
    assert (report.config["sharesPerCard"], report.gaps) == (20, [])
    assert told(report).keys() == {"deviceMemoryScaling=1.5", "nvidia.com/priority"}


@pytest.mark.parametrize(
    "beside", [(), plugin("HAMi", selector={"gpu": "on"})], ids=["alone", "hami"]
)
def test_the_chart_takes_the_values_and_the_commands_of_the_steps(tmp_path, beside):
    daemons, *rest = nvidia({"plain": SLICED})
    variable = {"name": "DP_DISABLE_HEALTHCHECKS", "value": "109"}
    daemons["spec"]["template"]["spec"]["containers"][1].setdefault("env", []).append(variable)
    report = report_of(tmp_path, daemons, *rest, *beside)
    values = subprocess.check_output([*GPUALLOT, "migrate", tmp_path / "dump.json", "-o", "values"])
    (tmp_path / "values.yaml").write_bytes(values)
    (tmp_path / "chart").symlink_to(CHART)
    stages = []
    for command in (each for each in commands(report.forward) if each.startswith("helm")):
        rehearsal = [find_helm(), "template", *shlex.split(command)[2:]]
        made = filter(None, yaml.safe_load_all(subprocess.check_output(rehearsal, cwd=tmp_path)))
        stages.append({each["kind"]: each for each in made})
    assert ["MutatingWebhookConfiguration" in each for each in stages] == [False, True][
        : 1 + bool(beside)
    ]
    agent = stages[0]["DaemonSet"]["spec"]["template"]["spec"]
    assert variable in agent["containers"][0]["env"]
    mounts = {each["mountPath"]: each["name"] for each in agent["containers"][0]["volumeMounts"]}
    (volume,) = (
        v for v in agent["volumes"] if v["name"] == mounts[report.config["nvidia"]["config"]]
    )
    assert volume["configMap"]["name"] == rest[0]["metadata"]["name"]
    label = report.forward[0].commands[1].split()[-1].partition("=")[0]
    assert label in str(agent["affinity"])


def test_queues_are_converted_even_where_no_other_manager_is_found(tmp_path):
    gpus = {"quota": 2, "limit": -1, "overQuotaWeight": 1}
    queue = {"apiVersion": "scheduling.run.ai/v2", "kind": "Queue", "metadata": {"name": "vision"}}
    queue["spec"] = {"resources": {"gpu": gpus, "cpu": {"quota": 4000}}}
    user = pod("user", namespace="lab")
    user["metadata"]["labels"] = {"kai.scheduler/queue": "vision"}
    report = report_of(tmp_path, queue, queue, user)
    (ours,) = yaml.safe_load_all("\n".join(queue_lines(report)))
    assert ours["spec"] == {"namespaces": ["lab"], "quota": {"cards": 2}, "weight": 1}
    for form in (lines, queue_lines):
        assert "CPU and memory are not carried over" in "\n".join(form(report))
    assert "no Queue of KAI's" in "\n".join(queue_lines(report_of(tmp_path, user)))
