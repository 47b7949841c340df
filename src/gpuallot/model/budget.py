"""A PodDisruptionBudget, as far as gpuallot reads it."""

from gpuallot.model.objects import LabelSelector, Object, Value
from gpuallot.model.pod import Pod


class BudgetSpec(Value, frozen=True):
    """Which pods a budget guards."""

    # None selects no pod, and an empty one every pod of the namespace.
    selector: LabelSelector | None = None


class BudgetStatus(Value, frozen=True):
    """How many of them may be evicted now."""

    disruptions_allowed: int = 0


class Budget(Object, frozen=True):
    """A Kubernetes PodDisruptionBudget."""

    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()

    @property
    def full_name(self) -> str:
        return f"{self.metadata.namespace}/{self.name}"

    def guards(self, pod: Pod) -> bool:
        """Whether evicting the pod draws on this budget.

        The API server evicts a Pending or terminating pod whatever the budgets say.
        """
        selector = self.spec.selector
        return (
            selector is not None
            and pod.namespace == self.metadata.namespace
            and pod.status.phase != "Pending"
            and not pod.metadata.deletion_timestamp
            and selector.selects(pod.metadata.labels)
        )
