"""The guard for GPUs, where reading a number back would leave the device idle in every update.

The device itself withholds a step whose gradient is not finite, and all later ones. The host reads
each update's figures while the next is running, and before anything is saved.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import torch

from itw.strategies import gradients
from itw.trainers.guard import Guard, Replay, counted, gradients_of
from itw.trainers.steps import Step
from itw.trainers.updates import Phase

if TYPE_CHECKING:
    from itw.trainers.run import Run

DEVICE_TYPES = ("cuda",)


def choose_guard(run: Run) -> Guard:
    """Late judging is for runs in which nothing on the host depends on the verdict at once."""
    config, replicas = run.config, run.replicas
    optimizers = [optimizer for replica in replicas for optimizer in replica.optimizers]
    late = (
        run.device.type in DEVICE_TYPES
        and (config.on_nonfinite, config.precision != "fp16") == ("raise", True)
        and not (run.may_step_by_hand or run.hooks.anywhere("on_step_end"))
        and not any(replica.shards_gradients for replica in replicas)
        # Only the fused optimizers take a flag on the device.
        and all(getattr(optimizer, "_step_supports_amp_scaling", False) for optimizer in optimizers)
    )
    return LateGuard(run) if late else Guard(run)


class LateGuard(Guard):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._on_gpu = run.device.type == "cuda"
        self._failed = torch.zeros((), device=run.device)
        self._unread: tuple[Phase, torch.Tensor, Any] | None = None
        for optimizer in (o for replica in run.replicas for o in replica.optimizers):
            vars(optimizer)["found_inf"] = self._failed
            run.module_changes.callback(vars(optimizer).pop, "found_inf", None)

    def hold(self, step: Step) -> None:
        step.count_in(self._run.train_tally)

    def judge(self, phase: Phase, replay: Replay) -> Generator[Any, None, bool]:
        yield from ()
        earlier = self._read()
        phase.weight, sums = self._exchange(phase, *earlier)
        self._conclude(earlier[0], *sums)
        if not phase.weight:
            return False
        local, correction = gradients_of(phase.replicas), phase.expected / phase.weight
        zero = torch.zeros_like(self._failed, dtype=torch.float64)
        norm = (zero + gradients.squared_norm(local)).sqrt() * correction
        self._failed.masked_fill_(~norm.isfinite(), 1)
        if (limit := self._run.config.grad_clip_norm) and local:
            torch._foreach_mul_(local, ((limit / (norm + 1e-6)).clamp(max=1) * correction).float())
        else:
            gradients.scale(local, correction)

        losses = (
            torch.as_tensor(step.loss).double().sum() * step.weight for step in counted(phase)
        )
        figures = torch.stack([sum(losses, zero), norm]).to("cpu", non_blocking=True)
        self._unread = (
            phase,
            figures,
            torch.cuda.current_stream().record_event() if self._on_gpu else None,
        )
        return True

    def settle(self) -> None:
        if self._unread:
            earlier = self._read()
            self._conclude(earlier[0], *self._run.control.exchange(earlier))

    def _read(self) -> list[float]:
        """The previous update's weighted loss on this worker, and its part of the norm."""
        if self._unread is None:
            return [0.0, 0.0]
        _, figures, copied = self._unread
        if copied:
            copied.synchronize()
        loss, norm = figures.tolist()
        return [loss, norm / self._run.strategy.global_world_size()]

    def _conclude(self, own_loss: float, loss: float, norm: float) -> None:
        if self._unread is None:
            return
        phase, self._unread = self._unread[0], None
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise self._error(self._bad_losses(own_loss) or "The gradient is not finite", phase)
        self._record(phase, loss, norm)
