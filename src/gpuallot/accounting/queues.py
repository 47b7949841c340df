"""The queue of a pod of which only its tally is left."""

from gpuallot.dialects.gangs import spelling
from gpuallot.model import names
from gpuallot.model.tally import PodTally
from gpuallot.scheduling.queues.tree import QueueTree


def queue_by_labels(tally: PodTally, tree: QueueTree) -> str:
    """Empty in a cluster with no Queue."""
    if not tree:
        return ""
    named = next(filter(None, map(tally.labels.get, spelling.QUEUE_LABELS)), None)
    return tree.membership(tally.namespace, named, strict=names.QUEUE in tally.labels).queue
