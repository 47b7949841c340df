"""Whether a Job outlives the eviction of its pods."""

import msgspec
import pytest

from gpuallot.control.consolidation.checks import BatchJob


def policy(action):
    rule = {"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    return {"podFailurePolicy": {"rules": [{"action": "FailJob", "onPodConditions": None}, rule]}}


def on_exit(action, operator, *values):
    """Such a rule, and after it one that ignores evictions."""
    first = {"action": action, "onExitCodes": {"operator": operator, "values": values}}
    return {"podFailurePolicy": {"rules": [first, *policy("Ignore")["podFailurePolicy"]["rules"]]}}


@pytest.mark.parametrize(
    ("spec", "failed", "evictions", "outlives"),
    [
        ({"backoffLimit": 6}, 4, 2, True),
        ({"backoffLimit": 6}, 5, 2, False),
        ({"backoffLimit": 0}, 0, 1, False),
        ({"backoffLimit": 0} | policy("Ignore"), 0, 1, True),
        ({"backoffLimit": 0} | policy("Count"), 0, 1, False),
        ({"backoffLimit": 6} | policy("FailJob"), 0, 1, False),
        (on_exit("FailJob", "NotIn", 42), 0, 1, False),
        (on_exit("FailJob", "In", 1, 137), 0, 1, False),
        (on_exit("FailIndex", "In", 143), 0, 1, False),
        (on_exit("FailJob", "In", 42), 0, 1, True),
        (on_exit("FailJob", "NotIn", 137, 143), 0, 1, True),
        ({"backoffLimit": 0} | on_exit("Count", "In", 143), 0, 1, False),
        ({"backoffLimit": 2**31 - 1, "backoffLimitPerIndex": 0}, 0, 1, False),
        ({"backoffLimit": 2**31 - 1, "backoffLimitPerIndex": 1}, 0, 3, True),
    ],
)
def test_a_job_outlives_evictions_within_its_limit(spec, failed, evictions, outlives):
    job = msgspec.convert({"spec": spec, "status": {"failed": failed}}, BatchJob)
    assert job.outlives(evictions) is outlives
