"""Where a run stands, and reading its figures."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from itw.errors import ConfigurationError

if TYPE_CHECKING:
    from itw.trainers.trainer import TorchTrainer


@dataclass
class Cursor:
    """The same on every worker, and saved whole in each checkpoint."""

    epoch: int = 0
    step: int = 0
    """Updates since the run's start, skipped ones included."""
    done: int = 0
    """Updates in this epoch."""
    position: int = 0
    """Samples in this epoch."""
    epoch_trained: bool = False
    """Whether only this epoch's evaluation is left."""
    skipped: int = 0
    losses: dict[str, list[float]] = field(default_factory=dict)
    """This epoch's weighted sum and weight, for each loss."""
    weight_per_sample: dict[str, float] = field(default_factory=dict)
    learning_rates: dict[str, float] = field(default_factory=dict)
    """Those of the latest update."""
    evaluated: dict[str, int] = field(default_factory=dict)
    """Evaluation steps so far, for each split."""
    best: float | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    timings: list[dict[str, float]] = field(default_factory=list)
    """Beside each row. Apart from it, since they differ from one run to the next."""

    def next_epoch(self) -> None:
        self.epoch += 1
        self.done = self.position = 0
        self.epoch_trained, self.losses = False, {}


def figure(trainer: TorchTrainer, name: str, setting: str) -> float | None:
    """A figure of the epoch that has just ended, or None if its split was not evaluated in it."""
    figures, loaders = trainer.figures, trainer.validation_dataloader
    if isinstance(loaders, dict) and name not in figures and name.startswith("validation_"):
        # With several validation sets, a name without one means the first.
        name = name.replace("validation_", f"validation_{next(iter(loaders))}_", 1)
    if isinstance(figures.get(name), int | float):
        return float(figures[name])
    split = name.split("_")[0]
    if getattr(trainer, f"{split}_dataloader", None) and not any(
        key.startswith(f"{split}_") for key in figures
    ):
        return None
    numbers = [key for key, value in figures.items() if isinstance(value, int | float)]
    raise ConfigurationError(
        f"{setting} is {name!r}, which is not among this run's figures: {', '.join(numbers)}."
    )


def is_better(
    trainer: TorchTrainer,
    name: str,
    mode: str | None,
    score: float,
    best: float | None,
    margin: float = 0.0,
) -> bool:
    """With no mode, lower is better, unless the figure is a torchmetric that says otherwise."""
    if mode is None:
        metrics = (metric for key, metric in trainer.metrics.items() if name.endswith(f"_{key}"))
        mode = "max" if any(getattr(m, "higher_is_better", False) for m in metrics) else "min"
    if math.isnan(score) or best is None:
        return not math.isnan(score)
    return score > best + margin if mode == "max" else score < best - margin
