"""What the kernel says of a card. It starts from PCI, which every network namespace sees whole."""

from pathlib import Path


def numa_node(root: Path, pci_address: str) -> int | None:
    try:
        node = int((_device(root, pci_address) / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def drm_nodes(root: Path, pci_address: str) -> list[str]:
    """The card's entries in /dev/dri, which EGL and Vulkan open."""
    entries = (_device(root, pci_address) / "drm").glob("*")
    return sorted(f"/dev/dri/{e.name}" for e in entries if e.name.startswith(("card", "renderD")))


def _device(root: Path, pci_address: str) -> Path:
    return root / "bus/pci/devices" / pci_address
