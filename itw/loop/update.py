"""One update, from its micro-batches to the optimizer step. `Updater.run` is the place to start."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from itw.data.plan import Share
from itw.data.seeds import derive_seed, seed_torch
from itw.errors import StrategyError
from itw.loop.guard import Guard, Verdict
from itw.loop.hooks import Hook
from itw.loop.micro_batches import MicroBatchRunner
from itw.loop.models import Models
from itw.loop.phase import Phase
from itw.loop.precision import without_autocast
from itw.loop.reduction import Reduction
from itw.loop.requests import Requests
from itw.loop.search import Search, Searches
from itw.loop.state import TrainingState
from itw.strategies import gradients
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.replica import Replica

Replicas = Sequence[Replica] | None


class Update:
    """One global batch. Loop over it for this worker's micro-batches; the optimizers then step."""

    def __init__(self, updater: Updater, share: Share, index: int) -> None:
        self._updater, self.share = updater, share
        self.index = index
        """Its number in the epoch."""
        self.figures: dict[str, float] = {}
        """The global loss and gradient norm of this update alone."""
        self.applied = self.skipped = False

    def __len__(self) -> int:
        return len(self.share.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        return self.phase()

    def phase(self, name: str = "", replicas: Replicas = None) -> Iterator[Any]:
        """The same loop for some of the models, with randomness and a loss of its own.

        Args:
            name: Goes into the phase's seed and its columns of the history.
            replicas: Those that it steps. By default, all.

        Returns:
            This worker's micro-batches.
        """
        return self._updater.as_loop(self, name, replicas)


@dataclass
class Updater:
    strategy: TorchDistributedStrategy
    models: Models
    runner: MicroBatchRunner
    reduction: Reduction
    guard: Guard
    state: TrainingState
    requests: Requests
    hooks: Hook
    may_step_manually: bool
    """Whether the user's step may call the optimizer, and so needs its gradient scaled exactly."""
    searches: Searches | None = None
    """Only in a run that uses L-BFGS."""
    phase: Phase | None = None
    _search: Search | None = None
    _open_loop: Generator[Any, None, None] | None = None
    _open_trials: Generator[Phase, None, None] | None = None

    def run(
        self,
        update: Update,
        train_step: Callable[[Any, int], Any],
        name: str = "",
        replicas: Replicas = None,
    ) -> None:
        """Apply one update, or one named phase of it to some of the replicas."""
        phase = self._begin(update, name, replicas)
        for batch in self._micro_batches(phase):  # Seeded, weighted and on the device.
            train_step(batch, update.index)  # The forward pass, then `backward`.

        verdict = self.guard.check(phase)  # All workers agree whether it is finite.
        if verdict.needs_replay:
            with self.guard.naming_culprits(phase):  # Ends in a NonFiniteError.
                for batch in self._micro_batches(phase):
                    train_step(batch, update.index)

        if phase.is_search:  # L-BFGS asks for the same micro-batches at each point that it tries.
            for batch in self._trials(phase, verdict):
                train_step(batch, update.index)
        else:
            self._clip(verdict)
        self._step(update, phase, verdict.accepted and not phase.undone)

    def as_loop(self, update: Update, name: str, replicas: Replicas) -> Iterator[Any]:
        """`run` for users who write the step as the body of a `for` loop."""

        def loop() -> Generator[Any, None, None]:
            phase = self._begin(update, name, replicas)
            yield from self._micro_batches(phase)
            verdict = self.guard.check(phase)
            if verdict.needs_replay:
                with self.guard.naming_culprits(phase):
                    yield from self._micro_batches(phase)
            if phase.is_search:
                yield from self._trials(phase, verdict)
            else:
                self._clip(verdict)
            self._step(update, phase, verdict.accepted and not phase.undone)

        self._open_loop = loop()
        return self._open_loop

    def backward(self, loss: Tensor) -> None:
        """Add the running micro-batch's gradient to the update's, with its weight."""
        step = self.runner.current
        if step is None or self.phase is None:
            raise StrategyError("Call self.backward(loss) inside a loop over self.updates().")
        step.has_backward = True
        if step.loss is None:
            step.loss = loss.detach()
        if self.phase.is_search:
            step.objective = step.objective + loss.detach().double()
        self.hooks.on_stage_end("forward")
        if self.strategy.runtime.syncs:
            self.guard.send_ahead(self.phase)
        with without_autocast(self.strategy.device()):
            self.strategy.backward(loss, self.phase.replicas)
        self.hooks.on_stage_end("backward")

    def abandon(self) -> None:
        """Leave a loop that the user's code broke out of, or raised in, with autocast still on."""
        for loop in filter(None, (self._open_loop, self._open_trials)):
            loop.close()
        self.phase = self._open_loop = self._open_trials = None

    def _begin(self, update: Update, name: str, replicas: Replicas) -> Phase:
        steps = [self.runner.weigh(micro) for micro in update.share.micro_batches]
        replicas = self.models.replicas if replicas is None else replicas
        phase = self.phase = Phase(name, replicas, steps, self.state.step + 1, update.figures)
        if self.searches:
            self._search = self.searches.of(name, replicas)
            phase.is_search = self._search is not None
        per_sample = self.state.weight_per_sample.get(name)
        if per_sample is None or self.may_step_manually:
            phase.expected_weight = self.guard.total(len(steps), [phase.own_weights()])[0] or 1.0
        else:  # A guess saves that collective, and the guard corrects it.
            phase.expected_weight = update.share.samples * per_sample
        self.hooks.on_stage_end("exchange")
        self.models.buffers.remember()
        return phase

    def _micro_batches(self, phase: Phase) -> Iterator[Any]:
        (reduction := self.reduction).start(phase)
        unit = reduction.divisor * self.guard.loss_scale / phase.expected_weight
        for turn, step in enumerate(phase.steps):
            phase.turn = turn
            self.strategy.runtime.syncs = reduction.engine_reduces and step is phase.steps[-1]
            key = ("train", self.state.epoch, step.micro.position, phase.name or "compute")
            with self.runner.running(step, step.weight * unit, *key) as batch:
                yield batch
            if not (step.has_backward or phase.stepped_manually):
                raise StrategyError(
                    "train_step must call self.backward(loss) on every micro-batch, fillers "
                    "included; loss.backward() would not weigh it. The trainer then steps."
                )
            reduction.after_micro_batch(phase)
            if not phase.is_trial:
                self.guard.count_early(step)
        self.hooks.on_stage_end("forward")

    def _trials(self, phase: Phase, verdict: Verdict) -> Iterator[Any]:
        self.hooks.on_stage_end("exchange")
        if self._search and verdict.accepted:
            self._open_trials = self._search.trials(phase, verdict)
            for trial in self._open_trials:
                self.phase = trial
                self.hooks.on_stage_end("optimizer")
                yield from self._micro_batches(trial)

    def _clip(self, verdict: Verdict) -> None:
        """Correct the gradient's weight and clip its norm, with one multiplication."""
        local, norm, limit = verdict.gradients, verdict.norm, self.guard.config.grad_clip_norm
        if not isinstance(norm, Tensor):
            gradients.scale(local, verdict.correction * gradients.clip_factor(norm, limit))
        elif limit and local:  # The norm stays on the device, so the factor does too.
            factor = (limit / (norm + 1e-6)).clamp(max=1) * verdict.correction
            torch._foreach_mul_(local, factor.float())
        else:
            gradients.scale(local, verdict.correction)
        self.hooks.on_stage_end("exchange")

    def _step(self, update: Update, phase: Phase, accepted: bool) -> None:
        state = self.state
        if accepted:
            # A power of two, so that the next guess changes no bit of the result.
            per_sample = 2.0 ** round(math.log2(phase.weight / update.share.samples))
            state.weight_per_sample[phase.name] = per_sample
            seed_torch(derive_seed(self.runner.seed, "train", state.step, phase.name, "optimizer"))
        for replica in phase.replicas:
            replica.refuse_late_changes()
            if accepted and not (phase.stepped_manually or phase.is_search):
                replica.step()
            else:
                replica.discard()
        if accepted:
            self.hooks.on_applied(phase.replicas)
        self.hooks.on_stage_end("optimizer")
        self.phase, update.applied, update.skipped = None, True, update.skipped or not accepted
