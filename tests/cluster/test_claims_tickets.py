"""With claims as tickets, no pod fails whatever is away, and nothing else changes."""

import os
import time

from builders import GPU, TICKET, card_indices, container, deployment, gpu_node, pod, share
from claiming import (
    GLIBC,
    NOT_PREPARED,
    TICKETS,
    claiming,
    memory_seen,
    published,
    successor,
    use_claims,
)
from harness import eventually, grant_of

NODE = gpu_node(16384, 16384)
# A reboot's worst case is 60.
AGENT_LATE_SECONDS = int(os.environ.get("AGENT_LATE_SECONDS", "3"))


def by_claim(made):
    limits = (c["resources"].get("limits", {}) for c in made["spec"]["containers"])
    return "resourceClaims" in made["spec"] and not any(TICKET in each for each in limits)


def test_the_setting_changes_with_jobs_running_and_damaged_files_are_mended(cluster):
    cluster.use_cards(16384, 16384)
    old = cluster.run(pod("old", share(9000)))
    use_claims(cluster, NODE)
    init = [container("init", share(500), command=["true"])]
    containers = [container("main", share(1000)), container("whole", {GPU: 1}), container("none")]
    cluster.create(pod("mixed", containers=containers, initContainers=init))
    cluster.create(pod("other", share(100)))
    cuda = GLIBC | {"command": ["cuda-try", "take", "plain", "700", "sleep"]}
    limited = cluster.run(pod("limited", share(4096), main=cuda))
    assert by_claim(limited)
    assert by_claim(cluster.running("mixed"))
    assert not by_claim(old)
    other = cluster.running("other")
    assert sorted(cluster.audit().values()) == [1, 4]
    cluster.delete("mixed", gracePeriodSeconds=0)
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
    cluster.configure("agent", "control", claims={"tickets": "plugin"})
    eventually(lambda: spec.exists() and all(f.read_bytes() == c for f, c in whole.items()))
    preload.write_bytes(b"")
    cluster.sh(f"kill -s KILL {cluster.process(limited).name}")
    assert not by_claim(cluster.run(pod("new", share(1000))))
    assert memory_seen(cluster, successor(cluster, limited)) == 4096
    assert cluster.container_id(cluster.running("old")) == cluster.container_id(old)
    assert cluster.audit().total() == 4
    # The kubelet lets a pod go only once its plugin has answered for the claim.
    cluster.end("limited")
    eventually(lambda: len(cluster.pods()) == 3 and not spec.exists())


def test_pods_outlast_an_outage_of_the_agent_and_a_reboot(cluster):
    use_claims(cluster, NODE)
    init = [container("init", share(500), command=["true"])]
    cluster.create(pod("bare", share(4096), main=GLIBC, initContainers=init))
    cluster.create(pod("whole", share(cards=1)))
    before = {name: cluster.running(name) for name in ("bare", "whole")}

    # Control goes on binding until the agent's Lease has run out.
    cluster.stop("agent")
    cluster.create(pod("meanwhile", share(1000)))
    eventually(lambda: cluster.events("meanwhile", NOT_PREPARED))

    cluster.stop("kubelet")
    cluster.stop("containerd")
    tasks = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
    cluster.sh(
        f"for f in {tasks}/*/init.pid; do kill -s KILL $(cat $f); done; rm /run/cdi/*", False
    )
    cluster.start("containerd")
    eventually(lambda: cluster.sh("ctr version"))
    cluster.start("kubelet")
    # A kubelet that starts deletes its node's slices, and no pod is scheduled without them.
    eventually(lambda: not published(cluster, TICKETS))
    cluster.create(pod("later", share(1000)))
    cluster.unbound("later", "cannot allocate all claims")
    eventually(lambda: cluster.events("bare", NOT_PREPARED))
    time.sleep(AGENT_LATE_SECONDS)
    cluster.start("agent")

    # Sooner than the kubelet's own retry, which takes a minute or more.
    for name, old in before.items():
        assert grant_of(successor(cluster, old, 45)) == grant_of(old), name
    assert memory_seen(cluster, cluster.running("bare")) == 4096
    for name in ("meanwhile", "later"):
        cluster.running(name)
    assert sorted(cluster.audit().values()) == [1, 3]

    # With the agent up, the slices come back by themselves.
    cluster.restart("kubelet")
    cluster.run(pod("last", share(1000)))
    assert sorted(cluster.audit().values()) == [1, 4]


def test_a_ticket_serves_one_container_and_one_that_cannot_be_served_is_given_up(cluster):
    use_claims(cluster, NODE, agent={"evictAfterSeconds": 1})
    lent = {"cdi-devices.nri.io/container.side": "- nvidia.com/gpu=all"}
    both = [container("side", **GLIBC), container("main", share(4096))]
    job = cluster.run(pod("job", annotations=lent, containers=both))
    assert len(job["spec"]["resourceClaims"]) == 2
    assert memory_seen(cluster, job, "side") == 4096

    # Without the policy that keeps a ticket to its pod, the guard is what is left.
    binding = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
    actions = f"{binding}/gpuallot-tickets"
    cluster.request("PATCH", actions, {"spec": {"validationActions": ["Audit"]}})
    try:
        ticket = job["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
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
