"""Collectives among the few workers that share a micro-batch, through which gradients flow.

Each backward pass is the exact adjoint of its forward pass. All of these workers have the same
loss, so the mean of their gradients is the true one, wherever in the model a weight is used.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from itw.cluster.job import Job
from itw.cluster.mesh import Group
from itw.strategies.complex_weights import as_real


def part_sizes(length: int, parts: int) -> list[int]:
    """Those that `tensor_split` makes."""
    return [length // parts + (at < length % parts) for at in range(parts)]


class Subgroup:
    """One of the mesh's groups of several workers. Each must make the same calls."""

    def __init__(self, job: Job, group: Group) -> None:
        self._job, self._group = job, group
        self.ranks, self.index, self.size = group.ranks, group.index, group.size

    def table(self, numbers: Sequence[float]) -> list[list[float]]:
        """Each member's numbers. They travel between the hosts, so that no GPU is waited for."""
        rows = torch.empty(self.size, len(numbers), dtype=torch.float64)
        own = torch.tensor(numbers, dtype=torch.float64)
        dist.all_gather(list(rows), own, group=self.carrying(own))
        return rows.tolist()

    def objects(self, own: Any) -> list[Any]:
        """Each member's object."""
        found = [own] * self.size
        dist.all_gather_object(found, own, group=self._job.process_group(self._group))
        return found

    def sum(self, tensor: Tensor) -> Tensor:
        return _Sum.apply(tensor, self)

    def trade(self, sent: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send each member a tensor, and get one of the given shape from each."""
        going, coming = [each.numel() for each in sent], list(map(math.prod, shapes))
        flat = _Trade.apply(torch.cat([each.reshape(-1) for each in sent]), self, going, coming)
        return [part.view(shape) for part, shape in zip(flat.split(coming), shapes, strict=True)]

    def join(self, part: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """The members' parts, which have these sizes along `dim`, end to end."""
        shapes = [resized(part.shape, dim, size) for size in sizes]
        return torch.cat(self.trade([part.contiguous()] * self.size, shapes), dim)

    def carrying(self, tensor: Tensor) -> Any:
        """The process group for a tensor on that device."""
        return self._job.process_group(self._group, on_cpu=tensor.is_cpu)


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    changed = list(shape)
    changed[dim] = size
    return changed


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Subgroup) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(as_real(total), group=group.carrying(total))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum(gradient), None


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, flat: Tensor, group: Subgroup, going: list[int], coming: list[int]
    ) -> Tensor:
        ctx.way_back = group, coming, going
        received, each = flat.new_empty(sum(coming)), flat.element_size()
        # Every backend can move bytes, which is not true of every dtype.
        sent = flat.resolve_conj().clone() if flat.stride() != (1,) else flat.resolve_conj()
        dist.all_to_all_single(
            received.view(torch.uint8),
            sent.view(torch.uint8),
            [count * each for count in coming],
            [count * each for count in going],
            group=group.carrying(flat),
        )
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Trade.apply(gradient, *ctx.way_back), None, None, None
