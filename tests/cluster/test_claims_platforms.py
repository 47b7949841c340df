"""Users' own claims, beside NVIDIA's operator and ComputeDomains, and under an admission plugin."""

from claiming import SLICES, claim, claiming, request
from harness import eventually, grant_of
from nvidias_operator import GPU_TOLERATION, is_evicted_for_an_upgrade
from operators import ours

CLASSES = "/apis/resource.k8s.io/v1/deviceclasses"


def test_only_a_claim_for_cards_is_known_to_a_driver_upgrade_and_tolerates_the_gpu_taint(cluster):
    nic = request() | {"exactly": {"deviceClassName": "nic.example.com"}}
    cluster.create(claim("card"), claim("nic", nic))
    for name in ("card", "nic"):
        stored = cluster.create(claiming("user", name), dryRun="All")
        assert is_evicted_for_an_upgrade(stored) is (name == "card")
        assert (GPU_TOLERATION in stored["spec"]["tolerations"]) is (name == "card")


def test_a_gang_with_an_imex_channel_keeps_its_claims_and_is_bound(cluster, add_node):
    driver, cliques = "compute-domain.nvidia.com", {"a": "one", "b": "two", "c": "two"}
    channels = "compute-domain-default-channel.nvidia.com"
    selectors = [{"cel": {"expression": f"device.driver == '{driver}'"}}]
    cluster.request(
        "POST", CLASSES, {"metadata": {"name": channels}, "spec": {"selectors": selectors}}
    )
    for name, clique in cliques.items():
        add_node(name, 10000)
        labels = {"metadata": {"labels": {"nvidia.com/gpu.clique": clique}}}
        cluster.request("PATCH", f"/api/v1/nodes/{name}", labels)
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        spec = {
            "driver": driver,
            "nodeName": name,
            "pool": pool,
            "devices": [{"name": "channel-0"}],
        }
        cluster.request("POST", SLICES, {"metadata": {"name": f"imex-{name}"}, "spec": spec})
    channel = claim("imex", request() | {"exactly": {"deviceClassName": channels}})
    cluster.create(channel | {"kind": "ResourceClaimTemplate", "spec": {"spec": channel["spec"]}})
    entry = {"name": "imex", "resourceClaimTemplateName": "imex"}
    try:
        for name in ("rank-0", "rank-1"):
            domain = {"gpuallot.io/require-domain": "nvidia.com/gpu.clique"}
            member = ours(name, "2", annotations=domain, resourceClaims=[entry])
            member["spec"]["containers"][0]["resources"]["claims"] = [{"name": "imex"}]
            assert entry in cluster.create(member)["spec"]["resourceClaims"]
        eventually(lambda: all(map(grant_of, cluster.pods())))
        assert {each["spec"]["nodeName"] for each in cluster.pods()} == {"b", "c"}
    finally:
        cluster.request("DELETE", SLICES, params={"fieldSelector": f"spec.driver={driver}"})
        cluster.request("DELETE", f"{CLASSES}/{channels}")
