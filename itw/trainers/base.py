"""The half of `TorchTrainer` that a run is built from: arguments, set-up methods and status."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from itw.callbacks.base import Callback
from itw.callbacks.switch_to_lbfgs import epochs_before_switch
from itw.callbacks.timing import Timer
from itw.checkpoint.inventory import Inventory, LooseParameter
from itw.checkpoint.remote.urls import Place
from itw.config.training import OptimizerSettings, TrainingConfiguration
from itw.data import batches
from itw.errors import ConfigurationError
from itw.loggers import get_logger
from itw.loop.state import TrainingState
from itw.messages import warn
from itw.optim.schedules import make_scheduler
from itw.strategies.registry import get_strategy
from itw.trainers import defaults, losses
from itw.trainers.arguments import Arguments, named_metrics
from itw.trainers.itwinai import KeepsArguments, KeptArguments
from itw.trainers.overrides import Overrides
from itw.trainers.parts import RunParts, RunStatus

if TYPE_CHECKING:
    import pandas as pd


def _step_counter(split: str) -> property:
    def steps(trainer: TrainerBase) -> int:
        state = trainer._run_state()
        return state.step if split == "train" else state.evaluated.get(split, 0)

    # The loop counts them, so a hand-written loop's own `+= 1` does nothing.
    return property(steps, lambda *_: None, doc=f"The {split} steps that the run has taken.")


class TrainerBase(KeepsArguments):
    """See `TorchTrainer`, which adds the loop."""

    plateau_figure = "validation_loss"
    """The column of the history that a plateau schedule watches."""
    _run_status: RunStatus | None = None
    _run_parts: RunParts | None = None
    _picked_batch_size: int | None = None

    def __init__(
        self,
        config: Mapping[str, Any] | TrainingConfiguration | None,
        epochs: int | None,
        model: nn.Module | Callable[[], nn.Module] | None = None,
        strategy: Any = "ddp",
        validation_every: int | None = 1,
        test_every: int | None = None,
        random_seed: int | None = None,
        logger: Any = None,
        metrics: Mapping[str, Any] | None = None,
        checkpoints_location: str | os.PathLike[str] | None = "checkpoints",
        checkpoint_every: int | None = None,
        name: str | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        resume: str | os.PathLike[str] | None = None,
    ) -> None:
        """Check the settings. Nothing starts until `execute`.

        Args:
            config: The settings of `TrainingConfiguration`, as one or as a mapping.
            epochs: How many to train. With None, the run goes on until `max_steps`, a callback or
                a signal stops it.
            model: A module, or a function that builds one, which is called under the run's seed.
            strategy: A strategy, its name, or a mapping with its `name` and options.
            validation_every: Epochs between validations, or None for none.
            test_every: Epochs between tests. A test set is also evaluated once, at the end.
            random_seed: Decides every random draw. With None, one is drawn, printed and saved.
            logger: Anything that `get_logger` takes.
            metrics: Names for torchmetrics, or for functions of `(prediction, target)`.
            checkpoints_location: The folder or URL that gets a subfolder for each run. None saves
                nothing.
            checkpoint_every: Epochs between periodic checkpoints.
            name: The run's name in trackers.
            callbacks: Instances of `Callback`, called in this order.
            resume: A checkpoint or run folder to continue from, or "auto" for the newest run in
                `checkpoints_location`, if there is one.

        Raises:
            ConfigurationError: A setting is misspelt, of the wrong type or out of range.
        """
        overrides = Overrides()
        given = Arguments.with_overrides(locals(), overrides)
        kind = type(config) if isinstance(config, TrainingConfiguration) else TrainingConfiguration
        self.config = kind(config, **overrides.config)
        self.epochs, self.name, self.random_seed = given.epochs, given.name, given.random_seed
        self.validation_every, self.test_every = given.validation_every, given.test_every
        self.checkpoints_location = given.checkpoints_location
        self.checkpoint_every, self.resume = given.checkpoint_every, given.resume
        self.continues_job, self._may_drift = overrides.continue_job, overrides.may_drift
        self.strategy = get_strategy(overrides.strategy(strategy))
        self.strategy.runtime.configure(self.config)
        self.logger = get_logger(overrides.argument("logger", logger))
        self.metrics = named_metrics(metrics)
        self.callbacks = [*callbacks, *overrides.callbacks()]
        self.model: Any = model
        self.loss: Any = None
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        self.train_dataloader: Any = None
        self.validation_dataloader: Any = None
        self.test_dataloader: Any = None
        self.torch_rng = torch.Generator()
        """A generator for your own use, seeded with the run's seed on every worker."""
        self.split = "train"
        """Or "validation" or "test", while that is evaluated."""
        self.figures: dict[str, Any] = {}
        """The global figures of the update or epoch that has just ended."""
        self.evaluation_figures: dict[str, Any] = {}
        """The global loss and metrics of the latest evaluation."""
        self._made: dict[str, Any] = {}
        self._plain_model: int | None = None
        """The id of the run's model if it holds none from transformers, so no step searches it."""
        """The last run's default loss, optimizers and schedulers, which the next builds anew."""
        self._loose: dict[str, LooseParameter] = {}
        """A module for each parameter that is assigned to the trainer itself."""
        self._loaded: tuple[Place, weakref.ref[nn.Module]] | None = None
        """What `load_checkpoint` has loaded since the last run, and into which model."""

    # Set-up

    def create_dataloaders(
        self, train_dataset: Any, validation_dataset: Any = None, test_dataset: Any = None
    ) -> None:
        """Set `train_dataloader`, `validation_dataloader` and `test_dataloader`.

        Override it to make your own with `self.strategy.create_dataloader`.

        Args:
            train_dataset: As given to `execute`.
            validation_dataset: Likewise.
            test_dataset: Likewise.
        """
        given = {"train": train_dataset, "validation": validation_dataset, "test": test_dataset}
        for split, dataset in given.items():
            loader = defaults.loader(self.strategy, self.config, dataset, split)
            setattr(self, f"{split}_dataloader", loader)

    def create_model_loss_optimizer(self) -> None:
        """Override it to assign modules, losses, optimizers and schedulers to the trainer.

        What you leave out comes from the config. Any attribute with a `state_dict`, alone or in a
        list or dict, is moved, distributed and saved.

        Raises:
            ConfigurationError: There is no model, or nothing in it is left to train.
        """
        self._fill_in()

    def build_optimizer(self, modules: defaults.Modules, **settings: Any) -> Optimizer:
        """Make the config's optimizer, with its parameter groups.

        Args:
            modules: A module, or a mapping whose keys go before its modules' parameter names.
            **settings: Optimizer settings that replace the config's, such as `optim_lr`.

        Returns:
            The optimizer. Assign it to the trainer to have it stepped and saved.

        Raises:
            ConfigurationError: A setting is wrong, or no parameter is left to train.
        """
        chosen = defaults.optimizer_settings(self.config, settings)
        return self._optimizer(modules, chosen)

    def batch_weight(self, batch: Any) -> float:
        """Say how many things `compute_loss` takes the mean over.

        Override it for a loss over tokens or unmasked rows, so that the result does not depend on
        how samples fall into micro-batches.

        Args:
            batch: A micro-batch, before it moves to the device.

        Returns:
            Zero or more. By default, the targets that the loss counts, or else the samples.
        """
        model = None if id(self.model) == self._plain_model else self.model
        if (targets := losses.counted_targets(self.loss, model, batch)) is not None:
            return targets
        step = self._run_parts and self._run_parts.runner.current
        return step.micro.size if step else len(batches.tensors_in(batch)[0])

    def _optimizer(self, modules: defaults.Modules, settings: OptimizerSettings) -> Optimizer:
        status = self._run_status
        if status and status.before_optimizer:
            status.before_optimizer()
        undo = status.undo if status and status.is_live else contextlib.ExitStack()
        return defaults.optimizer(self.strategy, modules, settings, undo)

    def _prepare_models(self) -> None:
        for name, value in self._made.items():
            if getattr(self, name) is value:
                setattr(self, name, None)
        self._made, self._loose = {}, {}
        self._build_models()
        self.create_model_loss_optimizer()
        self._fill_in()

    def _build_models(self) -> None:
        self.model = defaults.built(self.strategy, self.model)

    def _fill_in(self) -> None:
        config, has_optimizer = self.config, bool(self._inventory().optimizers)
        if not isinstance(self.model, nn.Module) and not has_optimizer:
            raise ConfigurationError(
                f"The model is {self.model!r:.80}. Pass an nn.Module or a function that builds "
                "one, or assign self.model in create_model_loss_optimizer."
            )
        if self.loss is None:
            self.loss = losses.make_loss(config.loss)
            if not config.is_set("loss"):
                self._made["loss"] = self.loss
            if getattr(self.loss, "reduction", "mean") == "sum":
                warn(
                    "The loss sums over its batch, so the result depends on batch_size. "
                    "Use the mean."
                )
        if not has_optimizer:
            modules = {"": self.model}
            if isinstance(self.loss, nn.Module):
                modules["loss"] = self.loss
            if self.train_dataloader or any(p.requires_grad for p in self.model.parameters()):
                self._made["optimizer"] = self.optimizer = self.build_optimizer(modules)
        self._fill_in_scheduler("lr_scheduler", self.optimizer, config)

    def _fill_in_scheduler(self, name: str, optimizer: Any, settings: OptimizerSettings) -> None:
        if getattr(self, name) is None and settings.lr_scheduler and self.train_dataloader:
            if not isinstance(optimizer, Optimizer):
                raise ConfigurationError(
                    "lr_scheduler applies to self.optimizer, which is not set. Build a scheduler "
                    "for each of your optimizers, and assign it to the trainer."
                )
            epochs = epochs_before_switch(self.callbacks, self.epochs)
            horizon = defaults.horizon(self.config, epochs, self.train_dataloader.length())
            self._made[name] = make_scheduler(optimizer, settings.lr_scheduler, horizon)
            setattr(self, name, self._made[name])

    def _has_own_step(self) -> bool:
        """Whether a subclass's code might call the optimizer itself."""
        return False

    def _inventory(self) -> Inventory:
        # Metrics and loggers have state too, which the run saves in its own way.
        skipped = ("metrics", "logger", "callbacks", "_made", "_loose")
        attributes = {name: value for name, value in vars(self).items() if name not in skipped}
        if isinstance(attributes.get("parameters"), KeptArguments):
            del attributes["parameters"]
        callbacks: dict[str, Any] = {}
        for callback in self.callbacks:
            same = sum(type(other) is type(callback) for other in callbacks.values())
            callbacks[f"{type(callback).__name__}{same or ''}"] = callback
        return Inventory(attributes | self._loose | {"callbacks": callbacks})

    # Where the run stands

    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Send something to the run's loggers, during `execute` or after it.

        Nothing is logged from a filler micro-batch.

        Args:
            item: A number, or whatever `kind` calls for.
            identifier: Its name in the trackers.
            kind: One of the kinds that `Logger.log` takes.
            step: By default, the number of updates so far.
            batch_idx: If given, the logger's `log_freq` decides whether this call is kept.
            **kwargs: Passed on to the loggers.
        """
        if not self.is_filler:
            step, status = self.train_glob_step if step is None else step, self._run_status
            with status.tracking.reopened() if status else contextlib.nullcontext():
                self.logger.log(item, identifier, kind, step, batch_idx, **kwargs)

    @property
    def history(self) -> pd.DataFrame:
        """A row per epoch and per validation by steps, the same on every worker."""
        import pandas as pd

        rows = self._run_state().rows
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["epoch", "step"])

    @property
    def device(self) -> torch.device:
        """This worker's device."""
        return self.strategy.device()

    @property
    def is_filler(self) -> bool:
        """Whether this micro-batch only keeps this worker in step, and counts for nothing."""
        return self.strategy.is_filler

    @property
    def epoch(self) -> int:
        """The epoch that is under way, from 0."""
        return self._run_state().epoch

    @property
    def interrupted(self) -> bool:
        """Whether a signal or the time limit ended the run before it was done."""
        return bool(self._run_status and self._run_status.requests.interrupted)

    @property
    def seconds(self) -> dict[str, float]:
        """This worker's training time so far, for each stage of an update."""
        return dict((self._run_status.timer if self._run_status else Timer()).seconds)

    @property
    def run_folder(self) -> Place | None:
        """Where this run's checkpoints are: a `Path`, or in a store, what `str` makes a URL of."""
        return self._run_status.checkpoints.folder if self._run_status else None

    train_glob_step = _step_counter("train")
    validation_glob_step = _step_counter("validation")
    test_glob_step = _step_counter("test")

    def _run_state(self) -> TrainingState:
        return self._run_status.state if self._run_status else TrainingState()
