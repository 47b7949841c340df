import os
from contextlib import closing

import pytest

from gpuallot.nvml import Nvml, NvmlError
from gpuallot.selftest import CannotRunError
from gpuallot.selftest.checks import setting_of
from gpuallot.selftest.driver import driver_environment, find_driver
from gpuallot.selftest.report import heading
from gpuallot.selftest.rig import open_rig


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """Wherever it is. Programs that tests start then find its libraries, and nvidia-smi."""
    try:
        found = find_driver()
        with closing(Nvml()) as nvml:
            if not nvml.listing(found.nvml).cards:
                pytest.skip("no NVIDIA GPU")
    except (CannotRunError, NvmlError) as error:
        pytest.skip(str(error))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in driver_environment(found, tmp_path_factory.mktemp("driver")).items():
            patch.setenv(name, value)
        yield found


@pytest.fixture(scope="session")
def scan(driver):
    with closing(Nvml()) as nvml:
        yield nvml.scan(driver.nvml)


@pytest.fixture(scope="module")
def rig(driver):
    """`GPUALLOT_TEST_CARD` and `GPUALLOT_TEST_PYTHON` stand for `--card` and `--python`."""
    card, python = (os.environ.get(f"GPUALLOT_TEST_{name}") for name in ("CARD", "PYTHON"))
    with open_rig(card, python) as opened:
        print(heading(setting_of(opened)))
        yield opened
