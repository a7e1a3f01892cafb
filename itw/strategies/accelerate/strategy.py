"""Start Accelerate, or the strategy that its config selects."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from itw.cluster.job import environment
from itw.errors import UnsupportedError
from itw.strategies import checks
from itw.strategies.accelerate.config import ENGINES, AccelerateConfig
from itw.strategies.accelerate.selected import SELECTED, before_replicating, follow
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.ddp import DDPOptions, DDPReplica
from itw.strategies.modules import Holder
from itw.strategies.replica import Replica


class AccelerateOptions(DDPOptions):
    """The options of `AccelerateStrategy`."""

    config_file: Path | None = None
    """What `accelerate config` wrote. Not needed under `accelerate launch`, which passes it on."""


class AccelerateStrategy(TorchDistributedStrategy):
    """Trains with Hugging Face Accelerate. Its name is `accelerate`.

    The precision, accumulation, compilation and `use_cpu` of your Accelerate config become the
    trainer's settings. If the config selects DeepSpeed or FSDP, what you get is a
    `DeepSpeedStrategy` or an `FSDPStrategy` with the config's options, and further options are
    that strategy's.

    Args:
        backend: `"nccl"` or `"gloo"`. It follows the device, so it is only checked.
        **options: Those of `TorchDDPStrategy`, and `config_file`, the path of what
            `accelerate config` wrote. It is not needed under `accelerate launch`.

    Raises:
        ConfigurationError: An option is unknown or has a wrong value.
        MissingDependencyError: Accelerate is not installed.
        UnsupportedError: The Accelerate config asks for fp8, Megatron-LM, a TPU, or tensor, context
            or sequence parallelism.
    """

    name = "accelerate"
    Options = AccelerateOptions
    _mesh_options = ("workers_per_sample",)
    accelerator: Any = None

    def __new__(cls, backend: str | None = None, **options: Any) -> Any:
        config = _config(options)
        if cls is AccelerateStrategy and config.engine in SELECTED:
            given = options | ({"backend": backend} if backend else {})
            return SELECTED[config.engine](config, given)
        return super().__new__(cls)

    def __init__(self, backend: str | None = None, **options: Any) -> None:
        checks.require_engine("accelerate", "pip install accelerate")
        super().__init__(backend, **options)
        self._config = config = _config(options)
        if config.engine != "accelerate":
            raise UnsupportedError(
                f"{config.source} selects {config.engine}, which a subclass of AccelerateStrategy "
                "cannot run. Use AccelerateStrategy itself, or subclass that engine's strategy."
            )
        follow(self, config)

    def start_engine(self) -> None:
        """Start the process group, and make an `Accelerator` on it."""
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState, GradientState, PartialState

        job, device = self.job, self.device()
        job.start_group(device)
        if not PartialState._shared_state:
            self.resources.callback(GradientState._reset_state)
            self.resources.callback(AcceleratorState._reset_state, True)
        variables = {
            "RANK": job.rank,
            "WORLD_SIZE": job.world_size,
            "LOCAL_RANK": job.local_rank if device.index is None else device.index,
            "LOCAL_WORLD_SIZE": job.local_world_size,
            "MASTER_ADDR": job.members[0].address,
            "MASTER_PORT": os.environ.get("MASTER_PORT"),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or torch.get_num_threads(),
            # The trainer applies these the same way on every engine.
            "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": None,
            "ACCELERATE_DYNAMO_BACKEND": None,
            # Or Accelerate would follow the launcher's config, and not the one that was read.
            **{f"ACCELERATE_USE_{name}": None for name in (*ENGINES, "PARALLELISM_CONFIG")},
        }
        self.resources.enter_context(environment(variables))
        self.accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no")
        checks.require_worker_count("Accelerate", self.accelerator.num_processes, self)

    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        """Make a replica that Accelerate prepares.

        Args:
            module: The user's model.
            optimizers: The optimizers that train it, if any.
            options: The strategy's options for this model.

        Returns:
            The replica, not yet started.

        Raises:
            UnsupportedError: Outside a trainer, the Accelerate config sets what only a trainer
                applies.
        """
        before_replicating(self, self._config)
        return _AccelerateReplica(self, module, optimizers, options)

    def run_backward(self, loss: Tensor) -> None:
        """Start autograd through the `Accelerator`.

        Args:
            loss: The loss, already weighted.
        """
        self.accelerator.backward(loss)


class _AccelerateReplica(DDPReplica):
    strategy: AccelerateStrategy

    def _make_engine(self, holder: Holder) -> nn.Module:
        from accelerate import DistributedDataParallelKwargs

        accelerator = self.strategy.accelerator
        accelerator.ddp_handler = DistributedDataParallelKwargs(**self._engine_options())
        engine = accelerator.prepare_model(holder)
        self.undo.callback(accelerator._models.clear)
        return engine


def _config(options: dict[str, Any]) -> AccelerateConfig:
    named = {key: value for key, value in options.items() if key.lower() == "config_file"}
    return AccelerateConfig(AccelerateOptions(named).config_file)
