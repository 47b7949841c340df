"""The queue of a pod of which only its tally is left."""

from typing import Final

from gpuallot.model import names
from gpuallot.model.tally import PodTally
from gpuallot.scheduling.queues.tree import QueueTree

# The dialects' own list, whose import would add a twentieth to the time of `usage`.
_QUEUE_LABELS: Final = (
    names.QUEUE,
    "kai.scheduler/queue",
    "runai/queue",
    "volcano.sh/queue-name",
    "kueue.x-k8s.io/queue-name",
)


def queue_by_labels(tally: PodTally, tree: QueueTree) -> str:
    """Empty in a cluster with no Queue."""
    if not tree:
        return ""
    named = next(filter(None, map(tally.labels.get, _QUEUE_LABELS)), None)
    return tree.membership(tally.namespace, named, strict=names.QUEUE in tally.labels).queue
