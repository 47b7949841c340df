"""What the sandbox's inner process is told, and the places and addresses inside it."""

from pathlib import Path
from typing import Any, Final

from msgspec import Struct

from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.config import Config

CLUSTER: Final = Path("/run/cluster")
DRIVER_ROOT: Final = Path("/run/nvidia/driver")
SYSFS_ROOT: Final = CLUSTER / "sys"
# The objects of the chart that the cluster has, as a List.
INSTALLED: Final = CLUSTER / "installed.json"
NODE: Final = "node1"
# Both exist only in the sandbox's network namespace, which has no route out.
NODE_IP: Final = "10.99.0.1"
API_SERVICE_IP: Final = "10.98.0.1"


class Settings(Struct, frozen=True):
    node: GPUNodeSpec
    config: Config
    # Empty for the tour.
    command: tuple[str, ...] = ()
    feature_gates: str = ""
    scheduler_config: dict[str, Any] = {}
    keep_logs: str | None = None
    # Filled in at launch.
    programs: dict[str, str] = {}
    cgroups: tuple[str, ...] = ()
    # False for the cluster and its cards alone.
    install: bool = True
    # For `--ui`: an inherited socket. It was made outside, so it listens on the host's loopback.
    page_socket: int | None = None
