"""Decide, the same way on every worker, whether a gradient may be applied."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from itw.config.training import SpikeRule, TrainingConfiguration, setting
from itw.errors import NonFiniteError
from itw.loop.hooks import Hook
from itw.loop.metrics import MetricAccumulator
from itw.loop.micro_batches import MicroStep
from itw.loop.models import Models
from itw.loop.phase import Phase
from itw.loop.requests import Requests
from itw.loop.spikes import is_spike
from itw.loop.state import TrainingState
from itw.messages import warn
from itw.optim.scaling import LossScale
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.gradients import flat_squared_norm, squared_norm
from itw.strategies.replica import Replica
from itw.strategies.shards import shard_of

_MOST_SKIPS_IN_A_ROW = 100
_LARGEST_RIDING = 1e30
BAD_GRADIENT = "The gradient is not finite"
Terms = float | list[float]
"""A worker's part of a sum: one number, or one for each of its micro-batches."""


class Verdict(NamedTuple):
    accepted: bool
    gradients: list[Tensor] = []
    correction: float = 1.0
    """The factor that makes `gradients` the mean over the global batch."""
    norm: float | Tensor = 0.0
    """Their norm after that correction."""
    needs_replay: bool = False
    """The run must end, but only the micro-batches can show on which worker the fault began."""
    loss: float = 0.0
    """The weighted sum of the losses that the user's code has shown to itw."""
    loss_weight: float = 0.0


@dataclass
class Guard:
    strategy: TorchDistributedStrategy
    config: TrainingConfiguration
    models: Models
    state: TrainingState
    metrics: MetricAccumulator
    requests: Requests
    hooks: Hook

    def __post_init__(self) -> None:
        self.scaler = LossScale() if self.config.precision == "fp16" else None
        self._skips_in_a_row = 0
        self._warned = False
        self.spike_rule: SpikeRule | None = setting(self.config, "skip_loss_spikes")
        self._last_spike = 0
        self._buffers_change = True
        """Whether the last update wrote to a buffer. The first is taken to."""
        self._missed_change = False
        """Whether its backward pass did, which was too late for the rider."""

    @property
    def loss_scale(self) -> float:
        return self.scaler.value if self.scaler else 1.0

    def attach(self, undo: contextlib.ExitStack) -> None:
        """Prepare the optimizers, for a guard that needs their help."""

    def count_early(self, step: MicroStep) -> None:
        """Count a micro-batch's metrics now, unless its update may yet be skipped."""
        # A metric may raise on NaN, which would hide the cause.
        sound = not step.predictions or step.loss is None or math.isfinite(step.loss)
        if self.config.on_nonfinite == "raise" and sound and not self.spike_rule:
            step.count_in(self.metrics)

    def send_ahead(self, phase: Phase) -> None:
        """Before the last backward pass: let the gradients carry what `exchange` would."""
        rider = phase.replicas[0].rider if len(phase.replicas) == 1 else None
        if rider is None or phase.is_search:
            return
        own = phase.own_weights(), phase.counted_weights(), phase.weighted_losses()
        weight, seen, loss = self._own_sums(own)
        has_news = self.requests.has_news() or self._buffers_change or self._buffers_changed()
        # Only whole weights can be freed of the rounding again.
        can_ride = weight % 1 == seen % 1 == 0 and abs(loss) + weight < _LARGEST_RIDING
        rider.load((has_news, 0, weight, seen, loss) if can_ride else (1, 1, 0, 0, 0))
        phase.rider = rider

    def check(self, phase: Phase) -> Verdict:
        """A collective. An accepted phase is counted in the metrics, or left for its search to."""
        scale, local = self.loss_scale, [] if phase.stepped_manually else phase.gradients()
        loss, square, seen = self._totals(phase, local)

        # First, since a spike's gradient may overflow, which says nothing about the loss scale.
        if self.spike_rule and seen and self._skips_spike(phase, loss / seen, self.spike_rule):
            self.models.buffers.restore()
            return Verdict(accepted=False)
        if not (math.isfinite(loss) and math.isfinite(square)):
            self.models.buffers.restore()
            if math.isfinite(loss) and self.scaler and self.scaler.back_off():
                return Verdict(accepted=False)
            return self._reject(phase, sum(phase.weighted_losses()))
        if not phase.weight:
            self._skips_in_a_row = 0
            return Verdict(accepted=False)
        if self.scaler:
            self.scaler.succeeded()
        correction = phase.expected_weight / phase.weight / scale
        verdict = Verdict(
            True, local, correction, math.sqrt(square) * correction, False, loss, seen
        )
        if not phase.is_search:
            self.count(phase, verdict)
        return verdict

    def _totals(self, phase: Phase, local: list[Tensor]) -> list[float]:
        """The weighted loss, the squared norm, and the weight of the losses that were shown."""
        carried = phase.rider.take() if phase.rider else None
        has_news, is_left_out, weight, seen, loss = carried or [1] * 5
        if not is_left_out:
            # The rider's sums count even then, so that no bit depends on when a request comes.
            if has_news:
                self.exchange(phase)
            else:
                self._buffers_change = self._missed_change = self._buffers_changed()
            phase.weight = round(weight)
            # Clipping needs a norm whose rounding does not depend on how the engine packs them.
            packed = None if self.config.grad_clip_norm else phase.replicas[0].packed_gradients()
            square = flat_squared_norm(packed) if packed else float(squared_norm(local))
            return [loss, square, round(seen)]
        own_square = math.nan if phase.withheld else self.own_square(phase.replicas, local)
        return self.exchange(phase, phase.weighted_losses(), own_square, phase.counted_weights())

    def count(self, phase: Phase, verdict: Verdict) -> None:
        """Add a phase that is applied to the metrics."""
        self._skips_in_a_row = 0
        for step in phase.steps:
            step.count_in(self.metrics)
        self._record(phase, verdict.loss, verdict.loss_weight, float(verdict.norm))

    def reject_search(self, phase: Phase) -> None:
        """L-BFGS has come to a point that it cannot leave. Raises, unless updates are skipped."""
        self.models.buffers.restore()
        if not self._skips(
            problem := "L-BFGS came to a loss or gradient that is not finite", phase
        ):
            error = self._error(problem, phase)
            error.add_note("With line_search_fn: strong_wolfe, it would take a shorter step.")
            raise error

    def settle(self) -> None:
        """Make sure that every update so far has been checked. A collective."""

    @contextlib.contextmanager
    def naming_culprits(self, phase: Phase) -> Iterator[None]:
        """Watch each worker's own gradients while the phase is replayed inside, then raise."""
        found: list[bool] = []
        self.strategy.runtime.inspect_gradient = lambda g: found.append(not g.isfinite().all())
        yield
        self.models.buffers.restore()
        phase.discard_gradients()
        everyone = enumerate(self.strategy.allgather_obj(any(found)))
        ranks = ", ".join(str(rank) for rank, bad in everyone if bad)
        raise self._error(BAD_GRADIENT + f" on worker {ranks}" * bool(ranks), phase)

    def check_weights(self) -> None:
        """A finite gradient can still overflow the weights, which the next update would show."""
        broken = [
            replica.names[at]
            for replica in self.models.replicas
            for at in replica.trained
            if not shard_of(replica.parameters[at]).tensor.isfinite().all()
        ]
        if first := next(filter(None, self.strategy.allgather_obj(broken[:1])), None):
            raise NonFiniteError(
                f"{first[0]} is not finite after update {self.state.step}. Lower the learning rate."
            )

    def own_square(self, replicas: Sequence[Replica], local: list[Tensor]) -> float:
        """This worker's part of the squared norm. Of whole gradients, each takes every Nth."""
        if not any(replica.shards_gradients for replica in replicas):
            local = local[self.strategy.global_rank() :: self.strategy.global_world_size()]
        elif self.strategy.worker_mesh.shard.size < self.strategy.global_world_size():
            local = [each for replica in replicas for each in replica.counted(replica.gradients())]
        return float(squared_norm(local))

    def exchange(self, phase: Phase, *numbers: Terms) -> list[float]:
        """One small collective. It sets the phase's weight, and sums `numbers`."""
        buffers = self.models.buffers
        changed: float = self._buffers_changed() or self._missed_change
        own = [phase.own_weights(), changed, changed and buffers.reshaped(), *numbers]
        phase.weight, changed, reshaped, *sums = self.total(len(phase.steps), own)
        self._buffers_change, self._missed_change = bool(changed), False
        if reshaped:
            buffers.require_same_shapes(self.strategy)
        if changed:
            self.strategy.broadcast_in_place(buffers.feeding_back())
        return sums

    def total(self, turns: int, numbers: Sequence[Terms]) -> list[float]:
        """A collective. The sums over all workers, of which each has `turns` micro-batches."""
        return self.requests.exchange(self._own_sums(numbers))

    def _own_sums(self, numbers: Sequence[Terms]) -> list[float]:
        """Of the workers that share a micro-batch, one speaks for it."""
        counted = slice(None if self.strategy.worker_mesh.leads else 0)
        return [sum(n[counted]) if isinstance(n, list) else n for n in numbers]

    def _buffers_changed(self) -> bool:
        return self.models.buffers.changed()

    def _record(self, phase: Phase, weighted_loss: float, weight: float, norm: float) -> None:
        """`weight` is that of the micro-batches whose loss the user's code has shown to itw."""
        prefix = f"{phase.name}_" * bool(phase.name)
        metrics = {}
        if weight:
            totals = self.state.losses.setdefault(f"{prefix}loss", [0.0, 0.0])
            totals[0] += weighted_loss
            totals[1] += weight
            metrics[f"step_{prefix}loss"] = weighted_loss / weight
        if self.config.grad_clip_norm:
            metrics[f"{prefix}gradient_norm"] = norm
        phase.metrics.update(metrics)
        self.hooks.on_step_metrics(metrics, phase.number)

    def _skips_spike(self, phase: Phase, loss: float, rule: SpikeRule) -> bool:
        recent = self.state.recent_losses.setdefault(phase.name, [])
        if not (math.isfinite(loss) and is_spike(loss, recent, rule)):
            return False
        if not self._last_spike and self.strategy.is_main_worker:
            warn(
                f"The loss spikes to {loss:.4g} in update {phase.number}. Such updates are skipped "
                "and counted."
            )
        self.state.spikes += phase.number != self._last_spike  # Once for all of its phases.
        self._last_spike = phase.number
        return True

    def _reject(self, phase: Phase, own_loss: float) -> Verdict:
        bad_losses = self._bad_losses(own_loss)
        problem = bad_losses or BAD_GRADIENT
        if self._skips(problem, phase):
            return Verdict(accepted=False)
        phase.discard_gradients()
        if bad_losses or phase.stepped_manually:
            raise self._error(problem, phase)
        return Verdict(accepted=False, needs_replay=True)

    def _skips(self, problem: str, phase: Phase) -> bool:
        self._skips_in_a_row += 1
        if self.config.on_nonfinite != "skip" or self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            return False
        if not self._warned and self.strategy.is_main_worker:
            self._warned = True
            warn(f"{problem} in update {phase.number}. Such updates are skipped and counted.")
        return True

    def _bad_losses(self, own_loss: float) -> str:
        losses = enumerate(self.strategy.allgather_obj(own_loss))
        bad = [f"{loss} on worker {rank}" for rank, loss in losses if not math.isfinite(loss)]
        return f"The loss is {', '.join(bad)}" if bad else ""

    def _error(self, problem: str, phase: Phase) -> NonFiniteError:
        if self.config.on_nonfinite == "skip":
            before = self._skips_in_a_row - 1
            return NonFiniteError(f"{problem} in update {phase.number}, as in the {before} before.")
        return NonFiniteError(
            f"{problem} in update {phase.number} (epoch {self.state.epoch}), which was not "
            "saved. Check the data and the learning rate, or set on_nonfinite: skip."
        )
