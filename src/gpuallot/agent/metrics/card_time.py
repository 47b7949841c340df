"""The series of pods' time on cards: granted, busy and idle."""

from gpuallot.agent.metrics.exposition import Page, labels
from gpuallot.agent.usage.meter import Meter
from gpuallot.model.tally import CardSeconds
from gpuallot.model.usage import CARD


def add_card_time(page: Page, node: str, meter: Meter) -> None:
    _add_pods(page, node, meter)
    granted, busy = (
        page.family(f"gpuallot_{name}_card_seconds_total", meaning, "counter")
        for name, meaning in (
            ("granted", "Card time granted to this node's pods, with those that have ended."),
            ("busy", "Card time in which their work had a card."),
        )
    )
    for team, seconds in meter.teams.totals(meter.counts.values()).items():
        own = labels({"node": node} | team._asdict() | {"background": str(team.background).lower()})
        granted.add(own, seconds.granted)
        busy.add(own, seconds.busy)


def _add_pods(page: Page, node: str, meter: Meter) -> None:
    granted, busy, unmeasured = (
        page.family(f"gpuallot_pod_{name}_card_seconds_total", meaning, "counter")
        for name, meaning in (
            ("granted", "Card time granted since the pod was bound; a share counts as its part."),
            ("busy", "Card time in which its work had a card."),
            ("unmeasured", "Granted card time with no reading, which is neither busy nor idle."),
        )
    )
    idle = page.family("gpuallot_pod_idle_seconds", "Time measured since the pod's last work.")
    cards = page.family("gpuallot_container_granted_cards", "Cards held; a share is its part.")
    for uid, count in meter.counts.items():
        who = count.identity
        own = labels({"node": node, "namespace": who.namespace, "pod": who.name})
        idle.add(own, count.idle_seconds)
        for name, held in count.stake.steady.items():
            cards.add(f"{own},{labels({'container': name})}", held / CARD)
        # Prometheus takes any fall for a reset, and only granted time is made up after a crash.
        saved = meter.saved[uid].seconds if uid in meter.saved else {}
        for model, seconds in count.seconds.items():
            of_model, safe = f"{own},{labels({'model': model})}", saved.get(model, CardSeconds())
            granted.add(of_model, round(seconds.granted, 4))
            busy.add(of_model, safe.busy)
            unmeasured.add(of_model, safe.unmeasured)
