"""What a run shows and logs without being asked."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from itw.checkpoint import folders
from itw.messages import warn

if TYPE_CHECKING:
    from itw.trainers.run import Run
    from itw.trainers.updates import Update

_REDRAW_SECONDS = 0.1
_PLAIN_LINE_SECONDS = 30.0
_NOT_SHOWN = ("epoch", "step", "learning_rate")


class Reporter:
    def __init__(self, run: Run) -> None:
        self._run, self._logger = run, run.trainer.logger
        self._shows = run.config.progress and run.strategy.is_main_worker
        self._bar: Any = None
        self._latest: dict[str, float] = {}
        self.is_open = False
        self._earlier_wait = 0.0
        self._samples, self._began, self._ended = 0, 0.0, 0.0
        self._next_display = 0.0

    def open(self) -> None:
        run, logger, rank = self._run, self._logger, self._run.strategy.global_rank()
        key = run.strategy.broadcast_obj(uuid.uuid4().hex)
        logger.create_logger_context(
            rank, run_name=run.trainer.name, state=run.logger_state, key=key
        )
        self.is_open = True
        record = run.record()
        extra = {
            "random_seed": run.seed,
            "epochs": record["epochs"],
            "strategy": record["strategy"],
        }
        logger.save_hyperparameters(record["config"] | extra)
        logger.log(record, "run", kind="dict", step=run.cursor.step)
        if run.config.watch_model:
            logger.log(run.trainer.model, "model", kind="watch")
        self._write("run.json", record)

    def close(self, *, failed: bool) -> None:
        self.end_training()
        if self.is_open:
            self.is_open = False
            self._logger.destroy_logger_context(failed=failed)
            self._run.logger_state = self._logger.state_dict()

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """So that what is logged after `execute` still goes to its run."""
        run = self._run
        if self.is_open or not len(self._logger):
            yield
            return
        rank, name = run.strategy.global_rank(), run.trainer.name
        with self._logger.start_logging(rank, run_name=name, state=run.logger_state):
            yield
        run.logger_state = self._logger.state_dict()

    def start_training(self, length: int | None) -> None:
        self._length, self._samples = length, 0
        self._earlier_wait = self._run.stopwatch.seconds["data"]
        self._began = self._ended = time.perf_counter()
        self._next_display = self._began + _PLAIN_LINE_SECONDS
        if self._shows and (sys.stdout.isatty() or "ipykernel" in sys.modules):
            from rich import progress

            self._bar = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                "{task.fields[figures]}",
                auto_refresh=False,
                transient=True,
            )
            done = self._run.cursor.done
            self._bar.add_task(self._epoch_name(), total=length, completed=done, figures="")
            self._bar.start()
            self._next_display = 0.0

    def log_update(self, figures: dict[str, float], step: int) -> None:
        self._latest |= figures
        if self._logger.should_log(step):
            for name, value in figures.items():
                self._logger.log(value, name, step=step, batch_idx=step)

    def after_update(self, update: Update) -> None:
        cursor = self._run.cursor
        self._samples += update.share.samples
        self._ended = time.perf_counter()
        if self._logger.should_log(cursor.step):
            for name, rate in cursor.learning_rates.items():
                self._logger.log(rate, f"step_{name}", step=cursor.step, batch_idx=cursor.step)
        if self._shows and self._ended >= self._next_display:
            self._display()

    def end_training(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def timings(self) -> dict[str, float]:
        if not self._samples:
            return {}
        speed = self._samples / (self._ended - self._began)
        wait = self._run.stopwatch.seconds["data"] - self._earlier_wait
        return {"samples_per_second": speed, "data_wait_seconds": wait}

    def show_row(self, row: dict[str, Any], timings: dict[str, float], title: str = "") -> None:
        cursor = self._run.cursor
        for name, value in (row | timings).items():
            if name != "step" and self.is_open:
                numbers = value if isinstance(value, list) else [value]
                if all(isinstance(number, int | float) for number in numbers):
                    self._logger.log(value, name, step=cursor.step)
                else:  # Such as a confusion matrix or a curve.
                    self._logger.log({"value": value}, name, kind="dict", step=cursor.step)
        if self._shows:
            shown = {k: v for k, v in row.items() if k not in _NOT_SHOWN and (v or "skip" not in k)}
            speed = f"  {timings['samples_per_second']:,.0f} samples/s" if timings else ""
            head = title or f"{self._epoch_name()}, step {cursor.step}"
            print(f"{head}: {_line(shown)}{speed}", flush=True)

    def write_history(self) -> None:
        cursor = self._run.cursor
        rows = zip(cursor.rows, cursor.timings, strict=True)
        self._write("history.json", [row | timings for row, timings in rows])

    def _display(self) -> None:
        cursor = self._run.cursor
        figures = _line({name.removeprefix("step_"): v for name, v in self._latest.items()})
        if self._bar:
            self._bar.update(0, completed=cursor.done, figures=figures, refresh=True)
        else:
            done = f"{cursor.done}/{self._length}" if self._length else cursor.done
            print(f"{self._epoch_name()}, update {done}: {figures}", flush=True)
        self._next_display = self._ended + (_REDRAW_SECONDS if self._bar else _PLAIN_LINE_SECONDS)

    def _epoch_name(self) -> str:
        epochs = self._run.trainer.epochs
        return f"Epoch {self._run.cursor.epoch + 1}" + (f"/{epochs}" if epochs else "")

    def _write(self, name: str, content: Any) -> None:
        folder = self._run.saver.folder
        if folder and self._run.strategy.is_main_worker and self._run.trainer.train_dataloader:
            try:
                folders.write_whole(folder / name, json.dumps(_strict(content), indent=1))
            except OSError as error:
                warn(f"Could not write {folder / name} ({error}).")


def _line(figures: dict[str, Any]) -> str:
    return "  ".join(f"{k} {v:.4g}" for k, v in figures.items() if isinstance(v, int | float))


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
