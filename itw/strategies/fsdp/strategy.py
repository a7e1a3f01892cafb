"""PyTorch's FSDP2: parameters, gradients and optimizer state are sharded block by block."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field
from torch import nn
from torch.optim import Optimizer

from itw.config.settings import Lower, Names, Size
from itw.errors import ConfigurationError, unknown_name
from itw.strategies import checks
from itw.strategies.base import StrategyOptions, TorchDistributedStrategy
from itw.strategies.core import ShardSize
from itw.strategies.fsdp import tensor_plan
from itw.strategies.fsdp.replica import FSDPReplica
from itw.strategies.replica import Replica


def _style(name: str) -> str:
    if name not in tensor_plan.STYLES:
        raise unknown_name("tensor_plan style", name, list(tensor_plan.STYLES)[:3])
    return name


_Pattern = Annotated[str, Field(coerce_numbers_to_str=True)]  # A Sequential's layers are numbers.


class FSDPOptions(StrategyOptions):
    """The options of `FSDPStrategy`."""

    blocks: Names | None = None
    """Names or classes of the modules that are gathered one at a time."""
    reshard_after_forward: bool = True
    offload_parameters: bool = False
    shard_size: ShardSize = None
    tensor_parallel: Size = 1
    tensor_plan: dict[_Pattern, Annotated[str, Lower, AfterValidator(_style)]] | None = None
    workers_per_sample: Size = 1


class FSDPStrategy(TorchDistributedStrategy):
    """Trains with PyTorch's FSDP2. Its name is `fsdp`.

    Parameters, gradients and optimizer state are sharded over the workers. To read or change the
    weights during a run, use `whole_weights`.

    Args:
        backend: `"nccl"` or `"gloo"`. It follows the device, so it is only checked.
        **options: Those of `TorchDistributedStrategy`, and these. `blocks` gives the names or
            classes of the modules that are gathered one at a time; by default they are the large
            members of the model's outermost lists. `reshard_after_forward` (True) frees a block's
            weights between its forward and backward passes. `offload_parameters` (False) keeps the
            shards, their gradients and the optimizer state in the CPU's memory.
            `shard_size` shards within groups of so many workers, or within each `"node"`, and
            replicates across them. `tensor_parallel` (1) splits over so many workers the layers
            that `tensor_plan` maps to `"colwise"` or `"rowwise"`, by default those in a Hugging
            Face model's own plan. `workers_per_sample` (1) workers each compute a part of every
            sample, through `itw.sample`.

    Raises:
        ConfigurationError: An option is unknown or has a wrong value.
    """

    name = "fsdp"
    Options = FSDPOptions
    shards_parameters = True
    keeps_memory_format = False
    _mesh_options = ("tensor_parallel", "workers_per_sample", "shard_size")

    def start_engine(self) -> None:
        """Start the process group."""
        self.job.start_group(self.device())

    def _check_models(self) -> None:
        replicas = [each for each in self.runtime.replicas if isinstance(each, FSDPReplica)]
        matched = {pattern for each in replicas for pattern in each.plan.matched}
        wanted = [pattern for each in replicas for pattern in each.options.tensor_plan or ()]
        valid = dict.fromkeys(p for r in replicas for p in tensor_plan.linear_patterns(r.module))
        choices = f"Choose from: {', '.join(valid)}." if valid else "It has no linear layer."
        for pattern in (each for each in wanted if each not in matched):
            raise ConfigurationError(f"tensor_plan's {pattern!r} matches no module. {choices}")
        has_plan = any(r.plan.splits or r.options.tensor_plan is not None for r in replicas)
        if replicas and self.options.tensor_parallel > 1 and not has_plan:
            raise ConfigurationError(
                "tensor_parallel needs a tensor_plan, since the model has none of its own. It maps "
                f"the names of layers to colwise or rowwise. {choices}"
            )

    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        """Check that FSDP can train this model exactly, and make its replica.

        Args:
            module: The user's model.
            optimizers: The optimizers that train it, if any.
            options: The strategy's options for this model.

        Returns:
            The replica, not yet started.

        Raises:
            UnsupportedError: FSDP cannot shard the model, or the optimizer is L-BFGS.
        """
        checks.refuse_line_search(optimizers, "FSDP")
        return FSDPReplica(self, module, optimizers, options)
