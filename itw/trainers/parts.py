"""What a trainer keeps of its latest run. No part of the loop is handed either record."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from itw.callbacks.timing import Timer
from itw.callbacks.tracking import Tracking
from itw.callbacks.usage import Usage
from itw.checkpoint.manager import CheckpointManager
from itw.loop.epochs import EpochLoop
from itw.loop.evaluation import Evaluator
from itw.loop.hooks import Hook
from itw.loop.micro_batches import MicroBatchRunner
from itw.loop.requests import Requests
from itw.loop.saving import Saver
from itw.loop.snapshots import Snapshots
from itw.loop.state import TrainingState
from itw.loop.update import Updater


class Evaluation(NamedTuple):
    """What `evaluate`, `predict` or `collect` asks for, if a run is built just for that."""

    dataset: Any
    step: Callable[[Any], Any]


@dataclass
class RunStatus:
    """What exists as soon as a run begins, since the user's set-up code may already log or ask."""

    state: TrainingState
    requests: Requests
    timer: Timer
    checkpoints: CheckpointManager
    tracking: Tracking
    undo: ExitStack
    """Takes back what the run has changed in the user's modules and optimizers."""
    is_live: bool = True
    asked: Evaluation | None = None
    before_optimizer: Callable[[], None] | None = None
    """While the models are being built: shapes the lazy ones, as some optimizers need."""
    stopped_by_peer: bool = False
    """Whether a SIGTERM that only other workers got has ended the run."""


@dataclass
class RunParts:
    """What `build_run` makes, once the data and the models exist."""

    runner: MicroBatchRunner
    updater: Updater
    evaluator: Evaluator
    epochs: EpochLoop
    snapshots: Snapshots
    saver: Saver
    hooks: Hook
    usage: Usage
