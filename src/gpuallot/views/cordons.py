"""Close and open single cards. The GPUNode holds the cordon, so it outlasts the agent."""

from collections.abc import Sequence
from itertools import chain
from typing import Final

import msgspec

from gpuallot.files.text import InputError
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.cards import GPUNode
from gpuallot.model.ledger import Holding
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted, quoted
from gpuallot.model.xid_record import after_reset

MAX_REASON: Final = 200
_LEAST_PREFIX: Final = len("GPU-") + 4


class Change(msgspec.Struct, frozen=True):
    """What `cordon` or `uncordon` did to one card. This is also the form of its JSON."""

    node: str
    uuid: str
    # None for a card that the node no longer lists.
    index: int | None
    cordoned: bool
    changed: bool
    # Why it still takes no pods, if it is unhealthy.
    fault: str | None
    # Those that hold it. None where they may not be listed.
    pods: list[str] | None


class _Pods(msgspec.Struct):
    items: list[Pod] = []


async def set_cordons(
    client: Client, name: str, cards: Sequence[str], reason: str | None, *, was_reset: bool = False
) -> list[Change]:
    """Cordon some cards of one node.

    A reason of None opens the cards, or with no card all that are cordoned. All change, or none.
    Raises InputError and KubeError.
    """
    check_reason(reason or "")
    await client.server_time()
    node, path = await read_gpu_node(client, name), f"{paths.GPU_NODES}/{name}"
    before = node.spec.cordons
    # Saying it again with no reason keeps the reason that was given.
    after = {
        uuid: before.get(uuid, "") if reason == "" else reason
        for uuid in (find_card(node, card) for card in cards or before)
    }
    for card in node.spec.cards:
        if (
            after.get(card.uuid, "") is None
            and card.mig
            and card.mig.parent in before.keys() - after
        ):
            raise InputError(f"{card.uuid} is closed by its GPU's cordon; uncordon {card.gpu_uuid}")
    # A partitioned GPU stands for its instances.
    within = {uuid: [uuid, *(c.uuid for c in node.spec.instances_of(uuid))] for uuid in after}
    metadata: dict[str, object] = {"uid": node.metadata.uid}
    if was_reset:
        metadata["annotations"] = after_reset(node.metadata.annotations, chain(*within.values()))
    if was_reset or any(before.get(uuid) != value for uuid, value in after.items()):
        await client.merge(path, {"metadata": metadata, "spec": {"cordons": after}})
    holders = await _holders(client, name)
    indices = {card.uuid: index for index, card in enumerate(node.spec.cards)}
    faults = {c.uuid: c.fault or "no cause given" for c in node.spec.cards if not c.healthy}
    changes = []
    for uuid, value in after.items():
        own = within[uuid]
        pods = sorted(p for p, held in holders or () if not held.charges.keys().isdisjoint(own))
        changes.append(
            Change(
                name,
                uuid,
                indices.get(uuid),
                value is not None,
                before.get(uuid) != value,
                next((faults[each] for each in own if each in faults), None),
                None if holders is None else pods,
            )
        )
    return changes


def find_card(node: GPUNode, word: str) -> str:
    """The card or GPU that an index, a UUID, the start of one, or a PCI address means."""
    cards, gpus, lowered = node.spec.cards, node.spec.gpus(), word.lower()
    exact = [
        card.uuid for index, card in enumerate(cards) if lowered in (str(index), card.uuid.lower())
    ] or [gpu.uuid for gpu in gpus if lowered in (gpu.uuid.lower(), gpu.pci_address)]
    # A cordon may outlast its card, and has to be removable.
    known = sorted({*(card.uuid for card in (*cards, *gpus)), *node.spec.cordons})
    begun = [u for u in known if len(word) >= _LEAST_PREFIX and u.lower().startswith(lowered)]
    found = exact or [u for u in known if u == word] or begun
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{quoted(word)} could be any of {len(found)} cards of {node.name}")
    raise InputError(
        f"{node.name} has no card {quoted(word)}; it has {counted(len(cards), 'card')}, "
        "named by index from 0, UUID or PCI address"
    )


def check_reason(reason: str) -> None:
    """Raises InputError."""
    if len(reason) > MAX_REASON:
        raise InputError(f"--reason is longer than the limit of {MAX_REASON} characters")


def card_title(node: GPUNode, uuid: str) -> str:
    """A card as `top` numbers it. A partitioned GPU has no number, nor has a card that has gone."""
    index = next((index for index, card in enumerate(node.spec.cards) if card.uuid == uuid), None)
    return f"card {uuid}" if index is None else f"card {index} ({uuid})"


async def read_gpu_node(client: Client, name: str) -> GPUNode:
    """Raises InputError and KubeError."""
    raw = await client.find(f"{paths.GPU_NODES}/{name}")
    if raw is None:
        raise InputError(f"there is no GPUNode {quoted(name)}")
    return msgspec.json.decode(raw, type=GPUNode)


async def read_pods(client: Client, path: str, node: str | None = None) -> list[Pod]:
    """The unfinished pods under that path, as they are now. Raises KubeError."""
    selector = f"spec.nodeName={node},{paths.UNFINISHED}" if node else paths.UNFINISHED
    return msgspec.json.decode(
        await client.get(path, {"fieldSelector": selector}), type=_Pods
    ).items


async def _holders(client: Client, node: str) -> list[tuple[str, Holding]] | None:
    try:
        pods = await read_pods(client, paths.PODS, node)
    except (KubeError, msgspec.DecodeError):
        return None
    holdings = ((pod.full_name, Holding.of_pod(pod)) for pod in pods)
    return [(name, holding) for name, holding in holdings if holding]
