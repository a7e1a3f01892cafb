"""Hooks into a run. Each gets the trainer, and runs on every worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch.distributed as dist

from itw.cluster.launcher import detect
from itw.errors import ConfigurationError, unknown_name
from itw.trainers.history import figure, is_better

if TYPE_CHECKING:
    from itw.trainers.trainer import TorchTrainer


class Callback:
    """Override any of these. A step is one whole update, or one round of evaluation batches.

    On any one worker, a hook may call `trainer.skip_step()`, `trainer.end_epoch()`,
    `trainer.stop()` or `trainer.save_checkpoint(name)`, and all workers follow. A callback that
    has `state_dict` and `load_state_dict` is saved in checkpoints.
    """

    def on_run_start(self, trainer: TorchTrainer) -> None: ...
    def on_run_end(self, trainer: TorchTrainer) -> None: ...
    def on_epoch_start(self, trainer: TorchTrainer) -> None: ...
    def on_epoch_end(self, trainer: TorchTrainer) -> None: ...
    def on_step_start(self, trainer: TorchTrainer) -> None: ...
    def on_step_end(self, trainer: TorchTrainer) -> None: ...
    def on_evaluation_start(self, trainer: TorchTrainer) -> None: ...
    def on_evaluation_end(self, trainer: TorchTrainer) -> None: ...
    def on_evaluation_step_start(self, trainer: TorchTrainer) -> None: ...
    def on_evaluation_step_end(self, trainer: TorchTrainer) -> None: ...


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


class Hooks:
    """Calls the hooks that are overridden, and knows which those are on any worker."""

    def __init__(self, trainer: TorchTrainer, callbacks: Sequence[Callback]) -> None:
        self._trainer = trainer
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise ConfigurationError(f"{callback!r} is not an instance of itw.Callback.")
            for name in dir(type(callback)):
                if name.startswith("on_") and name not in HOOKS:
                    raise unknown_name(f"hook in {type(callback).__name__}", name, HOOKS)
        self._calls = {
            name: [
                hook
                for hook in (getattr(callback, name) for callback in callbacks)
                if getattr(hook, "__func__", None) is not getattr(Callback, name)
            ]
            for name in HOOKS
        }
        own = {name for name, hooks in self._calls.items() if hooks}
        self._anywhere = set().union(*trainer.strategy.allgather_obj(own))

    def call(self, name: str) -> bool:
        """Returns whether any worker has such a hook, and so may have asked for something."""
        for hook in self._calls[name]:
            hook(self._trainer)
        return self.anywhere(name)

    def anywhere(self, name: str) -> bool:
        return name in self._anywhere


class EarlyStopping(Callback):
    """Stop when a column of the history has not improved for `patience` validations."""

    def __init__(
        self,
        monitor: str = "validation_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        if mode not in ("min", "max", None):
            raise unknown_name("mode", mode, ("min", "max"))
        self.monitor, self.patience, self.min_delta, self.mode = monitor, patience, min_delta, mode
        self.best: float | None = None
        self.waited = 0

    def on_run_start(self, trainer: TorchTrainer) -> None:
        if trainer.train_glob_step == 0:
            self.best, self.waited = None, 0
        self._stop_if_due(trainer)  # A run that had stopped early stays stopped when resumed.

    def on_epoch_end(self, trainer: TorchTrainer) -> None:
        score = figure(trainer, self.monitor, "EarlyStopping's monitor")
        if score is not None:
            if is_better(trainer, self.monitor, self.mode, score, self.best, self.min_delta):
                self.best, self.waited = score, 0
            else:
                self.waited += 1
            self._stop_if_due(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]

    def _stop_if_due(self, trainer: TorchTrainer) -> None:
        if self.waited >= max(self.patience, 1):
            trainer.stop(f"{self.monitor} has not improved for {self.waited} validations")


def rank_zero_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` on the main worker, and return None elsewhere. It must make no collective."""

    @functools.wraps(function)
    def on_main_worker(*args: Any, **kwargs: Any) -> Any:
        rank = dist.get_rank() if dist.is_initialized() else detect().rank
        return function(*args, **kwargs) if rank == 0 else None

    return on_main_worker
