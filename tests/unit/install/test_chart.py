"""What `helm template` makes of the chart, against gpuallot's own code."""

import base64
import json
import os
import shlex
import subprocess
import sys

import msgspec
import pytest
import trustme
import yaml

from builders import gpu_node
from charted import CHART
from gpuallot.files.manifests import read_gpu_node
from gpuallot.install.names import (
    AGENT,
    CONTROL,
    OTHER_ISSUER,
    SCHEDULER_LEASE,
    WEBHOOKS,
    webhook_host,
)
from gpuallot.model import claims, names, tickets
from gpuallot.model.cards import GPUNode
from gpuallot.model.config import Config
from gpuallot.model.published import CONTROL_LEASE
from gpuallot.sandbox import release
from gpuallot.sandbox.bare import CUDA_TRY
from gpuallot.sandbox.components import sandbox_config
from gpuallot.sandbox.driver import STANDARD_LAYOUT
from gpuallot.sandbox.programs import find_helm
from gpuallot.sandbox.simulator import with_own_uuids
from harness import by_name
from manual import blocks
from rendering import EVERYTHING, RenderError, config_of, host_mounts, pod_specs, render

ROOT = CHART.parent
PEM = trustme.CA().cert_pem.bytes().decode()


def test_the_generated_files_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/chart.py", tmp_path], check=True)
    made = {p.relative_to(tmp_path): p.read_text() for p in tmp_path.rglob("*") if p.is_file()}
    kept = {*made, *(path.relative_to(CHART) for path in CHART.glob("**/generated/*"))}
    stale = [str(name) for name in kept if (CHART / name).read_text() != made.get(name)]
    assert not stale, "run `python scripts/chart.py`, or `make generate`"


def test_the_templates_spell_our_names_as_the_code_does(tmp_path):
    objects = render()
    classes = claims.GPU_CLASS, claims.MIG_CLASS, claims.ADMIN_CLASS
    assert {
        ("ServiceAccount", AGENT),
        ("ClusterRole", AGENT),
        ("ServiceAccount", CONTROL),
        ("Lease", CONTROL_LEASE),
        ("Lease", SCHEDULER_LEASE),
        ("MutatingWebhookConfiguration", WEBHOOKS),
        *(("DeviceClass", name) for name in classes),
    } <= objects.keys()
    assert config_of(objects, "control", tmp_path).control.leader_lease == SCHEDULER_LEASE
    for hook in objects["MutatingWebhookConfiguration", WEBHOOKS]["webhooks"]:
        host = "{name}.{namespace}.svc".format(**hook["clientConfig"]["service"])
        assert host == webhook_host("gpuallot")
    for policy, spellings in {
        "grants": [names.GRANT, names.TERMS, names.MIG_PREFIX, names.SHARED_SUFFIX],
        "agents": [names.GRANT, names.TERMS, names.WOKEN, names.AGENT_LABEL],
        "leader": [names.GRANT, names.LEADER_SINCE],
        "tickets": [tickets.TICKET_LABEL, f"{tickets.TICKET_PREFIX}-", tickets.TICKET_DRIVER],
    }.items():
        spec = objects["ValidatingAdmissionPolicy", f"gpuallot-{policy}"]["spec"]
        text = json.dumps(spec).replace('\\"', "'")
        assert not [name for name in spellings if f"'{name}'" not in text], policy
    assert f"'{claims.HAS_COPY}'" in json.dumps(objects["DeviceClass", claims.ADMIN_CLASS])


def test_the_clusters_own_settings_reach_the_scheduler_and_the_webhooks(tmp_path):
    objects = render(EVERYTHING, namespace="123")
    assert {config_of(objects, each, tmp_path).namespace for each in ("agent", "control")} == {
        "123"
    }
    renamed = EVERYTHING["config"]["peers"]["resourceNames"].keys()
    scheduler = yaml.safe_load(objects["ConfigMap", CONTROL]["data"]["scheduler.yaml"])
    (profile,) = scheduler["profiles"]
    assert profile["schedulerName"] == names.SCHEDULER
    ignored = set(profile["pluginConfig"][0]["args"]["ignoredResources"])
    assert ignored & {*renamed, names.NVIDIA_GPU, names.TICKET} == renamed
    assert scheduler["extenders"][0]["urlPrefix"] == "http://127.0.0.1:7000"
    assert scheduler["leaderElection"]["resourceNamespace"] == "123"
    conditions = {
        hook["name"].partition(".")[0]: hook["matchConditions"][0]["expression"]
        for hook in objects["MutatingWebhookConfiguration", WEBHOOKS]["webhooks"]
    }
    for hook in ("demand", "demand-only", "members", "advice", "guard", "route"):
        assert all(f'"{name}"' in conditions[hook] for name in renamed), hook
    assert 'nodeSelector[?"a.io/gpu"] == optional.of("on")' in conditions["demand"]
    assert all('"monitoring"' in conditions[hook] for hook in ("guard", "route"))


def for_the_sandbox(version, serves_claims=True, **settings):
    return release.render(
        sandbox_config(msgspec.convert(settings, Config)),
        helm=find_helm(),
        kube_version=version,
        serves_claims=serves_claims,
        ca_pem=PEM,
    )


def test_the_sandbox_installs_a_users_objects_but_for_the_pods():
    ours = by_name(for_the_sandbox("v1.34.1").objects)
    certificate = {"source": "secret", "secretName": "mine", "caBundle": PEM}
    users = render({"certificate": certificate}, "--kube-version=1.34.1", "--no-hooks")
    for hook in users["MutatingWebhookConfiguration", WEBHOOKS]["webhooks"]:
        path = hook["clientConfig"].pop("service")["path"]
        hook["clientConfig"]["url"] = f"https://127.0.0.1:9443{path}"
    del ours["Namespace", "gpuallot"]
    assert ours == {key: users[key] for key in ours}
    assert {name for _, name in users.keys() - ours.keys()} == {AGENT, CONTROL, "gpuallot-paused"}


def test_the_sandbox_follows_its_cluster_and_its_configuration():
    gate = "--feature-gates=SchedulerQueueingHints=false"
    elected = for_the_sandbox("v1.32.4", serves_claims=False, control={"leaderLease": "mine"})
    assert elected.scheduler.flags == ["--secure-port=0", gate]
    assert not classes_in(by_name(for_the_sandbox("v1.34.1", serves_claims=False).objects))
    alone = for_the_sandbox("v1.34.1", nvidia={"decider": "kubelet"}, namespace="other")
    assert alone.scheduler is None
    assert ("MutatingWebhookConfiguration", WEBHOOKS) not in by_name(alone.objects)
    assert by_name(alone.objects)["ServiceAccount", AGENT]["metadata"]["namespace"] == "other"


@pytest.mark.parametrize(
    ("cluster", "tag", "gated"),
    [("1.32.3-eks-1", "", True), ("1.33.0", "", False), ("1.33.0", "v1.32.9", True)],
)
def test_only_the_scheduler_of_1_32_has_a_gate(cluster, tag, gated):
    values = {"scheduler": {"image": {"tag": tag}, "extraArgs": ["-v=2"]}}
    objects = render(values, f"--kube-version={cluster}")
    (scheduler,) = pod_specs(objects)[CONTROL]["containers"]
    gate = ["--feature-gates=SchedulerQueueingHints=false"] if gated else []
    assert scheduler["args"][2:] == [*gate, "-v=2"]


def classes_in(objects):
    return [name for kind, name in objects if kind == "DeviceClass"]


def test_the_api_of_nvidias_driver_stands_for_its_classes_where_nothing_can_be_looked_up(tmp_path):
    for config, count in (({}, 0), ({"claims": {"nvidiaClasses": True}}, 3)):
        objects = render({"config": config}, "--api-versions=resource.nvidia.com/v1beta1")
        assert len(classes_in(objects)) == count
        for program in ("agent", "control"):
            assert config_of(objects, program, tmp_path).claims.nvidia_classes == bool(count)


def test_with_plugin_tickets_nvidias_classes_are_left_to_its_driver():
    objects = render({"tickets": "plugin"})
    assert not classes_in(objects)
    hooks = objects["MutatingWebhookConfiguration", "gpuallot"]["webhooks"]
    names = [hook["name"].partition(".")[0] for hook in hooks]
    assert names == ["demand", "demand-only", "members", "advice", "kueue", "guard"]


@pytest.mark.parametrize("preset", sorted(CHART.glob("presets/*")), ids=lambda path: path.stem)
def test_a_preset_gives_a_configuration_whose_places_are_mounted(preset, tmp_path):
    objects = render(None, f"--values={preset}")
    settings = config_of(objects, "agent", tmp_path).agent
    mounts = host_mounts(pod_specs(objects)[AGENT])
    sockets = map(os.path.dirname, filter(None, (settings.cri_socket, settings.nri_socket)))
    kubelets = (f"{settings.kubelet_dir}/{name}" for name in ("plugins_registry", "pod-resources"))
    for place in (*sockets, *kubelets, settings.cdi_dir, settings.state_dir):
        assert mounts[place] == place
    assert mounts[settings.host_root] == "/"
    has_control = ("MutatingWebhookConfiguration", "gpuallot") in objects
    assert has_control == (CONTROL in pod_specs(objects)) == (preset.stem != "agent-only")
    assert has_control == bool(classes_in(objects)) == ("gpuallot-leftover" in pod_specs(objects))


def test_the_manuals_commands_and_values_render():
    for block in blocks("docs/install.md", "sh"):
        _, verb, *arguments = shlex.split(block.replace("\\\n", ""))
        assert verb == "install"
        subprocess.run(
            [find_helm(), "template", *arguments], cwd=ROOT, check=True, capture_output=True
        )
    (values,) = blocks("docs/install.md", "yaml")
    assert ("PrometheusRule", "gpuallot-alerts") in render(yaml.safe_load(values))


def test_a_change_restarts_only_the_program_that_it_concerns():
    before = render()
    for section, change, key in (
        ("control", {"preempt": False}, ("Deployment", CONTROL)),
        ("agent", {"overuse": "evict"}, ("DaemonSet", AGENT)),
    ):
        after = render({"config": {section: change}})
        assert {k for k in before if before[k] != after[k]} == {key, ("ConfigMap", key[1])}


def test_control_knows_what_the_agents_allow(tmp_path):
    objects = render({"config": {"agent": {"rdma": ["vision"], "injectorAllows": ["/dev/own*"]}}})
    for program in ("agent", "control"):
        settings = config_of(objects, program, tmp_path).agent
        assert (settings.rdma, settings.injector_allows) == (("vision",), ("/dev/own*",))


@pytest.mark.parametrize("version", ["1.31.4-gke.1183000", "1.31.4+k3s1", "v1.31.4-eks-2d5f260"])
def test_the_scheduler_is_of_the_clusters_version_without_its_vendor(version):
    spec = pod_specs(render(None, f"--kube-version={version}"))[CONTROL]
    assert spec["containers"][0]["image"] == "registry.k8s.io/kube-scheduler:v1.31.4"


@pytest.mark.parametrize("version", ["1.31", "1.33", "1.34"])
def test_argo_cd_gives_no_patch_number_and_more_apis_than_the_cluster_has(version):
    objects = render(None, f"--kube-version={version}")
    assert pod_specs(objects)[CONTROL]["containers"][0]["image"].endswith(f":v{version}.0")
    assert bool(classes_in(objects)) == (version == "1.34")
    # Tickets become claims as soon as Kubernetes is upgraded, before Helm has run again.
    assert ("ValidatingAdmissionPolicy", "gpuallot-tickets") in objects
    assert {"gpuallot-leftover", "gpuallot-sweeper", "gpuallot-paused"} <= pod_specs(objects).keys()


def test_the_service_finds_a_sidecars_port_by_number():
    objects = render({"config": {"control": {"webhookPort": 10250}}})
    assert objects["Service", CONTROL]["spec"]["ports"][0]["targetPort"] == 10250


def test_another_root_of_the_kubelet_leaves_the_device_plugins_where_they_are():
    spec = pod_specs(render({"config": {"agent": {"kubeletDir": "/data"}}}))[AGENT]
    assert host_mounts(spec)["/data/device-plugins"] == "/var/lib/kubelet/device-plugins"
    assert host_mounts(spec)["/data/plugins_registry"] == "/data/plugins_registry"


def test_the_agent_leaves_a_node_whose_driver_is_being_replaced():
    pauses = ["paused-for-driver-upgrade", "paused-for-mig-change"]
    keys = "nvidia.com/gpu.deploy.dcgm", "nvidia.com/gpu.deploy.client"
    unpaused = [{"key": key, "operator": "NotIn", "values": pauses} for key in keys]
    a, b = {"key": "a", "operator": "Exists"}, {"key": "b", "operator": "In", "values": ["c"]}

    def affinity(*terms):
        required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
        return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}

    for agent, wanted in (
        ({"nodeLabels": ["a", "b=c"]}, affinity([a, *unpaused], [b, *unpaused])),
        ({"nodeSelector": {"a": "b"}}, affinity(unpaused)),
        ({"affinity": affinity([a, b])}, affinity([a, b, *unpaused])),
    ):
        specs = pod_specs(render({"agent": agent, "mps": {"enabled": True}}))
        assert specs[AGENT]["affinity"] == specs["gpuallot-mps"]["affinity"] == wanted


def test_another_source_of_the_certificate_takes_controls_rights_to_issue_one(tmp_path):
    own = {"source": "secret", "secretName": "mine", "caBundle": PEM}
    theirs = {"source": "cert-manager", "issuerRef": {"name": "corp", "kind": "ClusterIssuer"}}
    for certificate in (own, theirs, {"source": "cert-manager"}):
        objects = render({"certificate": certificate})
        assert config_of(objects, "control", tmp_path).control.certificate_secret is None
        assert "gpuallot-issuer" not in {name for _, name in objects}
        secret = pod_specs(objects)[CONTROL]["volumes"][-1]["secret"]["secretName"]
        hooks = objects["MutatingWebhookConfiguration", "gpuallot"]
        assert hooks["metadata"]["annotations"][OTHER_ISSUER] == certificate["source"]
        bundles = {hook["clientConfig"].get("caBundle") for hook in hooks["webhooks"]}
        if certificate is own:
            assert (secret, bundles) == ("mine", {base64.b64encode(PEM.encode()).decode()})
            continue
        wanted = objects["Certificate", "gpuallot-webhook"]["spec"]
        assert (wanted["secretName"], bundles) == (secret, {None})
        assert wanted["dnsNames"] == ["gpuallot-control.gpuallot.svc"]
        assert certificate is theirs or ("Issuer", wanted["issuerRef"]["name"]) in objects
        source = hooks["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
        assert ("Certificate", source.removeprefix("gpuallot/")) in objects


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"tickets": "claims"}, "/tickets"),
        ({"agnet": {}}, "agnet"),
        ({"control": {"replicas": 0}}, "/control/replicas"),
        ({"config": {"guard": {"visibility": "some"}}}, "/config/guard/visibility"),
        ({"config": {"agent": {"kubeletdir": "/a"}}}, "kubeletdir"),
        ({"config": {"agent": {"stateDir": "relative"}}}, "/config/agent/stateDir"),
        ({"config": {"guard": {"exemptNamespaces": ["a'b"]}}}, "/config/guard/exemptNamespaces"),
        ({"config": {"agent": {"hostRoot": "/"}}}, 'hostRoot is "/", and the chart makes it'),
        ({"tickets": "plugin", "config": {"claims": {"tickets": "dra"}}}, "set tickets instead"),
        ({"config": {"namespace": "other"}}, "the release's is gpuallot"),
        ({"control": {"enabled": False}}, "decider must be kubelet"),
        ({"certificate": {"source": "secret", "caBundle": PEM}}, "secretName is needed"),
        ({"certificate": {"source": "secret", "secretName": "a", "caBundle": "a"}}, "not a cert"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, words):
    with pytest.raises(RenderError) as refusal:
        render(values)
    # Helm's versions spell a path with dots or with slashes.
    assert words.strip("/").replace("/", ".") in str(refusal.value).replace("/", ".")


def test_monitoring_has_the_products_rules_and_keeps_the_tenants_labels():
    objects, own = render(EVERYTHING), ROOT / "src/gpuallot/install/monitoring"
    rules = objects["PrometheusRule", "gpuallot-alerts"]
    assert rules["spec"] == yaml.safe_load((own / "alerts.yaml").read_text())
    dashboard = objects["ConfigMap", "gpuallot-dashboard"]["data"]["gpuallot.json"]
    assert json.loads(dashboard) == json.loads((own / "dashboard.json").read_text())
    monitor = objects["ServiceMonitor", "gpuallot-metrics"]
    assert monitor["spec"]["endpoints"] == [{"port": "metrics", "honorLabels": True}]
    assert monitor["metadata"]["labels"]["a"] == rules["metadata"]["labels"]["a"] == "b"
    for program, port in (("agent", 9400), ("control", 9395)):
        service = objects["Service", f"gpuallot-{program}-metrics"]
        assert service["spec"]["ports"] == [{"name": "metrics", "port": port}]


def test_only_listed_namespaces_and_addresses_reach_the_metrics():
    def rules(objects, program):
        spec = objects["NetworkPolicy", program]["spec"]
        kind = "DaemonSet" if program == AGENT else "Deployment"
        assert spec["podSelector"] == objects[kind, program]["spec"]["selector"]
        return {rule["ports"][0]["port"]: rule.get("from") for rule in spec["ingress"]}

    def namespaces(*names):
        listed = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": list(names)}
        return {"namespaceSelector": {"matchExpressions": [listed]}}

    (usual,) = rules(render(), AGENT)[9400]
    assert "monitoring" in usual["namespaceSelector"]["matchExpressions"][0]["values"]
    objects = render({"monitoring": {"namespaces": ["123"], "addresses": ["10.0.0.0/24"]}})
    peers = [namespaces("gpuallot", "123"), {"ipBlock": {"cidr": "10.0.0.0/24"}}]
    assert rules(objects, AGENT) == {9400: peers}
    assert rules(objects, CONTROL) == {9395: peers, 9443: None}
    assert ("NetworkPolicy", AGENT) not in render({"monitoring": {"networkPolicy": False}})


def test_an_uninstall_leaves_pods_behind_only_where_there_may_be_claims():
    def hooks(objects):
        notes = {key: each["metadata"].get("annotations", {}) for key, each in objects.items()}
        return {kind for (kind, _), n in notes.items() if n.get("helm.sh/hook") == "post-delete"}

    # It lifts our gates. Helm would wait for a Pod or a Job.
    sweeper = {"Deployment", "ServiceAccount", "ClusterRole", "ClusterRoleBinding"}
    assert hooks(render({"tickets": "plugin"})) == sweeper
    assert hooks(render()) == {"DaemonSet", *sweeper}


def test_every_rule_and_host_mount_has_its_reason_in_the_manual():
    objects = render(EVERYTHING)
    lines = (ROOT / "docs/security.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line[:1] == "|"]
    rules = {
        (f"`{name}`", f"`{resource}`", ", ".join(rule["verbs"]))
        for (kind, name), each in objects.items()
        if kind in ("Role", "ClusterRole")
        for rule in each["rules"]
        for resource in rule["resources"]
    }
    roles = {role for role, _, _ in rules}
    explained = {
        (row[0], resource, row[2])
        for row in rows
        if row[0] in roles and len(row) == 5 and row[3]
        for resource in row[1].split(", ")
    }
    assert rules == explained, "docs/security.md needs one row for each rule"
    for name, spec in pod_specs(objects).items():
        assert "hostNetwork" not in spec
        paths = [v["hostPath"]["path"] for v in spec.get("volumes", ()) if "hostPath" in v]
        assert bool(paths) == (("DaemonSet", name) in objects)
        for path in paths:
            assert any(f"`{path}`" in row[0] and row[2] for row in rows), path


def test_simulated_nodes_have_the_given_cards_under_uuids_of_their_own(tmp_path):
    text = render(EVERYTHING)["ConfigMap", "gpuallot-simulated"]["data"]["node.json"]
    (file := tmp_path / "node.json").write_text(text)
    assert read_gpu_node(file).spec == msgspec.convert(gpu_node(8192), GPUNode).spec
    node = read_gpu_node(ROOT / "examples/a3-mega.yaml").spec
    one, other = (with_own_uuids(node, name) for name in ("one", "other"))
    assert len({card.uuid for card in one.cards + other.cards}) == 2 * len(node.cards)
    assert one.machine().nvlinks == node.machine().nvlinks


def test_the_simulator_serves_cuda_until_it_is_stopped_and_names_a_bad_file(root, tmp_path):
    command = [sys.executable, "-m", "gpuallot.sandbox.simulator", tmp_path, "--name=a"]
    command.append(f"--dev={tmp_path}")
    env = {"LD_LIBRARY_PATH": str(tmp_path / "driver" / STANDARD_LAYOUT[0])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        try:
            assert simulator.stdout.readline().startswith("simulating 2 cards")
            said = subprocess.check_output([CUDA_TRY, "take", "plain", "3000"], env=env, text=True)
        finally:
            simulator.terminate()
    assert (simulator.returncode, "3000 MiB: allocated" in said) == (0, True)
    assert (tmp_path / "nvidia1").is_char_device()
    bad = subprocess.run([*command, "--node=absent"], capture_output=True, text=True, check=False)
    assert (bad.returncode, bad.stderr.startswith("gpuallot: absent")) == (1, True)
