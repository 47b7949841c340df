"""A ResourceQuota, as far as gpuallot reads it."""

from gpuallot.model.objects import Object, Value
from gpuallot.model.quantity import Quantity


class Scope(Value, frozen=True):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class ScopeSelector(Value, frozen=True):
    match_expressions: tuple[Scope, ...] = ()


class QuotaSpec(Value, frozen=True):
    hard: dict[str, Quantity] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector = ScopeSelector()


class QuotaStatus(Value, frozen=True):
    used: dict[str, Quantity] = {}


class ResourceQuota(Object, frozen=True):
    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()
