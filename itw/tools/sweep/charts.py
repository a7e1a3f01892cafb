"""The charts that show all trials at once. Parameters' names stay in the HTML."""

import io
from collections.abc import Callable, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from itw.tools.report.charts import STYLE
from itw.tools.sweep.parameters import Parameter
from itw.tools.sweep.records import COMPLETE, FAILED, PRUNED, Curve, Record, shown

COLOURS = {"best": "#e0731d", COMPLETE: "#2563b0", PRUNED: "#98a1b0", FAILED: "#b3261e"}
_MOST_LABELS, _LABEL_ROOM = 12, 48


def mean_curve(record: Record) -> Curve:
    """Over its folds, as far as all of them go."""
    length = min(map(len, record.curves), default=0)
    points = np.mean([curve[:length] for curve in record.curves], axis=0) if length else []
    return [(round(step), value) for step, value in points]


def curves(ranking: Sequence[Record], sign: int) -> bytes:
    def draw(axes: Axes) -> None:
        for record in reversed(ranking):
            if values := [value for _, value in mean_curve(record)]:
                colour = _colour(record, ranking)
                width = 2.2 if colour == COLOURS["best"] else 1
                counts = range(1, len(values) + 1)
                axes.plot(counts, values, "o-", color=colour, lw=width, ms=3.5, markevery=[-1])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.set_xlabel("measurements")
        _scale(axes, [value for record in ranking for _, value in mean_curve(record)], sign)

    return _svg(draw)


def history(ranking: Sequence[Record], sign: int) -> bytes:
    """The scores in the order of the trials, under a line for the best so far."""

    def draw(axes: Axes) -> None:
        complete = sorted((r.number, sign * (r.score or 0)) for r in ranking if r.state == COMPLETE)
        if complete:
            numbers, costs = np.array([*complete, (max(r.number for r in ranking), np.inf)]).T
            best = sign * np.minimum.accumulate(costs)
            axes.step(numbers, best, where="post", color=COLOURS["best"], lw=1, zorder=1)
        _scatter(axes, ranking, [record.number for record in ranking], sign)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.set_xlabel("trial")

    return _svg(draw)


def effect(parameter: Parameter, ranking: Sequence[Record], sign: int) -> bytes:
    def draw(axes: Axes) -> None:
        _scatter(axes, ranking, [position(parameter, record) for record in ranking], sign)
        if choices := parameter.choices:
            places = range(0, len(choices), -(-len(choices) // _MOST_LABELS))
            labels = [_short(shown(choices[place])) for place in places]
            is_crowded = max(map(len, labels)) * len(labels) > _LABEL_ROOM
            axes.set_xticks(places, labels, rotation=30 * is_crowded, parse_math=False)
            axes.set_xlim(-0.5, len(choices) - 0.5)
        elif parameter.log:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            is_wide = parameter.high > 10 * parameter.low
            axes.xaxis.set_minor_formatter(NullFormatter() if is_wide else "{x:g}")

    return _svg(draw)


def position(parameter: Parameter, record: Record) -> float:
    value = record.values[parameter.name]
    if not parameter.choices:
        return float(value)
    return float([shown(choice, 17) for choice in parameter.choices].index(shown(value, 17)))


def _scatter(axes: Axes, ranking: Sequence[Record], places: Sequence[float], sign: int) -> None:
    for record, place in reversed(list(zip(ranking, places, strict=True))):
        colour = _colour(record, ranking)
        if record.score is None:  # Along the edge where the scores are worst.
            edge = axes.get_xaxis_transform()
            axes.plot(place, float(sign > 0), "x", color=colour, transform=edge, clip_on=False)
        else:
            fill = "none" if record.state == PRUNED else colour
            axes.errorbar(place, record.score, record.spread, fmt="o", color=colour, mfc=fill, ms=5)
    _scale(axes, [record.score for record in ranking if record.score is not None], sign)


def _scale(axes: Axes, values: Sequence[float], sign: int) -> None:
    """A diverging loss must not flatten the rest."""
    if sign > 0 and values and 0 < min(values) * 10 < max(values):
        axes.set_yscale("log")
        if max(values) < 300 * min(values):
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _colour(record: Record, ranking: Sequence[Record]) -> str:
    return COLOURS["best" if record is ranking[0] and record.state == COMPLETE else record.state]


def _short(text: str) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= 18 else f"{text[:17]}…"


def _svg(draw: Callable[[Axes], None]) -> bytes:
    # As text, the browser finds a font for any label.
    with matplotlib.style.context([STYLE, {"svg.fonttype": "none"}], after_reset=True):
        figure = Figure(figsize=(4.4, 2.7), layout="constrained")
        axes = figure.add_subplot(axisbelow=True)
        draw(axes)
        axes.grid(axis="y")
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
