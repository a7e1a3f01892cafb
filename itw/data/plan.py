"""The epoch plan: which places in the epoch's order form each update, and who takes them.

It is arithmetic on places, so it holds for any order and costs no memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from itw.cluster.job import Job
from itw.cluster.mesh import Mesh

T = TypeVar("T")


@dataclass
class Sizes:
    """How samples are grouped."""

    batch: int
    update: int
    drop_last: bool = False
    by_samples: bool = False
    """For a batch sampler: fill an update by counting samples rather than micro-batches."""

    @property
    def micro_batches(self) -> int:
        """How many make a full update, on all workers together."""
        return -(-self.update // self.batch)


@dataclass
class MicroBatch:
    """The samples of one forward pass. A filler has no weight in the gradient."""

    batch: Any
    size: int
    position: int
    """The place of its first sample in the epoch. Its randomness is seeded from this."""
    filler: bool = False


@dataclass
class Share:
    """One worker's part of an update. All workers hold equally many micro-batches."""

    micro_batches: list[MicroBatch]
    samples: int
    """In the whole update."""
    end: int
    """The position at which the next update starts."""


class Weigher(Protocol):
    """What a loader needs of the strategy's runtime."""

    def weigh(self, scale: float = 1.0, *, filler: bool = False) -> None: ...


class Peers(Protocol):
    """What a loader needs of the strategy."""

    shards_parameters: bool

    @property
    def runtime(self) -> Weigher: ...
    @property
    def job(self) -> Job: ...
    @property
    def worker_mesh(self) -> Mesh: ...
    def global_rank(self) -> int: ...
    def broadcast_obj(self, obj: T, src_rank: int = 0) -> T: ...
    def allgather_obj(self, obj: T) -> list[T]: ...


def count_updates(samples: int, sizes: Sizes) -> int:
    """The updates in one pass over so many samples."""
    return samples // sizes.update if sizes.drop_last else -(-samples // sizes.update)


@dataclass(frozen=True)
class _EvenSpans(Sequence[range]):
    """Made as they are read, so that a worker spends nothing on those of the others."""

    starts: range

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return list(self)[number]
        start = self.starts[number]
        return range(start, min(start + self.starts.step, self.starts.stop))


def even_updates(samples: int, sizes: Sizes, start: int = 0) -> Iterator[Sequence[range]]:
    """Each update from `start` on, as the spans of its consecutive micro-batches."""
    for first in range(start, samples, sizes.update):
        end = min(first + sizes.update, samples)
        if end - first == sizes.update or not sizes.drop_last:
            yield _EvenSpans(range(first, end, sizes.batch))


def given_updates(lengths: Iterable[int], sizes: Sizes, start: int = 0) -> Iterator[list[range]]:
    """The same, when a batch sampler has chosen the length of each micro-batch."""
    update: list[range] = []
    at = 0
    for length in lengths:
        if at >= start and length:
            update.append(range(at, at + length))
        at += length
        if update and (
            at - update[0].start >= sizes.update
            if sizes.by_samples
            else len(update) == sizes.micro_batches
        ):
            yield update
            update = []
    if update and not sizes.drop_last:
        yield update


def deal(update: Sequence[T], rank: int, workers: int) -> list[tuple[T, bool]]:
    """This worker's micro-batches, each with whether it is a filler: a copy of the first."""
    return [
        (update[at + rank], False) if at + rank < len(update) else (update[0], True)
        for at in range(0, len(update), workers)
    ]
