"""Each pod's time is counted once, whatever is missed, repeated or late."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuallot.accounting.folding import (
    REMEMBERED_SECONDS,
    TRUSTED_SECONDS,
    Cursors,
    Folding,
    Sighting,
    is_closed,
    is_nearly_all,
)
from gpuallot.accounting.head import Head, StoredPeriod
from gpuallot.accounting.packing import pack, unpack
from gpuallot.model.tally import CardSeconds, PodTally
from gpuallot.model.usage import CARD

HOLDING = Sighting(holding=True)


def tally(name, *, start, at, cards=0.5, ended=False):
    """It is busy for half of what it is granted."""
    granted = cards * (at - start)
    seconds = {"A100": CardSeconds(granted, granted / 2)}
    held = {"A100": int(cards * CARD)}
    return PodTally(name, "team", name, start, at, ended, held=held, seconds=seconds)


class Book:
    def __init__(self, began=0):
        self.head, self.cursors = Head(0, began, began), {}
        self.granted, self.busy, self.closed = Counter(), Counter(), Counter()

    def count(self, now, *pods):
        folding = Folding(self.head, self.cursors, now)
        for each, seen in pods:
            folding.add(each, queue="by-label", seen=seen)
        return folding

    def commit(self, now, *pods):
        folding = self.count(now, *pods)
        for key, (granted, busy) in folding.rows.items():
            self.granted[key.workload] += granted / 1000
            self.busy[key.workload] += busy / 1000
        self.closed.update(each.name for each in folding.closed)
        self.cursors = unpack(pack(folding.cursors()), Cursors)
        self.head = replace(self.head, through=now)
        return folding


@pytest.mark.parametrize("seed", range(60))
def test_time_is_counted_once_whenever_commits_and_reports_come(seed):
    chance, book = random.Random(seed), Book()
    lives = {}
    for n in range(8):
        start = chance.uniform(0, 3000)
        lives[f"p{n}"] = start, start + chance.expovariate(1 / 400), chance.choice((0.125, 1, 8))
    now = reported = 0
    while reported <= max(end for _, end, _ in lives.values()):
        # Control sees no pod end while it is away, and an agent may be silent for minutes.
        was_away = chance.random() < 0.1
        before, now = now, now + (chance.uniform(60, 400) if was_away else chance.uniform(1, 60))
        if chance.random() < 0.5 or now - reported > 400:
            reported = chance.uniform(max(reported, before), now)
        pods = []
        for name, (start, end, cards) in lives.items():
            seen = HOLDING if end > now else Sighting()
            if before < end <= now and not was_away:
                seen = Sighting(ended_at=end)
            if start <= reported:
                at = min(reported, end)
                pods.append((tally(name, start=start, at=at, cards=cards, ended=at == end), seen))
            elif start <= now and seen != Sighting():
                pods.append((tally(name, start=start, at=start, cards=cards), seen))
        book.commit(now, *pods, *pods[: chance.randrange(3)])
    for name, (start, end, cards) in lives.items():
        assert book.granted[f"pod/{name}"] == pytest.approx(cards * (end - start), abs=0.01)
        assert book.busy[f"pod/{name}"] == pytest.approx(cards * (end - start) / 2, abs=0.01)
    assert book.closed == Counter(lives.keys())


def test_a_dead_nodes_pod_counts_until_control_sees_it_go_whatever_its_agent_says_later():
    book, last = Book(), tally("a", start=0, at=10)
    book.commit(1000, (last, HOLDING))
    book.commit(1060, (last, Sighting(ended_at=1020)))
    book.commit(1120, (last, Sighting()))
    late = tally("a", start=0, at=5000, ended=True)
    assert not is_closed(late, book.cursors)
    book.commit(5001, (late, Sighting()))
    assert book.granted["pod/a"] == 510
    assert is_closed(late, book.cursors)


def test_time_from_before_the_accounts_began_is_left_out():
    book = Book(began=1000)
    ended = tally("b", start=0, at=900, ended=True)
    book.commit(1100, (tally("a", start=0, at=1100), HOLDING), (ended, Sighting()))
    assert (book.granted, book.busy) == ({"pod/a": 50}, {"pod/a": 25})


@pytest.mark.parametrize("absence", [60, 3 * REMEMBERED_SECONDS])
def test_a_report_that_is_deleted_and_comes_back_counts_nothing_twice(absence):
    book = Book()
    book.commit(6000, (tally("a", start=0, at=6000), HOLDING))
    for now in range(6060, 6000 + absence + 1, 60):
        book.commit(now)
    assert bool(book.cursors) == (absence < REMEMBERED_SECONDS)
    book.commit(now + 60, (tally("a", start=0, at=now + 60), HOLDING))
    assert book.granted["pod/a"] == (6000 + min(absence, REMEMBERED_SECONDS) + 60) / 2


def test_busy_time_goes_on_after_an_agent_has_lost_its_count():
    book = Book()
    book.commit(100, (tally("a", start=0, at=100), HOLDING))
    for now, busy in (200, 1), (300, 11):
        again = replace(tally("a", start=0, at=now), seconds={"A100": CardSeconds(now / 2, busy)})
        book.commit(now, (again, HOLDING))
    assert (book.granted["pod/a"], book.busy["pod/a"]) == (150, 35)


def test_a_command_takes_a_pod_to_run_on_only_for_a_while_and_keeps_its_queue():
    book, last = Book(), tally("a", start=0, at=10, cards=1)
    book.commit(1000, (last, Sighting(holding=True, queue="by-group")))
    for now, seconds in (1030, 30), (9000, TRUSTED_SECONDS):
        ((key, times),) = book.count(now, (last, None)).rows.items()
        assert (key.queue, times) == ("by-group", (seconds * 1000, 0))
    book.commit(1060, (last, Sighting()))
    assert not book.count(1090, (last, None)).rows


def test_absurd_figures_can_still_be_stored():
    seconds = {"A100": CardSeconds(1e308, -1e308)}
    absurd = replace(tally("a", start=0, at=-1e300, cards=1e12), seconds=seconds)
    book = Book()
    book.commit(10, (absurd, HOLDING))
    assert book.granted["pod/a"] < 2**44
    assert not book.busy["pod/a"]


def test_the_unstored_time_is_passed_over_only_beside_a_thousand_times_as_much():
    day = 24 * 3600
    head = Head(generation=1, began=0, through=day, periods=(StoredPeriod("p", 0, day),))
    assert is_nearly_all(head, since=-6 * day, now=day + 60)
    assert not is_nearly_all(head, since=-6 * day, now=day + 100)
    assert not is_nearly_all(head, since=day - 3600, now=day + 60)
    assert not is_nearly_all(Head(generation=0, began=0, through=day), since=0, now=day)
