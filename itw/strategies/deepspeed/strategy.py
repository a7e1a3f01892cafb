"""Start DeepSpeed, and choose the replica for its ZeRO stage."""

import logging
import os
import sys
import sysconfig
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from itw.cluster.job import environment
from itw.errors import StrategyError, UnsupportedError
from itw.messages import warn
from itw.strategies import checks
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.deepspeed import _compat
from itw.strategies.deepspeed.config import DeepSpeedOptions, EngineConfig, JsonOutline
from itw.strategies.deepspeed.other_types import OTHER_TYPES
from itw.strategies.deepspeed.stage0 import Stage0, Untrained
from itw.strategies.deepspeed.stage3 import ShardedWeights, Stage3
from itw.strategies.deepspeed.stages1and2 import Stages1And2
from itw.strategies.engine_config import check_own_loop
from itw.strategies.replica import Replica


class DeepSpeedStrategy(TorchDistributedStrategy):
    """Trains with DeepSpeed. Its name is `deepspeed`.

    ZeRO stage 0 shards nothing, stage 1 shards the optimizer state, stage 2 the gradients too, and
    stage 3 the parameters too.

    Args:
        backend: `"nccl"` or `"gloo"`. It follows the device, so it is only checked.
        **options: Those of `TorchDistributedStrategy`, and `zero_stage` (2), `offload_optimizer`
            (from stage 1), `offload_parameters` (at stage 3) and `config`, your DeepSpeed JSON as a
            path or a mapping. Its batch sizes, clipping, precision, optimizer and scheduler become
            a trainer's settings. At stage 3, `shard_size` keeps a second copy of the weights in
            each group of so many workers, or each `"node"`, from which the backward pass gathers.

    Raises:
        ConfigurationError: An option is unknown or has a wrong value.
        MissingDependencyError: DeepSpeed is not installed.
        UnsupportedError: The JSON has a section that itw cannot honour, such as `pipeline`.
    """

    name = "deepspeed"
    Options = DeepSpeedOptions

    def __init__(self, backend: str | None = None, **options: Any) -> None:
        checks.require_engine("deepspeed", "pip install 'deepspeed>=0.20.3,<0.21' ninja")
        super().__init__(backend, **options)
        self._config = JsonOutline(self.options)
        self.runtime.engine_config = self._config.source, self._config.imposed
        self.shards_parameters = self._config.stage == 3
        self.needs_optimizer = self._config.stage > 0
        self.keeps_memory_format = self._config.stage == 0
        if self.shards_parameters:
            self.refusals = {
                "compile": "ZeRO 3 swaps parameters under the compiled code. Use fsdp, or "
                "zero_stage 2."
            }

    def start_engine(self) -> None:
        """Start the process group, and load DeepSpeed for this device."""
        job, device = self.job, self.device()
        job.start_group(device)
        index = device.index or 0
        variables = {
            "LOCAL_RANK": index,
            "OMPI_COMM_WORLD_LOCAL_RANK": None,
            "DS_ACCELERATOR": device.type,
            # Importing DeepSpeed would set this for good.
            "PYTORCH_NVML_BASED_CUDA_CHECK": os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK", 1),
            # DeepSpeed looks for ninja on PATH, which lacks an environment that is not activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")]),
        }
        self.resources.enter_context(environment(variables))
        first_use = "deepspeed" not in sys.modules
        # DeepSpeed calls these on every step, and it is nothing that a user can act on.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
        import deepspeed

        if first_use and "DEEPSPEED_LOG_LEVEL" not in os.environ:
            logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        if deepspeed.get_accelerator().device_name() != device.type:
            raise UnsupportedError(
                f"DeepSpeed was loaded for {deepspeed.get_accelerator().device_name()}, and cannot "
                f"train on {device.type} in the same process. Set DS_ACCELERATOR={device.type}."
            )
        # Training never uses this operator, and compiling it takes minutes in silence.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend())
        _compat.provide_group(job.new_group)
        checks.require_worker_count("DeepSpeed", deepspeed.comm.get_world_size(), self)

    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        """Check that DeepSpeed can train this model exactly, and make its replica.

        Args:
            module: The user's model.
            optimizers: The optimizers that train it, if any.
            options: The strategy's options for this model.

        Returns:
            The replica for the ZeRO stage, not yet started.

        Raises:
            UnsupportedError: The model trains 16-bit weights; ZeRO has no optimizer, or L-BFGS; or
                the config has settings that cannot apply here.
            StrategyError: `options` ask for another ZeRO stage than the strategy has.
        """
        config = EngineConfig(options)
        if config.stage != self._config.stage:
            raise StrategyError("Set the ZeRO stage on the strategy, not in distributed().")
        if "precision" in config.imposed and not self.runtime.in_trainer:
            raise UnsupportedError(
                f"{config.source} enables {config.imposed['precision']}, which only a trainer "
                "applies. Use TorchTrainer, or remove it and use torch.autocast in your loop."
            )
        added = config.imposed.keys() - {*self._config.imposed, "batch_size"}
        if added and self.runtime.in_trainer:
            raise UnsupportedError(
                f"A trainer cannot take {', '.join(sorted(added))} from distributed(). "
                "Give that DeepSpeed config to the strategy instead."
            )
        if not self.runtime.in_trainer:  # The config may be this model's own.
            check_own_loop(config.source, config.imposed, optimizers)
        if config.unknown and self.is_main_worker:
            names = ", ".join(map(str, config.unknown))
            warn(f"{config.source} has keys that DeepSpeed does not know: {names}.")
        if config.inert:
            self.runtime.tell(f"{config.source}: {', '.join(config.inert)} will have no effect.")
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        for name, parameter in trained.items():
            if parameter.dtype not in (torch.float32, *OTHER_TYPES):
                raise UnsupportedError(
                    f"{name} is {parameter.dtype}, and DeepSpeed needs float32 weights here. Call "
                    "model.float() and set precision, or use the fsdp strategy."
                )
            clips = config.imposed.get("grad_clip_norm") and not self.runtime.in_trainer
            if clips and parameter.dtype in OTHER_TYPES:
                raise UnsupportedError(
                    f"{name} is {parameter.dtype}, which DeepSpeed's gradient_clipping does not "
                    f"cover. Remove that from {config.source}, and call strategy.clip_grad_norm_."
                )
        if config.stage == 3 and not trained:
            return ShardedWeights(config, self, module, optimizers, options)
        if config.stage and not optimizers:
            raise UnsupportedError(
                f"ZeRO {config.stage} shards the optimizer, so it must see it: call "
                "strategy.distributed(model, optimizer), or use zero_stage 0."
            )
        if config.stage:
            checks.refuse_line_search(optimizers, f"ZeRO {config.stage}")
        if config.stage and not trained:
            return Untrained(self, module, optimizers, options)
        kind = (Stage0, Stages1And2, Stages1And2, Stage3)[config.stage]
        return kind(config, self, module, optimizers, options)
