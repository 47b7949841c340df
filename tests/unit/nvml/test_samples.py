"""What the driver's samples say of each process. Simulated cards have no video engines."""

import pynvml
import pytest

from gpuallot.nvml.processes import compute_by_pid

FORMS = pynvml.c_nvmlProcessUtilizationSample_t, pynvml.c_nvmlProcessUtilizationInfo_v1_t


@pytest.mark.parametrize("form", FORMS)
def test_a_process_that_only_encodes_or_decodes_video_is_at_work(form):
    uses = {"smUtil": 40, "encUtil": 90}, {"encUtil": 90}, {"decUtil": 5}, {"decUtil": 2**31}, {}
    samples = [form(pid=pid, **use) for pid, use in enumerate(uses, 1)]
    assert compute_by_pid(samples) == {1: 40, 2: 1, 3: 1, 4: 0, 5: 0}
