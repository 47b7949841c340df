"""A PodDisruptionBudget, as far as gpuallot reads it."""

from gpuallot.model.objects import Object, Requirement, Value, holds
from gpuallot.model.pod import Pod


class LabelSelector(Value, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


class BudgetSpec(Value, frozen=True):
    # None selects no pod, and an empty one every pod of the namespace.
    selector: LabelSelector | None = None


class BudgetStatus(Value, frozen=True):
    disruptions_allowed: int = 0


class Budget(Object, frozen=True):
    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()

    def guards(self, pod: Pod) -> bool:
        """The API server evicts a Pending pod whatever the budgets say."""
        selector, labels = self.spec.selector, pod.metadata.labels
        return (
            selector is not None
            and pod.namespace == self.metadata.namespace
            and pod.status.phase != "Pending"
            and selector.match_labels.items() <= labels.items()
            and all(
                holds(r.operator, r.values, labels.get(r.key)) for r in selector.match_expressions
            )
        )
