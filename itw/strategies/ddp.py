"""PyTorch's DistributedDataParallel."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from itw.data.batches import map_tensors, tensors_in
from itw.messages import notice
from itw.settings import Positive
from itw.strategies.base import StrategyOptions, TorchDistributedStrategy
from itw.strategies.modules import Holder
from itw.strategies.replica import Replica, unused_parameters_error


class DDPOptions(StrategyOptions):
    bucket_cap_mb: Positive = 25
    gradient_as_bucket_view: bool = True


class TorchDDPStrategy(TorchDistributedStrategy):
    name = "ddp"
    Options = DDPOptions

    def start_engine(self) -> None:
        if self.is_distributed:
            self.job.start_group(self.device())
        elif not self.job.launch.notice:
            notice("One worker was started, so ddp runs undistributed.")

    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        kind = DDPReplica if self.is_distributed else Replica
        return kind(self, module, optimizers, options)


class DDPReplica(Replica):
    engine: Any = None

    def _wrap(self) -> None:
        super()._wrap()
        if self.trained:
            self.engine = self._make_engine(Holder(self.module))
            self.undo.callback(self._stop_engine)

    def _make_engine(self, holder: Holder) -> nn.Module:
        # DDP's buffer broadcast breaks a network that runs twice before one backward pass.
        return DistributedDataParallel(
            holder, init_sync=False, forward_sync_buffers=False, **self._engine_options()
        )

    def _engine_options(self) -> dict[str, Any]:
        names = ("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view")
        return {name: getattr(self.options, name) for name in names}

    def _arm(self, result: Any) -> Any:
        if self.engine is None:
            return result
        self.check_reduced()
        self.engine.require_backward_grad_sync = self.strategy.syncs
        passed = iter(self.engine(lambda: tensors_in(result)))
        return map_tensors(result, lambda _: next(passed))

    def check_reduced(self) -> None:
        # DDP itself would say so only at the next forward pass, while the other workers hang.
        try:
            if self.engine is not None:
                self.engine._check_reducer_finalized()
        except RuntimeError:
            names = [self.names[at] for at in self.trained if self.parameters[at].grad is None]
            rank = self.strategy.global_rank()
            raise unused_parameters_error(names or ["some parameters"], rank) from None

    def _stop_engine(self) -> None:
        self.engine._remove_autograd_hooks()
        self.engine = None
