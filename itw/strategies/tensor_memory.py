"""Count the bytes that tensors hold, on a device that keeps no such count or on none at all."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage

from itw.data.batches import tensors_in
from itw.strategies.dispatch import Watcher, local_part


class TensorMemory(Watcher):
    """A storage counts from when an operator returns it, or `add` gets it, until it is freed.

    What a kernel allocates for itself is not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    def __enter__(self) -> Self:
        # FSDP frees and refills its gathered weights with this, which is no operator.
        resize = self._resize = UntypedStorage.resize_

        def counted(storage: UntypedStorage, size: int) -> UntypedStorage:
            self.allocate(partial(resize, storage, size))
            self._note(storage)
            return storage

        UntypedStorage.resize_ = counted  # type: ignore[assignment]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*error)

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.allocate(partial(operator, *args, **kwargs))
        self.add(tensors_in(result))
        return result

    def allocate(self, action: Callable[[], Any]) -> Any:
        """Whatever may ask for memory runs through this."""
        return action()

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in map(local_part, tensors):
            if tensor.layout == torch.strided and not tensor.is_meta:
                self._note(tensor.untyped_storage())

    def _note(self, storage: UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, _forget, weakref.ref(self), key).atexit = False
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)


def _forget(reference: weakref.ref[TensorMemory], key: int) -> None:
    if memory := reference():
        memory.live -= memory._sizes.pop(key)
