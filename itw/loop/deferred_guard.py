"""The guard for GPUs, where reading a number back would leave the device idle in every update.

The device itself withholds a step whose gradient is not finite, and all later ones. The host reads
each update's loss while the next is running, and before anything is saved.

The user's code may look at an update whose verdict is still open; its figures are then
`LateFigures`. The device also puts the buffers back for it, and sums the loss over the workers, so
that any one worker can read it alone.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch

from itw.config.training import TrainingConfiguration, setting
from itw.loop.guard import BAD_GRADIENT, Guard, Verdict
from itw.loop.late_figures import LateFigures
from itw.loop.micro_batches import MicroStep
from itw.loop.models import Models
from itw.loop.phase import Phase
from itw.strategies.gradients import squared_norm
from itw.strategies.stand_in import as_given

DEVICE_TYPES = ("cuda",)
_READS_IN_A_ROW = 3


def can_run_ahead(device: torch.device) -> bool:
    """Whether the host only queues this device's work, and so loses time by waiting for it."""
    return device.type in DEVICE_TYPES


def why_not_deferred(config: TrainingConfiguration, models: Models) -> list[str]:
    """What needs each update's verdict on the host."""
    optimizers = [as_given(each) for replica in models.replicas for each in replica.optimizers]
    # Only the fused optimizers take a flag on the device.
    unfused = [o for o in optimizers if not getattr(o, "_step_supports_amp_scaling", False)]
    names = ", ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in unfused))
    reasons = {
        f"on_nonfinite is {config.on_nonfinite}": config.on_nonfinite != "raise",
        "skip_loss_spikes is set": setting(config, "skip_loss_spikes"),
        "precision is fp16": config.precision == "fp16",
        "the gradients are sharded": models.is_sharded,
        f"the optimizer ({names}) is not fused": unfused and not models.is_sharded,
    }
    return [reason for reason, holds in reasons.items() if holds]


def waiting_notice(reasons: list[str]) -> str:
    return f"The host waits for the GPU in each update, because {' and '.join(reasons)}."


@dataclass
class _Unread:
    """A phase whose numbers are on their way to the host."""

    phase: Phase
    numbers: torch.Tensor
    """This worker's weighted loss, then its parts of the global loss and norm, or else the sums."""
    copied: Any
    is_summed: bool
    is_recorded: bool = False

    def read(self) -> list[float]:
        if self.copied:
            self.copied.synchronize()
        return self.numbers.tolist()


class DeferredGuard(Guard):
    def attach(self, undo: contextlib.ExitStack) -> None:
        """Give the optimizers the flag that makes their step do nothing."""
        self._failed = torch.zeros((), device=self.strategy.device())
        self._unread: _Unread | None = None
        self._read_early: list[int] = []
        self._told = False
        for optimizer in (o for replica in self.models.replicas for o in replica.optimizers):
            vars(optimizer)["found_inf"] = self._failed
            undo.callback(vars(optimizer).pop, "found_inf", None)

    def count_early(self, step: MicroStep) -> None:
        step.count_in(self.metrics)

    def check(self, phase: Phase) -> Verdict:
        if phase.stepped_manually or phase.is_search:
            by_hand = "your code steps the optimizer itself"
            self._tell("L-BFGS reads each loss" if phase.is_search else by_hand)
            self.settle()
            return super().check(phase)
        self._conclude(*self.exchange(phase, *self._own_parts()))
        if not phase.weight:
            return Verdict(accepted=False)
        local, correction = phase.gradients(), phase.expected_weight / phase.weight
        zero = torch.zeros_like(self._failed, dtype=torch.float64)
        norm = (zero + squared_norm(local)).sqrt() * correction
        losses = (torch.as_tensor(s.loss).double().sum() * s.weight for s in phase.counted())
        own_loss = sum(losses, zero)
        parts = torch.stack([own_loss, norm / self.strategy.worker_mesh.data_size])
        figures = phase.metrics if isinstance(phase.metrics, LateFigures) else None
        if figures is None:
            self._failed.masked_fill_(~norm.isfinite(), 1)
        else:
            parts = self.strategy.all_reduce(parts)
            self._failed.masked_fill_(~parts.isfinite().all(), 1)
            self.models.buffers.restore_if(self._failed.bool())
            figures.promise(self._record_early)
        numbers = torch.cat([own_loss[None], parts]).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if norm.is_cuda else None
        self._unread = _Unread(phase, numbers, copied, is_summed=figures is not None)
        return Verdict(True, local, correction, norm)

    def settle(self) -> None:
        if self._unread:
            self._conclude(*self.requests.exchange(self._own_parts()))

    def _own_parts(self) -> list[float]:
        """What this worker adds to the previous phase's weighted loss and norm."""
        unread, strategy = self._unread, self.strategy
        speaks = unread and (
            strategy.is_main_worker if unread.is_summed else strategy.worker_mesh.leads
        )
        return unread.read()[1:] if unread and speaks else [0.0, 0.0]

    def _conclude(self, loss: float, norm: float) -> None:
        unread, self._unread = self._unread, None
        if unread is None:
            return
        phase = unread.phase
        if isinstance(phase.metrics, LateFigures):
            phase.metrics.withdraw()
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise self._error(self._bad_losses(unread.read()[0]) or BAD_GRADIENT, phase)
        if not unread.is_recorded:
            self._record(phase, loss, phase.weight, norm)

    def _record_early(self) -> None:
        """The user's code reads the figures, perhaps on this worker alone, so this cannot raise."""
        assert self._unread
        phase, (_, loss, norm) = self._unread.phase, self._unread.read()
        self._unread.is_recorded = True
        self._record(phase, loss, phase.weight, norm)
        self._read_early = [*self._read_early[1 - _READS_IN_A_ROW :], phase.number]
        if self._read_early == list(range(phase.number + 1 - _READS_IN_A_ROW, phase.number + 1)):
            self._tell("your code reads each update's figures")

    def _tell(self, reason: str) -> None:
        if not self._told:
            self._told = True
            self.strategy.runtime.tell(waiting_notice([reason]))
