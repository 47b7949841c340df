"""The Lease on which operators ask for `defrag`, and control records its moves."""

import logging
import time
from typing import Final

import msgspec

from gpuallot.daemon import Changes
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.informer import Informer
from gpuallot.model.moves import (
    LEASE,
    MAX_REQUEST_SECONDS,
    NO_RECORD,
    RECORD,
    REQUEST,
    Record,
    Request,
    as_text,
    read_record,
    read_request,
)
from gpuallot.model.objects import Lease

_log = logging.getLogger(__name__)

_TYPE: Final = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
_SKEW_SECONDS: Final = 300


class Store:
    """Reads the record when a term begins, writes it when it changes, and follows the request."""

    def __init__(self, client: Client, namespace: str, news: Changes) -> None:
        self._client = client
        self._path = f"{paths.leases(namespace)}/{LEASE}"
        self._news = news
        self._stored = ""
        self._request: Request | None = None
        self.found = NO_RECORD
        own = {"fieldSelector": f"metadata.name={LEASE}"}
        self.informer = Informer(client, paths.leases(namespace), Lease, self._on_lease, own)

    @property
    def request(self) -> Request | None:
        """The operator's, until it expires or is withdrawn."""
        left = self._request.expires - time.time() if self._request else 0
        return self._request if 0 < left <= MAX_REQUEST_SECONDS + _SKEW_SECONDS else None

    async def load(self) -> None:
        """Set `found` to what the last leader wrote."""
        self.found, self._stored = NO_RECORD, ""
        try:
            if raw := await self._client.find(self._path):
                self.found = read_record(msgspec.json.decode(raw, type=Lease).metadata.annotations)
        except (KubeError, ValueError) as error:
            _log.warning("the last leader's moves are unknown: %s", error)

    async def save(self, record: Record) -> None:
        """Also makes the Lease, where it is missing. Raises KubeError."""
        text = as_text(record)
        if text != self._stored:
            # Unknown, if no answer comes.
            self._stored = ""
            metadata = {"name": LEASE, "annotations": {RECORD: text}}
            await self._client.apply(self._path, _TYPE | {"metadata": metadata})
            self._stored = text

    def _on_lease(self, old: Lease | None, new: Lease | None) -> None:
        before, now = (lease.metadata.annotations if lease else {} for lease in (old, new))
        if RECORD not in now:
            self._stored = ""
        if before.get(REQUEST) == now.get(REQUEST):
            return
        self._request = None
        try:
            self._request = read_request(now)
        except ValueError as error:
            _log.warning("request to defragment not read: %s: %s", REQUEST, error)
        self._news.notify()
