"""A node's labels, with the names and values that NVIDIA's GPU feature discovery gives them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from gpuallot.model.cards import Card, Sharing
from gpuallot.model.objects import Value

TIMESTAMP_LABEL: Final = "nvidia.com/gfd.timestamp"

_MAX_VALUE: Final = 63
_FAMILIES: Final = {
    1: "tesla",
    2: "fermi",
    3: "kepler",
    5: "maxwell",
    6: "pascal",
    7: "volta",
    8: "ampere",
    9: "hopper",
    10: "blackwell",
    12: "blackwell",
    13: "rubin",
}
# By PCI class, as sysfs spells it.
_MODES: Final = {"0x030000": "graphics", "0x030200": "compute"}


class Traits(Value, frozen=True):
    capability: tuple[int, int] | None = None
    mig_capable: bool = False
    clique: str | None = None


class Machine(Value, frozen=True):
    driver_version: str = ""
    cuda_version: int | None = None
    product: str = ""
    pci_classes: frozenset[str] = frozenset()


def feature_labels(
    cards: Sequence[Card],
    traits: Mapping[str, Traits],
    machine: Machine,
    sharing: Sequence[Sharing] = (),
) -> dict[str, str | None]:
    """None is a label to remove. One that can't be known just now is not named."""
    if not cards:
        return {}
    model, count = Counter(card.model for card in cards).most_common(1)[0]
    alike = [card for card in cards if card.model == model]
    modes = {_MODES.get(each, "unknown") for each in machine.pci_classes}
    labels: dict[str, object] = {
        "gpu.product": model,
        "gpu.count": count,
        "gpu.memory": min(card.memory_mib + card.reserved_mib for card in alike),
        # These describe NVIDIA's own ways to share, under which `nvidia.com/gpu` counts replicas.
        "gpu.replicas": sharing[0].replicas if sharing else 1,
        "gpu.sharing-strategy": sharing[0].strategy if sharing else "none",
        "mps.capable": "false",
        "gpu.machine": machine.product or "unknown",
        "gpu.mode": modes.pop() if len(modes) == 1 else "unknown",
        **_versions(machine),
    }
    capabilities = (traits.get(card.uuid, Traits()).capability for card in alike)
    if capability := next(filter(None, capabilities), None):
        labels["gpu.compute.major"], labels["gpu.compute.minor"] = capability
        labels["gpu.family"] = _family(*capability)
    if known := [traits[card.uuid] for card in cards if card.uuid in traits]:
        cliques = {each.clique for each in known if each.clique}
        labels["gpu.clique"] = cliques.pop() if len(cliques) == 1 else None
        labels["mig.capable"] = str(any(each.mig_capable for each in known)).lower()
    return {
        f"nvidia.com/{k}": None if v is None else label_value(str(v)) for k, v in labels.items()
    }


def label_value(text: str) -> str:
    """One value that the API server refused would cost the node all of its labels."""
    words = re.sub(r"[^A-Za-z0-9_. -]", "", text).split()
    return "-".join(words)[:_MAX_VALUE].strip("-_.")


def _versions(machine: Machine) -> dict[str, object]:
    major, minor, revision = (*machine.driver_version.split("."), "", "")[:3]
    labels: dict[str, object] = {
        "cuda.driver-version.full": machine.driver_version,
        "cuda.driver-version.revision": revision,
        "cuda.driver.rev": revision,
    }
    parts: dict[str, tuple[object, object]] = {"driver": (major, minor)}
    if cuda := machine.cuda_version:
        parts["runtime"] = cuda // 1000, cuda % 1000 // 10
        labels["cuda.runtime-version.full"] = ".".join(map(str, parts["runtime"]))
    for name, pair in parts.items():
        for prefix in (f"cuda.{name}", f"cuda.{name}-version"):
            labels[f"{prefix}.major"], labels[f"{prefix}.minor"] = pair
    return labels


def _family(major: int, minor: int) -> str:
    if major == 7 and minor >= 5:
        return "turing"
    return "ada-lovelace" if major == 8 and minor >= 9 else _FAMILIES.get(major, "undefined")
