"""The report's charts. Names stay in the HTML, so matplotlib never reads a `$` in one as maths."""

import io
from collections.abc import Mapping, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, MaxNLocator

from itw.tools.report.runs import Points, Run

_COLOURS = ("#2563b0", "#e0731d", "#1a936f", "#c2417d", "#7456c4", "#8a6a3b", "#1aa5c4", "#555e6b")
_LINES = (("-", "solid"), ("--", "dashed"), (":", "dotted"))
_MAX_POINTS = 1000
PALE = 0.42
"""The opacity of a curve that is drawn behind another."""
STYLE: dict = {
    "font.size": 9,
    "axes.edgecolor": "#c9ced6",
    "axes.labelcolor": "#5b6472",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "xtick.color": "#5b6472",
    "ytick.color": "#5b6472",
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "grid.color": "#e9ebef",
    "svg.hashsalt": "itw",
}


def look(run: Run) -> tuple[str, str, str]:
    """A run's colour, and its line style for matplotlib and for CSS."""
    round_, place = divmod(run.index, len(_COLOURS))
    return _COLOURS[place], *_LINES[round_ % len(_LINES)]


def chart(
    curves: Mapping[Run, Points],
    by_index: bool = False,
    from_zero: bool = False,
    may_log: bool = False,
    behind: Mapping[Run, Points] | None = None,
) -> bytes:
    """An SVG with a curve for each run, over a paler one for each run in `behind`."""
    with matplotlib.style.context(STYLE, after_reset=True):
        # This layout measures the tick labels, and leaves them the room that they need.
        figure = Figure(figsize=(4.4, 2.7), layout="constrained")
        axes = figure.add_subplot()
        drawn = _draw(axes, behind or {}, by_index, PALE) + _draw(axes, curves, by_index, 1)
        if from_zero and drawn and min(drawn) >= 0:
            axes.set_ylim(0, max(drawn) * 1.08 or 1)
        elif may_log and drawn and 0 < min(drawn) * 200 < max(drawn):
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(_Ticks())
        axes.yaxis.set_major_formatter(_Ticks())
        axes.set_xlabel("index" if by_index else "updates")
        axes.grid(axis="y")
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _draw(axes: Axes, curves: Mapping[Run, Points], by_index: bool, alpha: float) -> list[float]:
    """Plot the curves, and return their finite values."""
    drawn = []
    for order, (run, points) in enumerate(curves.items()):
        x, y = _thinned(np.array(points, dtype=float)).T
        colour, line, _ = look(run)
        finite = np.isfinite(y)
        beside = np.pad(finite, 1)
        # Runs often agree exactly, so earlier ones are wider and show from under later ones.
        extra = 1.2 * (len(curves) - 1 - order) / max(len(curves) - 1, 1) * (len(x) < 100)
        axes.plot(
            x,
            np.where(finite, y, np.nan),
            # Mixed with white, since translucent curves that coincide would add up to a dark one.
            color=tuple(1 - alpha * (1 - part) for part in to_rgb(colour)),
            linestyle="none" if by_index else line,
            linewidth=(1.4 if len(x) < 100 else 0.8) + extra,
            marker="o",
            markersize=3 + 1.5 * extra,
            markevery=finite & (by_index or len(x) <= 15 or ~(beside[:-2] | beside[2:])),
        )
        drawn += y[finite].tolist()
    return drawn


class _Ticks(Formatter):
    """Short labels such as 20k, with as many digits as it takes to tell them apart."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return _tick(x, pos)

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        for digits in range(6, 18):
            steps = np.diff([float(f"{value:.{digits}g}") for value in values])
            if np.allclose(steps, np.diff(values), rtol=0.01, atol=0):
                break
        return [_tick(value, None, digits) for value in values]


def _tick(value: float, position: object, digits: int = 6) -> str:
    for unit, size, first, end in (("k", 1e3, 1e4, 1e6), ("M", 1e6, 1e6, 1e9)):
        if first <= abs(value) < end:
            return f"{value / size:.{digits}g}{unit}"
    return f"{value:.{digits}g}"


def _thinned(points: np.ndarray) -> np.ndarray:
    """The lowest and highest point of each stretch, so that a long curve keeps its spikes."""
    if len(points) <= _MAX_POINTS:
        return points
    keep = {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), _MAX_POINTS // 2):
        keep |= {stretch[points[stretch, 1].argmin()], stretch[points[stretch, 1].argmax()]}
    return points[sorted(keep)]
