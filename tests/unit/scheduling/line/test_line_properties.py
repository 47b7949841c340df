"""What holds of the line whatever the queues and jobs are."""

from hypothesis import given, settings
from hypothesis import strategies as st

from builders import share
from gpuallot.model.usage import CARD
from gpuallot.scheduling.line.types import Cause
from lining import World, queue

# `a` and `b` are under `p`, and no Queue lists `x`.
TEAMS = st.sampled_from("abcpx")
SIZES = st.sampled_from([1, 1, 2, 4, share(1000), share(3333), share(7000)])
JOBS = st.tuples(SIZES, TEAMS, st.sampled_from([1, 1, 1, 2]), st.sampled_from([0, 0, 5]))


@st.composite
def queues(draw):
    def one(name, least=0, **spec):
        quota = least + draw(st.sampled_from([0, 0.3, 1, 2, 3]))
        more = draw(st.sampled_from([None, None, 0, 0.7, 2]))
        limit = None if more is None else quota + more
        return queue(name, quota, limit=limit, weight=draw(st.integers(1, 3)), **spec)

    children = [one(name, parent="p") for name in "ab"]
    return [one("p", sum(each.spec.quota.cards for each in children)), *children, one("c")]


class Watched(World):
    """Checks each start as it is made."""

    def carry_out(self, start):
        tree, used = self.cache.queues, self.cache.usage
        super().carry_out(start)
        for team in tree.teams.values():
            assert team.limit.allows(used(team.name))
        if start.cause is Cause.RECLAIM:
            assert not tree[start.job.queue].quota.borrowed(used(start.job.queue)) or (
                tree[start.job.queue].children
            )
        for victim in start.room.victims:
            if start.cause is Cause.PRIORITY:
                assert (victim.queue, True) == (
                    start.job.queue,
                    victim.priority < start.job.priority,
                )
            elif not tree[victim.queue].children:
                assert victim.queue != start.job.queue
                assert tree[victim.queue].quota.borrowed(used(victim.queue) + victim.usage)


@settings(max_examples=20, deadline=None)
@given(queues(), st.lists(JOBS | st.integers(0, 20), min_size=8, max_size=20), st.booleans())
def test_no_limit_is_passed_and_reclaim_never_goes_round_in_circles(tree, steps, holds):
    world = Watched(4, 4, queues=tree, hold=0 if holds else 10**6)
    for number, step in enumerate(steps):
        if isinstance(step, int):
            world.end(f"j{step}")
        else:
            limits, team, pods, priority = step
            world.submit(f"j{number}", limits, team, pods=pods, priority=priority)
        # This fails if passes never stop starting jobs.
        world.settle()


@settings(max_examples=10, deadline=None)
@given(st.lists(st.integers(1, 999), min_size=1, max_size=9))
def test_shares_that_add_up_to_the_quota_are_all_owed_and_a_speck_more_is_not(parts):
    world = World(1, queues=[queue("a", sum(parts) / 10000), queue("b")])
    world.start("borrower", 1, "b")
    for number, mib in enumerate(parts):
        world.submit(f"a{number}", share(mib), "a")
    world.submit("speck", share(1), "a").feed()
    assert world.line.places(world.cluster())["speck"].number == len(parts) + 1
    assert world.end("speck").settle() == [f"a{number}" for number in range(len(parts))]
    assert world.cache.usage("a").total == sum(parts) * CARD // 10000
    world.end("borrower").start("filler", share(10000 - sum(parts)), "b")
    assert world.submit("speck", share(1), "a").settle() == []
