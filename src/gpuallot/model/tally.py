"""What a node has counted for one pod, from its grant to its end.

Every figure is cumulative, so a reader that misses some reports loses nothing. Times are seconds
since 1970, by the node's clock.
"""

from bisect import bisect_left
from typing import Final

from msgspec import field

from gpuallot.model.objects import OwnerReference, Value

# The upper bounds, in percent of a card, of the bins of `compute_seconds`.
COMPUTE_BINS: Final = (0, 5, 10, 15, 20, 25, 30, 40, 50, 60, 70, 80, 90, 100)
# A node with pods reports at least this often.
REPORT_SECONDS: Final = 120.0
_STALE_SECONDS: Final = REPORT_SECONDS + 30


class CardSeconds(Value, frozen=True):
    """Time on cards. A share or a MIG instance counts as its part of the GPU."""

    granted: float = 0
    # The time for which the pod's work had the GPU. A share that bursts can pass `granted`.
    busy: float = 0
    # The part of `granted` with no reading, which was neither busy nor idle.
    unmeasured: float = 0

    def __add__(self, other: "CardSeconds") -> "CardSeconds":
        return CardSeconds(
            self.granted + other.granted, self.busy + other.busy, self.unmeasured + other.unmeasured
        )


class ContainerTally(Value, frozen=True):
    """What one container was granted of each of its cards, and the most that it used of any.

    A borrower's use counts towards its lender, whose limits it shares.
    """

    cards: int = 1
    model: str = ""
    # What tenants can use of such a card.
    card_mib: int = field(default=0, name="cardMiB")
    granted_mib: int = field(default=0, name="grantedMiB")
    granted_compute: int = 0
    whole: bool = False
    # None until the driver has given a figure.
    peak_mib: int | None = field(default=None, name="peakMiB")
    # For each of COMPUTE_BINS, the seconds measured while it had a process on a card. Zeros at
    # the end are left out.
    compute_seconds: tuple[float, ...] = ()
    # As the limiter counts them, which the container can write to.
    refusals: int = 0
    # The largest share that a refused allocation would have needed; 0 where that isn't known.
    wanted_mib: int = field(default=0, name="wantedMiB")


class PodTally(Value, frozen=True):
    """One pod's time on its cards, with enough of the pod to attribute it once it is deleted."""

    uid: str
    namespace: str
    name: str
    # From when it was bound.
    started_at: float
    # Up to when the figures go. Once it has `ended`, that is its end, and they are final.
    counted_at: float
    ended: bool = False
    labels: dict[str, str] = {}
    # Its controller.
    owner: OwnerReference | None = None
    # By the GPU's model: the millionths of a card that it holds, or held last.
    held: dict[str, int] = {}
    # By the GPU's model.
    seconds: dict[str, CardSeconds] = {}
    # Measured since its last work, up to `counted_at`. 0 while it works or has yet to start, and
    # None while a reading is missing.
    idle_seconds: float | None = None
    containers: dict[str, ContainerTally] = {}

    def is_stale(self, now: float) -> bool:
        """Whether a live agent would have reported the pod again by now."""
        return now - self.counted_at > _STALE_SECONDS

    def idle_at(self, now: float) -> float | None:
        """For how long it has been idle by now; None where that isn't known.

        A live agent reports at once when an idle pod wakes. Whoever acts on this must also see
        that the agent's Lease is fresh.
        """
        age = max(0.0, now - self.counted_at)
        if self.ended or self.idle_seconds is None or self.is_stale(now):
            return None
        return self.idle_seconds + age if self.idle_seconds else 0.0


def compute_bin(percent: float) -> int:
    """The index in COMPUTE_BINS of the bin that this use falls in."""
    return min(bisect_left(COMPUTE_BINS, percent), len(COMPUTE_BINS) - 1)
