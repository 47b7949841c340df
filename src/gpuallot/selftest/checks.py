"""Every check, in order, and the running of one."""

import platform
from collections.abc import Callable
from functools import partial
from typing import Final

from gpuallot import __version__
from gpuallot.nvml import NvmlError
from gpuallot.selftest import FailedError, SkippedError, compute, discovery, memory
from gpuallot.selftest.frameworks import FRAMEWORKS, framework_runs
from gpuallot.selftest.report import CheckOutcome, CheckResult, MachineSummary
from gpuallot.selftest.rig import Rig

# It gives what it saw, or raises FailedError or SkippedError.
Check = Callable[[Rig], str]

CHECKS: Final[dict[str, Check]] = {
    "cards against nvidia-smi": discovery.cards_agree,
    "cards against CUDA": discovery.cuda_has_the_card,
    "a share's size": memory.size_is_the_shares,
    "a share in nvidia-smi": discovery.smi_shows_the_share,
    **{call: partial(memory.route_is_limited, route) for route, call in memory.ROUTES.items()},
    "two processes in a share": memory.processes_share_the_limit,
    "the test's kernel": compute.kernel_spins,
    "a cap of 30": partial(compute.caps_hold, [30]),
    "a 30:70 split": partial(compute.caps_hold, [30, 70]),
    "80 beside two uncapped": partial(compute.caps_hold, [80, 0, 0]),
    "a background share": compute.background_yields,
    "memory by process": discovery.memory_by_process,
    "compute by process": discovery.compute_by_process,
    "overhead": compute.overhead_is_small,
    **{name: partial(framework_runs, framework) for name, framework in FRAMEWORKS.items()},
}


def run_check(name: str, check: Check, rig: Rig) -> CheckResult:
    """Run one check. What it raises becomes its result."""
    try:
        return CheckResult(name, CheckOutcome.PASSED, check(rig))
    except SkippedError as reason:
        return CheckResult(name, CheckOutcome.SKIPPED, str(reason))
    except (FailedError, NvmlError, OSError) as error:
        return CheckResult(name, CheckOutcome.FAILED, str(error))


def setting_of(rig: Rig) -> MachineSummary:
    """Describe the machine and the card, for the report's heading."""
    cuda = rig.listing.cuda_version
    system = platform.system(), platform.release(), f"{platform.machine()},", *platform.libc_ver()
    return MachineSummary(
        gpuallot=__version__,
        system=" ".join(system).strip(", "),
        driver=rig.listing.driver_version,
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        simulated=rig.simulated,
        card=rig.number,
        uuid=rig.card.uuid,
        model=rig.card.model,
        memory_mib=rig.card.memory_mib,
        share_mib=rig.share_mib,
    )
