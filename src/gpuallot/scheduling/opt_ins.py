"""What each pod has agreed to, by its own annotations or its Namespace's."""

from functools import lru_cache

from gpuallot.model import names
from gpuallot.model.opt_ins import NEVER, BadOptInError, Namespace, read_idle_timeout
from gpuallot.model.pod import Pod


class OptIns:
    """Follows the Namespaces. A value that can't be read agrees to nothing."""

    def __init__(self) -> None:
        self._defaults: dict[str, dict[str, str]] = {}

    def on_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        if old:
            self._defaults.pop(old.name, None)
        if new:
            self._defaults[new.name] = new.metadata.annotations

    def idle_timeout(self, pod: Pod) -> float | None:
        """For how many seconds it must have been idle to be evicted. None if it never may."""
        return _timeout(self.value(pod, names.IDLE_TIMEOUT) or NEVER)

    def is_movable(self, pod: Pod) -> bool:
        """Whether it has agreed to be moved. It may still lack a controller."""
        return self.value(pod, names.MOVABLE) == "true"

    def value(self, pod: Pod, key: str) -> str | None:
        """The pod's annotation, or else its Namespace's."""
        own = pod.metadata.annotations.get(key)
        if own is None and pod.namespace in self._defaults:
            return self._defaults[pod.namespace].get(key)
        return own


@lru_cache(maxsize=256)
def _timeout(text: str) -> float | None:
    try:
        return read_idle_timeout(text)
    except BadOptInError:
        return None
