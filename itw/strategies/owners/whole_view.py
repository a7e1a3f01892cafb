"""Show an optimizer whole tensors for the length of a call, in place of this worker's shards.

It sees the user's own parameter objects, since it may know them by identity or by their attributes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from itw.strategies._compat import edits_uncounted
from itw.strategies.collectives import Collectives
from itw.strategies.owners import exchange
from itw.strategies.owners.exchange import Parcel
from itw.strategies.owners.trial import stand_in
from itw.strategies.shards import Span, original_of, shard_of

_DATA: Any = Tensor.data  # ZeRO 3 takes an assignment to a parameter's `data` for an edit.


class Place(NamedTuple):
    """Where a tensor is stepped, and where each worker's shard of it lies."""

    owner: int
    spans: list[Span]
    sources: list[Span]
    """The same without the copies."""


class WholeView:
    """For one call. With `everywhere` all workers have every tensor, but its owner's counts."""

    open_views: ClassVar[int] = 0

    def __init__(
        self,
        peers: Collectives,
        family: list[Optimizer],
        places: dict[Tensor, Place],
        *,
        everywhere: bool,
    ) -> None:
        self._peers, self._family, self._places = peers, family, places
        self._everywhere, self._rank = everywhere, peers.global_rank()
        self._originals = {handle: original_of(handle) for handle in places}
        self._wholes: dict[Tensor, Tensor] = {}
        self._weights: dict[Tensor, Parcel] = {}
        self._undo = contextlib.ExitStack()

    def open(self, with_gradients: list[Tensor]) -> None:
        """Gather the weights, and the gradients of these handles. This is a collective."""
        shards = {handle: shard_of(handle) for handle in self._places}
        # A frozen model may be much larger than what is trained.
        shared_out = self._peers.is_distributed and not self._everywhere
        gradients = {handle: self._parcel(handle, _gradient(handle)) for handle in with_gradients}
        self._weights = {
            handle: self._parcel(handle, shard.tensor, self._wholes.get(handle))
            for handle, shard in shards.items()
            if handle.requires_grad or handle in gradients or not shared_out
        }
        parcels = [*self._weights.values(), *gradients.values()]
        exchange.gather(self._peers, parcels, to_all=self._everywhere)
        self._wholes = {h: p.whole for h, p in self._weights.items() if p.whole is not None}
        WholeView.open_views += 1
        self._undo.callback(_count_closed)
        self._undo.enter_context(edits_uncounted(self._originals.values()))
        for handle, (like, shape, *_) in shards.items():
            whole = self._wholes[handle] if handle in self._wholes else stand_in(like, shape)
            gradient = gradients[handle].whole if handle in gradients else None
            original = self._originals[handle]
            self._undo.callback(_put, original, _DATA.__get__(original), original.grad)
            _put(original, whole, gradient)
        self._undo.enter_context(self._pointed_at_originals())

    def close(self) -> None:
        """Give every worker its shard of the new weights. This is a collective."""
        for handle, whole in self._wholes.items():
            now = _DATA.__get__(self._originals[handle])
            if not now.is_set_to(whole):  # As after `weight.data = weight.data - update`.
                whole.copy_(now)
        self.abandon()
        exchange.scatter(self._peers, list(self._weights.values()))

    def abandon(self) -> None:
        """Only put the shards back."""
        self._undo.close()

    def _parcel(self, handle: Tensor, shard: Tensor, whole: Tensor | None = None) -> Parcel:
        owner, spans, sources = self._places[handle]
        if whole is None and (self._everywhere or owner == self._rank):
            whole = shard.new_empty(shard_of(handle).shape)
        return Parcel(shard, whole, spans, sources, owner)

    @contextlib.contextmanager
    def _pointed_at_originals(self) -> Iterator[None]:
        self._point(self._originals)
        try:
            yield
        finally:
            self._point({original: handle for handle, original in self._originals.items()})

    def _point(self, others: dict[Tensor, Tensor]) -> None:
        for optimizer in self._family:
            for group in optimizer.param_groups:
                group["params"][:] = [others.get(each, each) for each in group["params"]]
            state = optimizer.state
            state.update({others[old]: state.pop(old) for old in list(state) if old in others})


def _gradient(handle: Tensor) -> Tensor:
    if handle.grad is None:
        return torch.zeros_like(shard_of(handle).tensor)
    return shard_of(handle.grad, like=handle).tensor


def _put(parameter: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    parameter.grad = None
    _DATA.__set__(parameter, data)
    # One from before the run does not fit a parameter that the engine has emptied.
    if gradient is not None and gradient.shape == data.shape:
        parameter.grad = gradient


def _count_closed() -> None:
    WholeView.open_views -= 1
