"""What all Kubernetes objects have in common.

These types, and the ones built on them, name only the fields that gpuallot reads. That keeps a
large cluster's cache small, and it means that they must never be written back whole.
"""

import re
from typing import Final

from msgspec import Struct

LABEL_WORD: Final = r"[A-Za-z0-9](?:[-\w.]*[A-Za-z0-9])?"
LABEL_KEY: Final = re.compile(rf"(?:[a-z0-9][-a-z0-9.]*/)?{LABEL_WORD}", re.ASCII)


class Value(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    """An immutable value whose JSON keys are camelCase.

    It can be in no cycle, and the collector would take a second to walk a large cluster's.
    """


class OwnerReference(Value, frozen=True):
    """An entry of an object's `ownerReferences`."""

    kind: str = ""
    uid: str = ""
    controller: bool = False
    name: str = ""
    api_version: str = ""


class Metadata(Value, frozen=True):
    """An object's `metadata`."""

    name: str = ""
    generate_name: str = ""
    namespace: str = "default"
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()


class Object(Value, frozen=True, kw_only=True):
    """Anything that the API server stores."""

    metadata: Metadata = Metadata()

    @property
    def name(self) -> str:
        return self.metadata.name


class Requirement(Value, frozen=True):
    """One term of a node selector."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


def holds(operator: str, values: tuple[str, ...], value: str | None) -> bool:
    """Whether a selector term holds for a label's value, which is None where it is absent."""
    if operator in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if operator == "Gt" else difference < 0
    return {
        "In": value in values,
        "NotIn": value not in values,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }.get(operator, False)


class LabelSelector(Value, frozen=True):
    """Kubernetes' selector of objects by their labels. An empty one selects all."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def selects(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            holds(term.operator, term.values, labels.get(term.key))
            for term in self.match_expressions
        )


class LeaseSpec(Value, frozen=True):
    """Who holds a Lease, since when and for how long."""

    renew_time: str | None = None
    lease_duration_seconds: int = 0
    holder_identity: str = ""
    acquire_time: str | None = None


class Lease(Object, frozen=True):
    """A Kubernetes Lease, by which an agent shows that it lives, or a scheduler that it leads."""

    spec: LeaseSpec = LeaseSpec()
