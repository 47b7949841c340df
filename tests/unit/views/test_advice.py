"""`suggest`: the sizes that it gives, and what it says of them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from builders import typed_node, typed_pod
from gpuallot.accounting.peaks import peaks_of
from gpuallot.dialects import read_demand
from gpuallot.model.tally import COMPUTE_BINS, ContainerTally
from gpuallot.views.advice import advise
from gpuallot.views.advice_text import advice_lines
from gpuallot.views.sizing import size
from viewing import resident, tally, text_of

CARD_MIB = 16384
WHOLE = {"whole": True, "granted_mib": CARD_MIB, "granted_compute": 100}


def hour(**parts):
    """A histogram from the part of an hour at each percent, as in `at20=0.5`."""
    return tuple(3600 * parts.get(f"at{bound}", 0) for bound in COMPUTE_BINS)


def advice(*tallies, earlier=()):
    return advise(
        namespace="default",
        workload="deploy/serve",
        pods=[resident(each.name, "a", (0, 4096, 0)) for each in tallies],
        tallies={each.uid: each for each in tallies},
        peaks=[replace(peak, workload="deploy/serve") for peak in peaks_of(earlier)],
    )


@pytest.mark.parametrize(
    ("seen", "limits"),
    [
        ({"peak_mib": 1000}, {"memory": "1280Mi"}),
        ({"peak_mib": 4000}, {"memory": "4Gi"}),
        ({"peak_mib": 1000, "cards": 2}, {"cards": "2", "memory": "1280Mi"}),
        ({"peak_mib": 3000, "refusals": 1, "wanted_mib": 6000}, {"memory": "12032Mi"}),
        ({"peak_mib": 3000, "refusals": 1, "wanted_mib": 99999}, {"memory": "16Gi"}),
        ({"granted_mib": 100, "refusals": 3}, {"memory": "4Gi"}),
        (
            WHOLE | {"peak_mib": 3000, "compute_seconds": hour(at10=0.9, at20=0.07, at100=0.03)},
            {"memory": "4608Mi", "compute": "30"},
        ),
        (WHOLE | {"peak_mib": 3000, "compute_seconds": hour(at0=1)}, {"memory": "4608Mi"}),
        (WHOLE | {"peak_mib": 3000, "compute_seconds": hour(at90=1)}, {"cards": "1"}),
        (WHOLE | {"peak_mib": 14000, "compute_seconds": hour(at5=1)}, {"cards": "1"}),
        (WHOLE | {"peak_mib": 3000}, {"cards": "1"}),
        (WHOLE | {"peak_mib": 3000, "model": "NVIDIA A100 MIG 2g.20gb"}, None),
        ({}, None),
        ({"peak_mib": 0}, None),
    ],
)
def test_limits(seen, limits):
    (container,) = advice(tally("a", **seen)).containers
    assert container.limits == (limits and {f"gpuallot.io/{k}": v for k, v in limits.items()})


@given(
    granted=st.integers(1, CARD_MIB),
    used=st.floats(0, 1),
    compute=st.integers(0, 100),
    refusals=st.integers(0, 1),
    wanted=st.integers(0, 2 * CARD_MIB),
    seconds=st.lists(st.integers(0, 100), max_size=len(COMPUTE_BINS)),
)
def test_the_limits_are_a_demand_that_covers_all_that_was_seen(
    granted, used, compute, refusals, wanted, seconds
):
    peak = max(1, int(granted * used))
    seen = ContainerTally(
        card_mib=CARD_MIB,
        granted_mib=granted,
        granted_compute=compute,
        peak_mib=peak,
        compute_seconds=tuple(seconds),
        refusals=refusals,
        wanted_mib=wanted * refusals,
    )
    demand = read_demand(typed_pod("p", size("main", seen).limits)).containers["main"]
    memory = demand.on(typed_node(CARD_MIB).spec.cards[0]).memory_mib
    least = max(granted + 1, wanted) if refusals else peak
    assert min(least, CARD_MIB) <= memory <= (CARD_MIB if refusals else granted)


def test_refusals_at_an_earlier_size_are_a_floor_and_no_longer_a_reason_to_grow():
    before = tally("old", granted_mib=2000, peak_mib=500, refusals=9, wanted_mib=3000, age=600)
    now = tally("new", granted_mib=8192, peak_mib=500)
    (container,) = advice(now, earlier=[before]).containers
    assert (container.refused, container.limits) == (0, {"gpuallot.io/memory": "3584Mi"})


def test_it_says_when_an_earlier_run_needed_more_than_it_has_now():
    before = tally("old", granted_mib=16000, peak_mib=12000, age=600)
    (container,) = advice(tally("new", granted_mib=8192, peak_mib=500), earlier=[before]).containers
    assert "12000 MiB, which is more than it has now" in container.notes[0]


def test_the_largest_replica_decides_and_each_frees_its_part():
    seen = WHOLE | {"compute_seconds": hour(at10=1), "held": 1_000_000}
    pods = [tally("a", peak_mib=1000, **seen), tally("b", peak_mib=2700, **seen)]
    found = advice(*pods, earlier=[replace(each, name="a") for each in pods])
    assert (found.pods, found.granted, found.frees, found.enough) == (2, 2, 1.5, True)
    text = text_of(advice_lines(found, ["nvidia.com/gpu"], 80))
    assert "limits: gpuallot.io/memory: 4Gi gpuallot.io/compute: 20" in text
    assert text.endswith("remove nvidia.com/gpu. That frees 1.5 cards.")
    assert "too little" not in text


def test_it_says_when_it_has_seen_too_little_and_still_shows_that():
    young = advice(tally("a", peak_mib=1000, compute_seconds=(40,)))
    assert not young.enough
    text = text_of(advice_lines(young, [], 80))
    assert all(words in text for words in ("Seen too little: 40s", "1000 MiB", "1280Mi"))
    assert "no use of a card has been measured" in text_of(advice_lines(advice(), [], 80))


def test_a_workload_with_no_pods_is_sized_from_its_last_run():
    runs = [tally("a", granted_mib=9000, peak_mib=900, age=99), tally("b", peak_mib=1000)]
    (container,) = advice(earlier=runs).containers
    assert (container.granted_mib, container.peak_mib) == (4096, 1000)


def test_a_workload_of_the_right_size_is_told_to_change_nothing():
    found = advice(tally("a", peak_mib=15000, compute_seconds=hour(at100=1), **WHOLE))
    assert text_of(advice_lines(found, ["nvidia.com/gpu"], 80)).endswith("nothing needs to change.")
