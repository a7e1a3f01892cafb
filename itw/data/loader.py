"""The loader that strategies hand out: `DataLoader`'s arguments, dealt out by the epoch plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from itw.data.batches import fingerprint
from itw.data.fetch import is_batch_function
from itw.data.indexed import IndexedSource
from itw.data.plan import Peers, Share, Sizes
from itw.data.seeds import generators_kept, seed_all
from itw.data.source import Recipe, Source, require_shared
from itw.data.streams import StreamSource
from itw.errors import ConfigurationError, DataError, UnsupportedError

_PROCESS_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class ShardedLoader:
    """Yields this worker's micro-batches. Its length is the number of updates in an epoch.

    Get one from `strategy.create_dataloader`.

    Args:
        peers: The strategy, which tells this worker's rank and takes each batch's weight.
        dataset: A map-style dataset, a stream, or a function that returns a batch.
        batch_size: The samples in one worker's micro-batch.
        shuffle: Whether each epoch has an order of its own, the same at any worker count.
        sampler: The order of the whole epoch. A `DistributedSampler`'s sharding is undone.
        batch_sampler: The indices of every micro-batch of the epoch.
        num_workers: Loader processes on each worker.
        collate_fn: Joins samples. The default is torch's, extended to dataclasses.
        pin_memory: As for `DataLoader`. It is ignored without a GPU.
        drop_last: Whether to leave out a last update that is not full.
        generator: Its initial seed decides the order. By default the main worker draws a
            seed.
        **options: `DataLoader`'s other keyword arguments.

    Raises:
        ConfigurationError: An argument is unknown or wrong, or cannot be honoured.
        DataError: The dataset is empty or of no known kind, or is a stream with a sampler.
    """

    def __init__(
        self,
        peers: Peers,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> None:
        _check(batch_size, shuffle, sampler, batch_sampler, options)
        options = {name: value for name, value in options.items() if name in _PROCESS_OPTIONS}
        options.update(num_workers=num_workers, pin_memory=pin_memory and torch.cuda.is_available())
        sizes = Sizes(batch_size, batch_size * peers.worker_mesh.data_size, drop_last)
        self.recipe = Recipe(
            dataset, peers, sizes, bool(shuffle), sampler, batch_sampler, collate_fn, options
        )
        self.recipe.seed = generator.initial_seed() if generator else None
        self.source = _source_for(self.recipe)
        self.driver: Callable[[], Iterator[Any]] | None = None
        """Set by a trainer, so that a plain loop over this loader goes through its machinery."""
        self._epoch = 0

    @classmethod
    def like(cls, peers: Peers, loader: DataLoader[Any]) -> ShardedLoader:
        """Make the sharded form of a `DataLoader`.

        Args:
            peers: The strategy.
            loader: The loader whose dataset and settings are taken. It is left unchanged.

        Returns:
            A loader whose batch size is that of `loader`, on each worker.

        Raises:
            UnsupportedError: `loader` has `batch_size=None`.
        """
        options = {name: getattr(loader, name) for name in _PROCESS_OPTIONS}
        options["collate_fn"] = None if loader.collate_fn is default_collate else loader.collate_fn
        batches: Any = loader.batch_sampler
        if batches is not None and type(batches) is not BatchSampler:
            options["batch_sampler"] = batches
        elif batches is None:
            options["batch_size"] = None
        else:
            options |= {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
            if not isinstance(loader.dataset, IterableDataset):
                options |= _order_of(batches.sampler, loader.dataset)
        return cls(peers, loader.dataset, generator=loader.generator, **options)

    @property
    def dataset(self) -> Any:
        """The whole dataset, not this worker's part of it."""
        return self.recipe.dataset

    @property
    def batch_size(self) -> int:
        """The samples in a full micro-batch of one worker."""
        return self.recipe.sizes.batch

    @property
    def sampler(self) -> Any:
        """The user's sampler. Without one, the loader stands in, for `sampler.set_epoch(n)`."""
        return self if self.recipe.sampler is None else self.recipe.sampler

    @property
    def is_plain(self) -> bool:
        """Whether the dataset's length alone decides an epoch's."""
        recipe = self.recipe
        return recipe.sampler is None and recipe.batch_sampler is None and not self.source.is_stream

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this call, each pass is the next epoch.

        Args:
            epoch: Counted from 0. It decides the order and the random numbers.
        """
        self._epoch = epoch

    def length(self) -> int | None:
        """The updates in an epoch, or None if that cannot be known."""
        return self.source.steps() or self.source.pass_length()

    def __len__(self) -> int:
        if (length := self.length()) is None:
            raise TypeError("This data has no length. Set steps_per_epoch to give it one.")
        return length

    def __bool__(self) -> bool:
        return True

    def shares(self, epoch: int | None, position: int = 0, done: int = 0) -> Iterator[Share]:
        """Read the rest of an epoch, update by update. Trainers call this.

        Args:
            epoch: Counted from 0, or None for an evaluation.
            position: The place in the epoch's order at which to start.
            done: The updates already taken in this epoch.

        Returns:
            An iterator of this worker's share of each update.
        """
        if most := self.recipe.most_batches:
            shares = self._first_batches(most)
        else:
            steps = self.source.steps()
            shares = self.source.shares(epoch, position, steps and max(steps - done, 0))
        return self._compared(shares) if self.recipe.peers.worker_mesh.partners.size > 1 else shares

    def _compared(self, shares: Iterator[Share]) -> Iterator[Share]:
        """Parts of different samples would still give all of their workers one loss."""
        for share in itertools.islice(shares, 1):
            batches = [micro.batch for micro in share.micro_batches]
            require_shared(self.recipe, self.recipe.peers.allgather_obj(fingerprint(batches)))
            yield share
        yield from shares

    def _first_batches(self, count: int) -> Iterator[Share]:
        mesh = self.recipe.peers.worker_mesh
        rank, workers = mesh.data_rank, mesh.data_size
        for turn, share in enumerate(self.source.shares(None, 0, -(-count // workers))):
            share.micro_batches[0].filler |= turn * workers + rank >= count
            yield share

    def __iter__(self) -> Iterator[Any]:
        return self.driver() if self.driver else self._by_hand()

    def _by_hand(self) -> Iterator[Any]:
        recipe, peers = self.recipe, self.recipe.peers
        if recipe.seed is None:
            recipe.seed = peers.broadcast_obj(int(torch.randint(2**62, ())))
        epoch, self._epoch = self._epoch, self._epoch + 1
        with generators_kept():
            for share in self.shares(epoch):
                for micro in share.micro_batches:
                    # Without gradients, only sharded parameters need every worker to take part.
                    if micro.filler and not (torch.is_grad_enabled() or peers.shards_parameters):
                        continue
                    seed_all(recipe.seed, recipe.split, epoch, micro.position, "compute")
                    scale = micro.size * peers.worker_mesh.data_size / share.samples
                    peers.runtime.weigh(0.0 if micro.filler else scale, filler=micro.filler)
                    try:
                        yield micro.batch
                    finally:
                        peers.runtime.weigh()


def _source_for(recipe: Recipe) -> Source:
    dataset = recipe.dataset
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if indexed or is_batch_function(dataset):
        return IndexedSource(recipe)
    if hasattr(dataset, "__iter__"):
        return StreamSource(recipe)
    raise DataError(
        f"A {type(dataset).__name__} is not a dataset. Give a Dataset, an IterableDataset, "
        "a DataLoader, or a function that returns a batch."
    )


def _order_of(sampler: Any, dataset: Any) -> dict[str, Any]:
    if type(sampler) in (SequentialSampler, RandomSampler) and sampler.data_source is dataset:
        if type(sampler) is SequentialSampler:
            return {}
        if not sampler.replacement and len(sampler) == len(dataset):
            return {"shuffle": True}
    return {"sampler": sampler}


def _check(size: Any, shuffle: Any, sampler: Any, batches: Any, options: dict[str, Any]) -> None:
    if size is None:
        raise UnsupportedError(
            "batch_size=None hides how many samples a batch holds. Use batch_size=1 with "
            "collate_fn=lambda items: items[0], and override batch_weight if batches differ."
        )
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise ConfigurationError(f"batch_size must be a whole number of 1 or more, not {size!r}.")
    if sum([bool(shuffle), sampler is not None, batches is not None]) > 1:
        raise ConfigurationError("Give only one of shuffle, sampler and batch_sampler.")
    if options.get("in_order") is False:
        raise UnsupportedError("in_order=False would make the result depend on timing. Remove it.")
    if unknown := set(options) - {*_PROCESS_OPTIONS, "pin_memory_device", "in_order"}:
        raise ConfigurationError(f"DataLoader has no argument {', '.join(sorted(unknown))}.")
