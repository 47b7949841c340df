"""The annotations by which a pod, or its Namespace for it, agrees to be evicted."""

import re
from collections.abc import Mapping
from typing import Final

from gpuallot.model import names
from gpuallot.model.objects import Object
from gpuallot.model.text import quoted

KEYS: Final = names.IDLE_TIMEOUT, names.MOVABLE
NEVER: Final = "never"

_NUMBER: Final = r"(\d{1,9}(?:\.\d{1,9})?)"
_DURATION: Final = re.compile(f"(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?", re.ASCII)
_UNIT_SECONDS: Final = 3600, 60, 1


class Namespace(Object, frozen=True):
    """A Kubernetes Namespace, whose annotations are its pods' defaults."""


class BadOptInError(ValueError):
    """Its text names the annotation, its value and the cause."""


def read_idle_timeout(text: str) -> float | None:
    """In seconds, or None for `never`. Raises BadOptInError."""
    if text == NEVER:
        return None
    match = _DURATION.fullmatch(text)
    parts = match.groups(default="0") if match else ()
    seconds = sum(float(part) * unit for part, unit in zip(parts, _UNIT_SECONDS, strict=False))
    if seconds < 1:
        raise BadOptInError(
            f"annotation {names.IDLE_TIMEOUT} is {quoted(text)}, but must be a time of 1s or more "
            f'in s, m or h, such as "30m" or "1h30m", or "{NEVER}"'
        )
    return seconds


def read_movable(text: str) -> bool:
    """Raises BadOptInError."""
    if text not in ("true", "false"):
        raise BadOptInError(
            f'annotation {names.MOVABLE} is {quoted(text)}, but must be "true" or "false"'
        )
    return text == "true"


def check_opt_ins(annotations: Mapping[str, str]) -> None:
    """Raises BadOptInError for the first value that can't be read."""
    read_idle_timeout(annotations.get(names.IDLE_TIMEOUT, NEVER))
    read_movable(annotations.get(names.MOVABLE, "false"))
