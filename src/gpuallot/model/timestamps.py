"""Read the API server's timestamps, for code that may import no clock."""

import re
from functools import lru_cache
from typing import Final

_STAMP: Final = re.compile(r"(\d{4})-(\d\d)-(\d\d)T(\d\d):(\d\d):(\d\d(?:\.\d+)?)Z", re.ASCII)
# From 1 March of the year 0 to 1 January 1970.
_EPOCH_DAYS: Final = 719_468


@lru_cache(maxsize=4096)
def epoch_seconds(timestamp: str | None) -> float | None:
    """None for anything but the API server's own form, which is always in UTC."""
    match = _STAMP.fullmatch(timestamp or "")
    if match is None:
        return None
    year, month, day, hour, minute = map(int, match.groups()[:5])
    # With years that begin in March, the leap day comes last.
    year, month = divmod(12 * year + month - 3, 12)
    leap_days = year // 4 - year // 100 + year // 400
    days = 365 * year + leap_days + (153 * month + 2) // 5 + day - 1 - _EPOCH_DAYS
    return ((days * 24 + hour) * 60 + minute) * 60 + float(match[6])
