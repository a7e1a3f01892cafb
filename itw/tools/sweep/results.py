"""What a search leaves in its folder, and what it returns."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from itw.checkpoint.folders import write_whole
from itw.loggers.csv import as_text
from itw.tools.sweep.records import COMPLETE, Record
from itw.tools.sweep.sweep_file import Sweep

TABLE, BEST, PAGE = "trials.csv", "best.yaml", "report.html"


@dataclass
class SweepResult:
    """What `sweep` returns. The `best_` fields are None if no trial is complete.

    Args:
        trials: The rows of `trials.csv`.
        best_trial: The number of the best complete trial.
        best_parameters: Its parameters, by name.
        best_score: Its score, which with folds is their mean.
        best_spread: The standard deviation of its folds' scores, if there are folds.
        folder: Holds `trials.csv`, `best.yaml`, `report.html` and the trials' runs.
        stopped: Why the search ended early, such as "SIGINT", or else None.
    """

    trials: pd.DataFrame
    best_trial: int | None
    best_parameters: dict[str, Any] | None
    best_score: float | None
    best_spread: float | None
    folder: Path
    stopped: str | None


def table_of(records: list[Record], sweep: Sweep, folds: int) -> pd.DataFrame:
    """The parameters and the metric keep their names. itw's own columns give way to them."""
    metric, names = sweep.metric.name, [parameter.name for parameter in sweep.parameters]

    def own(name: str) -> str:
        return own(f"itw_{name}") if name in (metric, *names) else name

    columns: dict[str, Any] = {own("trial"): [r.number for r in records]}
    columns[own("state")] = [record.state for record in records]
    for name in names:
        values = [record.values[name] for record in records]
        is_mixed = len({*map(type, values)}) > 1
        columns[name] = pd.Series(values, dtype=object if is_mixed or not values else None)
    columns[metric] = pd.Series([record.score for record in records], dtype=float)
    if folds:
        columns[own(f"{metric}_std")] = pd.Series([r.spread for r in records], dtype=float)
    for fold in range(folds):
        scores = [r.scores[fold] if r.state == COMPLETE else None for r in records]
        columns[own(f"{metric}_fold_{fold}")] = pd.Series(scores, dtype=float)
    columns[own("measurements")] = [len(r.curves[0]) if r.curves else 0 for r in records]
    columns[own("seconds")] = [round(record.seconds, 1) for record in records]
    columns[own("cause")] = [record.cause for record in records]
    return pd.DataFrame(columns)


def write_table(table: pd.DataFrame, file: Path) -> None:
    def cell(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, list | dict) else as_text(value)

    cells = {
        as_text(name): pd.Series([cell(value) for value in column], dtype=object)
        for name, column in table.items()
    }
    text = pd.DataFrame(cells).to_csv(index=False)
    write_whole(file, text.encode(errors="backslashreplace").decode())
