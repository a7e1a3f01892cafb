"""Where a model's weights lie on the mesh: cut into pieces, the pieces sharded, and both copied."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from itw.errors import UnsupportedError
from itw.messages import notice
from itw.strategies._compat import foreach_copy_
from itw.strategies.collectives import Collectives
from itw.strategies.fsdp import _compat, tensor_plan
from itw.strategies.fsdp.split_layers import SplitLayers
from itw.strategies.shards import mark_shard
from itw.strategies.subgroup import Subgroup


class Layout:
    """One model's. Making it is a collective, and gives its split layers their forward passes."""

    def __init__(
        self,
        peers: Collectives,
        module: nn.Module,
        patterns: Mapping[str, str] | None,
        undo: contextlib.ExitStack,
    ) -> None:
        self._peers, self.mesh = peers, peers.worker_mesh
        self.device_mesh = _device_mesh(peers)
        self.has_copies = self.mesh.shard.size < peers.global_world_size()
        """Whether some shards are on several workers."""
        width = self.mesh.tensor.size
        # On one worker too, so that a slip in the user's plan shows before the job is queued.
        self.plan = tensor_plan.read(module, patterns if width > 1 else patterns or {}, width)
        self._layers = SplitLayers(peers, self.plan, undo) if width > 1 else None
        self.cuts = self.plan.cuts() if self._layers else {}
        """The dimension along which each split parameter is cut."""
        if (whole := self.plan.left_whole) and peers.is_main_worker:
            more = f" and {len(whole) - 1} more" * (len(whole) > 1)
            notice(
                f"itw cannot split {whole[0]}{more} as the model's plan asks, so they stay whole."
            )

    def own_piece(self, original: Tensor) -> Tensor:
        """A collective. What this worker computes with, on its device, with the main's values."""
        whole = torch.atleast_1d(original.data)  # FSDP shards rows, which a scalar does not have.
        dim = self.cuts.get(original)
        pieces = [whole] if dim is None else whole.tensor_split(self.mesh.tensor.size, dim)
        for at, piece in enumerate(pieces):  # One at a time, since the whole may not fit.
            placed = piece.to(self._peers.device()).contiguous()
            self._peers.broadcast_in_place([placed])
            if dim is None or at == self.mesh.tensor.index:
                own = placed
        return own

    def mark(self, shard: Tensor, piece: Tensor, shape: torch.Size) -> int:
        """Record where FSDP's shard lies in the whole. Returns where it starts in the piece."""
        mesh, row, dim = self.mesh, piece[:1].numel(), self.cuts.get(piece)
        rows_each = -(-len(piece) // mesh.shard.size)
        start = min(rows_each * mesh.shard.index, len(piece)) * row
        span = self._layers.span(shape[dim]) if self._layers and dim is not None else range(0)
        is_copy = mesh.replicate.index > 0 or (dim is None and mesh.tensor.index > 0)
        offset, columns = (0, span) if dim == 1 else (span.start * row, None)
        mark_shard(shard, piece, shape, offset + start, _compat.local_elements, columns, is_copy)
        return start

    def finish(self, shards: list[Tensor], undo: contextlib.ExitStack) -> None:
        """Call it once FSDP has the model."""
        if self._layers:
            self._layers.try_regions(self._peers.device(), undo)
            _compat.before_total_norm(lambda tensors: _refuse_norm(tensors, shards), undo)

    def weigh_gradient(self, original: Tensor, gathered: Tensor) -> None:
        """A piece's gradient has a term from each worker's copy of the loss. Take their mean."""
        if original in self.cuts:
            width = self.mesh.tensor.size
            gathered.register_hook(lambda gradient: None if gradient is None else gradient / width)

    def average_unsplit(self, shards: Iterable[tuple[Tensor, Tensor]]) -> None:
        """A collective, given each original with its shard. Each worker has one such term."""
        kinds: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for original, shard in shards if self._layers else ():
            if original not in self.cuts and shard.grad is not None:
                kinds[shard.dtype].append(_compat.local_elements(shard.grad))
        group = Subgroup(self._peers.job, self.mesh.tensor)
        for gradients in kinds.values():
            mean = group.sum(torch.cat(gradients)).div_(group.size)
            foreach_copy_(gradients, mean.split(list(map(len, gradients))))


def _device_mesh(peers: Collectives) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    mesh, kind = peers.worker_mesh, peers.device().type
    shard = peers.job.process_group(mesh.shard, on_cpu=False)
    if mesh.replicate.size == 1:
        return DeviceMesh.from_group(shard, kind)
    groups = [peers.job.process_group(mesh.replicate, on_cpu=False), shard]
    return DeviceMesh.from_group(
        groups, kind, mesh.shard_grid, mesh_dim_names=("replicate", "shard")
    )


def _refuse_norm(tensors: list[Tensor], shards: list[Tensor]) -> None:
    if not {id(shard.grad) for shard in shards}.isdisjoint(map(id, tensors)):
        raise UnsupportedError(
            "Under tensor_parallel, torch's clip_grad_norm_ would see only this worker's piece of "
            "each split layer. Use the grad_clip_norm setting, or strategy.clip_grad_norm_."
        )
