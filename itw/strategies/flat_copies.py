"""Whole copies of some parameters and their gradients, however the engine holds those."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from itw.strategies.collectives import Collectives
from itw.strategies.replica import Replica
from itw.strategies.shards import Shard, fill, paste, shard_of


class FlatCopies:
    """Each type's copies share a buffer, with a row of weights and one of gradients."""

    def __init__(
        self, peers: Collectives, replicas: Sequence[Replica], originals: Sequence[Tensor]
    ) -> None:
        self._peers, self._replicas = peers, replicas
        self._is_sharded = peers.is_distributed and any(r.shards_gradients for r in replicas)
        held = {p: each.parameters[at] for each in replicas for at, p in enumerate(each.originals)}
        by_type: dict[torch.dtype, dict[Tensor, torch.Size]] = defaultdict(dict)
        for original in originals:
            shard = shard_of(held[original])
            by_type[shard.tensor.dtype][original] = shard.shape
        self._buffers: list[Tensor] = []
        self._copies: dict[Tensor, Tensor] = {}
        for dtype, shapes in by_type.items():
            sizes = [shape.numel() for shape in shapes.values()]
            self._buffers.append(torch.empty(2, sum(sizes), dtype=dtype, device=peers.device()))
            parts = self._buffers[-1].split(sizes, dim=1)
            for (original, shape), part in zip(shapes.items(), parts, strict=True):
                copy = self._copies[original] = part[0].view(shape)
                copy.grad = part[1].view(shape)
        self.parameters = [self._copies[original] for original in originals]
        """In the order of `originals`, each with its `grad`."""
        self.weights = [buffer[0] for buffer in self._buffers]
        self.gradients = [buffer[1] for buffer in self._buffers]

    def read(self) -> None:
        """Copy the weights, and take the gradients from the engine. This is a collective."""
        for buffer in self._buffers:
            buffer.zero_()
        for replica in self._replicas:
            replica.settle()
            for shard, copy in self._pairs(replica):
                self._contribute(shard, copy)
            replica.take_gradients(partial(self._take_gradient, replica))
        for buffer in self._buffers if self._is_sharded else ():
            real = torch.view_as_real(buffer) if buffer.is_complex() else buffer
            real.copy_(self._peers._reduced(real))

    def write(self) -> None:
        """Make the main worker's copies the weights of every worker. This is a collective."""
        self._peers.broadcast_in_place(self.weights)
        for replica in self._replicas:
            replica.settle()
            for shard, copy in self._pairs(replica):
                fill(shard, copy)
            replica.weights_changed()

    def _pairs(self, replica: Replica) -> list[tuple[Shard, Tensor]]:
        pairs = zip(replica.originals, replica.parameters, strict=True)
        return [(shard_of(held), self._copies[p]) for p, held in pairs if p in self._copies]

    def _take_gradient(self, replica: Replica, at: int, gradient: Shard) -> None:
        if (copy := self._copies.get(replica.originals[at])) is not None:
            assert copy.grad is not None
            self._contribute(gradient, copy.grad)

    def _contribute(self, shard: Shard, whole: Tensor) -> None:
        """Where the workers' buffers are summed, each element comes from one of them."""
        if shard.start is not None and not shard.is_copy:
            paste(shard.span, shard.tensor, whole)
        elif shard.start is None and (self._peers.is_main_worker or not self._is_sharded):
            whole.copy_(shard.tensor.to_dense())
