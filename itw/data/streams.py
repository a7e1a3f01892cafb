"""Epochs of a stream, which can only be read in order.

Every worker reads all of a plain stream and keeps its own micro-batches, so the result is that of
one process. A stream that shards itself gives each worker different samples, and all are used.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from itw.data import plan
from itw.data.batches import collate, fingerprint
from itw.data.fetch import in_processes
from itw.data.plan import MicroBatch, Share
from itw.data.progress import as_progress
from itw.data.seeds import seed_all
from itw.data.source import Recipe, Source, require_shared
from itw.errors import CheckpointError, DataError, UnsupportedError
from itw.messages import notice


class _Chunk(NamedTuple):
    batch: Any
    size: int
    state: Any
    last: bool
    process: int = 0


@dataclass
class _Reader(IterableDataset[_Chunk]):
    """Cuts one pass into micro-batches, here or in loader processes."""

    dataset: Any
    sizes: plan.Sizes
    collate: Callable[[Any], Any]
    key: tuple[object, ...]
    stateful: bool
    start: int = 0
    """The samples that the stream's own state has passed."""
    resume_at: int = 0
    """Updates are counted from here, since those before may have had another size."""
    places: dict[int, Any] = field(default_factory=dict)
    """Where each of several loader processes was, the one that was heard last at the end."""

    def __iter__(self) -> Iterator[_Chunk]:
        info = get_worker_info()
        process = info.id if info else 0
        at, samples = self.start, None
        if self.places and process <= list(self.places)[-1]:
            yield _Chunk(None, 0, None, False)  # It is a later one's turn.
        if process in self.places:
            at, state, ended = self.places[process]
            if ended:
                return
            self.dataset.load_state_dict(state)
        while True:
            seed_all(*self.key, process, at, "load")
            samples = iter(self.dataset) if samples is None else samples
            wanted = self._size_at(at)
            taken = list(itertools.islice(samples, wanted))
            state = self.dataset.state_dict() if self.stateful else None
            # Several processes can do without a state that no checkpoint could hold.
            state = None if info and info.num_workers > 1 and not _is_plain(state) else state
            state = copy.deepcopy(state)
            last = len(taken) < wanted
            yield _Chunk(self.collate(taken) if taken else None, len(taken), state, last, process)
            if last:
                return
            at += wanted

    def _size_at(self, at: int) -> int:
        batch, update = self.sizes.batch, self.sizes.update
        if at < self.resume_at:
            return min(batch, update - at % update, self.resume_at - at)
        return min(batch, update - (at - self.resume_at) % update)


class StreamSource(Source):
    """Reads a stream in order, and remembers its place for a checkpoint."""

    is_stream = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if recipe.sampler is not None or recipe.batch_sampler is not None:
            raise DataError("A stream sets its own order, so it takes no sampler.")
        dataset = recipe.dataset
        self._self_sharding: bool | None = getattr(dataset, "self_sharding", None)
        self._declared = bool(self._self_sharding)
        self._processes = recipe.process_options["num_workers"]
        if self._processes > 1 and not getattr(dataset, "shards_across_loader_processes", False):
            # More would each read the whole stream, and repeat its samples.
            self._processes = 1
            if recipe.peers.global_rank() == 0:
                notice(
                    "One loader process reads this stream. If it splits itself by "
                    "get_worker_info(), set shards_across_loader_processes = True on it."
                )
        self._stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._pass, self._read, self._exhausted = 0, 0, False
        self._state: Any = None
        self._places: dict[int, Any] = {}
        """For each of several loader processes: its samples, its state, and whether it ended."""
        self._chunks: Iterator[_Chunk] | None = None
        self._spare: _Chunk | None = None

    def pass_length(self) -> int | None:
        if self._self_sharding or not hasattr(self.recipe.dataset, "__len__"):
            return None
        return plan.count_updates(len(self.recipe.dataset), self.recipe.sizes)

    def shares(self, epoch: int | None, start: int, count: int | None) -> Iterator[Share]:
        # With a count, an epoch takes the stream up where the last one left it.
        if epoch is None or (count is None and start == 0):
            self._begin_pass(epoch or 0)
        while count != 0:
            fresh = self._read == 0 and not self._exhausted
            if self._chunks is None:
                self._chunks = self._open(evaluating=epoch is None)
            take = self._own_share if self._self_sharding else self._dealt_share
            share = take(self._chunks, start)
            if share:
                start, count = share.end, count and count - 1
                yield share
            elif all(self.recipe.peers.allgather_obj(fresh)):
                raise DataError(
                    f"The {self.recipe.split} stream gave too few samples for one update in pass "
                    f"{self._pass}. Check its source, and that __iter__ starts it anew."
                )
            elif count is None or epoch is None:
                return
            else:
                self._begin_pass(self._pass + 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "pass": self._pass,
            "read": self._read,
            "exhausted": self._exhausted,
            "state": self._state,
            "self_sharding": self._self_sharding,
            "processes": {"count": self._processes, "places": dict(self._places)},
        }

    def load_states(self, states: list[Any]) -> None:
        mesh, saved = self.recipe.peers.worker_mesh, states[0]
        if len(states) == mesh.data_size:
            saved = states[mesh.data_rank]
            self._self_sharding = saved["self_sharding"]
        elif saved["self_sharding"] or self._self_sharding:
            part_way = any(not state["exhausted"] or state["state"] is not None for state in states)
            if part_way:
                raise UnsupportedError(
                    f"This stream shards itself, and was saved part-way on {len(states)} workers. "
                    f"Resume on {len(states)} workers, or take only the weights (initial_weights)."
                )
        self._pass, self._read, self._exhausted = saved["pass"], saved["read"], saved["exhausted"]
        self._state = saved["state"] if self._stateful and self._processes <= 1 else None
        earlier, self._chunks = saved.get("processes"), None
        fits = earlier and earlier["count"] == self._processes and self._stateful
        self._places = earlier["places"] if fits else {}
        self._restore()

    def end_processes(self) -> None:
        if self._processes and self._chunks is not None:
            self._chunks = None
            self._restore()

    def _restore(self) -> None:
        if self._state is not None:
            self.recipe.dataset.load_state_dict(copy.deepcopy(self._state))

    def _begin_pass(self, number: int) -> None:
        if self._processes and self._exhausted:
            self._restore()  # The loader process moved on with its own copy of the stream.
        self._pass, self._read, self._exhausted, self._chunks = number, 0, False, None
        self._places = {}

    def _open(self, *, evaluating: bool) -> Iterator[_Chunk]:
        recipe = self.recipe
        if not evaluating and hasattr(recipe.dataset, "set_epoch"):
            recipe.dataset.set_epoch(self._pass)
        rank = recipe.peers.worker_mesh.data_rank if self._declared else 0
        key = recipe.seed, recipe.split, self._pass, rank
        stateful = self._stateful and not evaluating
        reader = _Reader(recipe.dataset, recipe.sizes, recipe.collate_fn or collate, key, stateful)
        if any(state is None for _, state, _ in self._places.values()):
            self._places = {}
        restored = bool(self._places) or (stateful and self._state is not None)
        if self._processes <= 1:
            reader.start, reader.resume_at = self._read * restored, self._read
        reader.places = dict(self._places)
        readers: Any = reader
        if self._processes:
            options = {"num_workers": self._processes, "persistent_workers": False}
            readers = in_processes(reader, recipe.process_options | options)
        chunks: Iterator[_Chunk] = iter(() if self._exhausted else readers)
        if not evaluating:
            chunks = self._at_saved_place(chunks, restored=restored)
        if recipe.peers.worker_mesh.data_size > 1 and self._spare is None:
            chunks = self._compare_first(chunks)
        return chunks

    def _at_saved_place(self, chunks: Iterator[_Chunk], *, restored: bool) -> Iterator[_Chunk]:
        """A collective. Replay what was read before, and refuse a stream that ends too soon."""
        recipe, place = self.recipe, self._read * (not self._exhausted)
        found = place
        if place and not restored:
            found = self._replay(chunks)
        elif place:
            # Its own length may be an estimate, so that counts only if nothing is left.
            first, chunks = _first_with_samples(chunks)
            if not first and hasattr(recipe.dataset, "__len__"):
                found = len(recipe.dataset)
        for rank, (has, needs) in enumerate(recipe.peers.allgather_obj((found, place))):
            if has < needs:
                raise CheckpointError(
                    f"The run stopped {needs} samples into the {recipe.split} stream, but on "
                    f"worker {rank} that now ends after {has}. Use the same data, or take only "
                    "the weights with initial_weights."
                )
        return chunks

    def _replay(self, chunks: Iterator[_Chunk]) -> int:
        """Read up to the saved place, and return how far that got."""
        found, fix = 0, "" if self._stateful else " A stream with a state_dict is not replayed."

        def describe(_: int) -> str:
            return f"Replaying the {self.recipe.split} stream: {found:,} of {self._read:,}.{fix}"

        for chunk in as_progress(chunks, self.recipe.peers, describe):
            self._note_state(chunk)
            if (found := found + chunk.size) >= self._read:
                break
        return found

    def _note_state(self, chunk: _Chunk) -> None:
        if self._processes <= 1:
            self._state = chunk.state
        elif chunk.size or chunk.last:
            read = self._places.pop(chunk.process, (0,))[0] + chunk.size
            self._places[chunk.process] = read, chunk.state, chunk.last

    def _compare_first(self, chunks: Iterator[_Chunk]) -> Iterator[_Chunk]:
        """Learn whether the stream shards itself, and find a batch that fillers can copy."""
        peers, sizes = self.recipe.peers, self.recipe.sizes
        first, chunks = _first_with_samples(chunks)
        marks = peers.allgather_obj(fingerprint(first.batch) if first else None)
        require_shared(self.recipe, marks)
        groups = peers.worker_mesh.data_size
        if self._self_sharding is None and any(marks):
            self._self_sharding = len(set(marks)) > 1
            if self._self_sharding and peers.global_rank() == 0:
                notice(
                    f"The {self.recipe.split} stream differs between workers: all of it is used."
                )
        if self._self_sharding and sizes.update % (sizes.batch * groups):
            raise UnsupportedError(
                f"This stream shards itself, so global_batch_size ({sizes.update}) must be a "
                f"multiple of batch_size ({sizes.batch}) times the workers ({groups})."
            )
        if any(marks):
            source = next(rank for rank, mark in enumerate(marks) if mark)
            self._spare = peers.broadcast_obj(first and first._replace(state=None), source)
        return chunks

    def _next(self, chunks: Iterator[_Chunk]) -> _Chunk | None:
        for chunk in chunks:
            self.recipe.peers.job.watchdog.tick()  # An update may span very many workers' chunks.
            self._read += chunk.size
            self._note_state(chunk)
            self._exhausted = chunk.last and self._processes <= 1
            if chunk.size:
                return chunk
        self._exhausted = True
        return None

    def _dealt_share(self, chunks: Iterator[_Chunk], start: int) -> Share | None:
        mesh, sizes = self.recipe.peers.worker_mesh, self.recipe.sizes
        update, at = [], start
        while at - start < sizes.update and (chunk := self._next(chunks)):
            update.append((chunk, at))
            at += chunk.size
        if not update or (sizes.drop_last and at - start < sizes.update):
            return None
        dealt = plan.deal(update, mesh.data_rank, mesh.data_size)
        mine = [MicroBatch(c.batch, c.size, position, filler) for (c, position), filler in dealt]
        return Share(mine, at - start, at)

    def _own_share(self, chunks: Iterator[_Chunk], start: int) -> Share | None:
        peers, sizes = self.recipe.peers, self.recipe.sizes
        rank, workers = (mesh := peers.worker_mesh).data_rank, mesh.data_size
        taken = [self._next(chunks) for _ in range(-(-sizes.micro_batches // workers))]
        counts = mesh.of_leaders(peers.allgather_obj([chunk.size for chunk in taken if chunk]))
        samples, rounds = sum(map(sum, counts)), max(map(len, counts))
        if not samples or (sizes.drop_last and samples < sizes.update):
            return None
        mine = []
        for turn, chunk in enumerate(taken[:rounds]):
            shown = chunk or self._spare
            assert shown is not None
            position = start + (turn * workers + rank) * sizes.batch
            mine.append(MicroBatch(shown.batch, shown.size, position, chunk is None))
        return Share(mine, samples, start + sizes.update)


def _first_with_samples(chunks: Iterator[_Chunk]) -> tuple[_Chunk | None, Iterator[_Chunk]]:
    """That chunk, and all of them as they were."""
    seen = []
    for chunk in chunks:
        seen.append(chunk)
        if chunk.size:
            return chunk, itertools.chain(seen, chunks)
    return None, iter(seen)


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | str | bytes | Tensor)
