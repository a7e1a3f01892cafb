"""The private parts of DeepSpeed that itw calls, each with its reason.

They are why DeepSpeed is pinned to one minor release. The replicas also read ZeRO's flat buffers,
which are public but undocumented. tests/test_compat.py fails when a name here moves.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from itw.strategies._compat import is_transformed, outside_transforms


def provide_group(new_group: Callable[[], Any]) -> None:
    """Make DeepSpeed's copy of the default group, which it would give torch's default timeout."""
    from deepspeed.utils import groups

    groups._WORLD_GROUP = groups._WORLD_GROUP or new_group()


def take_over_backward(engine: Any) -> None:
    """Stop the engine's hooks from beginning and ending backward passes, which itw does."""
    engine._running_engine_backward = True


def begin_backward(engine: Any) -> None:
    """The first half of `engine.backward`, which cannot serve several models in one pass."""
    engine._backward_prologue()


def end_backward(engine: Any) -> None:
    """The second half of `engine.backward`: it reduces what is left in the buckets."""
    engine._backward_epilogue()


def begin_forward(engine: Any, args: Any) -> None:
    """What the engine's forward pre-hook does, for a module that does not have that hook."""
    engine._forward_prologue(args, {})


def end_forward(engine: Any) -> None:
    """What the engine's forward hook does, likewise."""
    engine._forward_epilogue()


def gather_weights(zero: Any) -> None:
    """Send each worker's part of the weights to all, as ZeRO 1-2 do at the end of a step."""
    from deepspeed.runtime.utils import all_gather_into_tensor_dp_groups

    parts, groups = zero.parallel_partitioned_bit16_groups, zero.real_dp_process_group
    all_gather_into_tensor_dp_groups(zero.bit16_groups_flat, parts, groups)


def sum_gradients_in_fp32(zero: Any, travelling: torch.dtype) -> None:
    """Set ZeRO 1-2 up as `grad_accum_dtype: fp32` does, for groups of two types.

    They go by the first group's type, and would round sums of gradients to it.
    """
    zero.dtype = torch.float
    zero.use_grad_accum_attribute = not zero.partition_gradients
    # That buffer of sums would stay on the device.
    zero._use_compact_grad_partition_buffer = lambda group: not zero.cpu_offload
    if zero.cpu_offload:
        masters = zero.single_partition_of_fp32_groups
        zero.accumulated_grads_in_cpu = [each.new_empty(each.shape) for each in masters]
        zero.temp_grad_buffer_for_gpu_offload = zero.temp_grad_buffer_for_gpu_offload.float()
        travelling = torch.float
    zero._gradient_reduction_buffer_dtype = lambda: travelling
    widen_oversized_gradients(zero, travelling)


def widen_oversized_gradients(zero: Any, dtype: torch.dtype) -> None:
    """A gradient takes the type of its bucket, but one that fits in none would stay in 16 bits."""

    def widen(parameter: Any, *_: Any) -> None:
        if parameter.grad is not None and parameter.grad.numel() > zero.reduce_bucket_size:
            parameter.grad.data = parameter.grad.data.to(dtype)

    before_call(zero, "reduce_independent_p_g_buckets_and_remove_grads", widen)


class LateGradients(dict[int, Tensor]):
    """Takes the place of ZeRO 3's shards of the gradients, by parameter id, and makes them on use.

    ZeRO 3 holds them all the time, and copies them into a flat buffer for the step. These grow as
    the backward pass frees the gathered weights, and the step reads them where they are.
    """

    def __init__(self, zero: Any) -> None:
        self._zero = zero
        self._sizes = {p.ds_id: p.partition_numel() for group in zero.fp16_groups for p in group}
        zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition = self
        zero.grad_partitions_flat_buffer, zero.grad_partitions_flat_buffers = None, {}
        zero._prepare_fp32_grad_for_sub_group = zero.unscale_and_clip_grads = lambda *_: None

    def __missing__(self, key: int) -> Tensor:
        zeros = torch.zeros(self._sizes[key], dtype=torch.float, device=self._zero.device)
        return self.setdefault(key, zeros)

    def clear(self) -> None:
        super().clear()
        self._zero.averaged_gradients = {}


def skip_gradient_norm(zero: Any) -> None:
    """ZeRO 3 has no `compute_grad_norm: false`, and would take the norm in float64 at each step."""
    zero._get_norm_groups = lambda: [torch.zeros(())]


def round_linear_as_torch_does() -> None:
    """ZeRO 3 replaces `F.linear` with one that lets go of the weight, but rounds twice."""
    from deepspeed.runtime.zero import linear

    class Linear(linear.LinearFunctionForZeroStage3):
        @staticmethod
        def forward(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            # Detached, since a function's output cannot be changed in place if it is a view.
            return torch._C._nn.linear(input, weight, bias).detach()

    def apply(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # ZeRO's would leave the conjugates out of a gradient, and has no forward mode.
        if weight.is_complex() or is_transformed():
            return torch._C._nn.linear(input, weight, bias)
        return Linear.apply(input, weight, bias)

    if torch.nn.functional.linear is linear.zero3_linear_wrap:
        torch.nn.functional.linear = apply


def take_over_leaf_gradients(zero: Any) -> list[Any]:
    """Remove the hook that reduces a leaf module's gradients, and return their parameters.

    It fires before they exist if the module's inputs need no gradient, and once for each call.
    """
    for hook in zero._leaf_module_hooks:
        hook.remove()
    return [each for parameters in zero.leaf_parameters.values() for each in parameters]


def gather_script_at_once(script: torch.nn.Module) -> None:
    """TorchScript runs no hooks inside a module, so make that module one of ZeRO 3's leaves."""
    from deepspeed.utils import set_z3_leaf_module

    set_z3_leaf_module(script, True)
    # It cannot take the hook that `take_over_leaf_gradients` would remove anyway.
    vars(script)["register_full_backward_hook"] = lambda hook: RemovableHandle(OrderedDict())


def empty_buckets(zero: Any) -> None:
    """Reduce what waits in ZeRO 3's buckets, which cannot hold one parameter twice."""
    for dtype in zero.ipg_buckets:
        zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)


def before_call(owner: Any, method: str, callback: Callable[..., None]) -> None:
    """DeepSpeed has no hooks for its collectives, so the methods that lead to them are wrapped."""
    call = getattr(owner, method)

    def announced(*args: Any, **kwargs: Any) -> Any:
        callback(*args)
        return call(*args, **kwargs)

    setattr(owner, method, announced)


def around_all_reduce(engine: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Stage 0 has no way to leave a trained parameter out of its all-reduce."""
    reduce = engine.buffered_allreduce_fallback

    def reduce_inside(*args: Any, **kwargs: Any) -> None:
        with context():
            reduce(*args, **kwargs)

    engine.buffered_allreduce_fallback = reduce_inside


def gather_when_read(root: Any, is_allowed: Callable[[], bool]) -> None:
    """Gather a weight that code outside the model's `forward` reads, and keep it until the step.

    ZeRO 3 looks for such reads only inside `forward`, and so not in a method such as `encode`.
    """
    from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict

    in_flight = root.ds_inflight_param_registry

    class Parameters(ZeROOrderedDict):
        def __getitem__(self, name: str) -> Any:
            weight = super().__getitem__(name)
            if self._in_forward or getattr(weight, "ds_active_sub_modules", True):
                return weight
            if is_allowed():
                if weight in in_flight:
                    in_flight.pop(weight).wait()
                elif weight.ds_status.name == "NOT_AVAILABLE":
                    weight.all_gather()
                weight.ds_active_sub_modules.add(-1)  # As if a module were still using it.
            return weight

    for owner in root.modules():
        if type(owner._parameters) is ZeROOrderedDict and owner._parameters:
            owner._parameters.__class__ = Parameters


def allow_transforms(root: Any, gatherer: Any, hold_weights: Callable[[], None]) -> None:
    """`torch.func` cannot pass the functions by which ZeRO 3 gathers for the backward pass.

    They are left out there, so the weights must stay.
    """
    gather = gatherer.pre_sub_module_forward_function

    def gather_for_forward(module: Any) -> None:
        if not is_transformed():
            return gather(module)
        hold_weights()
        with outside_transforms():
            return gather(module)

    def unless_transformed(apply: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        return tensor if is_transformed() else apply(tensor)

    gatherer.pre_sub_module_forward_function = gather_for_forward
    for owner in root.modules():
        for name in vars(owner).keys() & {"pre_bwd_fn", "post_bwd_fn"}:
            apply = partial(unless_transformed, vars(owner)[name].apply)
            vars(owner)[name] = SimpleNamespace(apply=apply)


def hold_weights_while(gatherer: Any, holds: Callable[[], bool]) -> None:
    """ZeRO 3 frees weights after each pass through their module, and has no switch for that."""
    coordinator = gatherer.get_param_coordinator()

    def unless_held(call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not holds():
            call(*args, **kwargs)

    for method in ("release_sub_module", "release_backward_leftovers"):
        setattr(coordinator, method, partial(unless_held, getattr(coordinator, method)))


def take_over_reuse(
    coordinator: Any, is_reused: Callable[[Any, bool, int, int, int], bool]
) -> None:
    """Decide in ZeRO 3's place which weights stay gathered, since they are soon used again.

    `is_reused` gets the trace of modules, whether the module that has run is a leaf, its place in
    the trace, the weight's id and `stage3_max_reuse_distance`.
    """
    from deepspeed.utils import z3_leaf_module

    own, prefix = vars(coordinator), "_PartitionedParameterCoordinator__"
    unneeded, distance = own[f"{prefix}params_to_release"], own[f"{prefix}max_reuse_dist_in_numel"]

    def to_release(module: Any, step: int) -> frozenset[int]:
        where = own[f"{prefix}submodule_order"], z3_leaf_module(module), step
        return frozenset(
            key for key in unneeded(module, step) if not is_reused(*where, key, distance)
        )

    vars(to_release)["cache_clear"] = unneeded.cache_clear
    own[f"{prefix}params_to_release"], own[f"{prefix}max_reuse_dist_in_numel"] = to_release, 0


def gathered_for(module: Any, recurse: bool) -> list[Any]:
    """The weights that ZeRO 3 gathers for a module, with those of others that it reads."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params

    return list(iter_params(module, recurse))


def wait_for_offload(zero: Any) -> None:
    """Wait until the gradients have reached the CPU, at the stages that copy them meanwhile."""
    if wait := getattr(zero, "_wait_for_offload_copies", None):
        wait()


def parse_config(key: str, value: Any) -> Any:
    """Read one section of a JSON as `deepspeed.initialize` would, without building an engine."""
    from deepspeed.runtime.config import DeepSpeedConfig, get_zero_config

    if key == "zero_optimization":
        return get_zero_config({key: value})
    return DeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, key: value})


def forget_secondary_group() -> None:
    """`zero_hpz_partition_size` leaves a group behind, and refuses a second model while it does."""
    from deepspeed.utils import groups

    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


class TensorWithoutValues(Tensor):
    """Has a shape but no memory. Each operation on it goes to a subclass's `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def make(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Make one. torch has no public call for this."""
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
