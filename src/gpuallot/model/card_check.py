"""A question to a node's agent, what is still on its cordoned cards, and the answer.

Both are annotations of the GPUNode. The agent answers each question once, from readings that it
took after it saw the question, so no clocks have to agree.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Final, Literal

import msgspec

from gpuallot.model import names
from gpuallot.model.objects import Value

# Any text that differs from the last.
QUESTION: Final = f"{names.GROUP}/check-cards"
ANSWER: Final = f"{names.GROUP}/cards-checked"


class CardCheck(Value, frozen=True):
    """The agent's answer."""

    version: Literal[1]
    question: str
    # By the UUID of each cordon: what is on the card, in words. A free card has nothing.
    users: dict[str, tuple[str, ...]]

    def annotations(self) -> dict[str, str]:
        return {ANSWER: msgspec.json.encode(self).decode()}


def answer_in(annotations: Mapping[str, str]) -> CardCheck | None:
    """The answer to the question that now stands, if it has one."""
    with suppress(KeyError, msgspec.DecodeError, UnicodeError, RecursionError):
        answer = msgspec.json.decode(annotations[ANSWER], type=CardCheck)
        return answer if answer.question == annotations[QUESTION] else None
    return None
