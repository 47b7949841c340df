"""Allocation over time, and how long jobs waited, as an SVG picture."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Final, NamedTuple

import numpy as np

from gpuallot.replay.jobs.figures import DAY, HOUR, Floats, allocated, waits_of
from gpuallot.replay.jobs.simulation import Run
from gpuallot.replay.jobs.trace import CARDS_PER_NODE, Trace
from gpuallot.replay.plot import COLOURS, picture

_WIDTH: Final = 640
_HEIGHT: Final = 170
_MARGIN: Final = 56
_LEGEND: Final = 180
_POINTS: Final = 120
_WAITS: Final = {"1 min": 60, "10 min": 600, "1 h": HOUR, "10 h": 10 * HOUR, "100 h": 100 * HOUR}


class _Panel(NamedTuple):
    """Percents, by policy, at evenly spaced points across."""

    across: str
    up: str
    # Each label's place, from 0 to 1.
    ticks: Mapping[str, float]
    curves: Sequence[Floats]


def plot(trace: Trace, results: Mapping[str, Sequence[Sequence[Run]]]) -> str:
    """Draw each policy's runs."""
    waits = [waits_of(trace, runs) for runs in results.values()]
    panels = [_allocation(trace, results), _started("all jobs", waits)]
    large = np.array([job.cards > CARDS_PER_NODE for job in trace.jobs])
    if large.any():
        panels.append(_started("large jobs", [each[large] for each in waits]))
    pitch = _HEIGHT + _MARGIN + 10
    parts = [part for at, panel in enumerate(panels) for part in _draw(panel, 20 + at * pitch)]
    for index, name in enumerate(results):
        x, y = _MARGIN + _WIDTH + 16, 30 + 20 * index
        parts += (
            f'<path {_stroke(index)} d="M{x} {y}h24"/>',
            f'<text x="{x + 30}" y="{y + 4}">{escape(name)}</text>',
        )
    return picture(parts, width=_MARGIN + _WIDTH + _LEGEND, height=len(panels) * pitch)


def _allocation(trace: Trace, results: Mapping[str, Sequence[Sequence[Run]]]) -> _Panel:
    end = max(1, *(own[-1].end for runs in results.values() for own in runs))
    unit, name = (DAY, "days") if end > 3 * DAY else (HOUR, "hours")
    step = 10.0 ** np.floor(np.log10(end / unit / 1.5))
    ticks = {f"{at:g}": at * unit / end for at in np.arange(0, end / unit, step)}
    curves = [allocated(trace, runs, np.linspace(0, end, _POINTS)) for runs in results.values()]
    return _Panel(f"{name} from the first submission", "cards allocated, %", ticks, curves)


def _started(which: str, waits: Sequence[Floats]) -> _Panel:
    least, most = _WAITS["1 min"], 1000 * HOUR
    limits = np.geomspace(least, most, _POINTS)
    ticks = {name: np.log(at / least) / np.log(most / least) for name, at in _WAITS.items()}
    curves = [100 * np.searchsorted(np.sort(each), limits, "right") / len(each) for each in waits]
    return _Panel("waited at most", f"{which}, %", ticks, curves)


def _draw(panel: _Panel, top: int) -> Iterator[str]:
    bottom = top + _HEIGHT
    for name, place in panel.ticks.items():
        x = round(_MARGIN + _WIDTH * place, 1)
        yield f'<path stroke="#ddd" d="M{x} {top}V{bottom}"/>'
        yield f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{name}</text>'
    for percent in range(0, 101, 25):
        y = bottom - _HEIGHT * percent / 100
        yield f'<path stroke="#ddd" d="M{_MARGIN} {y}h{_WIDTH}"/>'
        yield f'<text x="{_MARGIN - 6}" y="{y + 4}" text-anchor="end">{percent}</text>'
    label = '<text text-anchor="middle" transform="translate({} {}) rotate({})">{}</text>'
    yield label.format(_MARGIN + _WIDTH / 2, bottom + 36, 0, panel.across)
    yield label.format(16, top + _HEIGHT / 2, -90, panel.up)
    for index, curve in enumerate(panel.curves):
        across = np.linspace(_MARGIN, _MARGIN + _WIDTH, len(curve))
        each = zip(across, bottom - _HEIGHT * curve / 100, strict=True)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in each)
        yield f'<polyline {_stroke(index)} points="{points}"/>'


def _stroke(index: int) -> str:
    return f'fill="none" stroke="{COLOURS[index]}" stroke-width="2"'
