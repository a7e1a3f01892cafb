"""A strategy for one process, which holds and sends what the first worker of a layout would."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from itw.data.batches import tensors_in
from itw.strategies._compat import backward_pass_id
from itw.strategies.dispatch import local_part
from itw.strategies.fsdp import _compat
from itw.strategies.fsdp.replica import FSDPReplica
from itw.strategies.fsdp.strategy import FSDPOptions
from itw.strategies.modules import Holder
from itw.strategies.offloaded_init import build_offloaded
from itw.strategies.planning import fakes
from itw.strategies.planning.layouts import MESH_OPTIONS, Layout, split_layers, widest_split
from itw.strategies.planning.trace import Cluster
from itw.strategies.registry import as_mapping, get_strategy
from itw.strategies.replica import Replica
from itw.strategies.shards import follows_parameter, mark_shard
from itw.strategies.single import NonDistributedStrategy
from itw.strategies.stand_in import StandIn


class NothingToSplit(Exception):
    """The model has no plan for tensor parallelism, or none that fits a node."""


class PlannedStrategy(NonDistributedStrategy):
    """Takes the place of the job's `own`. Until `lay_out`, it is the strategy `none`."""

    Options = FSDPOptions
    layout: Layout | None = None

    def __init__(self, own: Any, cluster: Cluster) -> None:
        self.asked, self.cluster = as_mapping(own), cluster
        real = get_strategy({k: v for k, v in self.asked.items() if k not in MESH_OPTIONS})
        kept = ("blocks", "reshard_after_forward", "reduce_precision")
        super().__init__(
            **{key: value for key, value in real.options.given().items() if key in kept}
        )
        self.device_asked, self.engine_config = real.options.device, real.runtime.engine_config

    def device(self) -> torch.device:
        return torch.device("cpu")

    def build(self, factory: Callable[[], nn.Module]) -> nn.Module:
        return build_offloaded(factory, keep_values=False)  # It leaves a checkpoint unread.

    def lay_out(self, layout: Layout) -> None:
        """For the rest of this process."""
        self.layout, self.shards_parameters = layout, layout.name == "fsdp"
        self.keeps_memory_format = not self.shards_parameters
        fakes.pose_as_first_of(self.cluster.workers)

    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        if self.layout is None or self.cluster.workers == 1:
            return _Planned(self, module, optimizers, options)
        return (_Sharded if self.shards_parameters else _Whole)(self, module, optimizers, options)


class _Planned(Replica):
    strategy: PlannedStrategy

    def _wrap(self) -> None:
        pass

    def _step(self) -> None:
        for optimizer in self.optimizers:
            if not isinstance(optimizer, StandIn):
                optimizer.step()

    def refuse_late_changes(self) -> None:
        pass


class _Whole(_Planned):
    """DDP's reducer needs real tensors. This keeps its buckets, and moves gradients into them."""

    def _wrap(self) -> None:
        for parameter in map(self.parameters.__getitem__, self.trained):
            reduce = partial(self._reduce, torch.empty_like(parameter))
            parameter.register_post_accumulate_grad_hook(reduce)

    def _reduce(self, bucket: Tensor, parameter: Tensor) -> None:
        if self.runtime.syncs:
            parameter.grad = bucket.zero_()
            dist.all_reduce(bucket.to(self.reduce_dtype or bucket.dtype))


class _Sharded(_Planned):
    """torch's own FSDP and tensor parallelism, with the units and types of an `FSDPReplica`."""

    shards_gradients = True
    _is_open = False

    def _may_halve(self) -> bool:
        return True

    def _wrap(self) -> None:
        blocks = FSDPReplica._blocks(self)  # type: ignore[arg-type]
        for original in self.originals:
            if not original.ndim:
                original.data = original.data.view(1)
        mesh, self._holder = self._mesh_after_splitting(), Holder(self.module)
        self._units: list[Any] = [*blocks, self._holder]
        for unit in self._units:
            reshard = self.options.reshard_after_forward and unit is not self._holder
            _compat.shard_unit(unit, mesh, reshard, self.undo)
        _compat.initialize_root(self._holder)
        self.parameters = [self.module.get_parameter(name) for name in self.names]
        shards = dict(zip(self.originals, self.parameters, strict=True))
        halved = {shards[each]: self.runtime.half for each in self.halved}
        for unit in self._units:
            _compat.set_dtypes(unit, halved, self.reduce_dtype)
            _compat.before_collectives(unit, lambda: None, partial(self._cast_split, unit))
        for block, following in pairwise(reversed(blocks)):
            block.register_forward_pre_hook(partial(_prefetch, following))
        # Plain tensors, since no optimizer takes DTensors of several meshes.
        self._stepped = {
            shard: local_part(shard).detach().requires_grad_(shard.requires_grad)
            for shard in self.parameters
        }
        for original, shard in shards.items():
            for handle in (shard, self._stepped[shard]):
                mark_shard(handle, original, original.shape, 0, _elements)
        for optimizer in self.optimizers:
            _point_at(optimizer, {old: self._stepped[shard] for old, shard in shards.items()})
            optimizer.register_step_pre_hook(self._hand_gradients_over)

    def _mesh_after_splitting(self) -> Any:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel

        strategy, cluster, layout = self.strategy, self.strategy.cluster, self.strategy.layout
        assert layout
        splits = layout.tensor_parallel != 1 and not self.is_guest
        layers = split_layers(self.module, strategy.asked.get("tensor_plan")) if splits else {}
        if not layout.tensor_parallel:
            if (widest := widest_split(self.module, layers, cluster)) == 1:
                raise NothingToSplit
            layout = strategy.layout = replace(layout, tensor_parallel=widest)
        shards, width = layout.shards(cluster), layout.tensor_parallel
        sizes = cluster.workers // (shards * width), shards, width
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("copies", "shards", "split"))
        styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
        for layer, style in layers.items():
            parallel.parallelize_module(layer, mesh["split"], styles[style](), src_data_rank=None)
        return mesh["copies", "shards"] if sizes[0] > 1 else mesh["shards"]

    def _cast_split(self, unit: nn.Module) -> None:
        """FSDP reduces one type at a time, and looks at a split gradient's local part for it."""
        for gathered in unit.parameters() if self.runtime.half or self.reduce_dtype else ():
            gradient: Any = None if gathered in self._stepped else gathered.grad
            if gradient is not None and (part := local_part(gradient)) is not gradient:
                gradient._local_tensor = part.to(self.reduce_dtype or torch.float32)

    def open(self) -> None:
        if not self._is_open:
            self._is_open = bool(self.trained)
            self._holder(lambda: None)

    def _arm(self, result: Any) -> Any:
        self._holder(lambda: tensors_in(result))
        return result

    def check_reduced(self) -> None:
        self._is_open = False

    def _hand_gradients_over(self, *_: Any) -> None:
        for shard, stepped in self._stepped.items():
            stepped.grad = None if shard.grad is None else local_part(shard.grad)

    def discard(self) -> None:
        super().discard()
        self._hand_gradients_over()

    def settle(self) -> None:
        self._is_open = False
        for unit in self._units:
            _compat.drop_gathered(unit)


def _elements(tensor: Tensor) -> Tensor:
    return local_part(tensor).detach().view(-1)


def _point_at(optimizer: Optimizer, parts: dict[Tensor, Tensor]) -> None:
    """Some optimizers, such as Adagrad, have their state from the start."""
    for group in optimizer.param_groups:
        for at, whole in enumerate(group["params"]):
            part = group["params"][at] = parts[whole]
            for key, value in optimizer.state.pop(whole, {}).items():
                is_cut = follows_parameter(key, value, whole.shape)
                optimizer.state[part][key] = torch.zeros_like(part) if is_cut else value


def _prefetch(block: nn.Module, *_: Any) -> None:
    if backward_pass_id() == -1:
        _compat.start_gather(block)
