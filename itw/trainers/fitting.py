"""Measure whether a rehearsed update fits in memory, and survive it if it does not.

A worker that gave up in the middle of a pass would leave the others in the engine's next
collective. So one that runs out drops the activations that it has saved, and finishes the pass with
zeros in their place. Its gradient is then wrong, and is thrown away as every rehearsal's is.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from itw.cluster.memory import is_out_of_memory
from itw.strategies._compat import is_weight
from itw.strategies.dispatch import allows_saved_tensor_hooks
from itw.strategies.tensor_memory import TensorMemory


class _Saved:
    """A tensor that the backward pass will need, or only its form."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._form = tensor.shape, tensor.stride()
        self._kind: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}

    def get(self) -> Tensor:
        if self.tensor is None:
            return torch.empty_strided(*self._form, **self._kind).zero_()
        return self.tensor


class Fitting(TensorMemory):
    """One for a whole search, so that what an engine allocates in one trial counts in the next."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.limit = math.inf
        self._device, self._ran_out = device, False
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._may_hook: bool | None = None
        """Known after the first trial."""

    def held(self) -> int:
        """The bytes in tensors now."""
        on_gpu = self._device.type == "cuda"
        return torch.cuda.memory_allocated(self._device) if on_gpu else self.live

    def need(self, update: Callable[[], None]) -> float:
        """The most bytes that tensors hold during the call. Infinite if it ran out."""
        device, self.peak, self._ran_out = self._device, self.live, False
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        hooks = saved_tensors_hooks(self._pack, _unpack)
        with hooks if self._may_hook else contextlib.nullcontext(), self:
            update()
        self._may_hook = self._may_hook is not False
        if self._ran_out:
            return math.inf
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else self.peak

    def allocate(self, action: Callable[[], Any]) -> Any:
        if not allows_saved_tensor_hooks():
            self._may_hook = False
        # Linux would not refuse the memory, but kill the process later.
        if self._device.type == "cpu" and self.live > self.limit and self._saved:
            self._drop()
        try:
            return action()
        except RuntimeError as error:
            if not (self._saved and is_out_of_memory(error)):
                raise
        self._drop()
        return action()

    def _drop(self) -> None:
        self._ran_out = True
        for saved in self._saved:
            saved.tensor = None
        self._saved.clear()
        torch.clear_autocast_cache()

    def _pack(self, tensor: Tensor) -> Any:
        if is_weight(tensor):
            return tensor  # Itself, since an engine may swap what is behind it.
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        # Zeros could break a kernel that takes them for indices or sizes.
        if not (is_plain and not tensor.is_nested and tensor.is_floating_point()):
            return tensor.detach()
        saved = _Saved(tensor)
        if self._ran_out:
            saved.tensor = None
        else:
            self._saved.add(saved)
        return saved


def _unpack(packed: Any) -> Tensor:
    return packed.get() if isinstance(packed, _Saved) else packed
