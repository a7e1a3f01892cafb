"""A line for each trial that ends, and on a terminal a bar that shows the best so far."""

import sys
import time
from collections.abc import Mapping
from importlib.util import find_spec

from rich import console, progress

from itw.tools.sweep.records import FAILED, PRUNED, UNFINISHED, Record, best_of, shown
from itw.tools.sweep.runs import Run
from itw.tools.sweep.sweep_file import Sweep

_REDRAW_SECONDS = 0.5


def say(text: str) -> None:
    """A letter that the terminal lacks must not end a search."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class Progress:
    def __init__(self, sweep: Sweep, records: list[Record]) -> None:
        self._sweep, self._records = sweep, records
        self._bar: progress.Progress | None = None
        self._next_draw = 0.0
        # Without widgets, rich would warn in a notebook each time that it draws.
        if sys.stdout.isatty() or ("ipykernel" in sys.modules and find_spec("ipywidgets")):
            self._bar = progress.Progress(
                "Trials",
                progress.BarColumn(20),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(),
                auto_refresh=False,
                transient=True,
            )
            self._bar.add_task("", total=sweep.length)
            self._bar.start()

    def ended(self, record: Record) -> None:
        if record.state == FAILED:
            outcome = f"failed: {record.cause.splitlines()[0].rstrip('.')}"
        else:
            outcome = f"{self._sweep.metric.name} {record.shown_score()}"
            outcome += f", pruned at measurement {len(record.curves[0])}" * (record.state == PRUNED)
        values = " ".join(f"{p.name}={shown(record.values[p.name])}" for p in self._sweep.searched)
        label = f"Trial {record.number}" + f" ({values})" * bool(values)
        say(f"{label}: {outcome}. {self._best()}".rstrip())

    def draw(self, live: Mapping[int, Run]) -> None:
        if not self._bar or time.monotonic() < self._next_draw:
            return
        self._next_draw = time.monotonic() + _REDRAW_SECONDS
        retried = {record.repeats for record in self._records}
        done = sum(r.state != UNFINISHED and r.number not in retried for r in self._records)
        curves = {number: run.curve for number, run in live.items()}
        running = ", ".join(f"{n} ({c[-1][1]:.4g})" if c else str(n) for n, c in curves.items())
        text = f"{self._best()} Running: {running}".strip()
        self._bar.update(progress.TaskID(0), completed=done, description=text, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _best(self) -> str:
        best = best_of(self._records, self._sweep.metric.sign)
        return f"Best so far: {best.shown_score()} (trial {best.number})." if best else ""
