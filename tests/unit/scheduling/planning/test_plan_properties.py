"""The planner against trying every placement, and every set of victims, on small clusters."""

from itertools import combinations
from random import Random

import pytest

from builders import share
from gpuallot.model.ledger import NOTHING, Charge
from gpuallot.placement.fitting import no_room, obstacle
from gpuallot.placement.hosts import NO_HOST
from gpuallot.scheduling.planning.plan import JobPlan
from planning import Cluster, cards, member

ASKS = [cards(1), cards(1), cards(2), cards(3), {}, share(3000), share(5000), share(6000, 60)]
ASKS += [share(4000, cards=2), share(2000, 50)]


def some_cluster(random, *, residents):
    cluster = Cluster()
    for number in range(random.randint(1, 3)):
        sizes = [random.choice([10000, 10000, 6000]) for _ in range(random.randint(1, 4))]
        labels = {"rack": random.choice("ab"), "pool": random.choice("xy")}
        cluster.node(f"n{number}", sizes, labels, cpu=random.choice([4, 8, 8]))
    for _ in range(residents):
        gang = random.choice([None, None, "g1", "g2"])
        cluster.run(
            random.choice(cluster.cache.nodes()),
            random.choice([each for each in ASKS if each or gang]) | {"cpu": random.choice([0, 1])},
            gang=gang,
            size=2 if gang == "g1" else 3,
            priority=random.choice([0, 0, 1]),
            labels={"app": random.choice("abc")},
        )
    return cluster


def some_job(random, cluster, *, most):
    kinds = [
        (random.choice(ASKS) | {"cpu": random.choice([0, 1, 3])}, random.choice(["", "", "", "x"]))
        for _ in range(random.randint(1, 3))
    ]
    chosen = [random.choice(kinds) for _ in range(random.randint(1, most))]
    pods = [
        member(f"m{number}", limits, nodeSelector={"pool": pool} if pool else {})
        for number, (limits, pool) in enumerate(chosen)
    ]
    minimum = random.choice([len(pods), len(pods), random.randint(1, len(pods))])
    return cluster.gang(*pods, minimum=minimum, required_domain=random.choice(["", "", "rack"]))


def state_without(cluster, gone=()):
    """What is used of each card, and free of each node, when these pods have gone."""
    view = cluster.cache.without(*(info.pod.uid for info in gone))
    nodes = cluster.cache.nodes()
    used = {(n, uuid): charge for n in nodes for uuid, charge in view.ledger(n).used.items()}
    freed = {n: [info.host for info in gone if info.node == n and not info.holding] for n in nodes}
    return used, {n: sum(freed[n], view.room(n)).cpu_milli for n in nodes}


def can_fit(cluster, job, gone=()):
    """Try every node and every set of cards for every choice of members."""
    cache = cluster.cache

    def extend(members, nodes, used, cpu):
        if not members:
            return True
        info, *rest = members
        for node in nodes:
            labels, spec = cache.host(node).metadata.labels, cache.spec(node)
            if not info.pod.spec.node_selector.items() <= labels.items():
                continue
            if info.host.cpu_milli > max(cpu[node], 0):
                continue
            wanted = info.demand and info.demand.containers["main"]
            free = [
                card
                for card in (spec.cards if wanted else ())
                if not obstacle(wanted, card, used.get((node, card.uuid), NOTHING), spec.max_shares)
            ]
            for chosen in combinations(free, wanted.cards if wanted else 0):
                more = {
                    (node, c.uuid): used.get((node, c.uuid), NOTHING) + Charge.of(wanted.on(c))
                    for c in chosen
                }
                if extend(rest, nodes, used | more, cpu | {node: cpu[node] - info.host.cpu_milli}):
                    return True
        return False

    racks = [[n for n in cache.nodes() if cache.host(n).metadata.labels["rack"] == r] for r in "ab"]
    domains = racks if job.gang.required_domain else [cache.nodes()]
    state = state_without(cluster, gone)
    sets = combinations(job.waiting, job.needed)
    return any(extend(members, nodes, *state) for members in sets for nodes in domains)


def assert_sound(cluster, job, plan, gone=()):
    cache, (used, cpu) = cluster.cache, state_without(cluster, gone)
    assert len(plan.members) >= job.needed
    everyone = [info.pod.uid for info in (*(each.info for each in plan.members), *plan.left)]
    assert sorted(everyone) == sorted(info.pod.uid for info in job.waiting)
    for info, offer in plan.members:
        spec, asked = cache.spec(info.node), cache.read(info.pod).demand
        assert info.pod.spec.node_selector.items() <= cache.host(info.node).metadata.labels.items()
        assert info.host == NO_HOST or info.host.cpu_milli <= cpu[info.node]
        cpu[info.node] -= info.host.cpu_milli
        assert (offer is None) == (asked is None)
        charges = info.holding.charges if offer else {}
        assert len(charges) == (asked.containers["main"].cards if asked else 0)
        for card in (card for card in spec.cards if card.uuid in charges):
            before = used.get((info.node, card.uuid), NOTHING)
            assert charges[card.uuid] == Charge.of(asked.containers["main"].on(card))
            assert no_room(charges[card.uuid], before, card, spec.max_shares) is None
            used[info.node, card.uuid] = before + charges[card.uuid]
    if job.gang.required_domain:
        assert len({cache.host(node).metadata.labels["rack"] for node in plan.nodes}) == 1


def check_plan(seed):
    random = Random(seed)
    cluster = some_cluster(random, residents=random.randint(0, 3))
    job, before = some_job(random, cluster, most=5), state_without(cluster)
    plan = cluster.plan(job)
    assert isinstance(plan, JobPlan) == can_fit(cluster, job), (seed, str(plan))
    if isinstance(plan, JobPlan):
        assert_sound(cluster, job, plan)
    assert state_without(cluster) == before
    every = [*cluster.cache.tenants(), *(i for j in cluster.jobs.gangs() for i in j.bound)]
    emptied = {info.pod.uid: info for info in every}.values()
    assert (cluster.planner.never_fits(job) is None) == can_fit(cluster, job, emptied), seed


def lawful_sets(candidates, allowed):
    """Every set of pods that leaves each job whole, at its minimum or gone, within the budget."""
    sets = [((), -1)]
    for job, _, tier, _ in candidates:
        sizes = range(1, len(job.bound) + 1)
        minimum = job.gang.minimum if job.gang else 1
        counts = [n for n in sizes if n == len(job.bound) or len(job.bound) - n >= minimum]
        own = [each for count in counts for each in combinations(job.bound, count)]
        sets += [(pods + more, max(top, tier)) for pods, top in sets for more in own]
    return {
        frozenset(info.pod.uid for info in pods): (pods, top)
        for pods, top in sets
        if sum(info.pod.metadata.labels["app"] == "a" for info in pods) <= allowed
    }


def check_victims(seed, *, residents):
    random = Random(seed)
    cluster = some_cluster(random, residents=residents)
    job, allowed = some_job(random, cluster, most=3), random.choice([0, 1, 9, 9])
    cluster.budget("a", allowed)
    candidates = cluster.planner.outranked(cluster.cache, job)
    lawful, plan = lawful_sets(candidates, allowed), cluster.preempt(job)
    if plan:
        gone = frozenset(info.pod.uid for victim in plan.victims for info in victim.pods)
        assert gone in lawful, seed
        assert_sound(cluster, job, plan, lawful[gone][0])
        assert not any(can_fit(cluster, job, lawful[s][0]) for s in lawful if s < gone), seed
    if sum(len(each.job.bound) for each in candidates) <= 8:
        ordered = sorted(lawful.values(), key=lambda each: (each[1], len(each[0])))
        best = next(
            ((top, len(pods)) for pods, top in ordered if can_fit(cluster, job, pods)), None
        )
        assert (plan and (lawful[gone][1], len(gone))) == best, seed


@pytest.mark.parametrize("start", range(0, 200, 50))
def test_a_plan_is_sound_and_exists_whenever_any_placement_does(start):
    for seed in range(start, start + 50):
        check_plan(seed)


@pytest.mark.parametrize("residents", [6, 24])
def test_victims_are_lawful_none_is_needless_and_among_a_few_they_are_the_fewest(residents):
    for seed in range(40):
        check_victims(seed, residents=residents)
