"""A run's figures, as the table of docs/figures.md."""

from collections import Counter

_VERBS = {
    "kill": "kills",
    "hang": "hangs",
    "cut": "cuts",
    "fill": "full disks",
    "lock": "read-only disks",
    "truncate": "truncations",
    "fail": "card faults",
}
# Each row, with the kinds of violation that it counts.
_PROMISES = {
    "Wrong cards": ("wrong card",),
    "Overbookings": ("overbooking",),
    "Unlimited shares": ("unlimited share", "wrong limit"),
    "Rejected pods": ("rejected pod",),
    "Lost jobs": ("lost job",),
}
_PROMISES_TO_GANGS = {
    "Gangs left partly bound": "partly bound",
    "Jobs evicted for nothing": "evicted for nothing",
    "Queues past their limits": "past its limit",
}


def table(figures, violations):
    verbs, kinds = Counter(), Counter(kind for kind, _ in violations)
    for name, count in figures["faults"].items():
        verbs[name.split()[0]] += count
    faults = "; ".join(str(verbs[verb]) for verb in _VERBS)
    rows = {
        "Pods; those that ran before they were deleted": _in_turn(figures, "pods", "pods that ran"),
        "Faults": verbs.total(),
        "; ".join(_VERBS.values()).capitalize(): faults,
        "Containers compared with their grants; missed": _in_turn(
            figures, "containers compared", "of those, not compared"
        ),
    }
    rows |= {row: sum(kinds.pop(kind, 0) for kind in each) for row, each in _PROMISES.items()}
    rows |= _of_long_form(figures, kinds)
    rows["Other violations"] = kinds.total()
    for group in ("with GPUs", "without GPUs"):
        failed = figures["of those, failed by a cancelled start"].get(group, 0)
        exposed = figures["pods that may not restart"].get(group, 0)
        rows[f"`Never` pods {group} whose start a kill cancelled"] = f"{failed} of {exposed}"
    if excused := sum(figures["failed under the known exception"].values()):
        rows["Pods rejected for want of the plugin"] = excused
    rows["Seconds"] = f"{figures['seconds']:,}"
    return _drawn(rows)


def _of_long_form(figures, kinds):
    rows = {}
    if (moved := figures.get("pods moved by their own leave")) is not None:
        counts = (str(moved.get(name, 0)) for name in ("movable", "idle", "background"))
        rows["Pods moved from a sound card that had not opted in"] = kinds.pop("moved unasked", 0)
        rows["Pods moved that had opted in: movable; idle; background"] = "; ".join(counts)
        ended = "Deployments' pods that a card's fault ended"
        rows[f"{ended}; those replaced; those that started on it before its reset"] = _in_turn(
            figures,
            "pods that a card's fault ended",
            "of those, replaced",
            "of those, started again before the reset",
        )
    if hours := figures.get("card-hours granted"):
        both = "; ".join(f"{hours[side]:.3f}" for side in ("accounts", "checker"))
        rows["Card-hours granted: by the accounts; by the checker"] = both
    return rows


def gang_table(figures, violations):
    kinds = Counter(kind for kind, _ in violations)
    rows = {
        "Gangs; those bound whole": _in_turn(figures, "gangs", "gangs bound whole"),
        "Kills of the leader: at a step of a gang; at random": _in_turn(
            figures, "kills at a step", "kills at random"
        ),
        "Jobs evicted for others; gangs rolled back": _in_turn(
            figures, "jobs evicted", "gangs rolled back"
        ),
        "Longest that a gang was bound in part, in seconds": _in_turn(
            figures, "most seconds that a gang was bound in part"
        ),
    }
    rows |= {row: kinds.pop(kind, 0) for row, kind in _PROMISES_TO_GANGS.items()}
    rows["Other violations"] = kinds.total()
    rows["Seconds"] = f"{figures['seconds']:,}"
    return _drawn(rows)


def _drawn(rows):
    lines = (f"| {row} | {value} |" for row, value in rows.items())
    return "\n".join(["| | count |", "|---|---|", *lines])


def _in_turn(figures, *names):
    return "; ".join(f"{figures[name]:,}" for name in names)
