"""A Queue: a team's part of the cluster. `scheduling.teams` makes a tree of them."""

from functools import lru_cache
from math import exp2
from typing import Annotated, Final

from msgspec import Meta

from gpuallot.model.demand import words
from gpuallot.model.objects import Object, Value
from gpuallot.model.usage import Usage, cards_text, millionths

# The queue of every namespace that no Queue lists. No object can have this name.
UNLISTED: Final = "(unlisted)"
# Use of this age counts half as much as use now.
HALF_LIFE_SECONDS: Final = 6 * 3600
# The type of the one condition.
VALID: Final = "Valid"

MAX_MODELS: Final = 32
_NAME: Final = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?\Z"

Count = Annotated[float, Meta(ge=0, le=1_000_000)]
Name = Annotated[str, Meta(max_length=63, pattern=_NAME)]


class Cards(Value, frozen=True):
    """A quota or a limit, in cards. Fractions count to six places."""

    # Of all models together.
    cards: Count | None = None
    # By words of a model's name, as in `gpuallot.io/models`.
    models: Annotated[dict[str, Count], Meta(max_length=MAX_MODELS)] = {}


class QueueSpec(Value, frozen=True):
    """What a team is owed, and how it borrows."""

    quota: Cards
    namespaces: tuple[Name, ...] = ()
    limit: Cards | None = None
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1
    parent: Name | None = None
    # Unset: its parent's, or else 0.
    min_run_seconds: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None


class Condition(Value, frozen=True):
    """An entry of a Queue's `status.conditions`."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str = ""


class History(Value, frozen=True):
    """The mean of what a queue has held, in which older use counts less."""

    cards: float
    # When that was so.
    at: str


class QueueStatus(Value, frozen=True, omit_defaults=False):
    """In cards. Each figure includes the queues below."""

    quota: float = 0
    granted: float = 0
    borrowed: float = 0
    # Pods.
    waiting: int = 0
    history: History | None = None
    conditions: tuple[Condition, ...] = ()


class Queue(Object, frozen=True):
    """A team's part of the cluster: what it is owed, and how much more it may borrow."""

    spec: QueueSpec
    status: QueueStatus = QueueStatus()


class Bound(Value, frozen=True):
    """A quota or a limit, in millionths of a card."""

    total: int | None = None
    models: dict[str, int] = {}

    @classmethod
    def of(cls, stated: Cards | None) -> "Bound":
        if stated is None:
            return cls()
        total = None if stated.cards is None else millionths(stated.cards)
        return cls(total, {model: millionths(cards) for model, cards in stated.models.items()})

    @property
    def owed(self) -> int:
        """As a quota, how much it is in all. With no total, only the named models are owed."""
        return sum(self.models.values()) if self.total is None else self.total

    def borrowed(self, usage: Usage) -> int:
        """As a quota, how much of the usage it doesn't cover. 0 is within quota."""
        beyond = max(0, usage.total - self.owed)
        if not self.models:
            return beyond
        by_model = sum(max(0, of_model(usage, name) - most) for name, most in self.models.items())
        if self.total is None:
            by_model += usage.total - sum(
                amount
                for model, amount in usage.by_model.items()
                if any(names_model(name, model) for name in self.models)
            )
        return min(usage.total, max(beyond, by_model))

    def allows(self, usage: Usage) -> bool:
        """As a limit, whether the usage is within it. What it doesn't name is not limited."""
        if self.total is not None and usage.total > self.total:
            return False
        return all(of_model(usage, name) <= most for name, most in self.models.items())

    def __str__(self) -> str:
        parts = [] if self.total is None else [cards_text(self.total, 6)]
        parts += (f"{cards_text(most, 6)} of {name}" for name, most in self.models.items())
        return ", ".join(parts) or "none"


@lru_cache(maxsize=1024)
def names_model(name: str, model: str) -> bool:
    """Whether `name` is whole words of the model, in any letter case: A10 is not A100."""
    return words(name) in words(model)


def of_model(usage: Usage, name: str) -> int:
    """How much of the usage is on the models that `name` stands for."""
    return sum(amount for model, amount in usage.by_model.items() if names_model(name, model))


def decayed(history: float, held: float, seconds: float) -> float:
    """A queue's history after it has held that much for that long. Both are in one unit."""
    return held + (history - held) * exp2(-max(seconds, 0) / HALF_LIFE_SECONDS)
