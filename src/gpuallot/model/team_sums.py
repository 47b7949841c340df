"""A node's card time by namespace, queue and model, as counters that outlive its pods.

Prometheus loses the start of every new series, and all of one that lives between two scrapes, so
sums over pods' own series come out too low.
"""

from collections.abc import Iterable
from typing import Final, NamedTuple

from gpuallot.model import names
from gpuallot.model.metering import PodCount
from gpuallot.model.tally import CardSeconds

# For this long after a team's last pod.
_KEEP_SECONDS: Final = 86_400.0
_NOTHING: Final = CardSeconds()


class Team(NamedTuple):
    """The labels of one sum."""

    namespace: str
    # The pod's label, or empty.
    queue: str
    model: str
    background: bool


class TeamSums:
    """Sums that start from 0 with the agent, and take in the time for which it was away."""

    def __init__(self) -> None:
        # By pod UID: its figures when they were last added.
        self._added: dict[str, dict[str, CardSeconds]] = {}
        # With the time of the last addition.
        self._sums: dict[Team, tuple[CardSeconds, float]] = {}

    def start(self, count: PodCount) -> None:
        """Only what the pod is counted from now on is added."""
        self._added[count.identity.uid] = dict(count.seconds)

    def end(self, count: PodCount) -> None:
        self._add(count)
        del self._added[count.identity.uid]
        oldest = count.counted_at - _KEEP_SECONDS
        self._sums = {team: entry for team, entry in self._sums.items() if entry[1] >= oldest}

    def totals(self, counts: Iterable[PodCount]) -> dict[Team, CardSeconds]:
        for count in counts:
            self._add(count)
        return {team: seconds for team, (seconds, _) in self._sums.items()}

    def _add(self, count: PodCount) -> None:
        who = count.identity
        for model, seconds in count.seconds.items():
            team = Team(
                who.namespace, who.labels.get(names.QUEUE, ""), model, count.stake.background
            )
            before = self._added[who.uid].get(model, _NOTHING)
            more = CardSeconds(seconds.granted - before.granted, seconds.busy - before.busy)
            self._sums[team] = self._sums.get(team, (_NOTHING, 0))[0] + more, count.counted_at
        self.start(count)
