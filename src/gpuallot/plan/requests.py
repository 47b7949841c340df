"""Claims, their templates and classes, as far as a scheduler reads them."""

from dataclasses import dataclass, field
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from gpuallot.files.documents import Document
from gpuallot.model import claims
from gpuallot.model.claims import DeviceClass, DeviceConfig, ExactRequest, ResourceClaim
from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.text import quoted

KINDS: Final = (
    "ResourceClaim",
    "ResourceClaimTemplate",
    "DeviceClass",
    "ResourceSlice",
    "ComputeDomain",
)


class Request(ExactRequest, frozen=True):
    """One request of a claim. Before `v1beta2` its fields stood here, and not under `exactly`."""

    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()

    @property
    def options(self) -> tuple[ExactRequest, ...]:
        """Each with the name by which an allocation knows it."""
        if self.first_available:
            return tuple(replace(o, name=f"{self.name}/{o.name}") for o in self.first_available)
        return (replace(self.exactly or self, name=self.name),)


class Constraint(Value, frozen=True):
    """An attribute that a claim's devices must share, or must not."""

    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class Wanted(Value, frozen=True):
    """What a claim, or a claim's template, asks for."""

    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[DeviceConfig, ...] = ()

    def as_stored(self) -> dict[str, Any]:
        """As the API server would hand it to the webhook."""
        requests = [
            {"name": each.name, "firstAvailable": each.first_available}
            if each.first_available
            else {"name": each.name, "exactly": each.options[0]}
            for each in self.requests
        ]
        devices = msgspec.to_builtins({"requests": requests, "config": self.config})
        return {"spec": {"devices": devices}}


class _ClaimSpec(Value, frozen=True):
    devices: Wanted = Wanted()


class _Claim(Object, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()


class _TemplateSpec(Value, frozen=True):
    spec: _ClaimSpec


class _Template(Object, frozen=True, kw_only=True):
    spec: _TemplateSpec


class _Channel(Value, frozen=True):
    resource_claim_template: Metadata = Metadata()


class _DomainSpec(Value, frozen=True):
    channel: _Channel = _Channel()


class _ComputeDomain(Value, frozen=True):
    spec: _DomainSpec = _DomainSpec()


class Listed(Value, frozen=True):
    """A device of a ResourceSlice."""

    name: str
    attributes: dict[str, dict[str, Any]] = {}
    allow_multiple_allocations: bool = False


class _SliceSpec(Value, frozen=True):
    driver: str = ""
    node_name: str = ""
    devices: tuple[Listed, ...] = ()


class _Slice(Value, frozen=True):
    spec: _SliceSpec = _SliceSpec()


@dataclass
class Requests:
    """The DRA objects that a plan was given. Claims and templates are by `NAMESPACE/NAME`."""

    claims: dict[str, Wanted] = field(default_factory=dict)
    templates: dict[str, Wanted] = field(default_factory=dict)
    # Those of the templates that a ComputeDomain makes.
    channels: set[str] = field(default_factory=set)
    # The claims that have their devices already.
    allocated: dict[str, ResourceClaim] = field(default_factory=dict)
    classes: dict[str, DeviceClass] = field(default_factory=dict)
    # The classes for cards that containers can ask for by a resource name of their own.
    by_resource: dict[str, str] = field(default_factory=dict)
    # By node and device.
    listed: dict[tuple[str, str], Listed] = field(default_factory=dict)
    # Of a live cluster, which has no class but those that were read.
    has_every_class: bool = False

    def free_of(self, pods: set[str]) -> None:
        """Deallocate the claims that only the pods with these UIDs had."""
        for name, claim in list(self.allocated.items()):
            users = {each.uid for each in claim.status.reserved_for}
            if users and users <= pods:
                del self.allocated[name]

    def read(self, document: Document) -> None:
        """Take in an object of one of `KINDS`. Raises InputError."""
        own = document.to(Object).metadata
        name = f"{own.namespace or 'default'}/{own.name}"
        match document.value["kind"]:
            case "ResourceClaim":
                self.claims[name] = _checked(document, document.to(_Claim).spec.devices)
                claim = document.to(ResourceClaim)
                if claim.status.allocation.devices.results:
                    self.allocated[name] = _with_amounts(document, claim)
            case "ResourceClaimTemplate":
                self.templates[name] = _checked(document, document.to(_Template).spec.spec.devices)
            case "ComputeDomain":
                # NVIDIA's controller makes this template, for an IMEX channel and no card.
                made = document.to(_ComputeDomain).spec.channel.resource_claim_template
                name = f"{own.namespace or 'default'}/{made.name}"
                self.templates[name] = Wanted()
                self.channels.add(name)
            case "DeviceClass":
                self.classes[own.name] = found = document.to(DeviceClass)
                resource = found.spec.extended_resource_name
                if resource and found.selects_cards:
                    self.by_resource[resource] = own.name
            case "ResourceSlice":
                spec = document.to(_Slice).spec
                if spec.driver == claims.CARD_DRIVER:
                    self.listed |= {(spec.node_name, each.name): each for each in spec.devices}


def _checked(document: Document, wanted: Wanted) -> Wanted:
    if len(wanted.requests) > claims.DEVICES_PER_CLAIM:
        raise document.error(f"more than Kubernetes' limit of {claims.DEVICES_PER_CLAIM} requests")
    for option in (option for request in wanted.requests for option in request.options):
        place = f"request {quoted(option.name)}"
        if not option.device_class_name:
            raise document.error(f"{place} has no deviceClassName")
        if option.allocation_mode not in ("", "ExactCount", "All") or option.count < 1:
            raise document.error(f"{place} needs a count of 1 or more, or allocationMode: All")
        try:
            claims.amounts(option.capacity.requests)
        except ValueError as error:
            raise document.error(f"{place}: {error}") from None
    return wanted


def _with_amounts(document: Document, claim: ResourceClaim) -> ResourceClaim:
    try:
        for device in claim.cards:
            claims.amounts(device.consumed_capacity)
    except ValueError as error:
        raise document.error(f"consumedCapacity: {error}") from None
    return claim
