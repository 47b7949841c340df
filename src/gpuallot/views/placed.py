"""A pod that has its cards: what it uses of them, who shares them, and why it got these."""

from collections.abc import Iterator
from itertools import combinations
from typing import Final

from msgspec.structs import replace

from gpuallot.dialects import demand_or_none
from gpuallot.model.cards import Decider
from gpuallot.model.demand import Closeness, PodDemand, Policy
from gpuallot.model.grant import Grant, UnreadableGrantError, read_grant
from gpuallot.model.ledger import NOTHING, Holding, Ledger
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted
from gpuallot.placement.hosts import host_of
from gpuallot.placement.links import links_of
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.census import free_mib
from gpuallot.views.amounts import amounts_used
from gpuallot.views.explanation import Explanation, HeldCard, Obstacle
from gpuallot.views.filters import hosts_refusing
from gpuallot.views.fit_report import choices
from gpuallot.views.state import ClusterState

_POLICIES: Final = {
    Policy.FIT: "the cards where it leaves the least room that other pods can't use",
    Policy.PACK: "the fullest node, then its fullest cards",
    Policy.SPREAD: "the emptiest node, then its emptiest cards",
}


def placed(
    base: Explanation, pod: Pod, demand: PodDemand, cache: Cache, cluster: ClusterState
) -> Explanation:
    """Explain a pod that has a grant."""
    node = pod.spec.node_name
    try:
        grant = read_grant(pod.grant_text or "")
    except UnreadableGrantError as error:
        return replace(base, outcome="held", reason=f"it is on {node}, but {error}")
    ledger = cache.ledger(node)
    about = with_cards(base, pod, grant, Holding.of(grant, demand.stages), ledger, cache, cluster)
    links = list(_link_remarks(demand, grant, ledger)) if ledger else []
    if ledger and ledger.node.decider is Decider.KUBELET:
        return replace(about, remarks=[f"The kubelet of {node} chose its cards.", *links])
    names_its_own = demand_or_none(pod, Policy.FIT) == demand_or_none(pod, Policy.SPREAD)
    if cluster.settings is None and not names_its_own:
        return replace(about, remarks=links)
    remarks = [f"Policy {demand.policy} chooses {_POLICIES[demand.policy]}.", *links]
    if cluster.all_pods and demand.policy is Policy.FIT:
        others = set(cache.nodes()) - {node}
        others -= hosts_refusing(pod, cluster, others).keys()
        strands = choices(cache.placer(), demand, host_of(pod), node, grant, sorted(others))
        about = replace(about, strands=list(strands))
    if ledger and cluster.all_pods:
        remarks.append(_if_placed_again(pod, demand, grant, cache))
    return replace(about, remarks=remarks)


def with_cards(
    base: Explanation,
    pod: Pod,
    grant: Grant,
    holding: Holding,
    others: Ledger | None,
    cache: Cache,
    cluster: ClusterState,
) -> Explanation:
    """List the pod's cards. `others` is the pod's node without it."""
    node = pod.spec.node_name
    cards = [
        _in_use(card, pod, cache, cluster)
        for card in _held_cards(grant, holding, others, cluster.all_pods)
    ]
    reason = f"it has its cards on {node}"
    about = replace(base, outcome="placed", reason=reason, grant=grant, cards=cards)
    if pod.status.phase != "Pending":
        timeout = cache.opt_ins.idle_timeout(pod)
        return replace(about, idle_seconds=cluster.idle_seconds(pod), idle_timeout_seconds=timeout)
    found = []
    if others and others.node.closed:
        fix = "`gpuallot doctor` says how to open it."
        found.append(Obstacle(f"{node} is closed to GPU pods: {others.node.closed}", fix))
    return replace(about, outcome="held", reason=f"{reason}, and has not started", obstacles=found)


def _in_use(card: HeldCard, pod: Pod, cache: Cache, cluster: ClusterState) -> HeldCard:
    node = pod.spec.node_name
    beside = {
        tenant.pod.full_name
        for tenant in cache.tenants_on(node)
        if tenant.holding and card.uuid in tenant.holding.charges
    }
    beside.update(
        f"{claim.metadata.namespace}/{user.name}"
        for claim, holding in cache.claimed.on(node)
        if card.uuid in holding.charges
        for user in claim.status.reserved_for
    )
    card = replace(card, neighbours=sorted(beside - {pod.full_name}))
    reports = (report for report in cluster.live_reports if report.name == node)
    use = next((c for report in reports for c in report.spec.cards if c.uuid == card.uuid), None)
    if use is None or pod.status.phase == "Pending":
        return card
    # A claim's request stands in for its containers, which the report names.
    own = [
        each
        for each in use.containers
        if (each.namespace, each.pod) == (pod.namespace, pod.name)
        and (each.container == card.container or "/" in card.container)
    ]
    memory, compute = amounts_used(own, [use])
    return replace(card, used_mib=memory, used_compute=compute)


def _held_cards(
    grant: Grant, holding: Holding, others: Ledger | None, whole_view: bool
) -> Iterator[HeldCard]:
    # An instance that is made on demand is listed only while it is held.
    cards = others.plus(holding).node.cards if others else ()
    known = {card.uuid: (index, card) for index, card in enumerate(cards)}
    for container, parts in grant.containers.items():
        for part in parts:
            held = HeldCard(container, part.uuid, part.amount())
            if others and part.uuid in known:
                (index, card), used = known[part.uuid], others.used.get(part.uuid, NOTHING)
                cordon = None if card.cordon is None else "cordoned"
                trouble = cordon if card.healthy else f"unhealthy: {card.fault or 'no cause given'}"
                held = replace(held, index=index, model=card.model, trouble=trouble)
                if whole_view:
                    left = free_mib(card, used + holding.charges[part.uuid])
                    held = replace(held, other_shares=used.shares, free_mib=left)
            elif others:
                held = replace(held, trouble="the node no longer lists this card")
            yield held


def _link_remarks(demand: PodDemand, grant: Grant, ledger: Ledger) -> Iterator[str]:
    links = links_of(ledger.node)
    positions = {card.uuid: index for index, card in enumerate(ledger.node.cards)}
    for container, parts in grant.containers.items():
        cards = [positions[part.uuid] for part in parts if part.uuid in positions]
        pairs = list(combinations(cards, 2))
        if linked := sum(links.meets(*pair, Closeness.NVLINK) for pair in pairs):
            yield f"{container}: NVLink joins {linked} of {counted(len(pairs), 'pair')} of cards."
        for verb, wanted in (("requires", demand.required), ("prefers", demand.preferred)):
            for closeness in wanted:
                met = all(links.meets(*pair, closeness) for pair in pairs)
                met &= not any(links.lacks(card, [closeness]) for card in cards)
                yield f"{container} {verb} {closeness}, and {'has' if met else 'goes without'} it."


def _if_placed_again(pod: Pod, demand: PodDemand, grant: Grant, cache: Cache) -> str:
    """The cluster as it was at the time is not kept, so today's has to stand in."""
    node = pod.spec.node_name
    offer = cache.offer(pod, demand, node)
    if isinstance(offer, Refusal):
        return f"Placed again now, it would not get {node}: {offer}."
    if offer.placement.grant.containers == grant.containers:
        return f"Placed again on {node} now, it would get the same cards."
    return f"Placed again on {node} now, it would get other cards; a grant never changes."
