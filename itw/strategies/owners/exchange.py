"""Move shards to the workers that step whole tensors, and back, in a few large collectives."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from itw.strategies._compat import foreach_copy_
from itw.strategies.collectives import ACCELERATORS, Collectives
from itw.strategies.shards import Span

BUCKET_BYTES = 1 << 26
"""What one owner receives in one collective, unless a single tensor is larger."""


class Parcel(NamedTuple):
    """One tensor's way between its shards and its owner."""

    shard: Tensor
    """This worker's elements."""
    whole: Tensor | None
    """Contiguous. Only the workers that step the tensor have it."""
    spans: list[Span]
    """Where each worker's shard lies."""
    sources: list[Span]
    """The same, but empty where an earlier worker has that shard too."""
    owner: int


def gather(peers: Collectives, parcels: list[Parcel], *, to_all: bool) -> None:
    """Fill the whole tensors from the shards. This is a collective."""
    rank = peers.global_rank()
    for bucket in _buckets(parcels):
        once = [
            p._replace(shard=p.shard[: p.sources[rank].length], spans=p.sources) for p in bucket
        ]
        shards, parts = _pieces(once)
        if to_all:
            shards = dict.fromkeys(range(peers.global_world_size()), [p.shard for p in once])
        _exchange(peers, bucket[0].shard.device, shards, parts)


def scatter(peers: Collectives, parcels: list[Parcel]) -> None:
    """Fill the shards from the owners' whole tensors. This is a collective."""
    rank = peers.global_rank()
    for bucket in _buckets(parcels):
        shards, parts = _pieces(p if p.owner == rank else p._replace(whole=None) for p in bucket)
        _exchange(peers, bucket[0].shard.device, parts, shards)


def _buckets(parcels: list[Parcel]) -> list[list[Parcel]]:
    """Each has about as much for every owner, so that all the links are busy."""
    buckets: dict[tuple[str, int], list[Parcel]] = defaultdict(list)
    filling: dict[tuple[str, int], tuple[int, int]] = {}
    for parcel in parcels:
        size = sum(span.length for span in parcel.spans) * parcel.shard.element_size()
        device = parcel.shard.device.type
        number, filled = filling.get((device, parcel.owner), (0, 0))
        if filled and filled + size > BUCKET_BYTES:
            number, filled = number + 1, 0
        filling[device, parcel.owner] = number, filled + size
        buckets[device, number].append(parcel)
    return list(buckets.values())


def _pieces(parcels: Iterable[Parcel]) -> tuple[dict[int, list[Tensor]], dict[int, list[Tensor]]]:
    """This worker's shards by their owner, and the parts of its whole tensors by their holder."""
    shards: dict[int, list[Tensor]] = defaultdict(list)
    parts: dict[int, list[Tensor]] = defaultdict(list)
    for parcel in parcels:
        shards[parcel.owner].append(parcel.shard)
        if parcel.whole is not None:
            for rank, span in enumerate(parcel.spans):
                parts[rank] += [span.of(parcel.whole)] if span.length else []
    return shards, parts


def _exchange(
    peers: Collectives,
    device: torch.device,
    sent: dict[int, list[Tensor]],
    received: dict[int, list[Tensor]],
) -> None:
    """Both are by the other worker's rank. They travel as bytes, so their types may differ."""
    rank, ranks = peers.global_rank(), range(peers.global_world_size())
    sources, targets = (
        [[t.view(torch.uint8) for t in pieces.get(other, ()) if t.numel()] for other in ranks]
        for pieces in (sent, received)
    )
    if sources[rank]:
        _copy(targets[rank], sources[rank])
    if not peers.is_distributed:
        return
    sources[rank], targets[rank] = [], []
    going, coming = (
        [sum(map(torch.numel, pieces)) for pieces in side] for side in (sources, targets)
    )
    inbox = torch.empty(sum(coming), dtype=torch.uint8, device=device)
    outbox = torch.cat([inbox[:0], *(piece.reshape(-1) for pieces in sources for piece in pieces)])
    peers.job.lockstep.about_to("exchange the optimizer's tensors")
    group = None if device.type in ACCELERATORS else peers.job.control
    dist.all_to_all_single(inbox, outbox, coming, going, group=group)
    if homes := [piece for pieces in targets for piece in pieces]:
        _copy(homes, inbox.split([piece.numel() for piece in homes]))


def _copy(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """Some columns of a whole matrix are not flat, as the shard that holds them is."""
    foreach_copy_(targets, [s.reshape(t.shape) for t, s in zip(targets, sources, strict=True)])
