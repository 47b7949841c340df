"""Give a new pod the room gate, if it would only lengthen kube-scheduler's line."""

import time
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.control.webhook.patches import Json
from gpuallot.dialects.routing import is_kueues_workload
from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.model.tickets import TICKET_GATE
from gpuallot.scheduling.overflow import Overflow

_GATES: Final = "/spec/schedulingGates"


def gate_for_room(pod: Pod, namespace: str, patch: list[Json], overflow: Overflow) -> list[Json]:
    """More of the patch that admits `pod`. A pod with another gate waits for that one first."""
    written = {step["path"]: step["value"] for step in patch if step["op"] == "add"}
    scheduler = written.get("/spec/schedulerName", pod.spec.scheduler_name)
    gates = written.get(_GATES, msgspec.to_builtins(list(pod.spec.scheduling_gates)))
    if pod.spec.node_name or scheduler != names.SCHEDULER or is_kueues_workload(pod):
        return []
    if any(gate["name"] != TICKET_GATE for gate in gates):
        return []
    # They hold the settings by which its demand is read.
    annotations = written.get("/metadata/annotations", pod.metadata.annotations)
    labels = written.get("/metadata/labels", pod.metadata.labels)
    metadata = replace(
        pod.metadata, namespace=namespace, uid="", labels=labels, annotations=annotations
    )
    if not overflow.holds_back(replace(pod, metadata=metadata), time.monotonic()):
        return []
    return [{"op": "add", "path": _GATES, "value": [*gates, {"name": names.ROOM_GATE}]}]
