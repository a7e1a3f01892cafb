"""`TorchTrainer`: the methods that users call and override. The work is done in `itw.loop`."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from itw.checkpoint import folders
from itw.data import batches
from itw.data.loader import ShardedLoader
from itw.errors import CheckpointError, ConfigurationError, DataError, StrategyError
from itw.loop.evaluation import Evaluator, mean_by_id
from itw.loop.metrics import BatchMetrics
from itw.loop.micro_batches import split_result
from itw.loop.precision import HALF_TYPES
from itw.loop.predictions import Destination, deliver
from itw.loop.update import Update
from itw.trainers import agreement, defaults, lifecycle, loaders, losses, pretrained
from itw.trainers.base import TrainerBase
from itw.trainers.parts import Evaluation, RunParts, RunStatus
from itw.trainers.stalls import watched

StepResult = tuple[Any, Mapping[str, Any]]


class TorchTrainer(TrainerBase):
    """Trains a model with the same result under any strategy and worker count.

    Every worker runs the same script on the whole dataset, and itw deals the samples out. Call
    `execute`, and override `compute_loss` for a loss of your own.
    """

    def execute(
        self, train_dataset: Any = None, validation_dataset: Any = None, test_dataset: Any = None
    ) -> tuple[Any, Any, Any, nn.Module]:
        """Train, then evaluate the test set. Call it on every worker.

        Args:
            train_dataset: A dataset or a `DataLoader`. With None, the others are only evaluated.
            validation_dataset: The same, or a dict of named ones.
            test_dataset: Likewise.

        Returns:
            The three datasets as given, and your own module with its trained weights.

        Raises:
            ConfigurationError: The settings do not fit the model, the data or each other.
            DataError: There is no data, or a batch cannot be used.
            UnsupportedError: The strategy cannot give the right result for this job.
            WorkerMismatchError: The workers' data, models or settings differ.
            NonFiniteError: A loss, gradient or weight is not finite.
            CheckpointError: The run cannot be resumed or saved.
        """
        datasets = train_dataset, validation_dataset, test_dataset
        with lifecycle.open_run(self, datasets) as parts:
            final: dict[str, Callable[[int], Any]] = {}
            if self.train_dataloader:
                with lifecycle.training(self, self._live_status()):
                    parts.epochs.run(self.train, lambda epoch: self.validation_epoch(epoch))
            elif self.validation_dataloader or self.test_dataloader:
                final["validation"] = self.validation_epoch
            else:
                raise DataError("execute() got no data. Give it a training or an evaluation set.")
            if self.test_dataloader:
                final["test"] = self.test_epoch
            with watched(self):
                parts.epochs.conclude(final)
        return *datasets, self.model

    # The loop

    def train(self) -> None:
        """Run the remaining epochs, each with the evaluations that are due. `execute` calls it.

        Raises:
            StrategyError: It was called outside `execute`.
        """
        epochs, evaluator = self._live_parts().epochs, self._live_parts().evaluator
        for epoch in epochs.remaining():
            self.set_epoch(epoch)
            self.train_epoch(epoch)
            epochs.leave_updates()
            if self.validation_dataloader and epochs.validation_is_due(self.validation_every):
                evaluator.take_result("validation", self.validation_epoch(epoch))
            if self.test_dataloader and epochs.is_due(self.test_every):
                evaluator.take_result("test", self.test_epoch(epoch))

    def set_epoch(self, epoch: int) -> None:
        """Override it for work as each epoch starts, and again when a run resumes inside one.

        Samplers and datasets are told the epoch without it.

        Args:
            epoch: Counted from 0.
        """

    def train_epoch(self, epoch: int | None = None) -> Any:
        """Apply the rest of this epoch's updates. For a loop of your own, see `updates`.

        Args:
            epoch: Counted from 0.

        Returns:
            Nothing that the trainer uses.
        """
        for update in self.updates():
            self._live_parts().updater.run(update, self._recorded("train_step"))

    def train_step(self, batch: Any, batch_idx: int) -> StepResult:
        """Compute one micro-batch's loss, and call `self.backward` on it.

        It runs for fillers too. The trainer steps the optimizers.

        Args:
            batch: The micro-batch, on the device.
            batch_idx: The update's number in the epoch.

        Returns:
            The loss, and a dict of figures for the history.
        """
        loss, figures = self.record(self.compute_loss(batch))
        self.backward(loss)
        return loss, figures

    def compute_loss(self, batch: Any) -> Any:
        """Override it for your own loss. Training and evaluation both use it.

        If no `loss` is set, a model from transformers that is given a dict computes its own.

        Args:
            batch: A micro-batch, on the device.

        Returns:
            Its mean loss, or that and a dict of figures for the history.

        Raises:
            DataError: The default found no target in the batch.
        """
        if id(self.model) != self._plain_model:
            return self._pretrained_loss(batch)
        args, kwargs, target = batches.require_target(batch)
        prediction = losses.arranged(self.loss, self.model(*args, **kwargs), target)
        self.compute_metrics(target, prediction)
        return losses.apply(self.loss, prediction, target)

    def _pretrained_loss(self, batch: Any) -> Any:
        step = self._run_parts and self._run_parts.runner.current
        # Looking at labels that are on a GPU would make the host wait for it.
        seen = step.micro.batch if step and step.on_device is batch else batch
        is_default = self.loss is self._made.get("loss")
        own = pretrained.own_loss(self.model, batch, seen) if is_default else None
        loss, output = own or (None, None)
        if loss is not None and not self.metrics:
            return loss
        target = batches.require_target(batch)[2]
        if losses.takes_classes(self.loss):
            target = pretrained.targets(self.model, batch, seen)
        if own is None:
            args, kwargs = pretrained.inputs(self.model, batch)
            output = self.model(*args, **kwargs)
        prediction = losses.arranged(self.loss, output, target)
        self.compute_metrics(target, prediction)
        return losses.apply(self.loss, prediction, target) if loss is None else loss

    def validation_epoch(self, epoch: int | None = None) -> Any:
        """Evaluate each validation set into the history's next row.

        `validation_every_steps` also calls it, between updates.

        Args:
            epoch: Counted from 0.

        Returns:
            The first set's global loss, as a tensor; or None if the steps gave no loss.
        """
        return self._evaluate_split("validation")

    def test_epoch(self, epoch: int | None = None) -> Any:
        """Evaluate each test set into this epoch's row of the history.

        Args:
            epoch: Counted from 0.

        Returns:
            The first set's global loss, as a tensor; or None if the steps gave no loss.
        """
        return self._evaluate_split("test")

    def validation_step(self, batch: Any, batch_idx: int) -> StepResult:
        """Evaluate one micro-batch, by default with `compute_loss`.

        Args:
            batch: The micro-batch, on the device.
            batch_idx: The number of this round of batches, one on each worker.

        Returns:
            The loss, and a dict of figures for the history.
        """
        return self.record(self.compute_loss(batch))

    def test_step(self, batch: Any, batch_idx: int) -> StepResult:
        """Evaluate one micro-batch of a test set, by default with `validation_step`.

        Args:
            batch: The micro-batch, on the device.
            batch_idx: The number of this round of batches, one on each worker.

        Returns:
            The loss, and a dict of figures for the history.
        """
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any) -> Any:
        """Compute what `predict` returns for one micro-batch.

        Args:
            batch: The micro-batch, on the device. It need have no target.

        Returns:
            A tensor with a row for each sample, or a tuple, list or dict of them.
        """
        args, kwargs = pretrained.inputs(self.model, batch)
        return self.model(*args, **kwargs)

    # For use in steps and callbacks

    def updates(self) -> Iterator[Update]:
        """Drive a training loop of your own, which still resumes, accumulates and stops on signals.

        Write `for update in self.updates(): for batch in update: self.backward(loss)`. The
        optimizers step when the inner loop ends.

        Returns:
            The rest of this epoch's updates. Each yields this worker's micro-batches.

        Raises:
            StrategyError: It was called outside `execute`, or an update was not looped over.
        """
        return self._live_parts().epochs.updates()

    def backward(self, loss: Tensor) -> None:
        """Add the current micro-batch's gradient to the update's, with its weight.

        Args:
            loss: The micro-batch's mean loss.

        Raises:
            StrategyError: No micro-batch is being trained on.
        """
        self._live_parts().updater.backward(loss)

    def record(self, result: Any) -> StepResult:
        """Count a step's loss and figures in the history. Only a loop of your own needs to call it.

        Args:
            result: A loss, or a loss and a dict of figures.

        Returns:
            The loss and the figures, as a pair.

        Raises:
            DataError: `result` has another form.
        """
        if self._run_parts and (step := self._run_parts.runner.current):
            step.report(result, self.metrics)
        return split_result(result)

    def compute_metrics(self, true: Any, pred: Any, *_: Any, **__: Any) -> Mapping[str, Any]:
        """Count the current micro-batch in `metrics`. Call it from your own `compute_loss`.

        Args:
            true: The targets.
            pred: The predictions.
            *_: Ignored, so that calls written for itwinai work.
            **__: Likewise.

        Returns:
            The metrics on this micro-batch alone. Each is computed only if you read it.
        """
        if isinstance(pred, Tensor):
            pred = pred.detach().float() if pred.dtype in HALF_TYPES.values() else pred.detach()
        if self.metrics and self._run_parts and (step := self._run_parts.runner.current):
            step.predictions.append((true, pred))
        return BatchMetrics(self.metrics, true, pred)

    def skip_step(self) -> None:
        """Make all workers leave this step out, from `on_step_start` or `on_evaluation_step_start`.

        Raises:
            StrategyError: It was called outside `execute`.
        """
        self._live_status().requests.ask("skip")

    def end_epoch(self) -> None:
        """Make all workers end the epoch, or the evaluation, after this step.

        Raises:
            StrategyError: It was called outside `execute`.
        """
        self._live_status().requests.ask("end_epoch")

    def stop(self, reason: str = "stop() was called") -> None:
        """Make all workers finish this update, save and stop.

        Args:
            reason: Shown in the closing message.

        Raises:
            StrategyError: It was called outside `execute`.
        """
        self._live_status().requests.ask("stop", reason)

    # Checkpoints

    def save_checkpoint(self, name: str, epoch: int | None = None, loss: Any = None) -> None:
        """Save a checkpoint under a name, which pruning leaves alone.

        During a run, one worker's call is enough, and the save is made between updates. After a
        run whose optimizer state is sharded, call it on every worker.

        Args:
            name: For `load_checkpoint` to find it by.
            epoch: Kept as a note in the checkpoint.
            loss: Likewise.

        Raises:
            ConfigurationError: There is no `checkpoints_location`, or no run has begun.
            CheckpointError: Nothing has been trained, or the checkpoint cannot be written.
        """
        name, status = folders.check_name(name), self._run_status
        if self.checkpoints_location is None or status is None:
            raise ConfigurationError(
                "save_checkpoint needs a checkpoints_location, and a run that execute() has begun."
            )
        notes = {"epoch": epoch, "loss": None if loss is None else float(loss)}
        if status.is_live:
            status.requests.ask("save", (name, notes))
        elif self._run_parts and status.checkpoints.is_open:
            self._run_parts.saver.save_after_run(name, notes)
        else:
            raise CheckpointError("Nothing has been trained, so there is no run to save to.")

    def load_checkpoint(self, name: str | os.PathLike[str]) -> None:
        """Load a checkpoint's weights. Call it on every worker.

        During a run this also restores optimizers and other state, but not the place in the data.

        Args:
            name: "best", "last", a name given to `save_checkpoint`, a path or a URL.

        Raises:
            CheckpointError: It is missing or damaged, or does not fit the model.
        """
        live = bool(self._run_status and self._run_status.is_live)
        with self._in_use() as parts:
            if live and parts.epochs.update is None:  # It may only just have been asked for.
                parts.saver.requests.exchange()
                parts.saver.save_named()
            parts.saver.wait()
            with parts.saver.checkpoints.open_named(name) as checkpoint:
                parts.snapshots.restore(checkpoint, weights_only=not live)
        self._loaded = None if live else (checkpoint.path, weakref.ref(self.model))

    # Evaluation, on every worker, before, during or after a run

    def evaluate(self, dataset: Any) -> dict[str, Any]:
        """Run `validation_step` on each sample once. Call it on every worker.

        Args:
            dataset: A dataset or a `DataLoader`.

        Returns:
            The global loss, metrics and figures, the same on every worker.
        """
        step = self._recorded("validation_step")
        with self._evaluating(dataset, lambda batch: step(batch, 0)) as (evaluator, loader):
            return evaluator.run(loader, step)

    def predict(self, dataset: Any, *, to: Destination = None) -> Any:
        """Run `predict_step` on each sample once. Call it on every worker.

        Args:
            dataset: A dataset or a `DataLoader`.
            to: Where to send outputs that need not stay in memory. A folder gets a `.npy` file for
                each tensor, and a `.jsonl` file for each list of text or numbers. A function is
                called on the main worker with each micro-batch's output, in the dataset's order.

        Returns:
            The outputs in the dataset's order, on the CPU, on every worker. With `to`, None.

        Raises:
            DataError: The folder has such files already, or cannot take these outputs.
        """
        with self._evaluating(dataset, self.predict_step) as (evaluator, loader):
            return deliver(self.strategy, evaluator.rounds(loader, self.predict_step), to)

    def collect(
        self, dataset: Any, embed: Callable[[Any], tuple[Any, Tensor]]
    ) -> dict[Any, Tensor]:
        """Average rows by id over a dataset, such as embeddings by class. Call it on every worker.

        Args:
            dataset: A dataset or a `DataLoader`.
            embed: Gets a micro-batch, and returns its ids and a tensor with a row for each.

        Returns:
            Each id's mean row on the main worker, and an empty dict on the others.

        Raises:
            DataError: `embed` returned more or fewer ids than rows.
        """
        with self._evaluating(dataset, embed) as (evaluator, loader):
            return mean_by_id(self.strategy.gather_obj(evaluator.outputs(loader, embed)) or [])

    def _evaluate_split(self, split: str) -> Tensor | None:
        evaluator, step = self._live_parts().evaluator, self._recorded(f"{split}_step")
        named = loaders.by_name(self, split).items()
        found = [evaluator.run(loader, step, name).get("loss") for name, loader in named]
        return torch.tensor(found[0]) if found and found[0] is not None else None

    def _recorded(self, step: str) -> Callable[[Any, int], StepResult]:
        return lambda batch, index: self.record(getattr(self, step)(batch, index))

    def _has_own_step(self) -> bool:
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(TorchTrainer, name)
            for name in ("train", "train_epoch", "train_step")
        )

    @contextlib.contextmanager
    def _evaluating(
        self, dataset: Any, step: Callable[[Any], Any]
    ) -> Iterator[tuple[Evaluator, ShardedLoader]]:
        with self._in_use(Evaluation(dataset, step)) as parts, watched(self):
            agreement.share_splits(self.strategy, dataset)
            made, seed = defaults.loader(self.strategy, self.config, dataset), parts.runner.seed
            loader = loaders.adopt_for_evaluation(self, seed, made, "validation")
            agreement.compare_dataset(self.strategy, loader)
            yield parts.evaluator, loader

    @contextlib.contextmanager
    def _in_use(self, asked: Evaluation | None = None) -> Iterator[RunParts]:
        """The parts of the current or last run, or else of one that is built for the purpose."""
        if self._run_status and self._run_parts:
            live = self._run_status.is_live
            with contextlib.nullcontext() if live else lifecycle.computing(self):
                yield self._run_parts
        else:
            with lifecycle.open_run(self, None, asked) as parts:
                yield parts

    def _live_status(self) -> RunStatus:
        if self._run_status and self._run_status.is_live:
            return self._run_status
        raise StrategyError("This works only while execute() runs. Call execute(), not train().")

    def _live_parts(self) -> RunParts:
        if self._live_status() and self._run_parts:
            return self._run_parts
        raise StrategyError("The run is still being set up. Do this in a callback's on_run_start.")
