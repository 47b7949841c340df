"""Kubernetes quantities, read exactly."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Final, TypeAlias

from gpuallot.model.text import quoted

# The API server sends strings; a manifest may hold bare numbers.
Quantity: TypeAlias = str | int | float

MIB: Final = 2**20

_SUFFIXES: Final = {
    **{unit: Fraction(1000) ** power for power, unit in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Fraction(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
# The digits are bounded so that "1e999999999" can't cost a gigabyte of arithmetic.
_FORM: Final = re.compile(
    r"(?P<number>[+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))"
    r"(?:[eE](?P<exponent>[+-]?\d{1,2})|(?P<suffix>[A-Za-z]{0,2}))",
    re.ASCII,
)


# A cluster's pods spell few distinct figures, and each is read at every step of a pod's path.
@lru_cache(maxsize=4096, typed=True)
def parse_quantity(quantity: Quantity) -> Fraction:
    """The value of `6Gi`, `500m` or `1e3`. Raises ValueError for anything else."""
    match = _FORM.fullmatch(str(quantity).strip())
    if match and match["exponent"]:
        return Fraction(match["number"]) * Fraction(10) ** int(match["exponent"])
    if match and match["suffix"] in _SUFFIXES:
        return Fraction(match["number"]) * _SUFFIXES[match["suffix"]]
    raise ValueError(f"{quoted(str(quantity))} is not a Kubernetes quantity")
