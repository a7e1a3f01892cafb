"""Ask for the memory of a run's first save ahead of it, once training will have to wait for one.

A run that saves only at its end never asks, and so trains without that memory.
"""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from itw.config.training import TrainingConfiguration, setting
from itw.loop.hooks import Hook
from itw.loop.requests import Requests
from itw.loop.state import TrainingState


class SavingTrainer(Protocol):
    """The trainer's attributes that say when it saves."""

    config: TrainingConfiguration
    epochs: int | None
    checkpoint_every: int | None
    validation_every: int | None
    validation_dataloader: Any


@dataclass
class SaveForecast(Hook):
    """For the main worker. The answer comes after an update, when the optimizer has state."""

    trainer: SavingTrainer
    state: TrainingState
    requests: Requests
    _began: float = field(default_factory=time.monotonic)
    _is_certain: bool = False
    _is_over: bool = False

    def on_updates_start(self, length: int | None) -> None:
        self._is_certain = self._saves_on_the_way(length)

    def on_step_start(self) -> None:
        if self._is_over:
            return
        minutes = self.trainer.config.checkpoint_every_minutes
        if self._is_certain or (minutes and time.monotonic() > self._began + 60 * minutes / 2):
            self.requests.ask("prepare_save")
            self._is_over = True

    def on_save_start(self, labels: list[str]) -> None:
        self._is_over = True

    def _saves_on_the_way(self, length: int | None) -> bool:
        """Whether a save comes before the last update: by steps, or at the end of this epoch."""
        trainer, config, state = self.trainer, self.trainer.config, self.state
        ranks = config.best_metric and trainer.validation_dataloader
        by_steps = (
            config.checkpoint_every_steps,
            ranks and setting(config, "validation_every_steps"),
        )
        by_epochs = trainer.checkpoint_every, ranks and trainer.validation_every
        epochs_left = (trainer.epochs or math.inf) - state.epoch
        left = (config.max_steps or math.inf) - state.step
        if length:
            left = min(left, epochs_left * length - state.done)
        waits = [every - state.step % every for every in by_steps if every]
        if epochs_left > 1 and any(every and (state.epoch + 1) % every == 0 for every in by_epochs):
            waits.append(length - state.done if length else 1)
        return any(wait < left for wait in waits)
