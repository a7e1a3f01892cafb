"""A `train_step` that calls the optimizer itself: allowed where it can work, and still guarded."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from itw.errors import UnsupportedError
from itw.messages import warn
from itw.strategies.replica import Replica

if TYPE_CHECKING:
    from itw.trainers.run import Run

_FIX = "Call self.backward(loss), and remove zero_grad() and step()."


class ByHand:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._warned = not (run.strategy.is_distributed and run.strategy.is_main_worker)

    def before_step(self, replica: Replica) -> None:
        run, phase = self._run, self._run.phase
        if phase is None or not run.may_step_by_hand:
            raise UnsupportedError(
                "An optimizer was stepped outside TorchTrainer.train_step. Return the loss from "
                "compute_loss, or call self.backward(loss) in a loop over self.updates()."
            )
        conflicts = {
            "gradient accumulation": len(phase.work) > 1,
            "grad_clip_norm": run.config.grad_clip_norm,
            "fp16": run.guard.scaler,
        }
        if names := " or ".join(name for name, present in conflicts.items() if present):
            raise UnsupportedError(
                f"train_step steps the optimizer itself, which cannot work with {names}. {_FIX}"
            )
        if not self._warned:
            self._warned = True
            warn(
                "train_step steps the optimizer itself, so updates that the workers share unevenly "
                f"are inexact. {_FIX}"
            )
        phase.stepped_by_hand = True
        step, square = phase.work[0], run.guard.own_square([replica], replica.gradients())
        loss = float(step.loss) if step.weight and step.loss is not None else 0.0
        if not math.isfinite(run.control.exchange([square + loss])[0]):
            replica.discard()  # The step then does nothing, and the guard says why.
            run.guard.withheld = True

    def before_zero_grad(self) -> None:
        if self._run.phase and self._run.phase.turn:
            raise UnsupportedError(
                "zero_grad() would drop this update's earlier micro-batches. Remove it: the "
                "trainer clears the gradients."
            )
