"""Keep the pools that have been seen on a Lease, so that one with no node outlasts a restart."""

import logging
import time
from collections.abc import Mapping
from typing import Final

import msgspec

from gpuallot.control.autoscaling.manifests import Json
from gpuallot.kube import paths
from gpuallot.kube.client import Client
from gpuallot.model import names
from gpuallot.model.config import Config
from gpuallot.model.objects import Object
from gpuallot.scheduling.autoscaling.pools import Pool, Pools
from gpuallot.scheduling.cache import Cache

_log = logging.getLogger(__name__)

_NAME: Final = "gpuallot-autoscaling"
_POOLS: Final = f"{names.GROUP}/pools"
_TYPE: Final = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
_LEARN_SECONDS: Final = 30
_DAY_SECONDS: Final = 24 * 60 * 60


class PoolMemory:
    """The Lease also owns the stand-ins, so that they go when the chart does."""

    def __init__(self, client: Client, config: Config, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._path = f"{paths.leases(config.namespace)}/{_NAME}"
        self._pools = Pools(config.autoscaling.pools)
        self._learned_from = -1
        self._uid = ""
        self._keep_at = 0.0

    @property
    def owner(self) -> Json:
        return _TYPE | {"name": _NAME, "uid": self._uid}

    def reread(self) -> None:
        """Another leader may have written since."""
        self._keep_at = 0.0

    def pools(self, stalled_at: Mapping[str, float]) -> list[Pool]:
        """As `Pools.best_first`, with the nodes that have come since the last call."""
        version = self._cache.hosting.idle_version + self._cache.specs_version
        if version != self._learned_from:
            self._learned_from = version
            self._learn()
        return self._pools.best_first(stalled_at)

    async def keep(self) -> None:
        """Now and then, merge what is stored with what the cluster has. Raises KubeError."""
        if time.monotonic() < self._keep_at:
            return
        raw = await self._client.find(self._path)
        stored = (
            msgspec.json.decode(raw, type=Object).metadata.annotations.get(_POOLS) if raw else None
        )
        try:
            if stored:
                self._pools.restore(stored)
        except msgspec.DecodeError as error:
            _log.warning("remembered pools dropped: %s", error)
        self._learn()
        text = self._pools.to_text()
        if raw is None or text != stored:
            metadata = {"name": _NAME, "annotations": {_POOLS: text}}
            raw = await self._client.apply(self._path, _TYPE | {"metadata": metadata})
        self._uid = msgspec.json.decode(raw, type=Object).metadata.uid
        self._keep_at = time.monotonic() + _LEARN_SECONDS

    def _learn(self) -> None:
        self._pools.learn(self._cache, day=int(time.time() // _DAY_SECONDS))
