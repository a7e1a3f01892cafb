"""One process, no engine."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from itw.errors import LaunchError
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.replica import Replica


class NonDistributedStrategy(TorchDistributedStrategy):
    name = "none"

    def start_engine(self) -> None:
        if self.is_distributed:
            raise LaunchError(
                f"The strategy is 'none', but {self.global_world_size()} workers were started, "
                "and each would train alone. Use strategy='ddp', or start one process."
            )

    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        return Replica(self, module, optimizers, options)
