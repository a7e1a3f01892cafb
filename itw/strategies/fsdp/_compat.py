"""The private and version-dependent parts of FSDP2 that itw uses, each with its reason.

tests/test_compat.py fails when one of them moves.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from itw.strategies.complex_weights import as_real, own_part_of_mean
from itw.strategies.derivatives import DerivativePasses

Hooks = dict[int, Callable[[Tensor], Any]]


def shard_unit(
    unit: Any, mesh: Any, reshard: bool, undo: contextlib.ExitStack, *, offload: bool = False
) -> None:
    """Call `fully_shard`, so that it reduces gradients alike on every release."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    policy = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu") if offload else OffloadPolicy()
    fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, offload_policy=policy)
    # FSDP has no way back, and refuses to shard a module that is still in this table.
    undo.callback(_module_state_mapping.pop, unit, None)
    if (group := _group_of(unit)) is not None:
        undo.callback(_forget_shards, group)
        _reduce_by_type(group, mesh)
    if torch.__version__ < "2.11":
        # FSDP asks for an average, for which gloo in 2.8 silently returns the sum, and torch warns
        # that NCCL's may be wrong on one worker. This makes FSDP ask for the sum and divide it.
        unit.set_force_sum_reduction_for_comms(True)


def _group_of(unit: Any) -> Any:
    """What gathers and reduces the unit's parameters, or None if it has none."""
    return unit._get_fsdp_state()._fsdp_param_group


def _forget_shards(group: Any) -> None:
    """FSDP would hold on to them until it is garbage collected."""
    for parameter in group.fsdp_params:
        parameter._sharded_param_data = None


def _reduce_by_type(group: Any, mesh: Any) -> None:
    """FSDP refuses trained parameters of several types, and gradients of several in one reduction.

    It also leaves out parameters that the loss did not reach, so that workers which use different
    ones would send gradients that do not line up.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy

    reduce, members = group.post_backward, group.fsdp_params
    trained = (each.sharded_param.dtype for each in members if each.sharded_param.requires_grad)
    types = list(dict.fromkeys(trained)) or [None]
    by_type: dict[Any, list[Any]] = {dtype: [] for dtype in types}
    for each in members:
        each.init_dtype_attrs(MixedPrecisionPolicy())
        by_type.get(each.sharded_param.dtype, by_type[types[0]]).append(each)
    # This check would also undo `set_dtypes`, at each `unshard()`.
    group._init_mp_dtypes, group._reduce_dtype = lambda: None, None
    group.reshard_after_backward = len(types) == 1  # It can only reshard all of them at once.
    held = group.unreplicated_gradients = {}  # Hybrid sharding keeps them for only one type.

    def post_backward(*unused: Any) -> None:
        try:
            for group._orig_dtype, group.fsdp_params in by_type.items():
                if group._orig_dtype and group._orig_dtype.is_complex:
                    _reduce_complex(group, mesh)
                    continue
                # torch 2.16 goes through the parameters by this list.
                group._reduce_scatter_param_indices = range(len(group.fsdp_params))
                for each in group.fsdp_params:
                    gathered = getattr(each, "_unsharded_param", None)
                    if gathered is not None:
                        _line_up(gathered, group._reduce_dtype or group._orig_dtype)
                vars(group).update(held.get(group._orig_dtype, _no_partial_sum()))
                reduce()
                held[group._orig_dtype] = {name: vars(group)[name] for name in _no_partial_sum()}
                vars(group).update(_no_partial_sum())
        finally:
            group.fsdp_params = members
        group.reshard()

    group.post_backward = post_backward


def _no_partial_sum() -> dict[str, Any]:
    """Where a group sums micro-batches until the all-reduce. torch 2.16 has added the layout."""
    return {"_partial_reduce_output": None, "_partial_reduce_output_layout": {}}


def drop_unreplicated(unit: Any) -> None:
    """Forget the gradients that hybrid sharding has summed inside this worker's group only."""
    if (group := _group_of(unit)) is not None:
        group.unreplicated_gradients.clear()


def _reduce_complex(group: Any, mesh: Any) -> None:
    """FSDP hands its buffer to the backend as it is, and NCCL has no complex type."""
    group._training_state = type(group._training_state).POST_BACKWARD
    for each in group.fsdp_params:
        gathered, shard = getattr(each, "_unsharded_param", None), each.sharded_param
        if gathered is None or not gathered.requires_grad:
            continue
        _line_up(gathered, shard.dtype)
        *copies, shards = mesh.get_all_groups()
        rows = -(-len(gathered) // shards.size())
        part = own_part_of_mean(gathered.grad, rows * gathered.shape[1:].numel(), shards)
        for across in copies:
            torch.distributed.all_reduce(as_real(part.div_(across.size())), group=across)
        gathered.grad = None
        if shard.grad is None:
            shard.grad = torch.zeros_like(shard)
        own = local_elements(shard.grad)
        own.add_(part[: len(own)].to(own.device))
        for hook in gradient_hooks(shard)[1].values():
            hook(shard)


def _line_up(gathered: Tensor, dtype: torch.dtype) -> None:
    if gathered.requires_grad and gathered.grad is None:
        gathered.grad = torch.zeros_like(gathered, dtype=getattr(gathered, "grad_dtype", None))
    if gathered.grad is not None and gathered.grad.dtype != dtype:
        gathered.grad.data = gathered.grad.data.to(dtype)


def set_dtypes(unit: Any, gathered: Mapping[Tensor, Any], reduced: torch.dtype | None) -> None:
    """What `MixedPrecisionPolicy` does, but only for the shards that are keys of `gathered`."""
    if (group := _group_of(unit)) is not None:
        group._reduce_dtype = reduced
        for parameter in group.fsdp_params:
            parameter.param_dtype = gathered.get(parameter.sharded_param)
        # torch 2.16 would otherwise add a weight's several uses in fp32, unlike autocast.
        group._fsdp_params_deferring_grad_upcast = [p for p in group.fsdp_params if p.param_dtype]


def start_gather(unit: Any) -> None:
    """`unshard(async_op=True)`, without the checks of every parameter that it repeats each time."""
    if (group := _group_of(unit)) is not None:
        group.unshard(True)


def drop_gathered(unit: Any) -> None:
    """`reshard()`, which alone would leave a gather that no pass has used, for a later one."""
    if (group := _group_of(unit)) is not None:
        group.wait_for_unshard()
        group.reshard()


def before_collectives(unit: Any, gather: Callable[[], None], reduce: Callable[[], None]) -> None:
    """Call these just before the unit gathers its weights or reduces its gradients.

    A module's hooks would miss prefetching, and the reductions at the end of a backward pass.
    """
    if (group := _group_of(unit)) is None:
        return
    unshard, post_backward = group.unshard, group.post_backward

    def announced_unshard(*args: Any, **kwargs: Any) -> None:
        if not group.is_unsharded and group._all_gather_result is None:
            gather()
        unshard(*args, **kwargs)

    def announced_post_backward(*args: Any) -> None:
        if any(parameter.sharded_param.requires_grad for parameter in group.fsdp_params):
            reduce()
        post_backward(*args)

    group.unshard, group.post_backward = announced_unshard, announced_post_backward


def allow_derivatives(unit: Any, passes: DerivativePasses) -> None:
    """Keep FSDP from reducing after `autograd.grad`, and from freeing what its graph will use."""
    if (group := _group_of(unit)) is None:
        return
    pre_backward, post_backward, reshard = group.pre_backward, group.post_backward, group.reshard
    states = type(group._training_state)

    def noted_pre_backward(*args: Any) -> None:
        passes.note()
        pre_backward(*args)

    def has_gradients() -> bool:  # From `backward(inputs=...)`, which looks like `autograd.grad`.
        gathered = (getattr(each, "_unsharded_param", None) for each in group.fsdp_params)
        return any(each is not None and each.grad is not None for each in gathered)

    def post_backward_if_trained(*args: Any) -> None:
        if not passes.is_running() or has_gradients():
            post_backward(*args)
        elif group._training_state is states.PRE_BACKWARD:  # Others are whole for another reason.
            group._training_state = states.POST_BACKWARD
            group.reshard()

    group.pre_backward, group.post_backward = noted_pre_backward, post_backward_if_trained
    group.reshard = lambda: None if passes.holds_weights else reshard()


def late_gradient_hook(unit: Any) -> Callable[[Tensor], None]:
    """A hook for the unit's gathered parameters, so that FSDP reduces a gradient that comes late.

    Once FSDP has reduced a unit, it would leave any further gradient for the next backward pass.
    Re-entrant activation checkpointing makes one for each further call of the unit.
    """
    group = _group_of(unit)
    states = type(group._training_state)

    def reopen(parameter: Tensor) -> None:
        if group._training_state is states.POST_BACKWARD:
            group._training_state = states.PRE_BACKWARD

    return reopen


def initialize_root(root: Any) -> None:
    """Do the set-up of the first forward pass now, so that the hooks it adds can be recorded."""
    root._get_fsdp_state()._lazy_init()


def local_elements(dtensor: Any) -> Tensor:
    """A flat view of this worker's shard. `to_local` would add an autograd function each time."""
    return dtensor._local_tensor.detach().view(-1)


def own_parts(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The values with each DTensor's own part in its place, and how each is laid out, or None."""
    specs = [getattr(each, "_spec", None) for each in values]
    parts = [each._local_tensor if spec else each for each, spec in zip(values, specs, strict=True)]
    return parts, [spec and (spec.mesh, spec.placements) for spec in specs]


def laid_out_like(part: Tensor, like: Any) -> Tensor:
    """Undo `own_parts`. The public `from_local` would move an offloaded part to the GPU."""
    if (spec := getattr(like, "_spec", None)) is None:
        return part
    if part.dtype != like.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=part.dtype))
    return type(like)(part, spec, requires_grad=False)


def replace_local(dtensor: Any, elements: Tensor) -> None:
    """Let other memory stand for this worker's shard."""
    dtensor._local_tensor = elements.view_as(dtensor._local_tensor).to(dtensor.device)


def storage_id(dtensor: Tensor) -> int:
    """Changes when `.data` is assigned. A DTensor has no `data_ptr` to tell that by."""
    return dtensor.untyped_storage()._cdata


def gradient_hooks(parameter: Tensor) -> tuple[Hooks, Hooks]:
    """The live tables of hooks for before and after accumulation, which torch cannot list."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def share_gradient_hooks(old: Tensor, new: Tensor) -> None:
    """Let `new` have the same tables, so that the handles of their hooks still remove them."""
    if old._backward_hooks:
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


def before_total_norm(look: Callable[[list[Tensor]], None], undo: contextlib.ExitStack) -> None:
    """Show `look` what torch's `clip_grad_norm_` is about to measure. It has no hook for that."""
    clipping: Any = torch.nn.utils.clip_grad
    measure = clipping._get_total_norm

    def looking(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if active:
            look(tensors)
        return measure(tensors, *args, **kwargs)

    def stop() -> None:
        active.clear()
        if clipping._get_total_norm is looking:  # Models may be released in any order.
            clipping._get_total_norm = measure

    active, clipping._get_total_norm = [True], looking
    undo.callback(stop)
