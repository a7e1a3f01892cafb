"""Decide, the same way on every worker, whether an update may be applied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from itw.errors import NonFiniteError, UnsupportedError
from itw.messages import warn
from itw.optim.scaling import LossScale
from itw.strategies import gradients
from itw.strategies.pieces import piece_of
from itw.strategies.replica import Replica
from itw.trainers.steps import Step

if TYPE_CHECKING:
    from itw.trainers.run import Run

_MOST_SKIPS_IN_A_ROW = 100


class Verdict(NamedTuple):
    accepted: bool
    weight: float
    weighted_loss: float
    norm: float
    loss_scale: float
    """The one that this update's gradients carry."""


class Guard:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.scaler = LossScale() if run.config.precision == "fp16" else None
        self._skips_in_a_row = 0
        self._warned_of_skip = self._warned_of_hand = False
        self._withheld = False

    @property
    def loss_scale(self) -> float:
        return self.scaler.value if self.scaler else 1.0

    def hold(self, step: Step) -> None:
        """Count a micro-batch's figures now, unless its update may yet be skipped."""
        if self._run.config.on_nonfinite == "raise" and _finite(step):
            self._count(step)

    def judge(self, replicas: Sequence[Replica], local: list[Tensor], work: list[Step]) -> Verdict:
        run, scale = self._run, self.loss_scale
        counted = [step for step in work if step.weight and step.loss is not None]
        own_loss = sum(float(step.loss) * step.weight for step in counted)
        own_square = math.nan if self._withheld else self._own_square(replicas, local)
        self._withheld = False
        own = [sum(step.weight for step in work), own_loss, own_square, run.buffers.changed()]
        weight, loss, square, buffers_changed = run.control.exchange(own)

        if math.isfinite(loss) and math.isfinite(square):
            accepted, self._skips_in_a_row = weight > 0, 0
            if self.scaler:
                self.scaler.succeeded()
        else:
            accepted = False
            run.buffers.restore()
            if not (math.isfinite(loss) and self.scaler and self.scaler.back_off()):
                self._reject(replicas, own_loss)
        if accepted:
            for step in work:
                self._count(step)
            if buffers_changed:
                run.strategy.broadcast_in_place(run.buffers.feeding_back())
        return Verdict(accepted, weight, loss, math.sqrt(square), scale)

    def before_manual_step(self, replica: Replica) -> None:
        """The user's code is about to step an optimizer of `replica`."""
        run, update = self._run, self._run.update
        if update is None or not run.may_step_by_hand:
            raise UnsupportedError(
                "An optimizer was stepped outside TorchTrainer.train_step. Return the loss from "
                "compute_loss, or call self.backward(loss) in a loop over self.updates()."
            )
        conflicts = {
            "gradient accumulation": len(update) > 1,
            "grad_clip_norm": run.config.grad_clip_norm,
            "fp16": self.scaler,
        }
        if names := [name for name, present in conflicts.items() if present]:
            raise UnsupportedError(
                "train_step steps the optimizer itself, which cannot work with "
                f"{' or '.join(names)}. Call self.backward(loss), and neither zero_grad nor step."
            )
        if not self._warned_of_hand and run.strategy.is_distributed and run.strategy.is_main_worker:
            self._warned_of_hand = True
            warn(
                "train_step steps the optimizer itself, so updates that the workers share unevenly "
                "are inexact. Call self.backward(loss), and remove zero_grad() and step()."
            )
        update.stepped_by_hand = True
        own = self._own_square([replica], replica.gradients())
        loss = float(run.step.loss) if run.step and run.step.weight and run.step.loss else 0.0
        if not math.isfinite(run.control.exchange([own + loss])[0]):
            replica.discard()  # The step then does nothing, and `judge` says why.
            self._withheld = True

    def before_manual_zero_grad(self) -> None:
        if self._run.update is not None and self._run.update.turn:
            raise UnsupportedError(
                "zero_grad() would drop this update's earlier micro-batches. Remove it: the "
                "trainer clears the gradients."
            )

    def check_weights(self) -> None:
        """A finite gradient can still overflow the weights, which the next update would show."""
        run = self._run
        broken = [
            name
            for replica in run.replicas
            for at, name in enumerate(replica.names)
            if at in replica.trained
            and not piece_of(replica.parameters[at]).tensor.isfinite().all()
        ]
        if first := next(filter(None, run.strategy.allgather_obj(broken[:1])), None):
            raise NonFiniteError(
                f"{first[0]} is not finite after update {run.cursor.step}. Lower the learning rate."
            )

    def _own_square(self, replicas: Sequence[Replica], local: list[Tensor]) -> float:
        """This worker's part of the squared norm. Of whole gradients, each takes every Nth."""
        strategy = self._run.strategy
        if not any(replica.shards_gradients for replica in replicas):
            local = local[strategy.global_rank() :: strategy.global_world_size()]
        return float(gradients.squared_norm(local))

    def _count(self, step: Step) -> None:
        step.count_in(self._run.train_tally)
        step.figures, step.measured = {}, []

    def _reject(self, replicas: Sequence[Replica], own_loss: float) -> None:
        run, cursor = self._run, self._run.cursor
        losses = run.strategy.allgather_obj(own_loss)
        bad = [
            f"{loss} on worker {rank}"
            for rank, loss in enumerate(losses)
            if not math.isfinite(loss)
        ]
        what = f"The loss is {', '.join(bad)}" if bad else "The gradient is not finite"
        problem = f"{what} in update {cursor.step + 1} (epoch {cursor.epoch})"
        self._skips_in_a_row += 1
        if run.config.on_nonfinite == "skip" and self._skips_in_a_row < _MOST_SKIPS_IN_A_ROW:
            if not self._warned_of_skip and run.strategy.is_main_worker:
                self._warned_of_skip = True
                warn(f"{problem}. It is skipped; history counts such updates in skipped_updates.")
            return
        for replica in replicas:
            replica.discard()
        if run.config.on_nonfinite == "skip":
            raise NonFiniteError(f"{problem}, as in the {self._skips_in_a_row - 1} before it.")
        raise NonFiniteError(
            f"{problem}. The weights are as they were before it. Check the data and the learning "
            "rate, or set on_nonfinite: skip."
        )


def _finite(step: Step) -> bool:
    # A metric may raise on NaN, which would hide the cause.
    return not step.measured or step.loss is None or math.isfinite(step.loss)
