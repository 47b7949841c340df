"""Our own dialect: `gpuallot.io/memory` and `gpuallot.io/compute`, and its annotations."""

from collections.abc import Mapping
from math import ceil
from typing import Final

from gpuallot.dialects.fields import (
    IMPLAUSIBLE_MIB,
    MAX_MODELS,
    BadDemandError,
    Limits,
    annotation_field,
    listed,
)
from gpuallot.model import names
from gpuallot.model.demand import Demand, Policy, words
from gpuallot.model.quantity import MIB
from gpuallot.model.text import closest, quoted

AMOUNTS: Final = (names.MEMORY, names.COMPUTE)
RESOURCES: Final = (*AMOUNTS, names.CARDS, names.TICKET)
ANNOTATIONS: Final = (
    names.MODELS,
    names.POLICY,
    names.BURST,
    names.BACKGROUND,
    names.REQUIRE_LINKS,
    names.PREFER_LINKS,
    names.FABRIC,
)

# Unlike those, these are no part of a demand, and may change while the pod waits.
GANG_ANNOTATIONS: Final = (names.GANG_SIZE, names.REQUIRE_DOMAIN, names.PREFER_DOMAIN)

_PREFIX: Final = f"{names.GROUP}/"
_WRITTEN: Final = (
    names.GRANT,
    names.TERMS,
    names.WOKEN,
    names.ROOM_FOR,
    names.PLANNED,
    names.GANG_OF,
    names.ENDS_WITHIN,
)


def read(limits: Limits, cards: int | None) -> Demand:
    """The demand of a container that names memory or compute. `cards` is its count, if any."""
    memory = limits.amount(names.MEMORY)
    if memory is not None and memory < MIB:
        figure = ceil(memory) or 6
        limits.refuse(
            names.MEMORY,
            f"{ceil(memory)} bytes is under 1Mi; give a unit, "
            f"as in {figure}{'Gi' if figure < 256 else 'Mi'}",
        )
    if memory is not None and memory >= IMPLAUSIBLE_MIB * MIB:
        limits.refuse(names.MEMORY, "is more than any card has; it is for each card, as in 6Gi")
    compute = limits.integer(names.COMPUTE, "percent of each card, as in 60")
    if compute is not None and not 1 <= compute <= 100:
        hint = f"for more cards use {names.CARDS}" if compute else "leave it out for no cap"
        limits.refuse(names.COMPUTE, f"{compute} is not a percentage from 1 to 100; {hint}")
    return share(cards=cards or 1, memory_mib=ceil((memory or 0) / MIB), compute=compute or 0)


def share(*, cards: int, memory_mib: int, compute: int) -> Demand:
    """The demand for these amounts of each card, where 0 is an amount left unsaid."""
    if memory_mib:
        return Demand(cards, memory_mib=memory_mib, compute=compute)
    if compute in (0, 100):
        return Demand(cards, whole=True)
    return Demand(cards, memory_percent=compute, compute=compute)


def refuse_unknown_resources(limits: Limits) -> None:
    """Refuse a misspelt resource of ours, for which the pod would otherwise wait for ever."""
    for name in sorted(limits.spelled):
        is_for_kueue = name.startswith((names.UNCOUNTED_PREFIX, names.OVERCOUNTED_PREFIX))
        if name.startswith(_PREFIX) and name not in RESOURCES and not is_for_kueue:
            choices = (*AMOUNTS, names.CARDS)
            meant = _closest(name, choices, 0.5) or ", ".join(choices)
            limits.refuse(name, f"there is no such resource; write {meant}")


def refuse_misspelt_annotations(annotations: Mapping[str, str]) -> None:
    """Refuse near misses of our annotations. Other keys may belong to a later release."""
    for key in sorted(annotations):
        if not key.startswith(_PREFIX) or key in (*ANNOTATIONS, *GANG_ANNOTATIONS, *_WRITTEN):
            continue
        if meant := _closest(key, ANNOTATIONS, 0.7):
            raise BadDemandError(
                annotation_field(key), f"there is no such annotation; write {meant}"
            )


def read_models(annotations: Mapping[str, str]) -> tuple[str, ...]:
    """The models that `gpuallot.io/models` allows; none for any. Raises BadDemandError."""
    models = listed(annotations, names.MODELS, MAX_MODELS)
    for model in models:
        if ";" in model or not words(model).strip():
            raise BadDemandError(
                annotation_field(names.MODELS),
                f'{quoted(model)} is not a model; write a comma list, as in "A100, H100"',
            )
    return models


def read_policy(annotations: Mapping[str, str], default: Policy) -> Policy:
    """The policy that `gpuallot.io/policy` names, or else `default`. Raises BadDemandError."""
    text = annotations.get(names.POLICY, "").strip()
    try:
        return Policy(text.lower()) if text else default
    except ValueError:
        raise BadDemandError(
            annotation_field(names.POLICY),
            f"{quoted(text)} is not a policy; write fit, pack or spread",
        ) from None


def read_burst(annotations: Mapping[str, str]) -> bool | None:
    """Whether shares may use idle compute. None leaves it to the container's dialect."""
    return _read_switch(annotations, names.BURST)


def read_background(annotations: Mapping[str, str]) -> bool | None:
    """Whether the pod's shares are background. None leaves it to each container's priority."""
    return _read_switch(annotations, names.BACKGROUND)


def _read_switch(annotations: Mapping[str, str], key: str) -> bool | None:
    text = annotations.get(key, "").strip()
    if text.lower() not in ("true", "false", ""):
        raise BadDemandError(annotation_field(key), f'{quoted(text)} is neither "true" nor "false"')
    return text.lower() == "true" if text else None


def _closest(name: str, known: tuple[str, ...], cutoff: float) -> str | None:
    meant = closest(name.removeprefix(_PREFIX), [k.removeprefix(_PREFIX) for k in known], cutoff)
    return meant and _PREFIX + meant
