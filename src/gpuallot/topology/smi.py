"""The matrix that `nvidia-smi topo -m` prints."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations, takewhile
from typing import Final, NamedTuple

from gpuallot.model.cards import MAX_CARDS
from gpuallot.model.text import counted, quoted
from gpuallot.model.topology import (
    MAX_NICS,
    NVLINKS_OF_ONE_GPU,
    Distance,
    Gpu,
    Nic,
    Place,
    Topology,
    distance,
    is_name,
)
from gpuallot.topology import TopologyError
from gpuallot.topology.report import read_report as read_report

_GPU: Final = re.compile(r"GPU\d+")
_NVLINKS: Final = re.compile(r"NV([1-9]\d?)")
_LEGEND: Final = re.compile(r"\s*(NIC\d+)\s*:\s*(\S+)\s*")
# Older drivers say SOC for SYS.
_DISTANCES: Final = {level.name: level for level in Distance} | {"SOC": Distance.SYS}

_Pairs = dict[tuple[int, int], int]


class _Row(NamedTuple):
    label: str
    line: int
    cells: list[str]
    cpus: str | None
    numa: int | None


def find_header(lines: Sequence[str]) -> int | None:
    """The position of the line that names the matrix's columns."""
    starts = (line.split(None, 2)[:2] for line in lines)
    found = (n for n, words in enumerate(starts) if words[:1] == ["GPU0"] and words[1:] != ["X"])
    return next(found, None)


def read_matrix(lines: Sequence[str], header: int) -> Topology:
    rows = _rows(lines, header)
    levels, nvlinks = _cells(rows)
    spots = _rebuild_tree(rows, levels)
    legend = {found[1]: found[2] for found in map(_LEGEND.fullmatch, lines[header:]) if found}
    count = sum(1 for _ in takewhile(lambda row: _GPU.fullmatch(row.label), rows))
    if any(high >= count for _, high in nvlinks):
        raise TopologyError("only GPUs, which come first, can have NVLinks", header + 1)
    switched = _through_switches(nvlinks, count)
    gpus = [Gpu(None, rows[n].label, *spots[n], switched) for n in range(count)]
    nics = []
    for row, spot in zip(rows[count:], spots[count:], strict=True):
        if not is_name(name := legend.get(row.label, row.label)):
            raise TopologyError(f"{quoted(name)} is not the name of a NIC", row.line)
        nics.append(Nic(None, name, *spot, (name,)))
    devices: list[Gpu | Nic] = [*gpus, *nics]
    unknown = ["the matrix has no PCI addresses, and lists only NICs with RDMA"]
    if nvlinks:
        unknown.append("NV hides the PCIe way between two GPUs, unless a NIC beside them shows it")
    if {nic.place.switches[:1] for nic in nics} - {(), *(gpu.place.switches[:1] for gpu in gpus)}:
        unknown.append("a switch with NICs alone below it may be one card with several ports")
    if off := sum(distance(devices[a], devices[b]) != level for (a, b), level in levels.items()):
        unknown.append(f"the matrix fits no tree, so {counted(off, 'pair')} show as nearer here")
    return Topology(tuple(gpus), tuple(nics), {} if switched else nvlinks, tuple(unknown))


def _rows(lines: Sequence[str], header: int) -> list[_Row]:
    titles = lines[header].split()
    labels = list(takewhile(lambda word: word not in ("CPU", "NUMA", "GPU"), titles))
    if len(labels) > MAX_CARDS + MAX_NICS:
        raise TopologyError(f"more than {MAX_CARDS + MAX_NICS} columns", header + 1)
    extras = " ".join(titles[len(labels) :])
    columns = [name for name in ("CPU Affinity", "NUMA Affinity") if name in extras]
    filled = (
        (n, line.split()) for n, line in enumerate(lines, 1) if n > header + 1 and line.strip()
    )
    rows = []
    for label in labels:
        number, words = next(filled, (len(lines), []))
        if words[:1] != [label]:
            found = quoted(" ".join(words)) if words else "the end of the file"
            problem = f"expected the row of {quoted(label)}, found {found}"
            raise TopologyError(f"{problem}; was the matrix cut short, or wrapped?", number)
        cells = words[1 : len(labels) + 1]
        if len(cells) < len(labels):
            problem = f"the row of {quoted(label)} has {len(cells)} of {len(labels)} cells"
            raise TopologyError(f"{problem}; was the matrix cut short, or wrapped?", number)
        facts = dict(zip(columns, words[len(labels) + 1 :], strict=False))
        cpus = re.fullmatch(r"[\d,-]{1,255}", facts.get("CPU Affinity", ""))
        numa = re.fullmatch(r"\d{1,4}", facts.get("NUMA Affinity", ""))
        rows.append(_Row(label, number, cells, cpus and cpus[0], int(numa[0]) if numa else None))
    if any(find_header([" ".join(words)]) is not None for _, words in filled):
        raise TopologyError("a second matrix follows this one; give one at a time", header + 1)
    return rows


def _cells(rows: Sequence[_Row]) -> tuple[_Pairs, _Pairs]:
    """PCIe distances, and numbers of NVLinks. A pair has one or the other."""
    levels: _Pairs = {}
    nvlinks: _Pairs = {}
    for a, row in enumerate(rows):
        for b, cell in enumerate(row.cells):
            pair = f"{quoted(row.label)} to {quoted(rows[b].label)} is {quoted(cell)}"
            if (cell == "X") != (a == b):
                raise TopologyError(f"{pair}; X belongs on the diagonal alone", row.line)
            if b < a and cell != rows[b].cells[a]:
                back = quoted(rows[b].cells[a])
                raise TopologyError(f"{pair}, but the way back is {back}", row.line)
            if b <= a:
                continue
            if links := _NVLINKS.fullmatch(cell):
                nvlinks[a, b] = int(links[1])
            elif cell in _DISTANCES:
                levels[a, b] = _DISTANCES[cell]
            else:
                raise TopologyError(f"{pair}; expected NV#, PIX, PXB, PHB, NODE or SYS", row.line)
    return levels, nvlinks


def _through_switches(nvlinks: _Pairs, gpus: int) -> int:
    """Where every pair shows more links than a GPU could have for each peer, they are switched."""
    counts = set(nvlinks.values())
    if len(counts) == 1 and len(nvlinks) == gpus * (gpus - 1) // 2:
        return max(counts) if max(counts) * (gpus - 1) > NVLINKS_OF_ONE_GPU else 0
    return 0


def _rebuild_tree(rows: Sequence[_Row], levels: _Pairs) -> list[tuple[int | None, Place]]:
    """Devices within a distance of each other are under one switch, host bridge or CPU."""
    same_cpu = [
        (a, b)
        for (a, one), (b, other) in combinations(enumerate(rows), 2)
        if (a, b) not in levels
        and (one.numa == other.numa if one.numa is not None else one.cpus == other.cpus)
        and (one.numa is not None or one.cpus)
    ]
    inner, outer, bridge, socket = (
        _groups(len(rows), [*(p for p, d in levels.items() if d <= limit), *also])
        for limit, also in (
            *((level, []) for level in (Distance.PIX, Distance.PXB, Distance.PHB)),
            (Distance.NODE, same_cpu),
        )
    )
    inners, outers, bridges = Counter(inner), Counter(outer), Counter(bridge)
    spots = []
    for n, row in enumerate(rows):
        switches = [f"switch{outer[n]}"] if outers[outer[n]] > 1 else []
        if outers[outer[n]] > inners[inner[n]]:
            switches.append(f"switch{outer[n]}.{inner[n]}")
        peers = [row, *(peer for m, peer in enumerate(rows) if socket[m] == socket[n])]
        numa = next((peer.numa for peer in peers if peer.numa is not None), None)
        cpus = next((peer.cpus for peer in peers[1:] if peer.cpus), f"of socket {socket[n]}")
        host_bridge = f"bridge{bridge[n]}" if bridges[bridge[n]] > outers[outer[n]] else None
        spots.append((numa, Place(host_bridge, tuple(switches), cpus if numa is None else None)))
    return spots


def _groups(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each device the number of its connected group, counting in order of appearance."""
    groups = list(range(count))
    for a, b in pairs:
        if (kept := groups[a]) != (merged := groups[b]):
            groups = [kept if group == merged else group for group in groups]
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    return [numbers[group] for group in groups]
