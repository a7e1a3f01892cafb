"""What the user's code does to weights under FSDP.

A forward pass, such as a max-norm layer's, changes gathered copies, which FSDP throws away.
"""

from collections.abc import Callable
from types import MethodType

import torch
from torch import Tensor, nn

from itw.errors import UnsupportedError
from itw.strategies import _compat
from itw.strategies.copies import bits_of
from itw.strategies.precision import merge_edits
from itw.strategies.shards import shard_of


class Gathered:
    """A parameter's whole copy. Make it while that is in memory, and before anything edits it."""

    def __init__(self, owner: nn.Module, name: str, sharded: Tensor, start: int) -> None:
        """The shard begins at `start` in this copy, which of a split layer is only a piece."""
        self._owner, self._name = owner, name
        self.whole: Tensor = getattr(owner, name)
        self._buffer = self.whole.data
        shard = shard_of(sharded)
        assert shard.start is not None and self._buffer.is_contiguous()
        self.shard = shard.tensor.data
        self.own_part = self._buffer.view(-1)[start : start + len(self.shard)]
        self.bits = bits_of(self._buffer)
        self._as_gathered: Tensor | None = None
        self._sharded, self._requires_grad = sharded, self.whole.requires_grad

    def share_freezing(self) -> None:
        """The next gather would undo `requires_grad_` on the copy."""
        if self.whole.requires_grad != self._requires_grad:
            self._requires_grad = self.whole.requires_grad
            self._sharded.requires_grad_(self._requires_grad)

    def note_if_offloaded(self) -> None:
        """Before a pass: keep a copy on the device, so that finding no edit moves nothing."""
        if self.shard.device != self.own_part.device and self._as_gathered is None:
            self._as_gathered = self.own_part.clone()

    def merge_if_changed(self) -> None:
        """After a pass, for a shard that is offloaded."""
        was, self._as_gathered = self._as_gathered, None
        if was is None or not torch.equal(was, self.own_part):
            merge_edits(self.shard, self.own_part)

    @property
    def is_in_memory(self) -> bool:
        """Whether the module holds the whole copy now, rather than the shard."""
        return self._owner._parameters[self._name] is self.whole

    def return_to_buffer(self, *, with_values: bool) -> None:
        """After `weight.data = ...`, the parameter no longer sees what FSDP gathers."""
        if self.whole.data_ptr() != self._buffer.data_ptr():
            if with_values:
                self._buffer.copy_(self.whole.data)
            self.whole.data = self._buffer


def keep_edits(copies: list[Gathered]) -> None:
    """An edit through `.data` leaves no trace, so every copy is looked at."""
    plain = []
    for copy in copies:
        copy.return_to_buffer(with_values=True)
        copy.share_freezing()
        if copy.shard.device != copy.own_part.device:
            copy.merge_if_changed()
        elif copy.shard.dtype != copy.own_part.dtype:
            merge_edits(copy.shard, copy.own_part)
        else:  # Copying costs less than comparing.
            plain.append(copy)
    if plain:
        _compat.foreach_copy_([copy.shard for copy in plain], [copy.own_part for copy in plain])


def pin_parameters(owner: nn.Module) -> None:
    """torch's `to()` replaces shards with new objects, even when it has nothing to do."""
    vars(owner)["_apply"] = MethodType(_apply_to_the_rest, owner)


def _apply_to_the_rest(
    owner: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    parameters = owner._parameters
    if any(each is not None and convert(each) is not each for each in parameters.values()):
        raise UnsupportedError(
            f"FSDP has sharded this {type(owner).__name__}, so it cannot change its device or "
            "dtype. Convert the model before it is distributed, or after the run."
        )
    vars(owner)["_parameters"] = {}
    try:
        return nn.Module._apply(owner, convert, recurse)
    finally:
        vars(owner)["_parameters"] = parameters
