"""The peak, the refused size and the launches that the limiter keeps for the agent."""

import pytest

from builders import uuid
from gpuallot.limiter.folders import ShareFolders
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import start_try


@pytest.mark.parametrize("own_usage", [False, True], ids=["the agent's usage", "its own"])
@pytest.mark.parametrize(
    ("mib", "steps", "due"),
    [
        (4096, "take plain 3000 free take plain 5000 time-launches 1", (1, 3302, 5302, True)),
        (100, "info", (1, 100, 302, False)),
    ],
    ids=["a spike", "no room for a context"],
)
def test_the_marks_of_a_process_that_exits_at_once(container, tmp_path, own_usage, mib, steps, due):
    env = container(mib)
    (usage,) = tmp_path.glob("state/shares/*/*/usage")
    if own_usage:
        usage.rename(usage.with_name("counters"))
        usage.touch()
    start_try(env, steps).communicate()
    if own_usage:
        usage.with_name("counters").replace(usage)
    granted = {"main": [GrantedCard(uuid(0), mib, 0)]}
    (seen,) = ShareFolders(tmp_path / "state").counters(usage.parts[-3], granted).values()
    assert (seen.refusals, seen.peak_mib, seen.wanted_mib, seen.launches > 0) == due


def test_what_a_killed_process_held_is_no_part_of_a_later_peak(container, tmp_path):
    env = container(8192)
    with start_try(env, "info wait take plain 3000") as survivor:
        survivor.stdout.readline()
        with start_try(env, "take plain 2000 sleep") as victim:
            victim.stdout.readline()
            victim.kill()
        survivor.communicate("\n")
    (folder,) = tmp_path.glob("state/shares/*")
    granted = {"main": [GrantedCard(uuid(0), 8192, 0)]}
    (seen,) = ShareFolders(tmp_path / "state").counters(folder.name, granted).values()
    assert seen.peak_mib == 3302
