"""Background shares: how a pod asks for one, what it is charged, and what is refused."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from allocations import NODE, allocated, device, naming, records
from builders import GPU, container, limit_range, pod, share, typed_pod, uuid
from claiming import claim, request
from gpuallot.control.webhook.patches import demand_warnings, route_demand
from gpuallot.dialects import BadDemandError, read_demand
from gpuallot.dialects.claims import refusal, refusal_at_creation
from gpuallot.dialects.gangs.admission import admitted
from gpuallot.dialects.ranges import Bounds
from gpuallot.model.grant import GrantedCard, read_grant
from gpuallot.model.ledger import Charge, Ledger
from gpuallot.model.limit_range import LimitRange
from gpuallot.model.names import BACKGROUND, BURST, GANG, GANG_SIZE, MIRROR, TERMS
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod, PodClaim, PodStatus
from gpuallot.placement.cards import choose_cards
from gpuallot.placement.check import check_grant
from peers import demand_of, env, patched, stored

ON = {BACKGROUND: "true"}
PRIORITY = "nvidia.com/priority"
HAMI = {GPU: 1, "nvidia.com/gpumem": 4096, "nvidia.com/gpucores": 30}
VOLCANO = {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 4096}
TKESTACK = {"tencent.com/vcuda-core": 20, "tencent.com/vcuda-memory": 16}
FORCED = env(GPU_CORE_UTILIZATION_POLICY="force")


def in_a_gang(manifest):
    metadata = manifest["metadata"]
    metadata["labels"] = {GANG: "job"}
    metadata["annotations"] = metadata.get("annotations", {}) | {GANG_SIZE: "2"}
    return manifest


@pytest.mark.parametrize(
    ("manifest", "cap"),
    [
        (pod("p", share(4096), annotations=ON), None),
        (pod("p", share(4096, 30), annotations=ON), 30),
        (pod("p", share(compute=25), annotations={BACKGROUND: " True"}), 25),
        (pod("p", share(4096, 30), annotations=ON | {BURST: "true"}), 100),
        (pod("p", HAMI, annotations=ON), 100),
        (pod("p", HAMI | {"nvidia.com/gpucores": 100}, annotations=ON), 100),
        (pod("p", HAMI | {PRIORITY: 0}, annotations=ON), 100),
        (pod("p", HAMI | {PRIORITY: 1}), 100),
        (pod("p", HAMI | {PRIORITY: 2}, main=FORCED), 30),
        (pod("p", VOLCANO, annotations=ON), None),
        (pod("p", TKESTACK, annotations=ON), 20),
        (pod("p", {"aliyun.com/gpu-mem": 4}, annotations=ON), None),
        (pod("p", annotations=ON | {"gpu-fraction": "0.25"}), None),
    ],
)
def test_in_each_dialect_it_fits_a_card_whose_compute_is_all_reserved(manifest, cap):
    demand = demand_of(manifest)
    full = Ledger(NODE, {uuid(n): Charge(1024, 100, 1) for n in (0, 1)})
    placed = choose_cards(demand, full)
    assert placed.grant.containers == {"main": (GrantedCard(uuid(0), 4096, 0, background=True),)}
    assert (placed.holding.total().compute, placed.holding.background) == (0, True)
    assert demand.bursts.get("main") == cap
    assert check_grant(demand, read_grant(placed.grant.to_text()), full) is None


def test_only_a_background_grant_has_the_key_and_the_node_checks_it():
    plain, behind = (demand_of(pod("p", share(4096), annotations=each)) for each in ({}, ON))
    grant, other = (choose_cards(each, Ledger(NODE)).grant for each in (plain, behind))
    assert "background" not in grant.to_text()
    assert "was granted 4096 MiB, background" in str(check_grant(plain, other, Ledger(NODE)))
    assert "in the background, but" in str(check_grant(behind, grant, Ledger(NODE)))


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (pod("p", share(4096), annotations={BACKGROUND: "yes"}), '"yes" is neither'),
        (pod("p", share(4096), annotations={"gpuallot.io/backgound": "true"}), BACKGROUND),
        (pod("p", {GPU: 2}, annotations=ON), "2 whole cards, and only a share"),
        (pod("p", share(compute=100), annotations=ON), "1 whole card, and only a share"),
        (pod("p", {"nvidia.com/mig-1g.5gb": 1}, annotations=ON), "only a share"),
        (in_a_gang(pod("p", share(4096), annotations=ON)), 'gang "job" can\'t be background'),
        (pod("p", share(4096), annotations={"gpuallot.io/idle-timeout": "30"}), "idle-timeout"),
        (pod("p", share(4096), annotations={"gpuallot.io/movable": "1"}), "movable"),
    ],
)
def test_a_refusal_names_its_cause(manifest, words):
    with pytest.raises(BadDemandError) as caught:
        route_demand(manifest)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("manifest", "warning"),
    [
        (pod("p", HAMI), None),
        (pod("p", HAMI | {PRIORITY: 0}), None),
        (pod("p", HAMI | {PRIORITY: 1}, annotations={BACKGROUND: "false"}), None),
        (pod("p", {GPU: 1, PRIORITY: 1}), "all of a card's compute"),
        (pod("p", HAMI | {"nvidia.com/gpucores": 100, PRIORITY: 1}), "all of a card's compute"),
        (pod("p", HAMI | {GPU: 2, PRIORITY: 1}), "its cards might wait"),
        (in_a_gang(pod("p", HAMI | {PRIORITY: 1})), "pods of one job"),
    ],
)
def test_hamis_other_pods_run_as_before(manifest, warning):
    (wanted,) = demand_of(manifest).containers.values()
    assert not wanted.background
    assert [warning in each for each in demand_warnings(manifest)] == ([True] if warning else [])


def test_hamis_priority_is_each_containers_under_any_name_and_is_warned_of():
    containers = [container("low", HAMI | {"example.com/rank": 1}), container("usual", HAMI)]
    demand = demand_of(
        pod("p", containers=containers), resourceNames={"example.com/rank": PRIORITY}
    )
    assert [each.background for each in demand.containers.values()] == [True, False]
    assert not demand.is_background
    (warning,) = demand_warnings(pod("p", HAMI | {PRIORITY: 1}))
    assert "also waits for shares that name no priority" in warning


def test_a_pod_that_turns_out_to_be_in_a_gang_loses_what_its_priority_gave_it():
    given = msgspec.convert(in_a_gang(stored(pod("p", HAMI | {PRIORITY: 1}))), Pod)
    assert read_demand(given).is_background
    member = admitted(given, groups={}, peers=PeersConfig())
    assert read_demand(member).containers["main"].compute == 30


def test_what_a_pod_was_created_as_stands():
    earlier = typed_pod("p", HAMI | {PRIORITY: 1}, annotations=ON)
    assert read_demand(earlier).containers["main"].compute == 30
    manifest = stored(pod("p", share(4096), annotations=ON))
    annotations = manifest["metadata"]["annotations"]
    assert json.loads(annotations[TERMS]) == {"version": 3, "background": ["main"]}
    annotations[BACKGROUND] = "false"
    assert read_demand(msgspec.convert(manifest, Pod)).is_background
    assert not demand_of(manifest).is_background


def test_a_static_pod_goes_by_its_annotation():
    assert read_demand(typed_pod("p", share(4096), annotations=ON | {MIRROR: "x"})).is_background


def test_a_namespaces_default_and_largest_compute_are_about_its_cap():
    def cap(limits, **item):
        manifest = pod("p", limits, annotations=ON)
        bounds = Bounds([msgspec.convert(limit_range(**item), LimitRange)])
        given = patched(manifest, route_demand(manifest, bounds=bounds))
        demand = read_demand(msgspec.convert(given, Pod))
        assert demand.is_background
        return demand.bursts["main"]

    assert cap(share(4096), default=share(compute=20)) == 20
    assert cap(share(4096, 30), max=share(compute=50)) == cap(HAMI, max=share(compute=50)) == 30
    for limits in (share(4096), share(4096, 60)):
        with pytest.raises(BadDemandError, match="allows at most"):
            cap(limits, max=share(compute=50))


def claiming(annotations=ON, *, named=False):
    made = naming(main="x")
    entry = PodClaim("x", claim_name="x") if named else PodClaim("x", template_name="x")
    return replace(
        made,
        metadata=replace(made.metadata, annotations=annotations),
        spec=replace(made.spec, resource_claims=(entry,)),
        status=PodStatus(resource_claim_statuses=(PodClaim("x", claim_name="x"),)),
    )


@pytest.mark.parametrize("annotations", [ON, {}])
def test_a_claims_share_of_memory_follows_its_pod(annotations):
    made = claiming(annotations)
    assert refusal_at_creation(made, {"x": claim("x", request(memory="4Gi"))}) is None
    (record,) = records(made, allocated("x", device("a", 0, 4096))).values()
    due = (GrantedCard(uuid(0), 4096, 0, background=bool(annotations)),)
    assert record.shares == record.grant.containers["a"] == due


@pytest.mark.parametrize(
    ("made", "capacity", "given", "words"),
    [
        (claiming(), {}, device("a", 0), "ask for the capacity memory"),
        (claiming(), {"memory": "1Gi", "compute": 9}, device("a", 0, 1024, 9), "and no compute"),
        (claiming(named=True), {"memory": "1Gi"}, device("a", 0, 1024), "ResourceClaimTemplate"),
    ],
)
def test_other_claims_are_refused_unless_their_pod_runs(made, capacity, given, words):
    assert words in refusal_at_creation(made, {"x": claim("x", request(**capacity))})
    assert words in refusal(made, allocated("x", given), NODE)
    running = replace(made, status=replace(made.status, phase="Running"))
    assert refusal(running, allocated("x", given), NODE) is None
