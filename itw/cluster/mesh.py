"""Which workers share data, shards, layers and samples. It is arithmetic, and sends nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from itw.errors import ConfigurationError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """This worker's group, where all workers are divided into groups of one size."""

    ranks: tuple[int, ...]
    """In rising order, as torch numbers the members of a process group."""
    index: int
    """This worker's place among them."""
    partition: tuple[tuple[int, ...], ...]
    """All of the groups. Every worker must take part in making each."""

    @property
    def size(self) -> int:
        """How many workers it has."""
        return len(self.ranks)


class Mesh:
    """One worker's place in a layout. Groups are filled node by node, the chattiest first.

    Args:
        rank: This worker.
        hosts: Each worker's node.
        tensor_parallel: How many workers split each layer.
        workers_per_sample: How many split each sample.
        shard_size: How many hold one copy of the weights between them. By default, all.

    Raises:
        ConfigurationError: The groups do not divide the workers.
    """

    def __init__(
        self,
        rank: int,
        hosts: Sequence[str],
        tensor_parallel: int = 1,
        workers_per_sample: int = 1,
        shard_size: int | Literal["node"] | None = None,
    ) -> None:
        workers, width = len(hosts), tensor_parallel
        _require("tensor_parallel", width, workers, divisors(workers))
        others = f" at tensor_parallel {width}" * (width > 1)
        fitting = divisors(workers // width)
        _require("workers_per_sample", workers_per_sample, workers, fitting, others)
        holders = workers_per_copy(shard_size, hosts, width)

        first_of = {host: at for at, host in reversed(list(enumerate(hosts)))}
        by_node = sorted(range(workers), key=lambda each: first_of[hosts[each]])
        # An irregular placement may leave no way to keep both the nodes and the ranks in order.
        for order in (by_node, range(workers)):
            samples, shards = (
                _grid(order, n, width) for n in (workers_per_sample, holders // width)
            )
            if all(
                (np.diff(g, axis=axis) > 0).all() for g in (samples, shards) for axis in range(3)
            ):
                break

        self.tensor = _along(samples, rank, 2)
        """Each holds another piece of the split layers."""
        self.sample = _along(samples, rank, 1)
        """Each computes another part of every sample."""
        self.partners = _along(samples, rank, 1, 2)
        """Both together: all that get this worker's micro-batches."""
        self.data = _along(samples, rank, 0)
        """Each gets other micro-batches, and does with them what this worker does with its own."""
        self.shard = _along(shards, rank, 1)
        """Each holds another shard of what this worker computes with."""
        self.replicate = _along(shards, rank, 0)
        """Each holds the same shards."""
        self.holders = _along(shards, rank, 1, 2)
        """They hold one copy of the weights between them."""
        self.shard_grid: list[list[int]] = shards[:, :, self.tensor.index].tolist()
        """A row for each `shard` group that holds this worker's piece of the split layers."""
        self._leaders: list[int] = samples[:, 0, 0].tolist()
        self._hosts = hosts

    @property
    def data_rank(self) -> int:
        """The number of this worker's data-parallel group. Without a split, it is its rank."""
        return self.data.index

    @property
    def data_size(self) -> int:
        """How many data-parallel groups there are, each with micro-batches of its own."""
        return self.data.size

    @property
    def leads(self) -> bool:
        """Whether this is the one of its `partners` whose figures count."""
        return self.partners.index == 0

    def of_leaders(self, everyones: Sequence[T]) -> list[T]:
        """Of a value from each worker, keep one for each data-parallel group.

        Args:
            everyones: The values in rank order, as `allgather_obj` gives them.

        Returns:
            The values in the order of `data_rank`.
        """
        return [everyones[rank] for rank in self._leaders]

    def spans_nodes(self, group: Group) -> bool:
        """Whether any group of its kind has workers on several nodes."""
        return any(len({self._hosts[rank] for rank in ranks}) > 1 for ranks in group.partition)


def workers_per_copy(shard_size: int | str | None, hosts: Sequence[str], width: int = 1) -> int:
    """The number that a `shard_size` stands for, where `width` workers split each layer."""
    workers, on_nodes = len(hosts), sorted(set(Counter(hosts).values()))
    if shard_size == "node" and len(on_nodes) > 1:
        raise ConfigurationError(
            f"shard_size is node, but the nodes have {' and '.join(map(str, on_nodes))} workers. "
            f"Start as many on each, or choose from: {', '.join(map(str, divisors(workers)))}."
        )
    size = on_nodes[0] if shard_size == "node" else int(shard_size or workers)
    fitting = [each for each in divisors(workers) if each % width == 0]
    _require("shard_size", size, workers, fitting, f" at tensor_parallel {width}" * (width > 1))
    return size


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _require(option: str, size: int, workers: int, fitting: list[int], given: str = "") -> None:
    if size not in fitting:
        raise ConfigurationError(
            f"{option} is {size}, which does not fit {workers} worker(s){given}. Choose from: "
            f"{', '.join(map(str, fitting))}; or start another number of workers."
        )


def _grid(order: Sequence[int], height: int, width: int) -> np.ndarray:
    """Blocks of so many rows of so many workers, each level sorted by its lowest rank."""
    blocks = np.reshape(order, (-1, height, width)).tolist()
    return np.array(sorted(sorted(map(sorted, block)) for block in blocks))


def _along(grid: np.ndarray, rank: int, *axes: int) -> Group:
    size = int(np.prod([grid.shape[axis] for axis in axes]))
    rows = np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(-1, size).tolist()
    partition = tuple(sorted(tuple(sorted(row)) for row in rows))
    own = next(ranks for ranks in partition if rank in ranks)
    return Group(own, own.index(rank), partition)
