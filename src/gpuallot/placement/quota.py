"""Hold granted amounts, in whatever dialect they were asked, to quotas and queues' limits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from math import floor
from typing import Final, NamedTuple

from gpuallot.model import names
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.ledger import NOTHING, Charge, Holding
from gpuallot.model.objects import Value, holds
from gpuallot.model.pod import Pod, Resources
from gpuallot.model.quantity import MIB, parse_quantity
from gpuallot.model.queue import of_model
from gpuallot.model.quota import ResourceQuota, Scope
from gpuallot.model.text import printable, quoted
from gpuallot.model.usage import NO_USAGE, Usage, cards_text, usage_of
from gpuallot.placement.refusal import Cause, OverLimit, OverQuota, Refusal, Unavailable

# More than any cluster has. Caches are keyed by these figures, in 64 bits.
_MOST: Final = 2**62
_SCOPES: Final = ("PriorityClass", "Terminating", "NotTerminating", "BestEffort", "NotBestEffort")


class _Key(NamedTuple):
    unit: str
    scale: Fraction
    measure: Callable[[Charge], int]


_CARDS: Final = _Key("", Fraction(1), lambda c: c.shares)
_BY_RESOURCE: Final = {
    names.MEMORY: _Key(" MiB", Fraction(1, MIB), lambda c: c.memory_mib),
    names.COMPUTE: _Key("%", Fraction(1), lambda c: c.compute),
    "nvidia.com/gpumem": _Key(" MiB", Fraction(1), lambda c: c.memory_mib),
    "nvidia.com/gpucores": _Key("%", Fraction(1), lambda c: c.compute),
    names.CARDS: _CARDS,
    names.NVIDIA_GPU: _CARDS,
}
# Kubernetes ignores the `limits.` of such resources. It counts `requests.` only as pods spell
# them, so another dialect, or the webhook's taking nvidia.com/gpu off a share, would get round it.
_KEYS: Final = {
    f"{prefix}.{resource}": key
    for prefix in ("limits", "requests")
    for resource, key in _BY_RESOURCE.items()
}
ENFORCED_KEYS: Final = frozenset(_KEYS)


class Allowance(Value, frozen=True):
    """One key of one quota, and how much of it the namespace uses."""

    quota: str
    key: str
    used: int
    limit: int
    # What of the pod's own total this key doesn't count.
    exempt: int = 0
    # The key that it stands for, where its resource was renamed.
    usual: str | None = None

    @property
    def unit(self) -> str:
        return _KEYS[self.usual or self.key].unit.strip()

    def __str__(self) -> str:
        return f"Quota {quoted(self.quota)} has {self.used} of {self.limit} used, in {self.key}."

    def excess(self, total: Charge, _parts: Usage, /) -> Refusal | None:
        key = _KEYS[self.usual or self.key]
        wanted = key.measure(total) - self.exempt
        if wanted <= 0 or self.used + wanted <= self.limit:
            return None
        return OverQuota(Cause.QUOTA, self.quota, self.key, key.unit, wanted, self.used, self.limit)


class QueueAllowance(Allowance, frozen=True):
    """The limit of the queue `quota`, in millionths. `key` names a model, or is empty for all."""

    def __str__(self) -> str:
        kind = f" of {printable(self.key)}" if self.key else ""
        used, limit = cards_text(self.used), cards_text(self.limit)
        return f"Queue {quoted(self.quota)} has a limit of {limit}{kind}, with {used} used."

    def excess(self, _total: Charge, parts: Usage, /) -> Refusal | None:
        wanted = of_model(parts, self.key) if self.key else parts.total
        if wanted <= 0 or self.used + wanted <= self.limit:
            return None
        return OverLimit(Cause.QUOTA, self.quota, self.key, wanted, self.used, self.limit)


class Barred(Allowance, frozen=True):
    """Allows nothing, to a pod that is in no queue that it may use."""

    why: str = ""

    def __str__(self) -> str:
        return f"It is in no queue: {self.why}."

    def excess(self, _total: Charge, _parts: Usage, /) -> Refusal | None:
        return Unavailable(Cause.QUOTA, self.why)


def enforced_keys(quota: ResourceQuota) -> dict[str, str]:
    """Those that we hold pods to, each with its usual spelling."""
    usual = {key: quota.usual_keys.get(key, key) for key in quota.spec.hard}
    return {key: to for to in _KEYS for key in usual if usual[key] == to}


def limits_gpus(quota: ResourceQuota) -> bool:
    return bool(enforced_keys(quota))


class Account(Value, frozen=True):
    """A quota, and what the pods that it covers hold."""

    quota: ResourceQuota
    used: Charge = NOTHING


def charged(accounts: Iterable[Account], holders: Sequence[tuple[Pod, Holding]]) -> list[Account]:
    """The accounts of one namespace, after these pods of it have been added."""
    return [
        Account(a.quota, sum((_counted(p, h) for p, h in holders if _covers(a.quota, p)), a.used))
        for a in accounts
    ]


def refunded(accounts: Iterable[Account], pod: Pod, holding: Holding) -> list[Account]:
    return [
        Account(a.quota, a.used - _counted(pod, holding)) if _covers(a.quota, pod) else a
        for a in accounts
    ]


def usage(account: Account) -> dict[str, str]:
    """For the quota's status: its keys that Kubernetes itself doesn't count."""
    return {
        name: f"{_KEYS[usual].measure(account.used)}{'Mi' if _KEYS[usual].scale != 1 else ''}"
        for name, usual in enforced_keys(account.quota).items()
        if name.startswith("limits.")
    }


def allowances(pod: Pod, accounts: Iterable[Account]) -> list[Allowance]:
    covering = (account for account in accounts if _covers(account.quota, pod))
    return [each for account in covering for each in allowances_in(account, _instances(pod))]


def allowances_in(account: Account, instances: int = 0) -> Iterator[Allowance]:
    """`instances` of a pod's cards are asked for by MIG profile."""
    for name, usual in enforced_keys(account.quota).items():
        key, renamed = _KEYS[usual], None if usual == name else usual
        # The API server takes figures too large for our parser, which limit nothing.
        with suppress(ValueError):
            limit = floor(parse_quantity(account.quota.spec.hard[name]) * key.scale)
            used, limit = (max(-1, min(n, _MOST)) for n in (key.measure(account.used), limit))
            exempt = instances if key is _CARDS else 0
            yield Allowance(account.quota.name, name, used, limit, exempt, renamed)


def counts_usage(allowed: Iterable[Allowance]) -> bool:
    """Whether a queue's limit is among them, which goes by parts of cards."""
    return any(isinstance(each, QueueAllowance) for each in allowed)


def over_quota(
    holding: Holding, allowed: Sequence[Allowance], node: GPUNodeSpec | None
) -> Refusal | None:
    """The first quota or limit that has no room for the holding, which is on that node."""
    if not allowed:
        return None
    parts = usage_of(holding, node) if counts_usage(allowed) else NO_USAGE
    return excess(holding.total(), parts, allowed)


def excess(total: Charge, parts: Usage, allowed: Iterable[Allowance]) -> Refusal | None:
    """`total` is what a quota counts of a pod, and `parts` what a queue does."""
    for each in allowed:
        if refusal := each.excess(total, parts):
            return refusal
    return None


def _counted(pod: Pod, holding: Holding) -> Charge:
    total = holding.total()
    if count := _instances(pod):
        return total - Charge(shares=min(count, total.shares))
    return total


def _instances(pod: Pod) -> int:
    """Those asked for by MIG profile, which has a quota key of its own that Kubernetes counts."""

    def asked(resources: Resources) -> Fraction:
        profiles = (q for name, q in resources.spelled.items() if names.is_mig(name))
        return sum(map(parse_quantity, profiles), Fraction())

    with suppress(ValueError):
        if any(names.is_mig(name) for _, _, c in pod.containers() for name in c.resources.spelled):
            return max(0, min(int(pod.peak(asked)), _MOST))
    return 0


def unheeded_scopes(quota: ResourceQuota) -> list[str]:
    """Those that we take to match no pod."""
    return [scope.scope_name for scope in _scopes(quota) if scope.scope_name not in _SCOPES]


def _scopes(quota: ResourceQuota) -> tuple[Scope, ...]:
    return *map(Scope, quota.spec.scopes), *quota.spec.scope_selector.match_expressions


def _covers(quota: ResourceQuota, pod: Pod) -> bool:
    return all(_in_scope(scope, pod) for scope in _scopes(quota))


def _in_scope(scope: Scope, pod: Pod) -> bool:
    if scope.scope_name == "PriorityClass":
        return holds(scope.operator, scope.values, pod.spec.priority_class_name or None)
    terminating = pod.spec.active_deadline_seconds is not None
    best_effort = not any(
        name in container.resources.limits or name in container.resources.requests
        for _, _, container in pod.containers()
        for name in ("cpu", "memory")
    )
    return {
        "Terminating": terminating,
        "NotTerminating": not terminating,
        "BestEffort": best_effort,
        "NotBestEffort": not best_effort,
    }.get(scope.scope_name, False)
