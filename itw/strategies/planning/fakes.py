"""Weights that have shapes but no memory, and workers that do not exist.

The data stays real, so code that looks at its batch still works, and whatever is computed from a
weight is fake. All of this is private in torch: tests/cli/test_plan.py fails when it moves.
"""

import contextlib
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from itw.cluster.job import environment
from itw.strategies.dispatch import family_of, is_fake

aten = torch.ops.aten
# Half of an update's operators are these, whose own kernels are far quicker than the mode's cache.
_VIEWS = {aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.detach, aten.as_strided}


class Fakes(FakeTensorMode):
    """Where code asks for a fake tensor's values, it gets those of an uneventful update."""

    selects_all = False
    """Whether a mask that was computed from the weights has been taken to select everything."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)

    def __deepcopy__(self, memo: Any) -> "Fakes":
        return self  # Tensors of two modes could not be mixed.

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        family, kwargs = family_of(func), kwargs or {}
        if family in _VIEWS and is_fake(args[0]):
            with in_kernel_invocation_manager(self):
                view = func(*args, **kwargs)
            return FakeTensor(self, view, args[0].fake_device)
        if family is aten._local_scalar_dense and getattr(args[0], "constant", None) is None:
            return (
                torch.ones((), dtype=args[0].dtype).item() if is_fake(args[0]) else args[0].item()
            )
        if family in (aten.equal, aten.allclose):
            return True
        if family is aten.nonzero:
            return self._places(args[0])
        if family is aten.masked_select:
            tensor, mask = torch.broadcast_tensors(*args)
            return tensor.new_empty(len(self._places(mask)))
        if family is aten.index:
            args = args[0], [each for index in args[1] for each in self._as_integers(index)]
        result: Any = super().dispatch(func, types, args, kwargs)
        if not (is_fake(result) and result.dtype == torch.bool and result.ndim == 0):
            return result
        if family in (aten.all, aten.any):
            return torch.tensor(family is aten.all)
        if not all(each.ndim == 0 for each in args if is_fake(each)):
            return result
        # Such as `loss.isfinite()`, which a loss of 1 passes.
        return func(*(torch.ones((), dtype=a.dtype) if is_fake(a) else a for a in args), **kwargs)

    def _places(self, mask: Tensor) -> Tensor:
        self.selects_all |= is_fake(mask)
        if is_fake(mask):
            return mask.new_empty(mask.numel(), mask.ndim, dtype=torch.long)
        return mask.nonzero()

    def _as_integers(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        return self._places(index).unbind(1) if index is not None and is_mask else (index,)

    @contextlib.contextmanager
    def for_weights(self) -> Iterator[None]:
        """Inside, a parameter is swapped for a fake one as soon as a module gets it."""

        def swap(module: nn.Module, name: str, real: Tensor) -> Any:
            if is_lazy(real) or type(real) is not nn.Parameter or not real.is_cpu:
                return None
            fake = self.from_tensor(real)
            vars(fake).update(vars(real))
            return fake

        # Or transformers would read a whole checkpoint before it hands any of it over.
        one_at_a_time = environment({"HF_DEACTIVATE_ASYNC_LOAD": 1})
        with (
            one_at_a_time,
            register_module_parameter_registration_hook(swap),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Accessing the data pointer")  # In a deep copy.
            yield


def load_for_forks() -> None:
    """Import once what each forked process would."""
    for name in ("_tools.fake_collectives", "fsdp"):
        import_module(f"torch.distributed.{name}")
    import_module("torch._dynamo")


def pose_as_first_of(workers: int) -> None:
    """Start a process group whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=workers, store=FakeStore())


def ranks_in(group: Any) -> list[int]:
    """Of a group as an operator gets it: by its name, or wrapped for TorchScript."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return dist.get_process_group_ranks(group)


def use_gpu_kernels() -> None:
    """For the rest of this process, have dropout keep what it would on a GPU.

    There, its mask is a byte for each element, and attention with dropout still stores no scores.
    """
    functional = nn.functional
    attention = functional.scaled_dot_product_attention

    def without_scores(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *a: Any,
        **k: Any,
    ) -> Any:
        return attention(query, key, value, attn_mask, 0.0, *a, **k)

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    vars(functional).update(scaled_dot_product_attention=without_scores, dropout=dropout)
