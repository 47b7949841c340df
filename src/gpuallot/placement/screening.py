"""`fitting`, for every card at once. A property test holds the two to the same answers."""

from gpuallot.model.demand import Demand
from gpuallot.placement.fleet import FITS, RANK, Flags, Fleet, Ints, States
from gpuallot.placement.refusal import Cause


def fitting_states(fleet: Fleet, states: States, demand: Demand) -> Flags:
    """UUIDs are left aside."""
    fits: Flags = (fleet.causes(demand.constraints) == FITS).take(states.kind)
    if demand.whole:
        return fits & (states.idle > 0)
    fits &= states.room_mib >= fleet.wanted_mib(demand).take(states.kind)
    fits &= states.room_compute >= max(demand.compute, demand.needs_spare_compute)
    return fits & (states.shares == 0) if demand.needs_idle_card else fits


def obstacles(fleet: Fleet, states: States, demand: Demand) -> Ints:
    """For each state, the rank of its cause. Slower, so only for a pod that no node takes."""
    tests: list[tuple[Flags, Cause]]
    if demand.whole:
        tests = [(states.shares > 0, Cause.IN_USE), (states.foreign_mib > 0, Cause.FOREIGN)]
    else:
        free = fleet.kinds.bookable_mib - fleet.wanted_mib(demand)
        spare_mib = free.take(states.kind) - states.used_mib
        tests = [
            (states.whole > 0, Cause.IN_USE),
            (spare_mib < 0, Cause.MEMORY),
            (states.room_compute < demand.compute, Cause.COMPUTE),
            (states.spare_shares < 1, Cause.SHARES),
            (spare_mib < states.foreign_mib, Cause.FOREIGN),
            ((states.shares > 0) & demand.needs_idle_card, Cause.IN_USE),
            ((states.room_compute < 1) & demand.needs_spare_compute, Cause.COMPUTE),
        ]
    causes = fleet.causes(demand.constraints).take(states.kind)
    for test, cause in tests:
        causes[test & (causes == FITS)] = RANK[cause]
    return causes
