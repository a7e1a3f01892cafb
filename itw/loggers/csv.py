"""Tables that a spreadsheet or pandas opens."""

import csv
import io
import json
import time
from pathlib import Path
from typing import Any

from itw.loggers.folder import FILES, FolderTracker, Recovered
from itw.loggers.items import safe_path

METRICS, NOTES = "metrics.csv", "notes.csv"
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


class CSVLogger(FolderTracker):
    """Writes metrics to `<savedir>/csv/<run>/metrics.csv`.

    Every other item has a row in `notes.csv`, and maybe a file beside it.

    Args:
        savedir: The folder for runs. A new run never overwrites an earlier one.
        log_freq: Which items with a `batch_idx` are kept: none for `"epoch"`, all for `"batch"`,
            and every Nth for a number N.
        log_on_workers: The global rank that logs, a list of them, or -1 for all.
        run_name: The run's name, in place of the trainer's.

    Raises:
        ConfigurationError: An argument has a wrong value.
    """

    subfolder = "csv"
    journals = "*.csv"

    def _begin(self, name: str) -> None:
        self._metrics, self._notes = self._journal(METRICS), self._journal(NOTES)
        if not self._metrics.size:
            self._metrics.write(b"step,identifier,value,time\n")
        if not self._notes.size:
            self._notes.write(b"step,kind,identifier,value,time\n")

    def _write(self, kind: str, identifier: str, value: Any, step: int | None) -> None:
        if kind == "metric":
            self._metrics.write(_row(step, identifier, value))
            return
        if kind in FILES:
            value = self._put_file(kind, identifier, value, step)
        elif kind == "dict":
            value = self._put_json(f"dicts/{safe_path(identifier)}.json", value)
        elif isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False)
        self._notes.write(_row(step, kind, identifier, value))

    def _recover(self, path: Path) -> Recovered:
        if path.name not in (METRICS, NOTES):  # A table that the user put here.
            return path.stat().st_size, ()
        size, rows = read_rows(path)
        return size, [
            (row.get("kind", "metric"), row["identifier"], int(row["step"]))
            for row in rows
            if row["step"]
        ]


def read_rows(path: Path) -> tuple[int, list[dict[str, str]]]:
    """The size of a table's whole rows, and those rows. A killed job may have left half of one."""
    data = path.read_bytes()
    size = end = quotes = 0
    for line in io.BytesIO(data):
        end, quotes = end + len(line), quotes + line.count(b'"')
        if line.endswith(b"\n") and quotes % 2 == 0:
            size = end
    csv.field_size_limit(max(csv.field_size_limit(), size))
    rows = list(csv.DictReader(io.StringIO(data[:size].decode("utf-8-sig"), newline="")))
    for row in rows:
        row["identifier"] = row["identifier"].removeprefix("'")
    return size, rows


def _row(*cells: Any) -> bytes:
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*map(as_text, cells), round(time.time(), 3)])
    return line.getvalue().encode()


def as_text(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    if isinstance(cell, str) and (
        cell.startswith(("'", "\t", "\r", "\n")) or cell.lstrip().startswith(_FORMULA_STARTS)
    ):
        return f"'{cell}"
    return cell
