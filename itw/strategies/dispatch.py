"""Watching torch's operators as they run. Like `_compat.py`, this holds the private APIs for it.

tests/training/test_usage.py and tests/training/test_auto_batch.py fail when one of them moves.
"""

import sys
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from itw.strategies._compat import backward_pass_id, keeps_graph

SEES_COMPILED_CODE = hasattr(TorchDispatchMode, "ignore_compile_internals")
"""In torch 2.8, compiled code runs uncompiled while it is watched."""


class Watcher(TorchDispatchMode):
    """Inside, each operator goes through `call`, with this worker's own part of its tensors."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled. Only what it asks of torch's own kernels is seen."""
        return True

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        if dtensor in types:
            return NotImplemented  # It then comes here again, with its local tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs or {})  # A DTensor is only working out a shape.
        return self.call(func, args, kwargs or {})


def is_fake(tensor: Any) -> bool:
    """Whether it has a shape and a device, but no values."""
    return isinstance(tensor, FakeTensor)


def family_of(operator: Any) -> Any:
    """Such as `aten.mm`, for `aten.mm.out`."""
    return getattr(operator, "overloadpacket", operator)


def is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass again, inside a backward pass."""
    # The forward method of an autograd function runs with both kinds of gradient off.
    is_forward = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
    return backward_pass_id() != -1 and is_forward and not keeps_graph()


def local_part(tensor: Any) -> torch.Tensor:
    """This worker's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def allows_saved_tensor_hooks() -> bool:
    """False inside `torch.func.grad` and its kin, which refuse to start under such hooks."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
