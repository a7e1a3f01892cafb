"""Work out what a search's page shows. page.html lays it out, with no scripts or outside files."""

import base64
from collections import Counter
from pathlib import Path

import jinja2
import pandas as pd

from itw import __version__
from itw.checkpoint.folders import write_whole
from itw.tools.report.charts import chart, look
from itw.tools.report.runs import Run
from itw.tools.sweep import charts
from itw.tools.sweep.parameters import Parameter
from itw.tools.sweep.records import UNFINISHED, Record, best_of, ranked, shown
from itw.tools.sweep.sweep_file import Sweep

_FEWEST_FOR_EFFECT = 6
_LEADERS = 5


def write_page(file: Path, title: str, sweep: Sweep, records: list[Record]) -> None:
    sign = sweep.metric.sign
    ranking, best = ranked(records, sign), best_of(records, sign)
    searched = sweep.searched if len(ranking) > 1 else []
    shares = {parameter.name: explained_share(parameter, ranking) for parameter in searched}
    effects = [
        (each.name, shares[each.name], _inline(charts.effect(each, ranking, sign)))
        for each in sorted(searched, key=lambda each: -(shares[each.name] or 0))
    ]
    overview = {}
    if len(ranking) > 1:
        overview = {"All curves": charts.curves(ranking, sign)}
        overview["Scores, and the best so far"] = charts.history(ranking, sign)
    # These few have a colour and a label each.
    groups = {}
    if len(leaders := [record for record in ranking[:_LEADERS] if record.scores]) > 1:
        groups["The best trials"] = {f"trial {r.number}": charts.mean_curve(r) for r in leaders}
    if best and (len(best.curves) > 1 or not groups):
        labels = (f"fold {k}: {score:.5g}" for k, score in enumerate(best.scores))
        labels = labels if best.spread is not None else (f"trial {r.number}" for r in [best])
        groups[f"Trial {best.number}"] = dict(zip(labels, best.curves, strict=True))
    details = []
    for caption, curves in groups.items():
        looks = [1, 0, *range(2, len(curves))]  # The first is orange, as the best is elsewhere.
        runs = {
            Run(at, file.parent, key): curves[key] for at, key in zip(looks, curves, strict=False)
        }
        details.append((caption, list(runs), _inline(chart(runs, may_log=sign > 0))))
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        version=__version__,
        title=title,
        sweep=sweep,
        best=best,
        counts=Counter(record.state for record in records),
        rows=[*ranking, *(record for record in records if record.state == UNFINISHED)],
        overview={caption: _inline(svg) for caption, svg in overview.items()},
        details=details,
        effects=effects,
        colours=charts.COLOURS,
        look=look,
        shown=shown,
    )
    write_whole(file, page.encode(errors="backslashreplace").decode())


def explained_share(parameter: Parameter, ranking: list[Record]) -> float | None:
    """How much of the variance of the trials' ranks lies between the parameter's values.

    A range is cut into bins of equal counts. What so many groups would explain by chance is taken
    off, which makes it the adjusted R² of a one-way analysis of variance.
    """
    if len(ranking) < _FEWEST_FOR_EFFECT:
        return None
    places = pd.Series([charts.position(parameter, record) for record in ranking])
    if not parameter.choices and places.nunique() > (bins := min(round(len(places) ** 0.5), 6)):
        places = pd.Series(pd.qcut(places, bins, labels=False, duplicates="drop"))
    # Equal outcomes share a rank, so that the order of the trials explains nothing.
    outcomes = pd.Series([f"{r.state} {r.score}" for r in ranking])
    ranks = pd.Series(range(len(ranking))).groupby(outcomes).transform("mean")
    freedom = len(ranks) - places.nunique()
    if not freedom or not ranks.var():
        return None
    within = ((ranks - ranks.groupby(places).transform("mean")) ** 2).sum() / freedom
    return max(0.0, float(1 - within / ranks.var()))


def _inline(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
