"""Work out what the report shows. page.html lays it out, with no scripts and no outside files."""

import base64
import io
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from itw import __version__
from itw.loggers.items import flatten
from itw.tools.report.charts import PALE, chart, look
from itw.tools.report.runs import Points, Run, natural, read_runs

_THROUGHPUT = (
    *("samples_per_second", "tokens_per_second", "mfu", "data_wait_seconds", "peak_memory_bytes"),
    *("energy_kwh", "skipped_updates", "skipped_spikes"),
)
_AXES = ("epoch", "step")
_FACTS = ("name", "strategy.name", "workers.world_size", "workers.device")
_SHORT_VECTOR = 4
_IMAGES_PER_NAME = 6
_IMAGE_PIXELS = 800

Cells = list[str | None]
"""A table's row. None marks a value that a run does not have."""


def write_report(paths: Sequence[Path], output: Path) -> int:
    """Write the page for the runs at or below `paths`, and return how many they are."""
    runs = read_runs(paths)
    series: dict[str, dict[Run, Points]] = {}
    for run in runs:
        for name, points in run.series.items():
            series.setdefault(name, {})[run] = points
    names = series.keys() - {*_AXES, *_THROUGHPUT}
    vectors = _vectors(names)
    scalars = sorted(
        names.difference(*vectors.values()), key=lambda n: ("loss" not in n, natural(n))
    )
    curves = [_card(shown, series, may_log="loss" in shown[-1]) for shown in _paired(scalars)]
    last = {name: _last_vector(runs, keys) for name, keys in vectors.items()}
    curves += [_card(shown, last, by_index=True) for shown in _paired(list(last))]
    settings = _settings(runs)
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        version=__version__,
        runs=runs,
        look=look,
        pale=PALE,
        overview={run: _overview(run) for run in runs},
        restarts=[(run, _restarts(run), _goodput(run)) for run in runs if run.restarts],
        curves=curves,
        speeds=[_card([n], series, from_zero=True) for n in _THROUGHPUT if n in series],
        last_values={name: [_last_value(run, name) for run in runs] for name in scalars},
        strips=[(r, n, len(ps), _pictures(ps)) for r in runs for n, ps in r.images().items()],
        different={key: cells for key, cells in settings.items() if len(set(cells)) > 1},
        shared={key: cells[:1] for key, cells in settings.items() if len(set(cells)) == 1},
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8", errors="backslashreplace")
    return len(runs)


def _overview(run: Run) -> Cells:
    record = flatten(run.record)
    steps = [points[-1][0] for points in run.series.values()]
    speeds = [v for _, v in run.series.get("samples_per_second", ()) if math.isfinite(v)]
    return [
        *(None if record.get(key) is None else _shown(record[key]) for key in _FACTS),
        f"{max(steps):,}" if steps else None,
        _number(statistics.median(speeds)) if speeds else None,
    ]


def _restarts(run: Run) -> dict[str, Cells]:
    return {
        str(at): [r.cause, f"{r.update:,}", f"{r.updates_lost:,}", f"{r.seconds_lost:,.0f}"]
        for at, r in enumerate(run.restarts, 1)
    }


def _goodput(run: Run) -> str | None:
    """The time that the updates would have taken unbroken, over that plus the time lost."""
    paces = [r.seconds_per_update for r in run.restarts]
    steps = [points[-1][0] for points in run.series.values()] + [r.update for r in run.restarts]
    useful = max(steps) * statistics.median(paces)
    lost = sum(r.seconds_lost for r in run.restarts)
    return f"{useful / (useful + lost):.1%}" if useful else None


def _settings(runs: Sequence[Run]) -> dict[str, Cells]:
    records = [flatten({k: v for k, v in run.record.items() if v != {}}) for run in runs]
    keys = sorted({key for record in records for key in record} - {"name"}, key=natural)
    return {key: [_shown(each[key]) if key in each else None for each in records] for key in keys}


def _vectors(names: set[str]) -> dict[str, list[str]]:
    """The long vectors, whose elements would otherwise fill the page with a chart each."""
    found = {}
    for first in sorted(name for name in names if name.endswith("_0")):
        elements: list[str] = []
        while (element := f"{first[:-1]}{len(elements)}") in names:
            elements.append(element)
        if len(elements) > _SHORT_VECTOR:
            found[first[:-2]] = elements
    return found


def _last_vector(runs: Sequence[Run], keys: list[str]) -> dict[Run, Points]:
    return {
        run: [(at, run.series[key][-1][1]) for at, key in enumerate(keys) if key in run.series]
        for run in runs
        if run.series.keys() & keys
    }


def _last_value(run: Run, name: str) -> str | None:
    return _number(run.series[name][-1][1]) if name in run.series else None


def _paired(names: list[str]) -> list[list[str]]:
    """The names in each card: a validation metric after the training one that it is compared to."""
    trained = {name: _trained_as(name, names) for name in names}
    return [
        [behind, name] if behind else [name]
        for name, behind in trained.items()
        if name not in trained.values()
    ]


def _trained_as(name: str, names: list[str]) -> str | None:
    """`train_loss` for `validation_loss`, and for a named set's `validation_NAME_loss`."""
    split, *words = name.split("_")
    for skipped in range(len(words) * (split == "validation")):
        metric = "_".join(words[skipped:])
        # Beside a plain validation_loss, validation_aux_loss is a metric and not a set.
        if f"train_{metric}" in names and not (skipped and f"validation_{metric}" in names):
            return f"train_{metric}"
    return None


def _card(
    names: list[str], series: Mapping[str, Mapping[Run, Points]], **how: bool
) -> dict[str, Any]:
    """A chart of one name or of a pair, or plain numbers if no run's value ever changes."""
    lines = [(run, name, points) for name in names for run, points in series[name].items()]
    bad = [(run, name, [at for at, v in ps if not math.isfinite(v)]) for run, name, ps in lines]
    card = {"names": names, "not_finite": bad, **how}
    if not how.get("by_index") and all(len({str(v) for _, v in ps}) == 1 for *_, ps in lines):
        return card | {"numbers": {name: _numbers(series[name]) for name in names}}
    rounded: dict[Run, str] = defaultdict(str)
    for run, name, points in lines:
        rounded[run] += name + " ".join(f"{at}:{v:.3g}" for at, v in points)
    alike = defaultdict(list)
    for run, text in rounded.items():
        alike[text].append(run.label)
    behind = series[names[0]] if len(names) > 1 else None
    source = _inline("svg+xml", chart(series[names[-1]], behind=behind, **how))
    return card | {"source": source, "alike": alike.values()}


def _numbers(curves: Mapping[Run, Points]) -> dict[tuple[str, str], list[Run]]:
    """Each value, and when it held, with the runs that have it."""
    found = defaultdict(list)
    for run, points in curves.items():
        at, value = points[0]
        found[_number(value), "throughout" if points[1:] else f"at update {at:,}"].append(run)
    return found


def _pictures(paths: list[Path]) -> list[dict[str, Any]]:
    """A few, spread from first to last, to show how they changed."""
    last = _IMAGES_PER_NAME - 1
    picks = sorted({round(n * (len(paths) - 1) / last) for n in range(last + 1)})
    return [_picture(paths[pick]) for pick in picks]


def _picture(path: Path) -> dict[str, Any]:
    try:
        with Image.open(path) as image:
            image.thumbnail((_IMAGE_PIXELS, _IMAGE_PIXELS))
            image.save(png := io.BytesIO(), format="png")
    except (OSError, Image.DecompressionBombError):
        return {"caption": path.name}
    caption = f"step {int(path.stem):,}" if re.fullmatch("[0-9]{8,}", path.stem) else path.stem
    return {"caption": caption, "pixels": max(image.size), "source": _inline("png", png.getvalue())}


def _inline(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.5g}"
