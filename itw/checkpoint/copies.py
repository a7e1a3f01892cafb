"""The host memory that a save copies into, so that training can go on while it is written."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_OWN_MAPPING_BYTES = 1 << 20
_MADV_WIPEONFORK = 18  # From Linux 4.14. The mmap module has no name for it.


class _Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Copies(dict[str, Tensor]):
    """By key. They are reused, since touching fresh memory takes longer than filling it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def prepare(self, tensors: Mapping[str, Tensor]) -> None:
        """Get memory for these on a thread. It keeps no reference to them."""
        self._stop()
        forms = [(key, _form(tensor)) for key, tensor in tensors.items() if key not in self]
        self._stopping.clear()
        self._thread = threading.Thread(
            target=self._prepare, args=[forms], name="itw-checkpoint-memory", daemon=True
        )
        self._thread.start()

    def take(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy these, and drop every other copy."""
        self._stop()
        for key, copy in list(self.items()):
            if key not in tensors or _form(tensors[key])[:2] != (copy.shape, copy.dtype):
                del self[key]
        for key, source in tensors.items():
            if key not in self:
                self[key] = _allocate(_form(source))
            self[key].copy_(source, non_blocking=source.is_cuda)
        if any(source.is_cuda for source in tensors.values()):
            torch.cuda.synchronize()

    def clear(self) -> None:
        self._stop()
        super().clear()

    def _stop(self) -> None:
        if self._thread:
            self._stopping.set()
            self._thread.join()
            self._thread = None

    def _prepare(self, forms: Iterable[tuple[str, _Form]]) -> None:
        # The save gets whatever is missing, and reports it if that fails again.
        with contextlib.suppress(OSError, RuntimeError):
            for key, form in forms:
                if self._stopping.is_set():
                    return
                copy = _allocate(form)
                if form.device.type != "cuda":  # Pinning has touched it.
                    # Unlike `zero_`, this starts no further threads to compete with training.
                    ctypes.memset(copy.data_ptr(), 0, copy.nbytes)
                self[key] = copy


def _form(tensor: Tensor) -> _Form:
    return _Form(tensor.shape, tensor.dtype, tensor.device)


def _allocate(form: _Form) -> Tensor:
    if form.device.type == "cuda":
        with torch.cuda.device(form.device):  # A new thread would start a context on GPU 0.
            return torch.empty(form.shape, dtype=form.dtype, device="cpu", pin_memory=True)
    size = form.shape.numel() * form.dtype.itemsize
    if size < _OWN_MAPPING_BYTES:
        return torch.empty(form.shape, dtype=form.dtype, device="cpu")
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Huge pages are quicker to touch. And if a loader process shared these pages, the next save
    # would have to fault in a second copy of them.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=form.dtype).view(form.shape)
