"""How this node is served, kept current with its labels and with NVIDIA's configuration.

A change that can't be honoured is reported, and the last good setup stands meanwhile: one slip
in a ConfigMap must not take every node's cards away.
"""

import asyncio
import logging
import os
from functools import partial
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from gpuallot.agent.hardware.inventory import Inventory
from gpuallot.daemon import Changes, reconcile, wait_for
from gpuallot.dialects.fields import comma_list
from gpuallot.files.nvidia import read_settings, settings_from_env, source_of, variables
from gpuallot.files.state import StateFile
from gpuallot.files.text import InputError
from gpuallot.model.cards import Decider, GPUNodeSpec
from gpuallot.model.config import Config
from gpuallot.model.labels import TIMESTAMP_LABEL, label_value
from gpuallot.model.node import Node
from gpuallot.model.nvidia import (
    CORDON_ANNOTATION,
    KEPT,
    PluginSettings,
    SettingError,
    Setup,
    decider_of,
)
from gpuallot.model.text import quoted

_log = logging.getLogger(__name__)

_REREAD_SECONDS: Final = 2.0
_IDLE_SECONDS: Final = 30.0
# The node may have gone back to its old manager since the last run, and registering would
# displace that one's plugin. With the API server away, the last run's word has to do.
_LABELS_SECONDS: Final = 3.0


def with_driver_root(config: Config) -> Config:
    """Also checks all that doesn't depend on the node's labels. Raises InputError."""
    env = variables(config.nvidia, os.environ)
    source = source_of(config.nvidia, env)
    by_label = source and source.is_dir()
    settings = settings_from_env(env) if by_label else read_settings(config.nvidia, {}, os.environ)
    if config.agent.driver_root or settings.driver_root == "/":
        return config
    return replace(config, agent=replace(config.agent, driver_root=settings.driver_root))


def setup_file(state_dir: Path) -> StateFile[Setup]:
    return StateFile(state_dir / "setup.json", Setup)


class NodeSetup:
    """Keeps `current`: who decides on this node, and under which of NVIDIA's settings."""

    def __init__(self, config: Config, inventory: Inventory, changes: Changes) -> None:
        self._config = config
        self._inventory = inventory
        self._changes = changes
        self._file = setup_file(Path(config.agent.state_dir))
        # The last run's setup lets the plugins register before the API server has answered.
        saved = self._file.load()
        # A release before this file had only the default. A damaged file may have said anything.
        self.current = saved or Setup(1, unset=bool(self._file.damage) or not inventory.node.cards)
        self._known = not (self.current.unset or config.peers.keep_nodes)
        # The saved cards may be of another strategy, if the last run ended between the two files.
        if saved and not saved.unset:
            inventory.on_mig_strategy(saved.settings.mig_strategy)
        # Why the configuration that the node should have is not in force.
        self.problem: str | None = None
        self.host: Node | None = None
        self._due = asyncio.Event()

    @property
    def guards(self) -> bool:
        return self.serves if self._known else not self._config.peers.keep_nodes

    @property
    def serves(self) -> bool:
        return self._known and not (self.current.unset or self.current.kept)

    @property
    def kubelet_decides(self) -> bool:
        """Whether the kubelet chooses the cards here, and not our scheduler."""
        return self.current.decider is Decider.KUBELET

    @property
    def closed(self) -> str | None:
        if self.current.kept:
            return KEPT
        if self.serves:
            return self.current.excess(self._inventory.node)
        return self.problem or "the agent has not read its Node yet"

    @property
    def node(self) -> GPUNodeSpec:
        return self.current.laid_over(self._inventory.node)

    @property
    def awaits_cards(self) -> bool:
        """Whether the cards are about to be listed under another MIG strategy."""
        wanted, inventory = self.current.settings.mig_strategy, self._inventory
        return inventory.driver is not None and inventory.node.mig_strategy is not wanted

    def on_node(self, _old: Node | None, new: Node | None) -> None:
        before, self.host = self.host, new or self.host
        # A kubelet may report each second, and that changes no setting.
        if _settings_on(before) != _settings_on(self.host):
            self._due.set()

    def labels(self) -> dict[str, str | None]:
        settings = self.current.settings
        labels = self._inventory.labels(settings.sharing) if self.serves else {}
        if labels and settings.machine_type_file:
            labels["nvidia.com/gpu.machine"] = _machine_type(Path(settings.machine_type_file))
        if labels and settings.no_timestamp:
            labels[TIMESTAMP_LABEL] = None
        return labels

    async def run(self) -> None:
        # Before any cards are saved, which alone would pass for an earlier release's.
        self._save()
        await wait_for(self._due, _LABELS_SECONDS)
        self._known = self._known or not self.current.unset
        self._changes.notify()
        has_file = source_of(self._config.nvidia, variables(self._config.nvidia, os.environ))
        await reconcile(partial(self._reread, has_file=bool(has_file)), on=self._due)

    async def _reread(self, *, has_file: bool) -> float:
        if self.host:
            self._refresh(self.host)
            # Again each time, in case the disk was full or the file has been damaged.
            self._save()
        return _REREAD_SECONDS if has_file or self.problem else _IDLE_SECONDS

    def _refresh(self, host: Node) -> None:
        labels, nvidia = host.metadata.labels, self._config.nvidia
        setup = replace(
            self.current,
            kept=self._config.peers.keeps(labels),
            cordoned=tuple(comma_list(host.metadata.annotations.get(CORDON_ANNOTATION, ""))),
        )
        before = self.current, self.problem, self.serves
        try:
            decider = decider_of(nvidia, labels)
            settings = read_settings(nvidia, labels, os.environ)
            settings.check(decider)
            self._check_places(settings)
        except (InputError, SettingError) as error:
            self.problem = str(error)
        else:
            setup = replace(setup, decider=decider, settings=settings, unset=False)
            self.problem = None
        self.current, self._known = setup, True
        if (self.current, self.problem, self.serves) != before:
            self._take_effect()

    def _check_places(self, settings: PluginSettings) -> None:
        agent, driver = self._config.agent, self._inventory.driver
        root = driver.root if driver else agent.driver_root
        for key, given, fix in (
            ("nvidiaDriverRoot", settings.driver_root, "set agent.driverRoot to change that"),
            ("nvidiaDevRoot", settings.dev_root or "/", "device nodes are there or in /dev"),
        ):
            if root and Path(given) not in (Path("/"), Path(root)):
                raise SettingError(f"{key} is {quoted(given)}, and the driver is in {root}; {fix}")
        ours = Path(agent.kubelet_dir, "device-plugins", "kubelet.sock")
        if settings.kubelet_socket and Path(settings.kubelet_socket) != ours:
            raise SettingError(f"KUBELET_SOCKET is not {ours}; set agent.kubeletDir instead")

    def _take_effect(self) -> None:
        setup = self.current
        self._changes.notify()
        if self.problem:
            _log.error("NVIDIA's configuration is not in force: %s", self.problem)
        else:
            _log.info("set up decider=%s kept=%s", setup.decider, setup.kept)
            for note in setup.settings.notes:
                _log.info("a setting of NVIDIA's works differently: %s", note)
        if not setup.unset:
            self._inventory.on_mig_strategy(setup.settings.mig_strategy)
        self._save()

    def _save(self) -> None:
        self._file.save(self.current)


def _settings_on(node: Node | None) -> object:
    return node and (node.metadata.labels, node.metadata.annotations)


def _machine_type(file: Path) -> str:
    try:
        return label_value(file.read_text(errors="replace")) or "unknown"
    except OSError:
        return "unknown"
