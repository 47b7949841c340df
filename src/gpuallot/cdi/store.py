"""Our CDI specs. They are also the node's own ledger.

Each container's spec carries its pod's whole grant, so the file that lets a container reach a
card and the record that it holds the card are one atomic write, and can't disagree. A user's
claim stands in the place of a pod, and its requests in that of containers.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuallot.cdi.spec import CDI_VERSION, Device, Edits, Spec
from gpuallot.files.atomic import remove_drafts, write_atomically
from gpuallot.guard import NOTHING_CARRIED, Carried
from gpuallot.model import names
from gpuallot.model.demand import Fabric
from gpuallot.model.grant import GRANT_VERSION, Grant, GrantedCard
from gpuallot.model.injection import Injection
from gpuallot.model.ledger import Holding
from gpuallot.model.objects import Value
from gpuallot.model.pod import Stages

_GRANT_KIND: Final = f"{names.GROUP}/grant"
_DRIVER_KIND: Final = f"{names.GROUP}/driver"
_GUARD_KIND: Final = f"{names.GROUP}/guard"
_RECORD: Final = f"{names.GROUP}/record"
# The pod's UID is in the name, so that even a damaged file says whose it is.
_FILE: Final = re.compile(r"gpuallot-grant_(?P<pod>[\w-]+)_(?P<device>[0-9a-f]{32})\.json")
_NAME: Final = re.compile(rf"{re.escape(_GRANT_KIND)}=(?P<device>[0-9a-f]{{32}})")

# The driver's files stand once, in a spec of their own: a runtime parses every spec again
# whenever one changes, and hundreds of shares would each repeat hundreds of mounts.
DRIVER_NAME: Final = f"{_DRIVER_KIND}=files"


_CLAIM: Final = "claim-"
# After a device's name, so that the name which the kubelet has doesn't resolve.
_WITHHELD: Final = "-withheld"
# A runtime rejects a device that has no edits.
_NOTHING: Final = Edits(env=(f"{names.VISIBLE_DEVICES}=void",))


class User(Value, frozen=True, order=True):
    """A container that names a request of a claim."""

    pod: str
    container: str
    pod_uid: str


class ClaimDetails(Value, frozen=True):
    """What a record has besides where it is of a request of a user's claim."""

    users: tuple[User, ...] = ()
    # The claim's requests for admin access, which are charged nothing.
    admin_requests: tuple[str, ...] = msgspec.field(default=(), name="onlookers")
    # Of every card that those containers have, where this request is a share or has MPS limits.
    limits: tuple[GrantedCard, ...] = ()
    # Each container is held to them alone, and not all of them together.
    apart: bool = False
    # By our IDs, what CUDA calls those of the cards that were made on demand.
    driver_uuids: dict[str, str] = {}


class Record(Value, frozen=True):
    """What one container holds, stored in its spec: the pod's grant, and how it is carried."""

    version: Literal[1]
    pod: str
    container: str
    grant: Grant
    stages: Stages
    # What the pod asks for besides, so that its containers can start with the API server away.
    bursts: dict[str, int] = {}
    fabric: tuple[Fabric, ...] = ()
    injections: dict[str, Injection] = {}
    # The container whose share this one borrows.
    lender: str = ""
    # How the cards reach a container that doesn't get them from this spec.
    carried: Carried = NOTHING_CARRIED
    # A replica, or another manager's share: not ours to limit.
    unlimited: bool = False
    # By the kubelet, which then knows the cards by their UUIDs.
    chosen: bool = False
    # Where this container's ticket is a claim: the claim's UID, and for a later request its number.
    ticket: str = ""
    claimed: ClaimDetails | None = None

    def __post_init__(self) -> None:
        if self.grant.version != GRANT_VERSION:
            raise ValueError(f"a grant of version {self.grant.version}")

    @property
    def holder(self) -> str:
        return self.lender or self.container

    @property
    def shares(self) -> tuple[GrantedCard, ...]:
        """The limits that this container is held to."""
        if self.unlimited:
            return ()
        if self.claimed:
            return self.claimed.limits
        return tuple(p for p in self.grant.containers.get(self.holder, ()) if not p.whole)

    @property
    def works_on(self) -> set[str]:
        """The UUIDs of this container's cards, own or borrowed. Admin access only looks at them."""
        if self.claimed and self.container in self.claimed.admin_requests:
            return set()
        holders = self.container, *self.grant.borrowers.get(self.container, ())
        return {part.uuid for name in holders for part in self.grant.containers.get(name, ())}

    @property
    def holding(self) -> Holding:
        admin_requests = self.claimed.admin_requests if self.claimed else ()
        charged = {
            k: parts for k, parts in self.grant.containers.items() if k not in admin_requests
        }
        return Holding.of(Grant(GRANT_VERSION, charged), self.stages)


class _Entry(NamedTuple):
    stamp: tuple[int, int, int]
    pod_uid: str
    # None for a file that this release can't read.
    record: Record | None
    withheld: bool = False


def fresh_name() -> str:
    """A CDI name for which no spec exists, so that no container can start with it by accident."""
    return f"{_GRANT_KIND}={secrets.token_hex(16)}"


def stable_name(owner: str, part: str) -> str:
    """The kubelet remembers a claim's CDI names through restarts and reboots."""
    return f"{_GRANT_KIND}={hashlib.sha256(f'{owner}/{part}'.encode()).hexdigest()[:32]}"


def ticket_name(ticket: str) -> str:
    return stable_name(ticket, "ticket")


def claim_owner(claim_uid: str) -> str:
    """What stands for a user's claim wherever a pod's UID would."""
    return _CLAIM + claim_uid


def is_claim(owner: str) -> bool:
    return owner.startswith(_CLAIM)


def is_grant_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def guard_name(value: str) -> str:
    return f"{_GUARD_KIND}={value}"


def _file_name(kind: str, owner: str, name: str) -> str:
    if not (re.fullmatch(r"[\w-]+", owner) and is_grant_name(name)):
        raise ValueError(f"{name!r} of {owner!r} is not the name of a grant's spec")
    return f"gpuallot-{kind}_{owner}_{name.partition('=')[2]}.json"


def _spare(name: str) -> bytes:
    return Spec(CDI_VERSION, _GRANT_KIND, (Device(name.partition("=")[2], _NOTHING),)).to_json()


class SpecStore:
    """Writes, indexes and removes our files in the CDI folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, _Entry] = {}
        self._by_user: dict[tuple[str, str], list[tuple[str, Record]]] = {}

    def refresh(self) -> None:
        """The files are the truth: during an upgrade another agent writes them too."""
        entries = {}
        with suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for file in listing:
                if match := _FILE.fullmatch(file.name):
                    with suppress(FileNotFoundError):
                        entries[file.name] = self._entry(file, match["pod"])
        if entries != self._entries:
            self._take(entries)

    def remove_drafts(self) -> None:
        """Only under the node's mutex."""
        remove_drafts(self.folder, "gpuallot-grant_*")
        remove_drafts(self.folder, "gpuallot-spare_*")

    def pod_uids(self) -> set[str]:
        return {entry.pod_uid for entry in self._entries.values()}

    def spare_owners(self) -> set[str]:
        """A spare is written before the pod's grant is known, and there may never be one."""
        return {path.name.split("_")[1] for path in self.folder.glob("gpuallot-spare_*_*.json")}

    def is_damaged(self, pod_uid: str) -> bool:
        return any(e.pod_uid == pod_uid and not e.record for e in self._entries.values())

    def records(self, pod_uid: str) -> list[Record]:
        return [e.record for e in self._entries.values() if e.pod_uid == pod_uid and e.record]

    def record(self, pod_uid: str, container: str) -> Record | None:
        return next((r for r in self.records(pod_uid) if r.container == container), None)

    def by_pod(self) -> dict[str, Record]:
        """One record of each pod, by its UID. They all hold the same grant."""
        return {entry.pod_uid: entry.record for entry in self._entries.values() if entry.record}

    def by_container(self) -> dict[tuple[str, str], Record]:
        """By pod UID and container name."""
        entries = self._entries.values()
        return {(e.pod_uid, e.record.container): e.record for e in entries if e.record}

    def specs(self) -> list[tuple[str, str, Record]]:
        """The CDI name, owner and record of each spec by which a container gets its cards."""
        found = []
        for file, (_, owner, record, _) in self._entries.items():
            name = f"{_GRANT_KIND}={file.removesuffix('.json').rpartition('_')[2]}"
            if record and (record.claimed or name != stable_name(owner, record.container)):
                found.append((name, owner, record))
        return found

    def resolves(self, name: str, pod_uid: str) -> bool:
        entry = self._entries.get(_file_name("grant", pod_uid, name))
        if entry:
            return entry.record is not None
        with suppress(OSError):
            return (self.folder / _file_name("spare", pod_uid, name)).read_bytes() == _spare(name)
        return False

    def serving(self, pod_uid: str, container: str) -> list[tuple[str, Record]]:
        """Every record by which a container has cards, each with its pod's or claim's key."""
        return self._by_user.get((pod_uid, container), [])

    def holdings(self) -> dict[str, Holding]:
        """By pod UID."""
        holdings = {}
        for name, entry in self._entries.items():
            if entry.record:
                holdings[entry.pod_uid] = entry.record.holding
            elif entry.pod_uid not in holdings:
                unknown = f"{self.folder / name} can't be read, so its pod may hold any card"
                holdings[entry.pod_uid] = Holding(unknown=unknown)
        return holdings

    def withholds_just(self, uuids: Collection[str]) -> bool:
        """Whether `withhold` would change nothing."""
        return not self._to_switch(uuids)

    def withhold(self, uuids: Collection[str]) -> None:
        """Let no container start with one of these cards, and all others again. Under the mutex.

        Running containers notice nothing, and the records stay.
        """
        for file in self._to_switch(uuids):
            try:
                spec = msgspec.json.decode((self.folder / file).read_bytes(), type=Spec)
            except (msgspec.DecodeError, UnicodeError):
                # Damaged just now, so no container starts with it either.
                continue
            name = file.removesuffix(".json").rpartition("_")[2]
            name += "" if self._entries[file].withheld else _WITHHELD
            devices = tuple(replace(device, name=name) for device in spec.devices)
            write_atomically(self.folder / file, replace(spec, devices=devices).to_json())
        self.refresh()

    def _to_switch(self, uuids: Collection[str]) -> list[str]:
        return [
            file
            for file, entry in self._entries.items()
            if entry.record
            and entry.withheld != bool(uuids and not entry.record.works_on.isdisjoint(uuids))
        ]

    def write_grant(self, name: str, pod_uid: str, record: Record, edits: Edits) -> None:
        """A spec that is withheld stays so."""
        device, file = name.partition("=")[2], _file_name("grant", pod_uid, name)
        if file in self._entries and self._entries[file].withheld:
            device += _WITHHELD
        annotations = {_RECORD: msgspec.json.encode(record).decode()}
        spec = Spec(CDI_VERSION, _GRANT_KIND, (Device(device, edits),), annotations=annotations)
        write_atomically(self.folder / file, spec.to_json())
        self.refresh()

    def write_record(self, pod_uid: str, record: Record) -> None:
        """For a container that gets its cards by other means. None asks for this spec."""
        self.write_grant(stable_name(pod_uid, record.container), pod_uid, record, _NOTHING)

    def write_spare(self, name: str, pod_uid: str) -> None:
        """For the plugin's name in a container that has its cards by a claim. It gives nothing."""
        write_atomically(self.folder / _file_name("spare", pod_uid, name), _spare(name))

    def write_driver(self, edits: Edits) -> None:
        self._write("driver", _DRIVER_KIND, {"files": edits})

    def write_guard(self, values: Iterable[str]) -> None:
        """Devices that only set the visibility variable."""
        devices = {value: Edits(env=(f"{names.VISIBLE_DEVICES}={value}",)) for value in values}
        self._write("guard", _GUARD_KIND, devices)

    def release(self, pod_uid: str) -> None:
        for spare in self.folder.glob(f"gpuallot-spare_{pod_uid}_*.json"):
            spare.unlink(missing_ok=True)
        for name, entry in self._entries.items():
            if entry.pod_uid == pod_uid:
                (self.folder / name).unlink(missing_ok=True)
        self._take({name: e for name, e in self._entries.items() if e.pod_uid != pod_uid})

    def _take(self, entries: dict[str, _Entry]) -> None:
        self._entries, self._by_user = entries, {}
        for _, owner, record, _ in entries.values():
            if record:
                own = (User(record.pod, record.container, owner),)
                for user in record.claimed.users if record.claimed else own:
                    key = user.pod_uid, user.container
                    self._by_user.setdefault(key, []).append((owner, record))

    def _write(self, topic: str, kind: str, devices: Mapping[str, Edits]) -> None:
        spec = Spec(CDI_VERSION, kind, tuple(Device(*item) for item in devices.items()))
        write_atomically(self.folder / f"gpuallot-{topic}.json", spec.to_json())

    def _entry(self, file: os.DirEntry[str], pod_uid: str) -> _Entry:
        status = file.stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        known = self._entries.get(file.name)
        if known and known.stamp == stamp:
            return known
        try:
            spec = msgspec.json.decode(Path(file.path).read_bytes(), type=Spec)
            record = msgspec.json.decode(spec.annotations.get(_RECORD, ""), type=Record)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return _Entry(stamp, pod_uid, None)
        withheld = any(device.name.endswith(_WITHHELD) for device in spec.devices)
        return _Entry(stamp, pod_uid, record, withheld)
