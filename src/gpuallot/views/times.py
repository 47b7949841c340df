"""Lengths of time and moments, as people type them after a flag."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

from gpuallot.files.text import InputError
from gpuallot.model.text import quoted

_UNITS: Final = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_PART: Final = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([wdhms])"
_MONTH: Final = re.compile(r"[0-9]{4}-[0-9]{2}")
# Only with the year first is there no doubt which is the month.
_DATE: Final = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ].+)?")


def read_duration(text: str, flag: str) -> float:
    """The seconds of a length such as `2h` or `1h30m`. Raises InputError."""
    seconds = _seconds(text)
    if seconds is None:
        raise InputError(
            f"{flag}: {quoted(text)} is no length of time; write a number with s, m, h, d or w, "
            "as in 90m or 2h"
        )
    return seconds


def read_moment(text: str, flag: str, *, now: float) -> float:
    """The seconds since 1970 of a length before `now`, a month, a date or a time.

    A month or a date means its start, in UTC unless it names a zone. Raises InputError.
    """
    seconds = 0 if text == "now" else _seconds(text)
    if seconds is not None:
        return max(0.0, now - seconds)
    spelled = f"{text}-01" if _MONTH.fullmatch(text) else text
    with suppress(ValueError, OverflowError):
        if _DATE.fullmatch(spelled):
            moment = datetime.fromisoformat(spelled)
            moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
            return max(0.0, moment.timestamp())
    raise InputError(
        f"{flag}: {quoted(text)} is no time; write how long ago, as in 12h or 7d, or a date with "
        "the year first, as in 2027-01, 2027-01-31 or 2027-01-31T08:00+01:00"
    )


def moment_text(seconds: float) -> str:
    """A moment in RFC 3339, to the second."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _seconds(text: str) -> float | None:
    if not re.fullmatch(f"(?:{_PART}){{1,5}}", text):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))


def age_text(seconds: float) -> str:
    """A length of time as kubectl would round it, as in `90s` or `3h`."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"
