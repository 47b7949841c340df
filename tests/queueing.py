"""Short ways to write Queues, and pods that are in them."""

import msgspec

from builders import pod
from gpuallot.model.queue import Queue

QUEUES = "/apis/gpuallot.io/v1alpha1/queues"
QUEUE = "gpuallot.io/queue"


def queue(name, quota=0, *, limit=None, namespaces=None, **spec):
    """A quota or a limit is a number of cards, or its fields. The namespace is its name."""
    spec["namespaces"] = [name] if namespaces is None else namespaces
    for key, cards in (("quota", quota), ("limit", limit)):
        if cards is not None:
            spec[key] = cards if isinstance(cards, dict) else {"cards": cards}
    kind = {"apiVersion": "gpuallot.io/v1alpha1", "kind": "Queue"}
    return kind | {"metadata": {"name": name}, "spec": spec}


def typed_queue(*arguments, **keywords):
    return msgspec.convert(queue(*arguments, **keywords), Queue)


def labelled_pod(name, limits, labels, **keywords):
    manifest = pod(name, limits, **keywords)
    manifest["metadata"]["labels"] = labels
    return manifest
