"""For which requests the API server calls the webhooks that fail closed."""

import re
from functools import cache

import celpy
import pytest

import operators
from builders import GPU, pod
from gpuallot.control.webhook.patches import route_demand
from peers import patched
from rendering import pod_specs, render

PEERS = {"config": {"peers": {"schedulerNames": ["volcano", "kai-scheduler"]}}}
CLASS = "deviceclass.resource.kubernetes.io/gpu.nvidia.com"


@pytest.fixture(autouse=True)
def _unlogged(caplog):
    """The library logs the errors that `&&` absorbs, and fails in wording some."""
    caplog.set_level("CRITICAL")


@cache
def condition_of(rule):
    hooks = render(PEERS)["MutatingWebhookConfiguration", "gpuallot"]["webhooks"]
    (hook,) = (each for each in hooks if each["name"] == f"{rule}.gpuallot.io")
    return hook["matchConditions"][0]["expression"]


def holds(rule, **variables):
    # The library has no optional fields, so the object is given all that are asked for.
    expression = re.sub(r"\.orValue\((\[\]|\{\})\)", "", condition_of(rule).replace(".?", "."))
    # Nor does it compare a map with null.
    expression = expression.replace("object != null", "true")
    environment = celpy.Environment()
    program = environment.program(environment.compile(expression))
    return bool(program.evaluate({k: celpy.json_to_cel(v) for k, v in variables.items()}))


def is_called(rule, manifest):
    for container in manifest["spec"]["containers"]:
        container["resources"]["requests"] = container["resources"]["limits"]
    manifest["spec"].setdefault("initContainers", [])
    manifest["spec"].setdefault("schedulerName", "default-scheduler")
    namespace = manifest["metadata"].get("namespace", "default")
    return holds(rule, object=manifest, request={"namespace": namespace})


@pytest.mark.parametrize(("rule", "resource"), [("demand", GPU), ("classes", CLASS)])
@pytest.mark.parametrize("count", ["0", "1"])
def test_a_pod_that_asks_for_no_card_never_waits_for_control(rule, resource, count):
    assert is_called(rule, pod("p", {resource: count})) == (count != "0")


def launcher(made, **metadata):
    first = made.pods[0]
    return first | {"metadata": first["metadata"] | metadata}


@pytest.mark.parametrize(
    ("manifest", "waits"),
    [
        (operators.ours("p", limits=operators.CPU, namespace="kube-system"), True),
        (launcher(operators.volcano()), True),
        (launcher(operators.ray()), True),
        (launcher(operators.kubernetes_1_35()), True),
        (launcher(operators.kubernetes_1_36()), True),
        (launcher(operators.coscheduling(), namespace="kube-system"), False),
        (launcher(operators.coscheduling(scheduler="unlisted")), False),
        (launcher(operators.ray("default-scheduler")), False),
        (launcher(operators.kueue({"kueue.x-k8s.io/pod-group-fast-admission": "true"})), False),
        (pod("p", operators.CPU, schedulerName="kai-scheduler"), False),
    ],
)
def test_of_pods_without_gpus_only_the_members_of_gangs_wait_for_control(manifest, waits):
    assert is_called("members", manifest) == waits


def test_a_pods_own_terms_cannot_make_a_demand_of_another_resource():
    terms = '{"version": 1, "resourceNames": {"cpu": "nvidia.com/gpu"}}'
    manifest = pod("p", {"cpu": "2"}, annotations={"gpuallot.io/terms": terms})
    assert is_called("demand", manifest)
    assert not patched(manifest, route_demand(manifest))["metadata"]["annotations"]


def test_of_our_schedulers_allocations_only_those_that_the_bind_misses_are_reviewed():
    account = pod_specs(render())["gpuallot-control"]["serviceAccountName"]
    ours = f"system:serviceaccount:gpuallot:{account}"

    def is_reviewed(username, annotations):
        claim = {"metadata": {"annotations": annotations}}
        return holds("allocations", request={"userInfo": {"username": username}}, object=claim)

    assert is_reviewed("system:kube-scheduler", {})
    assert not is_reviewed(ours, {})
    assert is_reviewed(ours, {"resource.kubernetes.io/extended-resource-claim": "true"})
