"""Allocation against demand, as an SVG picture."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from html import escape
from typing import Final

from gpuallot.replay.scenario import FINAL_PERCENT

_WIDTH: Final = 560
_HEIGHT: Final = 340
_MARGIN: Final = 56
_LEGEND: Final = 300
# Told apart with any kind of colour vision.
COLOURS: Final = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def plot(curves: Mapping[str, Mapping[int, float]], dashed: Collection[str] = ()) -> str:
    """Draw the curves.

    Curves differ most at their ends, so the picture begins just under the lowest of those.
    """
    lines = {name: sorted(curve.items()) for name, curve in curves.items()}
    # A small cluster's curve has few points, and a line needs two.
    ends = (figure for line in lines.values() for point in line[-2:] for figure in point)
    start = min(90, int(min(ends, default=0)) // 10 * 10)

    def at(demand: float, allocated: float) -> tuple[float, float]:
        x = _MARGIN + _WIDTH * (demand - start) / (FINAL_PERCENT - start)
        return round(x, 1), round(20 + _HEIGHT * (100 - allocated) / (100 - start), 1)

    parts = list(_axes(start, at))
    solid = [name for name in curves if name not in dashed]
    for index, (name, line) in enumerate(lines.items()):
        colour = COLOURS[index % max(len(solid), 1) % len(COLOURS)]
        stroke = f'fill="none" stroke="{colour}" stroke-width="2"'
        if name in dashed:
            stroke += ' stroke-dasharray="5 4"'
        shown = [at(x, y) for x, y in line if min(x, y) >= start]
        points = " ".join(f"{x},{y}" for x, y in shown)
        x, y = _MARGIN + _WIDTH + 16, 30 + 20 * index
        parts += (
            f'<polyline {stroke} points="{points}"/>',
            f'<path {stroke} d="M{x} {y}h24"/>',
            f'<text x="{x + 30}" y="{y + 4}">{escape(name)}</text>',
        )
    return picture(parts, width=_MARGIN + _WIDTH + _LEGEND, height=_HEIGHT + _MARGIN + 10)


def picture(parts: Iterable[str], *, width: int, height: int) -> str:
    """An SVG document of these elements, on white."""
    size = f"{width} {height}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" font-family="sans-serif" '
    ground = 'font-size="12"><rect width="100%" height="100%" fill="white"/>'
    return "\n".join((head + ground, *parts, "</svg>\n"))


def _axes(start: int, at: Callable[[float, float], tuple[float, float]]) -> Iterator[str]:
    (left, bottom), (right, top) = at(start, start), at(FINAL_PERCENT, 100)
    for percent in range(start, FINAL_PERCENT + 1, 10):
        x, _ = at(percent, start)
        yield f'<path stroke="#ddd" d="M{x} {top}V{bottom}"/>'
        yield f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{percent}</text>'
    for percent in range(start, 101, 5 if start >= 50 else 10):
        _, y = at(start, percent)
        yield f'<path stroke="#ddd" d="M{left} {y}H{right}"/>'
        yield f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{percent}</text>'
    across, down = (left + right) / 2, (top + bottom) / 2
    label = '<text text-anchor="middle" transform="translate({} {}) rotate({})">{}</text>'
    yield label.format(across, bottom + 36, 0, "GPU demand that has arrived, % of the cluster")
    yield label.format(16, down, -90, "GPU allocated, %")
