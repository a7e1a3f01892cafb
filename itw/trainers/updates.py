"""One update: its micro-batches, the weighted gradient, and the verdict on it."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from itw.data.plan import Share
from itw.data.seeds import derive_seed, seed_torch
from itw.errors import StrategyError
from itw.strategies import gradients
from itw.strategies.replica import Replica
from itw.trainers import steps
from itw.trainers.steps import Step

if TYPE_CHECKING:
    from itw.trainers.run import Run


class Update:
    """Loop over it for this worker's micro-batches. The optimizers step when the loop ends."""

    def __init__(self, run: Run, share: Share) -> None:
        self._run, self.share = run, share
        self.index = run.cursor.done
        """Its number in the epoch."""
        self.figures: dict[str, float] = {}
        """Global figures of this update alone."""
        self.applied = self.skipped = False
        self.stepped_by_hand = False
        self.turn = 0
        self._open: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        return len(self.share.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        return self.phase()

    def phase(self, name: str = "", replicas: Sequence[Replica] | None = None) -> Iterator[Any]:
        """The same loop for some of the models, with randomness and a loss of its own."""
        self._open = self._loop(name, self._run.replicas if replicas is None else replicas)
        return self._open

    def abandon(self) -> None:
        """Leave a loop that the user's code broke out of, or raised in."""
        if self._open:
            self._open.close()

    def _loop(self, name: str, replicas: Sequence[Replica]) -> Generator[Any, None, None]:
        run, strategy, cursor = self._run, self._run.strategy, self._run.cursor
        work = [steps.weigh(run, micro) for micro in self.share.micro_batches]
        expected = self._expected_weight(name, work)
        # The engines average over workers, so the worker count goes back in.
        unit = strategy.global_world_size() * run.guard.loss_scale / expected
        run.stopwatch.lap("exchange")
        run.training, self.stepped_by_hand = replicas, False
        run.buffers.remember()
        for self.turn, step in enumerate(work):
            strategy.syncs = step is work[-1]
            key = ("train", cursor.epoch, step.micro.position, name or "compute")
            with steps.running(run, step, step.weight * unit, *key) as batch:
                yield batch
            if not (step.has_backward or self.stepped_by_hand):
                raise StrategyError(
                    "train_step must call self.backward(loss) on every micro-batch, fillers "
                    "included; loss.backward() would not weigh it. The trainer then steps."
                )
            run.guard.hold(step)
        self._conclude(name, replicas, work, expected)

    def _expected_weight(self, name: str, work: list[Step]) -> float:
        """The update's total weight, or a guess that `_conclude` corrects, to save a collective."""
        run = self._run
        per_sample = run.cursor.weight_per_sample.get(name)
        if per_sample is None or run.may_step_by_hand:
            return run.control.exchange([sum(step.weight for step in work)])[0] or 1.0
        return self.share.samples * per_sample

    def _conclude(
        self, name: str, replicas: Sequence[Replica], work: list[Step], expected: float
    ) -> None:
        run, cursor = self._run, self._run.cursor
        local = [] if self.stepped_by_hand else [g for r in replicas for g in r.gradients()]
        run.stopwatch.lap("forward")
        verdict = run.guard.judge(replicas, local, work)
        run.stopwatch.lap("exchange")
        if verdict.accepted:
            correction = expected / verdict.weight / verdict.loss_scale
            norm = verdict.norm * correction
            clipping = gradients.clip_factor(norm, run.config.grad_clip_norm)
            gradients.scale(local, correction * clipping)
            self._record(name, verdict.weighted_loss, verdict.weight, norm)
            seed_torch(derive_seed(run.seed, "train", cursor.step, name, "optimizer"))
        for replica in replicas:
            replica.refuse_late_unfreezing()
            if verdict.accepted and not self.stepped_by_hand:
                replica.step()
            else:
                replica.discard()
        run.stopwatch.lap("optimizer")
        self.skipped |= not verdict.accepted
        self.applied = True

    def _record(self, name: str, weighted_loss: float, weight: float, norm: float) -> None:
        cursor, prefix = self._run.cursor, f"{name}_" * bool(name)
        # A power of two, so that a guess changes no bit of the result.
        cursor.weight_per_sample[name] = 2.0 ** round(math.log2(weight / self.share.samples))
        totals = cursor.losses.setdefault(f"{prefix}loss", [0.0, 0.0])
        totals[0] += weighted_loss
        totals[1] += weight
        self.figures[f"step_{prefix}loss"] = weighted_loss / weight
        if self._run.config.grad_clip_norm:
            self.figures[f"{prefix}gradient_norm"] = norm
