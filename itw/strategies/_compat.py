"""The private and version-dependent parts of torch that strategies use, each with its reason.

tests/test_compat.py fails when one of them moves.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# One kernel for a list of tensors. torch's own optimizers use these, but they have no public name.
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
foreach_lerp_ = torch._foreach_lerp_

reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
"""Renamed by 2.13, and the old name warns since."""

backward_pass_id = torch._C._current_graph_task_id
"""Tells one backward pass from the next, inside a gradient hook."""

accumulates_gradients = torch.autograd._is_checkpoint_valid
"""False inside `torch.autograd.grad`, which leaves the parameters' gradients alone."""

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether the running backward pass has `retain_graph`, so that another may follow it."""


is_transformed = torch._C._are_functorch_transforms_active
"""Whether this is inside `torch.func.vmap`, `jvp` or the like."""

outside_transforms = torch._C._DisableFuncTorch
"""A context whose tensors are plain ones even there, and so may be kept."""


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. DDP and FSDP end their passes the same way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def load_state_dict_post_hooks(module: nn.Module) -> dict[int, Any]:
    """The live table of these hooks. torch can remove one only through its maker's handle."""
    return module._load_state_dict_post_hooks


def ddp_stop_buffer_broadcasts(ddp: Any) -> None:
    """Keep DDP from broadcasting buffers in its forward pass.

    The constructor's argument became `forward_sync_buffers` by 2.13, and the old one warns
    since. The attribute works on every release.
    """
    ddp.broadcast_buffers = False


def ddp_prepare_backward(ddp: Any) -> None:
    """Ready the reducer for another backward pass, which otherwise takes a forward pass."""
    ddp.reducer._rebuild_buckets()
    ddp.reducer.prepare_for_backward([])


def ddp_is_reducing(ddp: Any) -> bool:
    """Whether the reducer still waits for gradients. DDP says so only in its next forward pass."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def ddp_remove_hooks(ddp: Any) -> None:
    """Take DDP off the parameters now, rather than when it is garbage collected."""
    ddp._remove_autograd_hooks()


@contextlib.contextmanager
def compiler_cuts_graphs(piece_bytes: Callable[[], int | None]) -> Iterator[None]:
    """Inside, Dynamo cuts each new graph into pieces with so many bytes of trained parameters.

    It does so only within `DistributedDataParallel.forward`, and has no public switch. As it
    compiles, it asks that class which instance is running, and reads only its bucket size.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer

    ddp: Any = nn.parallel.DistributedDataParallel
    running = ddp._get_active_ddp_module

    def running_or_stand_in() -> Any:
        if real := running():
            return real
        if (size := piece_bytes()) is None:
            return None
        # Dynamo refuses a size under that of its first piece.
        return SimpleNamespace(bucket_bytes_cap=max(size, dist._DEFAULT_FIRST_BUCKET_BYTES))

    def add_own_bytes(self: Any, bucket: Any, parameter: nn.Parameter, name: str) -> None:
        # Dynamo counts the whole storage, which under ZeRO holds every parameter.
        before = bucket.size
        add(self, bucket, parameter, name)
        bucket.size = before + parameter.numel() * parameter.element_size()

    add = DDPOptimizer.add_param
    with contextlib.ExitStack() as undo:
        for owner, name, stand_in in (
            (ddp, "_get_active_ddp_module", staticmethod(running_or_stand_in)),
            (DDPOptimizer, "add_param", add_own_bytes),
        ):
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, stand_in)
        yield


def is_view(tensor: Tensor) -> bool:
    """Whether autograd treats the tensor as a view of another."""
    return tensor._base is not None


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def edit_count(tensor: Tensor) -> int:
    """How often the tensor was changed in place, by autograd's own count."""
    return tensor._version


def edits_uncounted(tensors: Iterable[Tensor]) -> Any:
    """A context manager after which each tensor's `edit_count` is what it was before."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def run_next_to_step(optimizer: Any, pre_hook: Any, post_hook: Any) -> None:
    """Put these hooks, given by their handles, inside all the others. torch has no order to set."""
    optimizer._optimizer_step_pre_hooks.move_to_end(pre_hook.id)
    optimizer._optimizer_step_post_hooks.move_to_end(post_hook.id, last=False)


def with_step_hooks(optimizer: Any, step: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper around another optimizer may skip the constructor that makes `step` run hooks."""
    if getattr(type(optimizer).step, "hooked", False):
        return step
    hooked = optimizer.profile_hook_step(lambda _, *args, **kwargs: step(*args, **kwargs))
    return functools.partial(hooked, optimizer)


def step_hooks(optimizer: Any) -> list[Callable[..., Any]]:
    """All that its `step` runs before and after, with those registered for every optimizer."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    return [
        *module._global_optimizer_pre_hooks.values(),
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *module._global_optimizer_post_hooks.values(),
    ]


def note_step(optimizer: Any) -> None:
    """Do what a scheduler's wrapper around `step` does, or the scheduler warns of no step."""
    optimizer._opt_called = True


is_profiling = torch.autograd._profiler_enabled


def has_state_dict_hooks(optimizer: Any) -> bool:
    """Such a wrapper may also lack the tables of these."""
    return hasattr(optimizer, "_optimizer_state_dict_post_hooks")
