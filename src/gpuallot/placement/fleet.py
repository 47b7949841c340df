"""Every node's ledger as arrays, so that a decision costs a few sweeps and walks no pod.

Cards that differ only in name are of one kind, and cards of a kind that hold the same amounts are
in one state. A question is answered once for each state, and then looked up for each card.
"""

from collections.abc import Hashable, Iterable, Sequence
from collections.abc import Set as AbstractSet
from enum import IntEnum
from itertools import combinations, repeat
from typing import Final, NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuallot.model.cards import Card, Decider, GPUNodeSpec
from gpuallot.model.demand import Constraints, Demand
from gpuallot.model.ledger import NOTHING, Charge, Ledger
from gpuallot.model.partitions import every_card, mask_of, slots_of
from gpuallot.placement.fitting import kind_of, unsuitable
from gpuallot.placement.hosts import UNLIMITED, Host
from gpuallot.placement.openings import Openings
from gpuallot.placement.refusal import Cause
from gpuallot.placement.twins import Twins

Ints: TypeAlias = NDArray[np.intp]
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]

# Causes by how near a node came to taking the pod. Arrays hold positions in this.
CAUSES: Final = tuple(Cause)
FITS: Final = len(CAUSES)
RANK: Final[dict[Cause | None, int]] = {None: FITS} | {c: i for i, c in enumerate(CAUSES)}

# A card is measured in this many steps.
STEPS: Final = 200

_REMEMBERED: Final = 1024
_SPARE_STATES: Final = 64
# No card has this many MiB, and it overflows no sum.
_TOO_MUCH: Final = 2**48


class NVLinks(IntEnum):
    """Which pairs of a node's cards NVLink joins."""

    NONE = 0
    SOME = 1
    ALL = 2


class States(NamedTuple):
    """One entry for each state. State 0 is no card at all, and pads the rows of smaller nodes."""

    kind: Ints
    used_mib: Ints
    used_compute: Ints
    shares: Ints
    whole: Ints
    foreign_mib: Ints
    spare_shares: Ints
    # What one more share could have; negative where there can be none.
    room_mib: Ints
    room_compute: Ints
    idle: Ints
    # That room in steps, by whichever of memory and compute is scarcer.
    steps: Ints


class Kinds(NamedTuple):
    """One entry for each kind of card."""

    memory_mib: Ints
    bookable_mib: Ints
    bookable_compute: Ints


class Nodes(NamedTuple):
    """One entry for each node that was asked about."""

    cpu_milli: Floats
    ram_mib: Floats
    # The rank of the cause for which it takes no pod at all.
    gate: Floats
    cards: Floats
    open_cards: Floats
    idle_cards: Floats
    # Summed over its open cards.
    fullness: Floats
    # That of its last idle card.
    kind: Floats
    nvlinks: Floats
    # Whether arrays can't tell what it takes: its kubelet decides, or knows leftover resources.
    odd: Floats
    # Whether it makes MIG instances on demand.
    on_demand: Floats


class _Layout(NamedTuple):
    """What follows from a GPUNode alone."""

    spec: GPUNodeSpec
    uuids: tuple[str, ...]
    kinds: tuple[int, ...]
    nvlinks: NVLinks
    # Equal for nodes that differ only in their cards' names.
    likeness: int
    odd: bool


class Fleet:
    """Row 0 stands for every node that has no GPUNode."""

    def __init__(self) -> None:
        self.kinds = Kinds(*np.ones((len(Kinds._fields), 1), np.intp))
        self.openings = Openings()
        self.twins = Twins()
        # Rises whenever a node gains or loses its row.
        self.rows_version = 0
        self._kind_ids: dict[Card, int] = {Card("-", "", 1, healthy=False): 0}
        self._causes: dict[Constraints, Ints] = {}
        self._wanted_mib: dict[Demand, Ints] = {}
        self._state_ids: dict[tuple[int, Charge, int, int], int] = {(0, NOTHING, 0, 0): 0}
        self._states = np.zeros((len(States._fields), 1), np.intp)
        self._states[States._fields.index("room_mib")] = -1
        self._sweep_at = _SPARE_STATES
        self._makes: set[Hashable] = {()}
        self._rows: dict[str, int] = {}
        self._spare_rows: list[int] = []
        self._ledgers: list[Ledger | None] = [None]
        self._layouts: dict[int, _Layout] = {}
        self._cards = np.zeros((1, 1), np.intp)
        self._likeness = np.zeros(1, np.intp)
        self._nodes = np.zeros((len(Nodes._fields), 1))
        self._nodes[:3, 0] = UNLIMITED.cpu_milli, UNLIMITED.ram_mib, RANK[Cause.NO_CARDS]

    def put(self, node: str, ledger: Ledger, room: Host = UNLIMITED) -> None:
        """`room` is the CPU and RAM that are free on it."""
        row, spec = self._rows.get(node) or self._add_row(node), ledger.node
        if ledger is self._ledgers[row]:
            self._nodes[:2, row] = room.cpu_milli, room.ram_mib
            self._find_twins(row, ledger, room)
            return
        layout = self._layouts.get(row)
        if layout is None or layout.spec is not spec:
            layout = self._layouts[row] = self._lay_out(row, spec)
        if len(self._state_ids) > self._sweep_at:
            self._sweep()
        keys, states, open_cards, idle, fullness, idle_kind = [], [], 0, 0, 0.0, 0
        max_shares = spec.max_shares
        for card, kind in zip(spec.cards, layout.kinds, strict=True):
            used = ledger.used.get(card.uuid, NOTHING)
            key = kind, used, card.foreign_mib, max_shares
            keys.append(key)
            states.append(self._state_ids.get(key) or self._add_state(key, card))
            if card.takes_pods:
                open_cards += 1
                if used.shares:
                    fullness += used.fullness(card)
                elif not card.foreign_mib:
                    idle, idle_kind = idle + 1, kind
        gate = Cause.CLOSED if spec.closed else Cause.BLOCKED if ledger.blocked else None
        self._ledgers[row] = ledger
        self.openings.put(row, ledger)
        self._cards[row, : len(states)] = states
        self._likeness[row] = hash((layout.likeness, *keys))
        self._nodes[:, row] = (
            room.cpu_milli,
            room.ram_mib,
            RANK[gate],
            len(states),
            open_cards,
            idle,
            fullness,
            idle_kind,
            layout.nvlinks,
            layout.odd,
            bool(spec.on_demand),
        )
        self._find_twins(row, ledger, room)

    def drop(self, node: str) -> None:
        if row := self._rows.pop(node, 0):
            self._ledgers[row], self._cards[row] = None, 0
            del self._layouts[row]
            self.twins.drop(row)
            self._spare_rows.append(row)
            self.rows_version += 1

    def names(self) -> list[str]:
        return list(self._rows)

    def row(self, node: str) -> int:
        return self._rows.get(node, 0)

    def rows(self, nodes: Sequence[str]) -> Ints:
        return np.fromiter(map(self._rows.get, nodes, repeat(0)), np.intp, len(nodes))

    def ledger(self, row: int) -> Ledger | None:
        return self._ledgers[row]

    def nodes(self, rows: Ints) -> Nodes:
        return Nodes(*self._nodes.take(rows, axis=1))

    def cards(self, rows: Ints) -> tuple[States, Ints]:
        """Some states, and for each of these nodes' cards its position among them."""
        cards, count = self._cards.take(rows, axis=0), len(self._state_ids)
        if cards.size < count:
            states = self._states.take(cards.ravel(), axis=1)
            return States(*states), np.arange(cards.size).reshape(cards.shape)
        return States(*self._states[:, :count]), cards

    def likeness(self, rows: Ints, named: AbstractSet[str]) -> Ints:
        """Equal for nodes that give the same answer to any demand that names just these UUIDs."""
        likeness = self._likeness.take(rows)
        for index, row in enumerate(rows.tolist() if named else ()):
            uuids = self._layouts[row].uuids
            if not named.isdisjoint(uuids):
                likeness[index] = hash((likeness[index], uuids))
        return likeness

    def causes(self, constraints: Constraints) -> Ints:
        """For each kind, the rank of what rules it out even when empty. UUIDs are left aside."""
        causes = self._causes.get(constraints)
        if causes is None:
            if len(self._causes) > _REMEMBERED:
                self._causes.clear()
            demand = Demand(constraints=replace(constraints, uuids=(), not_uuids=()))
            causes = np.array([RANK[unsuitable(demand, card)] for card in self._kind_ids])
            causes[0] = RANK[Cause.NO_CARDS]
            self._causes[constraints] = causes
        return causes

    def kinds_for(self, constraints: Constraints) -> list[Card]:
        """A card of each kind that nothing rules out."""
        causes = self.causes(constraints).tolist()
        return [card for card, cause in zip(self._kind_ids, causes, strict=True) if cause == FITS]

    def wanted_mib(self, demand: Demand) -> Ints:
        """For each kind, the MiB that the demand would take of one card."""
        mib = self._wanted_mib.get(demand)
        if mib is None:
            if len(self._wanted_mib) > _REMEMBERED:
                self._wanted_mib.clear()
            sizes = [min(demand.on(card).memory_mib, _TOO_MUCH) for card in self._kind_ids]
            mib = self._wanted_mib[demand] = np.array(sizes)
        return mib

    def _find_twins(self, row: int, ledger: Ledger, room: Host) -> None:
        spec = ledger.node
        if spec.on_demand:
            # What it could still make depends on more than its likeness.
            self.twins.put(row, row)
        else:
            shut = bool(spec.closed), bool(ledger.blocked)
            self.twins.put(row, (self._likeness.item(row), room, shut))

    def _add_row(self, node: str) -> int:
        self.rows_version += 1
        if not self._spare_rows:
            self._spare_rows.append(len(self._ledgers))
            self._ledgers.append(None)
        row = self._rows[node] = self._spare_rows.pop()
        if row == len(self._cards):
            self._cards = np.pad(self._cards, ((0, row), (0, 0)))
            self._likeness = np.pad(self._likeness, (0, row))
            self._nodes = np.pad(self._nodes, ((0, 0), (0, row)))
        return row

    def _lay_out(self, row: int, spec: GPUNodeSpec) -> _Layout:
        more = len(spec.cards) - self._cards.shape[1]
        if more > 0:
            self._cards = np.pad(self._cards, ((0, 0), (0, more)))
        self._cards[row] = 0
        positions = {card.uuid: index for index, card in enumerate(spec.cards)}
        links = tuple((*sorted(map(positions.__getitem__, n.cards)), n.count) for n in spec.nvlinks)
        places = tuple(
            (c.numa, c.place, c.pci_address, c.nvswitch_links, c.minor) for c in spec.cards
        )
        rest = spec.nics, spec.leftovers, spec.decider, spec.sharing
        kinds = tuple(map(self._kind_of, spec.cards))
        gpus = {gpu.uuid: slots_of(gpu) for gpu in spec.on_demand}
        order = {uuid: number for number, uuid in enumerate(gpus)}
        tiles = tuple((order.get(c.gpu_uuid), mask_of([c])) for c in spec.cards) if gpus else ()
        likeness = hash((links, places, rest, tiles, *gpus.values()))
        # What a quota would count for an instance is known from its kind.
        makes = tuple((gpu.model, *gpus[gpu.uuid]) for gpu in spec.on_demand)
        if makes not in self._makes:
            self._makes.add(makes)
            for card in every_card(spec):
                self._kind_of(replace(card, healthy=True, cordon=None))
        slots = (slot.id_on(gpu) for gpu in spec.on_demand for slot in gpus[gpu.uuid])
        others = (uuid for c in spec.cards if c.mig for uuid in (c.gpu_uuid, c.driver_uuid))
        uuids = *positions, *slots, *gpus, *others
        odd = spec.decider is Decider.KUBELET or bool(spec.leftovers)
        return _Layout(spec, uuids, kinds, _nvlinks(spec, links), likeness, odd)

    def _kind_of(self, card: Card) -> int:
        kind = kind_of(card)
        if kind not in self._kind_ids:
            self._kind_ids[kind] = len(self._kind_ids)
            sizes = kind.memory_mib, max(1, kind.bookable_mib), max(1, kind.bookable_compute)
            self.kinds = Kinds(*np.column_stack((self.kinds, sizes)))
            self._causes.clear()
            self._wanted_mib.clear()
        return self._kind_ids[kind]

    def _add_state(self, key: tuple[int, Charge, int, int], card: Card) -> int:
        kind, used, foreign_mib, max_shares = key
        state = self._state_ids[key] = len(self._state_ids)
        if state == self._states.shape[1]:
            self._states = np.pad(self._states, ((0, 0), (0, state)))
        spare, mib = max_shares - used.shares, min(used.memory_mib, _TOO_MUCH)
        shut = used.whole or spare < 1 or not card.takes_pods
        room_mib = -1 if shut else card.bookable_mib - mib - foreign_mib
        room_compute = card.bookable_compute - used.compute
        steps = min(
            room_mib * STEPS // max(1, card.bookable_mib),
            room_compute * STEPS // max(1, card.bookable_compute),
        )
        self._states[:, state] = (
            kind,
            mib,
            used.compute,
            used.shares,
            used.whole,
            foreign_mib,
            spare,
            room_mib,
            room_compute,
            card.takes_pods and not (used.shares or foreign_mib),
            max(steps, 0),
        )
        return state

    def _sweep(self) -> None:
        """Forget the states that no card is in any more."""
        live = np.zeros(len(self._state_ids), bool)
        live[0] = live[self._cards] = True
        kept = (key for key, is_live in zip(self._state_ids, live.tolist(), strict=True) if is_live)
        self._state_ids = {key: state for state, key in enumerate(kept)}
        self._states = np.ascontiguousarray(self._states[:, np.flatnonzero(live)])
        self._cards = (np.cumsum(live) - 1)[self._cards]
        self._sweep_at = 2 * len(self._state_ids) + _SPARE_STATES


def _nvlinks(spec: GPUNodeSpec, links: Iterable[tuple[int, ...]]) -> NVLinks:
    pairs = {link[:2] for link in links if link[0] != link[1]}
    switched = [index for index, card in enumerate(spec.cards) if card.nvswitch_links]
    pairs.update(combinations(switched, 2))
    if not pairs:
        return NVLinks.NONE
    return (
        NVLinks.ALL if 2 * len(pairs) == len(spec.cards) * (len(spec.cards) - 1) else NVLinks.SOME
    )
