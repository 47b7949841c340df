"""What can be told of a gang from a workload, before its controller has made a pod."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpuallot.dialects.fields import BadDemandError
from gpuallot.dialects.gangs import spelling
from gpuallot.dialects.gangs.admission import admitted
from gpuallot.model import names
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted


def workload_warnings(
    kind: str, spec: Mapping[str, Any], template: Pod, peers: PeersConfig
) -> Iterator[str]:
    """A warning if the gang would never start. `spec` is the one that has the template."""
    try:
        pod = admitted(template, groups={}, peers=peers)
    except BadDemandError as error:
        yield f"its pods will be refused: {error}"
        return
    size = spelling.size(pod.metadata.annotations.get(names.GANG_SIZE))
    if size is None or not pod.has_gate(names.JOB_GATE):
        return
    field = "parallelism" if kind in ("Job", "CronJob") else "replicas"
    at_once, fix = spec.get(field), f"raise {field}"
    if kind == "StatefulSet" and spec.get("podManagementPolicy") != "Parallel":
        at_once, fix = 1, "set podManagementPolicy to Parallel"
    if isinstance(at_once, int) and 0 < at_once < size:
        yield (
            f"it makes {counted(at_once, 'pod')} at once, and its gang waits for {size}; "
            f"unless other pods join them, {fix}"
        )
