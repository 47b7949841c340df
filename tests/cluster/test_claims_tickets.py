"""With claims as tickets, no pod fails whatever is away, and nothing else changes."""

import json
import os
import time

import pytest

from builders import GPU, TICKET, card_indices, container, deployment, gpu_node, pod, share
from claiming import GLIBC, by_claim, claiming, memory_seen, successor, use_plugin
from harness import CHECKPOINT, NOT_PREPARED, PATHS, RefusedError, eventually, grant_of

# A reboot's worst case is 60.
AGENT_LATE_SECONDS = int(os.environ.get("AGENT_LATE_SECONDS", "3"))


def kill(cluster, running):
    cluster.sh(f"kill -s KILL {cluster.process(running).name}")


@pytest.mark.long
def test_the_setting_changes_with_jobs_running_and_damaged_files_are_mended(cluster):
    cluster.use_cards(16384, 16384)
    init = [container("init", share(500), command=["true"])]
    containers = [container("main", share(1000)), container("whole", {GPU: 1}), container("none")]
    cluster.create(pod("mixed", containers=containers, initContainers=init))
    cluster.create(pod("other", share(100)))
    cuda = GLIBC | {"command": ["cuda-try", "take", "plain", "700", "sleep"]}
    limited = cluster.run(pod("limited", share(4096), main=cuda))
    mixed, other = cluster.running("mixed"), cluster.running("other")
    assert [by_claim(mixed, each["name"]) for each in containers] == [True, True, False]
    assert sorted(cluster.audit().values()) == [1, 3]
    assert not cluster.known_plugins()
    used = "gpuallot_container_used_memory_bytes"
    eventually(lambda: [mib for _, mib in cluster.series(used, pod="limited")] == [1002 * 2**20])

    # The kubelet won't ask again, so the agent has to notice by itself.
    uid, cdi = limited["metadata"]["uid"], cluster.path("/run/cdi")
    (spec,) = cdi.glob(f"*{uid}*")
    (preload,) = cluster.path(f"/var/lib/gpuallot/shares/{uid}").glob("*/preload")
    whole = {file: file.read_bytes() for file in (spec, preload, cdi / "gpuallot-driver.json")}
    for file, content in whole.items():
        file.write_bytes(content[: len(content) // 2])
    eventually(lambda: all(file.read_bytes() == content for file, content in whole.items()))

    cluster.stop("agent")
    spec.unlink()
    # As those of an earlier driver are: readable, and for files that have gone.
    whole |= {file: file.read_bytes() for file in cdi.glob(f"*{other['metadata']['uid']}*")}
    for file in whole.keys() - {spec, preload}:
        file.write_bytes(whole[file].replace(b'"hostPath": "/', b'"hostPath": "/gone/'))
        assert file.read_bytes() != whole[file]
    use_plugin(cluster)
    eventually(lambda: spec.exists() and all(f.read_bytes() == c for f, c in whole.items()))
    preload.write_bytes(b"")
    kill(cluster, limited)
    # It holds no device of the plugin that now counts its resource.
    cards, before = cluster.cards_seen(mixed, "whole"), cluster.container_id(mixed, "whole")
    cluster.sh(f"kill -s KILL {cluster.process(mixed, 'whole').name}")
    assert not by_claim(cluster.run(pod("new", share(1000))))
    assert memory_seen(cluster, successor(cluster, limited)) == 4096
    eventually(lambda: cluster.container_id(cluster.running("mixed"), "whole") != before)
    assert cluster.cards_seen(cluster.running("mixed"), "whole") == cards
    assert cluster.audit().total() == 5
    # The kubelet lets a pod go only once its plugin has answered for the claim.
    cluster.end("limited")
    eventually(lambda: len(cluster.pods()) == 3 and not spec.exists())


@pytest.mark.parametrize("named_in", ["spec", pytest.param("status", marks=pytest.mark.long)])
def test_pods_outlast_an_outage_of_the_agent_a_restart_of_the_kubelet_and_a_reboot(
    cluster, named_in
):
    cluster.use_cards(16384, 16384, 16384)
    if named_in == "status":
        cluster.configure("agent", "control", claims={"namedIn": named_in})
    # The kubelet admits a container that has ended again, and would fail its pod.
    for name, limits in (("bare", share(4096)), ("whole", {GPU: 1})):
        init = [container("init", limits, command=["true"])]
        made = cluster.create(pod(name, limits, main=GLIBC, initContainers=init))
        assert ("resourceClaims" in made["spec"]) == (named_in == "spec")
    before = {name: cluster.running(name) for name in ("bare", "whole")}
    assert all(map(by_claim, before.values()))

    # Control goes on binding until the agent's Lease has run out.
    cluster.stop("agent")
    cluster.create(pod("meanwhile", share(1000)), pod("pinned", {GPU: 1}, nodeName="node1"))
    eventually(lambda: cluster.events("meanwhile", NOT_PREPARED))
    cluster.restart("kubelet", ready=False)
    cluster.run(pod("plain"))
    for name, old in before.items():
        assert cluster.container_id(cluster.running(name)) == cluster.container_id(old)

    cluster.stop("kubelet")
    cluster.stop("containerd")
    tasks = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
    cluster.sh(
        f"for f in {tasks}/*/init.pid; do kill -s KILL $(cat $f); done; rm /run/cdi/*", False
    )
    cluster.start("containerd")
    cluster.start("kubelet")
    eventually(lambda: cluster.events("bare", NOT_PREPARED))
    time.sleep(AGENT_LATE_SECONDS)
    cluster.start("agent")
    began = time.monotonic()

    # Sooner than the kubelet's own retry, which takes a minute or more.
    for name, old in before.items():
        assert grant_of(successor(cluster, old, 45)) == grant_of(old), name
    for name in ("meanwhile", "pinned"):
        cluster.running(name)
    print(f"all pods ran {time.monotonic() - began:.1f} s after the agent had started")
    assert memory_seen(cluster, cluster.running("bare")) == 4096
    assert sorted(cluster.audit().values()) == [1, 1, 2]
    assert not cluster.known_plugins()


@pytest.mark.long
def test_the_plugin_serves_only_while_a_pod_needs_it(cluster):
    cluster.use_cards(*[16384] * 4, claims={"pluginLingerSeconds": 0})
    first = cluster.run(pod("first", {GPU: 1}))
    # With neither the agent nor a plugin there, nothing keeps this pod from starting.
    cluster.stop("agent")
    manifest = cluster.path("/run/cluster/static-pods/static.json")
    both = [container("main", {GPU: 1}), container("part", share(100) | {TICKET: 1})]
    manifest.write_text(json.dumps(pod("static", containers=both)))
    assert cluster.cards_seen(cluster.running("static-node1", seconds=90)) == []
    cluster.start("agent")

    def has_its_cards():
        now = cluster.running("static-node1", seconds=0)
        counts = [each["restartCount"] for each in now["status"]["containerStatuses"]]
        return all(counts) and grant_of(now) and now

    mirror = eventually(has_its_cards)
    assert cluster.cards_seen(mirror) == card_indices(grant_of(mirror))
    cluster.told("static-node1", "GPUNotGranted", "it was stopped")
    eventually(lambda: cluster.gpu_node().get("pluginResources") == [TICKET, GPU])
    assert "still serves" in cluster.sh("gpuallot doctor", check=False).stdout
    # It has its claim and a device of the plugin's too.
    cluster.run(pod("beside", {GPU: 1}))
    assert cluster.audit() == {0: 1, 1: 1, 2: 1, 3: 1}

    cluster.delete("static-node1", gracePeriodSeconds=0)
    # Left alone, the kubelet takes over a minute to make a new mirror.
    cluster.restart("kubelet")

    def granted_again():
        again = cluster.pod("static-node1")
        return again["metadata"]["uid"] != mirror["metadata"]["uid"] and grant_of(again)

    assert eventually(granted_again, 100) == grant_of(mirror)
    assert cluster.container_id(cluster.running("first")) == cluster.container_id(first)

    manifest.unlink()
    for name in ("first", "beside"):
        cluster.end(name)
    eventually(lambda: cluster.known_plugins() == {GPU: [], TICKET: []})
    eventually(lambda: not list(cluster.path(CHECKPOINT).parent.glob("gpuallot*.sock")))
    assert not list(cluster.path("/run/cdi").glob("gpuallot-spare*"))
    with pytest.raises(RefusedError, match="five minutes"):
        cluster.create(pod("pinned", {GPU: 1}, nodeName="node1"))
    cluster.create(pod("later", {GPU: 1}))
    cluster.unbound("later")
    cluster.run(pod("share", share(1000)))
    cluster.forget_plugins()
    cluster.running("later")
    assert not cluster.known_plugins()


@pytest.mark.long
def test_a_ticket_serves_one_container_and_one_that_cannot_be_served_is_given_up(cluster):
    cluster.use_cards(16384, 16384, agent={"evictAfterSeconds": 1})
    lent = {"cdi-devices.nri.io/container.side": "- nvidia.com/gpu=all"}
    both = [container("side", **GLIBC), container("main", share(4096))]
    job = cluster.run(pod("job", annotations=lent, containers=both))
    assert by_claim(job, "side")
    assert memory_seen(cluster, job, "side") == 4096

    ticket = job["spec"]["resourceClaims"][0]["resourceClaimName"]
    claim = cluster.request("DELETE", f"{PATHS['ResourceClaim'].format('default')}/{ticket}")
    assert claim["status"]["reservedFor"], "a claim stays while its pod needs it"
    job = cluster.run(pod("second", share(100)))

    # Without the policy that keeps a ticket to its pod, the guard is what is left.
    binding = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
    actions = f"{binding}/gpuallot-tickets"
    cluster.request("PATCH", actions, {"spec": {"validationActions": ["Audit"]}})
    try:
        ticket = job["spec"]["resourceClaims"][0]["resourceClaimName"]
        cluster.create(claiming("neighbour", ticket))
        cluster.held("neighbour", "names the ticket of container")
    finally:
        cluster.request("PATCH", actions, {"spec": {"validationActions": ["Deny"]}})

    cluster.stop("agent")
    cluster.create(deployment(pod("web", share(cards=1))))

    def web():
        return [each for each in cluster.pods() if "web" in each["metadata"]["name"]]

    (first,) = eventually(lambda: [each for each in web() if grant_of(each)])
    (index,) = card_indices(grant_of(first))
    cards = [{"memoryMiB": 16384, "healthy": n != index} for n in range(2)]
    cluster.change_cards(gpu_node(*cards))
    cluster.start("agent")
    name = first["metadata"]["name"]
    eventually(lambda: "doesn't fit" in "".join(cluster.events(name, NOT_PREPARED)))
    eventually(lambda: cluster.events(name, "GPUEvicted"))
    # A borrower adds to the node's tickets.
    cluster.remove_pods()
    cluster.use_cards(16384, 16384)
