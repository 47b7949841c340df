"""What a container needs in order to use the cards of its grant."""

from collections.abc import Sequence
from pathlib import Path

from gpuallot import sysfs
from gpuallot.cdi import toolkit
from gpuallot.cdi.driver import Driver, DriverError
from gpuallot.cdi.spec import Edits
from gpuallot.model import names
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.grant import GrantedCard
from gpuallot.model.text import quoted


def container_edits(
    granted: Sequence[GrantedCard], node: GPUNodeSpec, driver: Driver, sysfs_root: Path
) -> tuple[Edits, Edits]:
    """The driver's files, and this container's own devices. Raises DriverError."""
    version = node.driver_version or ""
    theirs = toolkit.find_toolkit_spec(driver.host, version)
    own = Edits(
        env=(
            # Set here as well as in Allocate, because the pod's own env overrides that one.
            f"{names.VISIBLE_DEVICES}=void",
            "GPUALLOT_CARDS=" + ",".join(part.uuid for part in granted),
            "GPUALLOT_MEMORY_MIB=" + ",".join(str(part.memory_mib) for part in granted),
            "GPUALLOT_COMPUTE=" + ",".join(str(part.compute) for part in granted),
        ),
        device_nodes=driver.control_nodes(),
    )
    cards = {card.uuid: card for card in node.cards}
    for part in granted:
        if (card := cards.get(part.uuid)) is None:
            raise DriverError(f"this node has no card {quoted(part.uuid)}")
        path = f"/dev/nvidia{card.minor}"
        drm = sysfs.drm_nodes(sysfs_root, card.pci_address) if card.pci_address else []
        own += Edits(
            device_nodes=(driver.required_node(path), *filter(None, map(driver.node, drm)))
        )
        if theirs:
            own += toolkit.card_hooks(theirs, path)
    return toolkit.driver_edits(theirs) if theirs else driver.files(version), own
