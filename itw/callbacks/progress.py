"""The `progress` setting: a bar on a terminal, plain lines in a log, and a line per epoch."""

import sys
import time
from collections.abc import Callable
from typing import Any

from itw.loop.hooks import Hook
from itw.loop.state import TrainingState

_REDRAW_SECONDS = 0.1
_PLAIN_LINE_SECONDS = 30.0
_NOT_SHOWN = ("epoch", "step", "learning_rate")
_SPEEDS = {
    "samples_per_second": "  {:,.0f} samples/s",
    "tokens_per_second": "  {:,.0f} tokens/s",
    "mfu": "  MFU {:.1%}",
}


class Progress(Hook):
    """For the main worker only."""

    def __init__(self, state: TrainingState, epochs: Callable[[], int | None]) -> None:
        self._state, self._epochs = state, epochs
        self._bar: Any = None
        self._latest: dict[str, float] = {}

    def on_updates_start(self, length: int | None) -> None:
        self._length, self._next_display = length, time.perf_counter() + _PLAIN_LINE_SECONDS
        if sys.stdout.isatty() or "ipykernel" in sys.modules:
            from rich import console, progress

            self._bar = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                "{task.fields[line]}",
                console=console.Console(),  # The shared one keeps what stdout was at its first use.
                auto_refresh=False,
                transient=True,
            )
            self._bar.add_task(self._epoch(), total=length, completed=self._state.done, line="")
            self._bar.start()
            self._next_display = 0.0

    def on_step_metrics(self, metrics: dict[str, float], step: int) -> None:
        self._latest |= metrics

    def on_step_end(self, samples: int) -> None:
        if (now := time.perf_counter()) < self._next_display:
            return
        done = self._state.done
        line = _line({name.removeprefix("step_"): value for name, value in self._latest.items()})
        if self._bar:
            self._bar.update(0, completed=done, line=line, refresh=True)
        else:
            of_all = f"/{self._length}" if self._length else ""
            print(f"{self._epoch()}, update {done}{of_all}: {line}", flush=True)
        self._next_display = now + (_REDRAW_SECONDS if self._bar else _PLAIN_LINE_SECONDS)

    def on_updates_end(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    on_close = on_updates_end

    def on_history_row(self, row: dict[str, Any], timings: dict[str, float]) -> None:
        shown = {k: v for k, v in row.items() if k not in _NOT_SHOWN and (v or "skip" not in k)}
        speed = "".join(form.format(timings[k]) for k, form in _SPEEDS.items() if k in timings)
        print(f"{self._epoch()}, step {self._state.step}: {_line(shown)}{speed}", flush=True)

    def on_final_evaluation(self, metrics: dict[str, Any]) -> None:
        print(f"After step {self._state.step}: {_line(metrics)}", flush=True)

    def _epoch(self) -> str:
        epochs = self._epochs()
        return f"Epoch {self._state.epoch + 1}" + (f"/{epochs}" if epochs else "")


def _line(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{k} {v:.4g}" for k, v in metrics.items() if isinstance(v, int | float))
