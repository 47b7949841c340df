"""Merging and bounding keep every sum, and the accounts' size stays bounded."""

import random
import zlib
from itertools import pairwise

import pytest

from gpuallot.accounting.head import DAY, HOUR, KEPT_SECONDS, StoredPeriod, regrouped, settled_until
from gpuallot.accounting.packing import UnreadableError, check_version, pack, unpack
from gpuallot.accounting.periods import (
    NONE,
    OTHER,
    Key,
    Period,
    bounded,
    by_namespace,
    label_text,
    label_values,
    merged,
    packed,
    period_of,
    summary_of,
)
from gpuallot.accounting.query import Accounts, CardTime

EVERY_WAY = ("namespace", "queue", "workload", "model", "label:team", "label:run")


def any_period(chance, start, end, count):
    rows = {}
    for _ in range(count):
        team = chance.randrange(5)
        labels = label_text({"team": f"t{team}", "run": f"{chance.getrandbits(60):x}"})
        key = Key(
            f"ns{team}", f"q{team % 2}", f"job/{chance.randrange(99)}", chance.choice("AB"), labels
        )
        rows[key] = chance.randrange(1, 10**6), chance.randrange(10**5)
    return period_of(rows, start=start, end=end, capacity={"A": 10**9})


def totals(by, *periods):
    found = Accounts(periods, 0, 10**6).totals(by, 0, 10**6)
    return {name: (round(time.granted, 3), round(time.busy, 3)) for name, time in found.items()}


@pytest.mark.parametrize("seed", range(10))
def test_merging_changes_no_total(seed):
    chance = random.Random(seed)
    periods = [any_period(chance, n, n + 1, chance.randrange(30)) for n in range(4)]
    whole = merged([*periods, periods[-1]])
    assert (whole.start, whole.end, whole.capacity) == (0, 4, {"A": 5 * 10**9})
    for by in EVERY_WAY:
        assert totals(by, whole) == totals(by, *periods, periods[-1])


@pytest.mark.parametrize("seed", range(5))
def test_a_summary_has_the_same_totals_in_few_rows(seed):
    period = any_period(random.Random(seed), 0, 1, 100)
    summary = summary_of(period)
    assert (summary.size, summary.capacity) == (10, period.capacity)
    for by in ("namespace", "queue", "model"):
        assert totals(by, summary) == totals(by, period)


@pytest.mark.parametrize("most", [1, 2, 7, 20, 40, 100, 299])
def test_past_the_bound_small_rows_fold_and_no_time_is_lost(most):
    period = any_period(random.Random(most), 0, 1, 300)
    small = period.with_rows(bounded(dict(period.rows()), most))
    assert len(small.granted) <= most
    assert (sum(small.granted), sum(small.busy)) == (sum(period.granted), sum(period.busy))
    largest = sorted(period.rows(), key=lambda row: row[1], reverse=True)[: most * 3 // 4]
    assert set(largest) <= set(small.rows())
    if most >= 40:
        for by in ("namespace", "queue", "model", "label:team"):
            assert totals(by, small) == totals(by, period)
        assert OTHER in totals("label:run", small)


def test_a_period_is_folded_until_its_bytes_fit():
    period = any_period(random.Random(0), 0, 1, 500)
    data = packed(period, max_bytes=2000)
    assert len(data) <= 2000
    assert totals("namespace", unpack(data, Period)) == totals("namespace", period)


@pytest.mark.parametrize("bound", [{"max_rows": 200}, {"max_bytes": 20_000}])
def test_one_namespaces_labels_cost_no_other_its_names(bound):
    chance = random.Random(0)
    others = {Key(f"ns{n % 20}", "", f"job/{n}", "A", f",team={n % 7}"): (9, 0) for n in range(40)}
    odd = {
        Key("odd", "", f"pod/{n}", "A", f",{chance.randbytes(500).hex()}=1"): (1 + n % 20, 0)
        for n in range(400)
    }
    period = period_of(others | odd, start=0, end=1, capacity={})
    stored = unpack(packed(period, **bound), Period)
    assert stored.size < period.size
    assert others.items() <= dict(stored.rows()).items()
    assert totals("namespace", stored) == totals("namespace", period)


@pytest.mark.parametrize("max_bytes", [1, 400, 1000, 4500])
def test_long_labels_go_before_a_queue_or_a_model_does(max_bytes):
    chance = random.Random(max_bytes)
    rows = {
        Key("a", f"q{n % 3}", f"pod/{n}", "AB"[n % 2], f",k={chance.randbytes(900).hex()}"): (n, 0)
        for n in range(60)
    }
    period = period_of(rows, start=0, end=1, capacity={})
    data = packed(period, max_bytes=max_bytes)
    stored = unpack(data, Period)
    assert sum(stored.granted) == sum(period.granted)
    if max_bytes > 1:
        assert len(data) <= max_bytes
        assert all(totals(by, stored) == totals(by, period) for by in ("queue", "model"))


def test_a_namespaces_part_has_nothing_else():
    period = any_period(random.Random(0), 0, 1, 50)
    parts = by_namespace(period)
    assert all(
        set(part.names("namespace")) == {name} and not part.capacity for name, part in parts.items()
    )
    assert totals("workload", *parts.values()) == totals("workload", period)


def test_a_label_is_found_by_its_whole_key():
    text = label_text({"my-team": "a", "team": "b", "team2": "c", "empty": ""})
    assert [label_values([text], key)[0] for key in ("team", "eam", "empty")] == ["b", NONE, NONE]
    assert label_values([label_text({str(n): "x" * 63 for n in range(99)})], "1") == [OTHER]


@pytest.mark.parametrize("seed", range(2))
def test_a_hundred_days_stay_in_few_periods_with_no_hole(seed):
    chance, now, periods = random.Random(seed), 1_800_000_000.0, []
    end, settled = now + 100 * DAY, 0
    while now < end:
        step = 10 if end - now < 0.5 * HOUR else 60 if end - now < 3 * HOUR else 3 * HOUR
        before, now = now, now + step + chance.uniform(0, 1)
        groups = regrouped(periods, now)
        periods = [StoredPeriod("", group[0].start, group[-1].end) for group in groups]
        periods.append(StoredPeriod("", before, now))
        assert len(periods) <= 190
        earlier, settled = settled, settled_until(periods, now)
        assert earlier <= settled
    assert all(one.end == other.start for one, other in pairwise(periods))
    assert 0 <= now - KEPT_SECONDS - periods[0].start <= DAY + 3 * HOUR
    assert all(each.end - each.start < 70 for each in periods if each.end > now - 600)


def test_a_period_that_is_asked_for_in_part_counts_in_proportion():
    rows = {Key("a", "", "pod/x", "A", ""): (100_000, 50_000)}
    accounts = Accounts((period_of(rows, start=0, end=100, capacity={"A": 400_000}),), 0, 200)
    assert accounts.totals("queue", 75, 200) == {NONE: CardTime(25, 12.5)}
    assert accounts.totals_by_model("workload", 0, 50) == {("a/pod/x", "A"): CardTime(50, 25)}
    assert accounts.capacity(75, 200) == {"A": 100}
    series = accounts.series("namespace", 50, 200, 3)
    assert (series.granted, series.capacity) == ({"a": [1, 0, 0]}, [4, 0, 0])


def test_busy_time_that_is_reported_in_bursts_is_drawn_as_steady():
    key = Key("a", "", "pod/x", "A", "")
    periods = tuple(
        period_of({key: (10_000, n % 2 * 18_000)}, start=10 * n, end=10 * n + 10, capacity={})
        for n in range(12)
    )
    series = Accounts(periods, 0, 120).series("namespace", 0, 120, 96)
    assert series.busy["a"] == pytest.approx([0.9] * 96, abs=0.3)


def test_cards_that_are_always_busy_are_not_drawn_as_more():
    key = Key("a", "", "pod/x", "A", "")
    periods = tuple(
        period_of(
            {key: (480_000, n % 2 * 960_000)},
            start=60 * n,
            end=60 * n + 60,
            capacity={"A": 480_000},
        )
        for n in range(60)
    )
    whole, own = (
        Accounts(periods, 0, 3600, namespace).series("namespace", 0, 3600, 96).busy["a"]
        for namespace in (None, "a")
    )
    assert max(whole) == pytest.approx(8)
    assert sum(whole) / 96 == pytest.approx(8, rel=0.03)
    # One namespace's has no capacity to bound it, and its ends have reports on one side only.
    assert own[6:-6] == pytest.approx([8] * 84, rel=0.05)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"text",
        pack(period_of({}, start=0, end=1, capacity={}))[:-2],
        pack([1]),
        pack({"start": 0, "end": 1, "capacity": {}, "size": 1, "columns": [b""]}),
        zlib.compress(b"\x81\xa1\xff\x01"),
    ],
)
def test_damage_is_an_error(data):
    with pytest.raises(UnreadableError):
        unpack(data, Period)


def test_a_later_format_is_an_error():
    with pytest.raises(UnreadableError, match="version 2"):
        check_version(2)
