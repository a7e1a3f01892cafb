"""Epochs of a dataset whose samples can be asked for: map-style, or a batch function."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DistributedSampler

from itw.data import orders, plan
from itw.data.fetch import Fetcher, Request, in_processes
from itw.data.plan import MicroBatch, Share
from itw.data.progress import as_progress
from itw.data.seeds import derive_seed, seeded
from itw.data.source import Recipe, Source
from itw.errors import CheckpointError, DataError

# A sampler is taken for endless once it is far past its data's length, and past this.
_ENDLESS_DRAWS = 50_000_000


class _Planned(NamedTuple):
    order: Any
    spans: Sequence[range]
    base: int
    """Samples in this epoch's earlier passes over the data."""


class IndexedSource(Source):
    """Each worker reads only the samples that the plan deals to it."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._fetcher = Fetcher(recipe.dataset, recipe.collate_fn)
        self._batched = recipe.batch_sampler is not None
        self._sampler = _whole(recipe.batch_sampler if self._batched else recipe.sampler)
        self._requests = _Refillable()
        self._processes: Any = None
        self._undrawn_epoch = 0
        self._kept: dict[tuple[int | None, int], Any] = {}
        self.lists_every_order = False
        """Set for a run that began by drawing even long orders whole, and must keep to them."""
        if self._sampler is None and not self._fetcher.is_function and not len(recipe.dataset):
            raise DataError("The dataset is empty. Check its path and any filter or split on it.")

    def pass_length(self) -> int | None:
        sizes = self.recipe.sizes
        if self._fetcher.is_function:
            return None
        if self._sampler is None:
            return plan.count_updates(len(self.recipe.dataset), sizes)
        if not hasattr(self._sampler, "__len__"):
            return None
        if not self._batched:
            return plan.count_updates(len(self._sampler), sizes)
        if not sizes.by_samples:
            in_batches = plan.Sizes(1, sizes.micro_batches, sizes.drop_last)
            return plan.count_updates(len(self._sampler), in_batches)
        # Only a draw tells the lengths. A copy keeps the sampler's own generator where it is.
        twin = copy.deepcopy(self._sampler, {id(self.recipe.dataset): self.recipe.dataset})
        with seeded(self.recipe.seed, self.recipe.split, 0, 0, "order"):
            return sum(1 for _ in plan.given_updates(map(len, self._drawn(twin)), sizes))

    def shares(self, epoch: int | None, start: int, count: int | None) -> Iterator[Share]:
        if self._fetcher.is_function and count is None:
            key = "evaluation_batches" if epoch is None else "steps_per_epoch"
            raise DataError(f"A batch function never ends, so set {key} to a count.")
        self._fetcher.tell_epoch(epoch)
        self._catch_up(epoch)
        mine, ahead = itertools.tee(self._deal(self._plan(epoch, start, count), epoch))
        batches = self._load(request for _, requests in ahead for request in requests)
        for share, _ in mine:
            for micro_batch in share.micro_batches:
                micro_batch.batch = next(batches)
            yield share

    def end_processes(self) -> None:
        self._processes = None

    def _deal(
        self, updates: Iterable[_Planned], epoch: int | None
    ) -> Iterator[tuple[Share, list[Request]]]:
        recipe = self.recipe
        rank, workers = recipe.peers.worker_mesh.data_rank, recipe.peers.worker_mesh.data_size
        for order, spans, base in updates:
            micro_batches, requests = [], []
            for span, filler in plan.deal(spans, rank, workers):
                position = base + span.start
                micro_batches.append(MicroBatch(None, len(span), position, filler))
                key = (recipe.seed, recipe.split, epoch, position, "load")
                indices = order[span.start : span.stop]
                if self._in_processes and isinstance(indices, torch.Tensor):
                    indices = indices.tolist()  # A slice would send the whole order along.
                requests.append(Request(indices, epoch, key))
            first, end = spans[0].start, spans[-1].stop
            yield Share(micro_batches, end - first, base + end), requests

    @property
    def _in_processes(self) -> bool:
        return bool(self.recipe.process_options["num_workers"]) and not self._fetcher.is_instant

    def _load(self, requests: Iterator[Request]) -> Iterator[Any]:
        if not self._in_processes:
            return map(self._fetcher.__getitem__, requests)
        if self._processes is None:
            self._processes = in_processes(
                self._fetcher, self.recipe.process_options, self._requests
            )
        self._requests.items = requests
        return iter(self._processes)

    def _plan(self, epoch: int | None, start: int, count: int | None) -> Iterator[_Planned]:
        """The updates from `start` on. A `count` beyond the data goes on into further passes."""
        sizes, base = self.recipe.sizes, 0
        for number in itertools.count():
            order, lengths = self._draw(epoch, number, start + (count or 0) * sizes.update)
            skip = max(start - base, 0)
            if count is None and skip > len(order):
                raise CheckpointError(
                    f"The run stopped {start} samples into an epoch, but the sampler now gives "
                    f"{len(order)}. Use the same data, or take only the weights with "
                    "initial_weights."
                )
            if lengths is None:
                updates = plan.even_updates(len(order), sizes, skip)
            else:
                updates = plan.given_updates(lengths, sizes, skip)
            found = 0
            for spans in itertools.islice(updates, count):
                found += 1
                yield _Planned(order, spans, base)
            if not found and not skip and count != 0:
                raise DataError(
                    f"The {self.recipe.split} data has {len(order)} samples, too few for one "
                    f"update of {sizes.update}. Add data, or turn drop_last off."
                )
            if count is None or epoch is None or (count := count - found) == 0:
                return
            base += len(order)

    def _draw(self, epoch: int | None, number: int, wanted: int) -> tuple[Any, list[int] | None]:
        """One pass's order, and the lengths of its micro-batches if a batch sampler sets them."""
        recipe = self.recipe
        if self._fetcher.is_function:
            return range(wanted), None
        key = (recipe.seed, recipe.split, epoch, number, "order")
        if self._sampler is None and not recipe.shuffle:
            return orders.InOrder(len(recipe.dataset)), None
        if self._sampler is None and self._is_long(recipe.dataset):
            return orders.Shuffled(len(recipe.dataset), *key), None
        if self._sampler is None:
            generator = torch.Generator().manual_seed(derive_seed(*key))
            return torch.randperm(len(recipe.dataset), generator=generator), None
        if (epoch, number) not in self._kept:
            self._kept = {at: kept for at, kept in self._kept.items() if at[0] == epoch}
            # The main worker's draw counts, since a private generator may differ between workers.
            self._kept[epoch, number] = recipe.peers.broadcast_obj(self._sample(epoch, key))
        drawn = self._kept[epoch, number]
        if self._batched:
            return [index for batch in drawn for index in batch], [len(batch) for batch in drawn]
        return drawn, None

    def _sample(self, epoch: int | None, key: tuple[object, ...]) -> list[Any]:
        for sampler in (self._sampler, getattr(self._sampler, "sampler", None)):
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
        if self.recipe.peers.global_rank() != 0:
            return []
        most = None
        is_endless = not hasattr(self._sampler, "__len__")
        if self.recipe.steps and (is_endless or self._is_long(self._sampler)):
            sizes = self.recipe.sizes
            by_batches = self._batched and not sizes.by_samples
            most = (self.steps() or 0) * (sizes.micro_batches if by_batches else sizes.update)
        with seeded(*key):
            drawn = self._drawn(itertools.islice(self._sampler, most), is_cut=most is not None)
            return [list(map(_index, item)) if self._batched else _index(item) for item in drawn]

    def _is_long(self, order: Any) -> bool:
        return len(order) > orders.LONGEST_LISTED and not self.lists_every_order

    def _drawn(self, items: Iterable[Any], *, is_cut: bool = False) -> Iterator[Any]:
        """A slow sampler is making progress, so an endless one must be told apart here."""
        recipe, unit, total = self.recipe, "batches" if self._batched else "indices", 0
        length = len(recipe.dataset) if hasattr(recipe.dataset, "__len__") else 0
        claimed = len(self._sampler) if hasattr(self._sampler, "__len__") else 0
        most = math.inf if is_cut else max(_ENDLESS_DRAWS, 10 * length)
        said = f"Drawing the {recipe.split} sampler's order: {{:,}} {unit} so far.".format
        for number, item in enumerate(as_progress(items, recipe.peers, said)):
            total += len(item) if self._batched and hasattr(item, "__len__") else 1
            if total > most and number > 2 * claimed:
                raise DataError(
                    f"The {recipe.split} sampler has given {total:,} indices, and seems never to "
                    "end. For an endless one, set steps_per_epoch and give it no __len__."
                )
            yield item

    def _catch_up(self, epoch: int | None) -> None:
        """Draw the epochs that a resumed run skips, so that a private generator moves past them."""
        if epoch is None or self._sampler is None:
            return
        said = f"Drawing the sampler's earlier epochs again: {{}} of {epoch}.".format
        for earlier in as_progress(range(self._undrawn_epoch, epoch), self.recipe.peers, said):
            for _ in self._plan(earlier, 0, self.steps()):
                pass
        self._undrawn_epoch = epoch + 1


class _Refillable:
    """A sampler whose contents change, so that persistent loader processes can be kept."""

    items: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.items


def _index(item: Any) -> Any:
    return item.item() if isinstance(item, torch.Tensor) and item.ndim == 0 else item


def _whole(sampler: Any) -> Any:
    """Undo a `DistributedSampler`'s sharding and padding: the plan does the dealing."""
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    elif isinstance(getattr(sampler, "sampler", None), DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.sampler = _whole(sampler.sampler)
    return sampler
