"""The callback that follows a trial's metric, and prunes the trial."""

import math
from pathlib import Path
from typing import Any

from itw.callbacks.base import Callback
from itw.errors import ConfigurationError, NonFiniteError, unknown_name
from itw.loop.state import was_evaluated
from itw.tools.sweep.journal import Journal
from itw.tools.sweep.records import Curve
from itw.tools.sweep.runs import Run


class SearchError(ConfigurationError):
    """A mistake that every trial would meet, so that the search stops."""


def survives(value: float, values: list[float], sign: int, eta: float) -> bool:
    """Hyperband's rule: it is no worse than the one that follows the best `1 / eta` of `values`."""
    return sign * value <= sorted(sign * other for other in values)[int(len(values) / eta)]


class Probe(Callback):
    """It keeps no state of its own. A resumed run has the curve in its history."""

    def __init__(self, run: Run) -> None:
        self._run, self._plan = run, run.read("plan")
        self._name: str = self._plan["metric"]
        self._journal: Journal | None = None
        self._reported = 0
        self._pruned = False

    @property
    def pruned(self) -> bool:
        """Known on the main worker only."""
        return self._pruned

    def on_run_start(self, trainer: Any) -> None:
        self._measure(trainer, trainer.epoch)

    def on_step_validation(self, trainer: Any) -> None:
        self._measure(trainer, trainer.epoch)

    def on_epoch_end(self, trainer: Any) -> None:
        self._measure(trainer, trainer.epoch + 1)

    def curve(self, trainer: Any, *, final: bool = False) -> Curve:
        rows, name, sets = trainer._run_state().rows, self._name, trainer.validation_dataloader
        if isinstance(sets, dict) and not any(name in row for row in rows):
            # As for early stopping, a name without a set means the first.
            name = name.replace("validation_", f"validation_{next(iter(sets))}_", 1)
        curve = [(row["step"], row[name]) for row in rows if isinstance(row.get(name), int | float)]
        if not curve and (final or self._is_overdue(trainer, rows)):
            columns = {k for row in rows for k, v in row.items() if isinstance(v, int | float)}
            raise SearchError(unknown_name("metric", self._name, columns - {"epoch", "step"}))
        for step, value in curve:
            if not math.isfinite(value):
                raise NonFiniteError(f"{self._name} is {value} after update {step}.")
        return curve

    def _is_overdue(self, trainer: Any, rows: list[dict[str, Any]]) -> bool:
        """Whether the metric would be there by now, if its name were right."""
        if self._name.startswith("test_") and trainer.test_dataloader:
            return any(was_evaluated(row, "test") for row in rows)
        validates = trainer.validation_dataloader
        return any(was_evaluated(row, "validation") or not validates for row in rows)

    def _measure(self, trainer: Any, epochs_done: int) -> None:
        curve, plan = self.curve(trainer), self._plan
        if not (trainer.strategy.is_main_worker and curve):
            return
        self._run.write("progress", {"curve": curve})
        if plan["fold"]:  # Trials are compared on their first fold.
            return
        journal = self._journal = self._journal or Journal(Path(plan["search"]), plan["goal"])
        for count in range(self._reported + 1, len(curve) + 1):
            journal.report(plan["trial"], count, curve[count - 1][1])
        self._reported = len(curve)
        ends = (trainer.epochs, epochs_done), (trainer.config.max_steps, trainer.train_glob_step)
        is_over = any(most is not None and done >= most for most, done in ends)
        is_new = curve[-1][0] == trainer.train_glob_step
        if len(curve) in plan["rungs"] and is_new and not is_over:
            values = journal.values_at(len(curve))
            if not survives(curve[-1][1], values, plan["sign"], plan["eta"]):
                self._pruned = True
                trainer.stop(f"the search pruned this trial at measurement {len(curve)}")
