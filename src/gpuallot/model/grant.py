"""The decision about a pod's cards, and its stored form."""

from typing import Annotated, Final

import msgspec
from msgspec import Meta, field

from gpuallot.model.objects import Value

GRANT_VERSION: Final = 1


class UnreadableGrantError(ValueError):
    """A grant that this release can't interpret. Its cards must be taken to be in use."""


class GrantedCard(Value, frozen=True):
    """One container's part of one card. Compute is a percent, and 0 is no cap."""

    uuid: str
    memory_mib: Annotated[int, Meta(ge=0)] = field(name="memoryMiB")
    compute: Annotated[int, Meta(ge=0, le=100)]
    whole: bool = False
    # It computes only while the card's other shares don't. Its compute is 0, so a release that
    # doesn't know this key still charges the right amounts.
    background: bool = False

    def amount(self) -> str:
        """The part in words, as in `6400 MiB, 60% compute`."""
        if self.whole:
            return "whole"
        if self.background:
            return f"{self.memory_mib} MiB, background"
        return f"{self.memory_mib} MiB" + (f", {self.compute}% compute" if self.compute else "")


class Grant(Value, frozen=True):
    """The cards of each container of a pod. It is stored on the pod, and never changes."""

    version: int
    containers: dict[str, tuple[GrantedCard, ...]]
    # For each container with an injector annotation, the containers whose cards it may borrow.
    # Kept apart from `containers`, so that no release, older ones included, charges for a loan.
    borrowers: dict[str, tuple[str, ...]] = {}

    @property
    def uuids(self) -> list[str]:
        """The UUIDs of its cards, each once."""
        return list({part.uuid: None for parts in self.containers.values() for part in parts})

    @property
    def is_background(self) -> bool:
        """Whether the pod has cards, and every one of them as a background share."""
        parts = [part for parts in self.containers.values() for part in parts]
        return bool(parts) and all(part.background for part in parts)

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()


class _Versioned(Value, frozen=True):
    version: int


_VERSIONED: Final = msgspec.json.Decoder(_Versioned)
_GRANT: Final = msgspec.json.Decoder(Grant)


def read_grant(text: str) -> Grant:
    """Decode the grant annotation. Raises UnreadableGrantError.

    Keys that a later release adds to version 1 are ignored.
    """
    try:
        version = _VERSIONED.decode(text).version
        if version == GRANT_VERSION:
            return _GRANT.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UnreadableGrantError(f"its grant is malformed ({error})") from error
    raise UnreadableGrantError(
        f"its grant has version {version}, and this release reads version {GRANT_VERSION}"
    )
