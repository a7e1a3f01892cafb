"""The order of events in a run: epochs, and the updates in each."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from itw.data.plan import Share
from itw.data.seeds import seed_all
from itw.errors import StrategyError
from itw.trainers.figures import Tally
from itw.trainers.history import figure, is_better
from itw.trainers.steps import split_result
from itw.trainers.updates import Update

if TYPE_CHECKING:
    from itw.trainers.run import Run


class Epochs:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._updates: Generator[Update, None, None] | None = None
        self._is_open = self._visited = False
        self._length: int | None = None

    def remaining(self) -> Iterator[int]:
        while not self._run_is_over():
            self._open_epoch()
            yield self._run.cursor.epoch
            self.close_epoch()

    def updates(self) -> Iterator[Update]:
        if self._visited:
            self.close_epoch()  # An overridden train() has moved on without remaining().
        if not self._is_open:
            if self._run_is_over():
                return iter(())
            self._open_epoch()
        self._visited = True
        self._updates = self._each_update()
        return self._updates

    def _each_update(self) -> Generator[Update, None, None]:
        run, cursor, control = self._run, self._run.cursor, self._run.control
        for share in self._shares():
            run.update = update = Update(run, share)
            run.saver.before_update()
            if run.hooks.call("on_step_start"):
                control.exchange()
            if control.take("skip"):
                update.skipped = True
            else:
                run.stopwatch.lap("other")
                yield update
                if not update.applied:
                    raise StrategyError(
                        "Loop over each update to its end: `for batch in update: ...`. To leave "
                        "one out, call trainer.skip_step() in a callback's on_step_start."
                    )
            self._book(update)
            if cursor.epoch_trained or control.stop_reason or self._at_max_steps():
                return
        cursor.epoch_trained = True

    def _book(self, update: Update) -> None:
        run, cursor = self._run, self._run.cursor
        run.update, cursor.learning_rates = None, run.learning_rates()
        if not update.skipped:
            run.schedulers.step("update")
        cursor.step, cursor.done, cursor.position = (
            cursor.step + 1,
            cursor.done + 1,
            update.share.end,
        )
        cursor.skipped += update.skipped
        run.trainer.figures = update.figures
        run.reporter.after_update(update)
        if run.hooks.call("on_step_end"):
            run.control.exchange()
        cursor.epoch_trained = bool(run.control.take("end_epoch")) or cursor.done == self._length
        run.saver.after_update()

    def _shares(self) -> Iterator[Share]:
        run, cursor, loader = self._run, self._run.cursor, self._run.trainer.train_dataloader
        # A stream's or a sampler's own length may be only an estimate.
        self._length = loader.source.steps() or (loader.is_plain and loader.length()) or None
        run.reporter.start_training(loader.length())
        if run.control.take("end_epoch"):
            cursor.epoch_trained = True
        if cursor.epoch_trained:
            return
        for module in run.trained_modules:
            if not module.training:
                module.train()
        shares = loader.shares(cursor.epoch, cursor.position, cursor.done)
        run.stopwatch.restart()
        for share in shares:
            run.stopwatch.lap("data")
            yield share
            run.stopwatch.lap("other")

    def leave_updates(self) -> None:
        """Wind the update loop up, also if the user's code broke out of it."""
        run = self._run
        self.abandon()
        if update := run.update:
            for replica in run.replicas:
                replica.discard()
            self._book(update)
            run.cursor.epoch_trained = True
        run.guard.settle()
        run.reporter.end_training()

    def abandon(self) -> None:
        if self._run.update:
            self._run.update.abandon()
        if self._updates:
            self._updates.close()

    def is_due(self, split: str, every: int | None) -> bool:
        run = self._run
        if not every or not getattr(run.trainer, f"{split}_dataloader") or run.control.interrupted:
            return False
        return (run.cursor.epoch + 1) % every == 0

    def note(self, split: str, result: Any) -> None:
        """Take an overridden epoch's own return value, if its steps went unrecorded."""
        run = self._run
        loss, figures = split_result(result) if result is not None else (None, {})
        if loss is not None and not any(key.startswith(f"{split}_") for key in run.row):
            tally = Tally({}, run.device)
            tally.add({"loss": loss, **figures}, 1.0)
            run.row |= {
                f"{split}_{key}": value for key, value in tally.totals(run.strategy).items()
            }

    def _open_epoch(self) -> None:
        run = self._run
        self._is_open, self._visited, run.row = True, False, {}
        seed_all(run.seed, "train", run.cursor.epoch, "start")
        if run.hooks.call("on_epoch_start"):
            run.control.exchange()
        run.saver.save_requested()

    def close_epoch(self) -> None:
        run, cursor = self._run, self._run.cursor
        if not self._is_open:
            return
        self.leave_updates()
        cursor.epoch_trained |= not self._visited
        self._is_open = self._visited = False
        if run.control.interrupted:
            return  # Whatever is left of this epoch, its evaluation included, is done on resuming.
        if cursor.epoch_trained:
            self._close_whole_epoch()
        else:
            # Saved first: the row of an epoch that was cut short is not part of a longer run.
            run.saver.save_last()
            self._add_row()
            run.reporter.write_history()

    def _close_whole_epoch(self) -> None:
        run, cursor, trainer = self._run, self._run.cursor, self._run.trainer
        self._add_row()
        validated = any(key.startswith("validation_") for key in run.row)
        run.schedulers.step("epoch")
        if validated and run.schedulers.wait_for("validation"):
            loss = figure(trainer, trainer.plateau_figure, "The plateau schedule's figure")
            run.schedulers.step("validation", float(loss or 0.0))
        labels = ["best"] * self._is_best()
        if trainer.checkpoint_every and (cursor.epoch + 1) % trainer.checkpoint_every == 0:
            labels.append("periodic")
        seed_all(run.seed, "train", cursor.epoch, "end")
        run.hooks.call("on_epoch_end")
        run.control.exchange()
        run.control.take("end_epoch")
        cursor.next_epoch()
        run.train_tally = Tally(trainer.metrics, run.device)
        run.reporter.write_history()
        run.saver.save_requested()
        if labels := labels + ["last"] * self._run_is_over():
            run.saver.save(labels)

    def _is_best(self) -> bool:
        run, config = self._run, self._run.config
        has_loss = any(key.startswith("validation_") and key.endswith("_loss") for key in run.row)
        if not config.best_metric or not (has_loss or config.is_set("best_metric")):
            return False
        score = figure(run.trainer, config.best_metric, "best_metric")
        mode = config.best_mode if config.is_set("best_mode") else None
        if score is None or not is_better(
            run.trainer, config.best_metric, mode, score, run.cursor.best
        ):
            return False
        run.cursor.best = score
        return True

    def _add_row(self) -> None:
        run, cursor = self._run, self._run.cursor
        trained = {name: total / weight for name, (total, weight) in cursor.losses.items()}
        trained |= run.train_tally.totals(run.strategy)
        row: dict[str, Any] = {"epoch": cursor.epoch, "step": cursor.step}
        row |= {f"train_{name}": value for name, value in trained.items()} | run.row
        row |= {**cursor.learning_rates, "skipped_updates": cursor.skipped}
        timings = run.reporter.timings()
        cursor.rows.append(row)
        cursor.timings.append(timings)
        run.trainer.figures = row
        run.reporter.show_row(row, timings)

    def _at_max_steps(self) -> bool:
        most = self._run.config.max_steps
        return most is not None and self._run.cursor.step >= most

    def _run_is_over(self) -> bool:
        run, epochs = self._run, self._run.trainer.epochs
        if run.control.stop_reason or (epochs is not None and run.cursor.epoch >= epochs):
            return True
        return self._at_max_steps() and not run.cursor.epoch_trained
