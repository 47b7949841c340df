"""What Kueue counts under the printed settings, of a Job's template and of a pod that it queues."""

from collections import Counter

import msgspec
import pytest
import yaml

from builders import GPU, container, pod, share
from gpuallot.cli.kueue import SHARED_COMPUTE, SHARED_MEMORY, queue_text, settings_text
from gpuallot.control.webhook.neighbours import adapt_to_neighbours, correct_job
from gpuallot.control.webhook.patches import route_demand
from gpuallot.control.webhook.platforms import adapt_demand
from gpuallot.dialects import BadDemandError
from gpuallot.dialects.kueue_quota import CORRECTION_NAMES
from gpuallot.dialects.ranges import UNBOUNDED
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod
from gpuallot.model.quantity import MIB, parse_quantity
from peers import patched

PEERS = PeersConfig()
CARD_BYTES = 10000 * MIB
QUEUED = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
HAMI = {GPU: 2, "nvidia.com/gpumem": 4000, "nvidia.com/gpucores": 30}
VOLCANO = {"volcano.sh/vgpu-number": 2, "volcano.sh/vgpu-memory-percentage": 25}
KAI = {"gpu-memory": "3000", "gpu-fraction-num-devices": "2"}
# Each with its whole cards, MiB and compute.
CASES = [
    (pod("whole", {GPU: 2}), (2, 0, 0)),
    (pod("cards", share(cards=3)), (3, 0, 0)),
    (pod("ours", share(4000, 30)), (0, 4000, 30)),
    (pod("ours-twice", share(4000, 30, 2)), (0, 8000, 60)),
    (pod("mixed", share(4000) | {GPU: 2}), (0, 8000, 0)),
    (pod("compute", share(compute=40)), (0, 4000, 40)),
    (pod("hami", HAMI), (0, 8000, 60)),
    (pod("hami-once", HAMI | {GPU: 1}), (0, 4000, 30)),
    (pod("two", containers=[container("a", HAMI), container("b", HAMI)]), (0, 16000, 120)),
    (pod("init", share(1000), initContainers=[container("i", HAMI)]), (0, 8000, 60)),
    (pod("volcano", VOLCANO), (0, 5000, 0)),
    (pod("tke", {"tencent.com/vcuda-core": 30, "tencent.com/vcuda-memory": 4}), (0, 1024, 30)),
    (pod("tke-whole", {"tencent.com/vcuda-core": 200}), (2, 0, 0)),
    (pod("aliyun", {"aliyun.com/gpu-mem": 3}), (0, 3072, 0)),
    (pod("kai", annotations=KAI), (0, 6000, 0)),
]


def counted(manifest, peers=PEERS):
    """As Kueue 0.19 counts: the pod's totals first, then each rule, with 1 for a missing factor."""
    settings = yaml.safe_load(settings_text(peers, card_bytes=CARD_BYTES))
    rules = {rule["input"]: rule for rule in settings["resources"]["transformations"]}
    read, totals = msgspec.convert(manifest, Pod), Counter()
    asked = {
        name: read.peak(lambda resources, name=name: parse_quantity(resources.spelled.get(name, 0)))
        for name in read.resources_spelled()
    }
    for name, amount in asked.items():
        factor = asked.get(rules[name].get("multiplyBy"), 1)
        for output, each in rules[name].get("outputs", {}).items():
            totals[output] += amount * factor * parse_quantity(each)
    return totals[GPU], totals[SHARED_MEMORY] / MIB, totals[SHARED_COMPUTE]


def admitted(manifest, peers=PEERS):
    patch = route_demand(manifest, peers)
    patch += adapt_demand(manifest, patch, peers, {})
    patch += adapt_to_neighbours(manifest, msgspec.convert(manifest, Pod), patch, peers)
    return patched(manifest, patch)


def template_of(manifest, peers=PEERS):
    job = {"spec": {"template": manifest}}
    return patched(job, correct_job(job, peers, UNBOUNDED))["spec"]["template"]


def spelled(manifest):
    return msgspec.convert(manifest, Pod).resources_spelled()


@pytest.mark.parametrize(
    ("manifest", "wanted"), CASES, ids=[m["metadata"]["name"] for m, _ in CASES]
)
def test_a_job_and_a_deployments_pod_both_count_as_their_demand(manifest, wanted):
    queued = admitted(manifest | {"spec": manifest["spec"] | QUEUED})
    assert counted(queued) == wanted
    assert admitted(queued) == queued
    template = template_of(manifest)
    assert counted(template) == wanted
    assert template_of(template) == template
    assert spelled(manifest) <= spelled(template)
    # The Job's own pods are not Kueue's to count again.
    assert spelled(admitted(template)).isdisjoint(CORRECTION_NAMES)


def test_settings_of_an_earlier_release_see_no_new_name_where_they_counted_enough():
    new = spelled(template_of(pod("hami", HAMI))) - HAMI.keys()
    assert all(name.startswith("gpuallot.io/ticket") for name in new)
    assert template_of(pod("whole", {GPU: 1})) == pod("whole", {GPU: 1})


def test_the_clusters_own_names_and_units_count():
    settings = {"resourceNames": {"example.com/vgpu": GPU}, "hami": {"memoryFactor": 10}}
    peers = msgspec.convert(settings, PeersConfig)
    manifest = pod("p", {"example.com/vgpu": 2, "nvidia.com/gpumem": 400}, **QUEUED)
    assert counted(admitted(manifest, peers), peers) == (0, 8000, 0)
    assert counted(template_of(manifest, peers), peers) == (0, 8000, 0)


def test_a_tenant_can_take_nothing_off_the_count():
    forged = pod("p", {GPU: 8, "gpuallot.io/ticket.overcounted-cards": 8})
    assert counted(template_of(forged)) == (8, 0, 0)
    assert counted(admitted(forged | {"spec": forged["spec"] | QUEUED})) == (8, 0, 0)
    with pytest.raises(BadDemandError, match="Kueue counts less than the pod asks for"):
        admitted(forged)


def test_a_job_with_a_bad_demand_is_left_for_its_pods_to_be_refused():
    assert template_of(pod("p", share(compute=500))) == pod("p", share(compute=500))


def test_the_printed_queue_covers_all_that_the_settings_count():
    settings = yaml.safe_load(settings_text(PEERS, card_bytes=CARD_BYTES))["resources"]
    _, queue, _ = yaml.safe_load_all(queue_text(namespace="a", card_bytes=CARD_BYTES))
    outputs = {name for rule in settings["transformations"] for name in rule.get("outputs", ())}
    assert outputs < set(queue["spec"]["resourceGroups"][0]["coveredResources"])


def test_only_another_schedulers_whole_cards_are_kept_from_cards_that_seem_free():
    other = {"schedulerName": "volcano"}
    made = admitted(pod("p", {GPU: 2}, **other))
    ((term,),) = made["spec"]["affinity"]["podAntiAffinity"].values()
    assert term["labelSelector"]["matchExpressions"][0]["values"] == ["0", "1"]
    assert term["namespaceSelector"] == {}
    assert made["spec"]["schedulingGates"] == [{"name": "gpuallot.io/free-cards"}]
    assert admitted(made) == made
    for each in (pod("p", {GPU: 2}), pod("p", share(1), **other), pod("p", {GPU: 1}, nodeName="a")):
        assert "affinity" not in admitted(each)["spec"]
