"""Searches that failed are put off, and those that succeed are not."""

import time
from math import inf

from gpuallot.control.jobs.pacing import Failures


def test_a_slow_search_that_failed_is_put_off_and_falls_due_once_room_has_come_free():
    versions, searched = [1], []

    def search(found):
        def run():
            searched.append(found)
            until = time.thread_time() + 0.2 * (found is None)
            while time.thread_time() < until:
                pass
            return found

        return run

    failures = Failures(lambda: versions[-1])
    assert failures.search("hopeless", search(None)) is None
    assert failures.search("hopeless", search("room")) is None
    assert failures.take_due() == inf
    assert [failures.search("other", search("room")) for _ in range(2)] == ["room"] * 2
    versions.append(2)
    assert failures.search("hopeless", search("room")) is None
    assert failures.take_due() < inf
    assert searched == [None, "room", "room"]
