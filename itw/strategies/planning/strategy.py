"""A strategy for one process, which holds and sends what the first worker of a layout would."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from itw.data.batches import tensors_in
from itw.strategies.dispatch import local_part
from itw.strategies.fsdp import _compat
from itw.strategies.fsdp import layout as fsdp_layout
from itw.strategies.fsdp.replica import FSDPReplica, prefetch
from itw.strategies.fsdp.strategy import FSDPOptions
from itw.strategies.modules import Holder
from itw.strategies.offloaded_init import build_offloaded
from itw.strategies.planning import fakes
from itw.strategies.planning.layouts import Layout, widest_split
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
        real = get_strategy(self.asked)
        kept = ("blocks", "reshard_after_forward", "reduce_precision", "tensor_plan")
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
    """torch's own FSDP, with the units, types and split layers of an `FSDPReplica`."""

    shards_gradients = True
    _is_open = False

    def _may_halve(self) -> bool:
        return True

    def _wrap(self) -> None:
        blocks = FSDPReplica._blocks(self)  # type: ignore[arg-type]
        for original in self.originals:
            if not original.ndim:
                original.data = original.data.view(1)
        self._placed, self._holder = self._split_layers(), Holder(self.module)
        self._units: list[Any] = [*blocks, self._holder]
        for unit in self._units:
            reshard = self.options.reshard_after_forward and unit is not self._holder
            _compat.shard_unit(unit, self._placed.device_mesh, reshard, self.undo)
        _compat.initialize_root(self._holder)
        self.parameters = [self.module.get_parameter(name) for name in self.names]
        shards = dict(zip(self.originals, self.parameters, strict=True))
        halved = {shards[each]: self.runtime.half for each in self.halved}
        for unit in self._units:
            _compat.set_dtypes(unit, halved, self.reduce_dtype)
        for block, following in pairwise(reversed(blocks)):
            block.register_forward_pre_hook(partial(prefetch, following))
        # Plain tensors, whose operators are far quicker to trace.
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

    def _split_layers(self) -> fsdp_layout.Layout:
        """As the real strategy does, for the first worker of the fake process group."""
        strategy, cluster, layout = self.strategy, self.strategy.cluster, self.strategy.layout
        assert layout
        if not layout.tensor_parallel:
            if (widest := widest_split(self.module, self.options.tensor_plan, cluster)) == 1:
                raise NothingToSplit
            layout = strategy.layout = replace(layout, tensor_parallel=widest)
        group_of = cache(lambda ranks: dist.new_group(list(ranks)))
        peers: Any = SimpleNamespace(
            job=SimpleNamespace(process_group=lambda group, on_cpu=True: group_of(group.ranks)),
            worker_mesh=layout.mesh(cluster),
            device=strategy.device,
            global_world_size=lambda: cluster.workers,
            is_main_worker=False,
        )
        placed = fsdp_layout.Layout(peers, self.module, self.options.tensor_plan, self.undo)
        pieces = {
            whole: nn.Parameter(
                whole.data.tensor_split(layout.tensor_parallel, dim)[0].contiguous(),
                whole.requires_grad,
            )
            for whole, dim in placed.cuts.items()
        }
        for owner in self.module.modules():
            for name, whole in owner._parameters.items():
                owner._parameters[name] = pieces.get(whole, whole)  # type: ignore[arg-type]
        return placed

    def open(self) -> None:
        if not self._is_open:
            self._is_open = bool(self.trained)
            self._holder(lambda: None)

    def _arm(self, result: Any) -> Any:
        if self._placed.mesh.replicate.size > 1:
            self._holder.set_requires_all_reduce(self.runtime.syncs)  # type: ignore[operator]
        self._holder(lambda: tensors_in(result))
        return result

    def check_reduced(self) -> None:
        if self._is_open and self.runtime.syncs:
            self._placed.average_unsplit(zip(self.originals, self.parameters, strict=True))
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
