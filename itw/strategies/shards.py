"""Which part of a whole tensor this worker holds, told the same way for every engine."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from itw.strategies.collectives import Collectives
from itw.strategies.subgroup import Subgroup, part_sizes

# State that torch's optimizers keep once per parameter, whatever the parameter's shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# The whole tensors that one collective joins, unless a single one is larger.
_BULK_BYTES = 1 << 25


class Span(NamedTuple):
    """A shard's place, without its values."""

    start: int
    length: int
    columns: range | None = None

    def of(self, whole: Tensor) -> Tensor:
        """Those elements of `whole`: a view if it is contiguous, and flat unless of `columns`."""
        if self.columns is None:
            return whole.reshape(-1)[self.start : self.start + self.length]
        return whole[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    @property
    def rows(self) -> range:
        assert self.columns
        return range(
            self.start // len(self.columns), (self.start + self.length) // len(self.columns)
        )


class Shard(NamedTuple):
    """A whole tensor, or a flat run of its elements in row-major order. Shares the storage."""

    tensor: Tensor
    shape: torch.Size
    start: int | None = None
    """None if the tensor is whole, and so the same on every worker."""
    columns: range | None = None
    """For a piece of a split layer: the run is whole rows of just these columns of a matrix."""
    is_copy: bool = False
    """Whether another worker holds the same run, and is the one to save it and to count it."""

    @property
    def span(self) -> Span:
        """Where it lies in the whole."""
        return Span(self.start or 0, self.tensor.numel(), self.columns)


class _Mark(NamedTuple):
    original: Tensor
    shape: torch.Size
    start: int
    local: Callable[[Tensor], Tensor]
    columns: range | None
    is_copy: bool


class Keeper(NamedTuple):
    """This worker's part in the state of a tensor that is sharded, but stepped whole."""

    holds: bool
    """Whether it has the whole state. If not, it has only the `flags_in` it."""
    saves: bool
    """True on one worker."""


_marks = WeakIdKeyDictionary()
_keepers: WeakKeyDictionary[Optimizer, dict[Tensor, Keeper]] = WeakKeyDictionary()


def keepers_of(optimizer: Optimizer) -> dict[Tensor, Keeper]:
    """The live table of its handles whose state is not cut like the shard."""
    return _keepers.setdefault(optimizer, {})


def flags_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """What an optimizer may look up for a parameter that it does not step, such as its kind."""
    return {k: v for k, v in state.items() if v is None or isinstance(v, int | float | str)}


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of some state, with `change` applied to each tensor at any depth."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    if isinstance(value, deque):
        return deque((map_tensors(item, change) for item in value), value.maxlen)
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    changed = copy.copy(value)
    for key, item in value.items():
        changed[key] = map_tensors(item, change)
    return changed


def mark_shard(
    tensor: Tensor,
    original: Tensor,
    shape: torch.Size,
    start: int,
    local: Callable[[Tensor], Tensor] = Tensor.detach,
    columns: range | None = None,
    is_copy: bool = False,
) -> None:
    """Record that `tensor` stands for part of `original`; `local` gives its elements."""
    _marks[tensor] = _Mark(original, shape, start, local, columns, is_copy)


def unmark_shard(tensor: Tensor) -> None:
    """Treat `tensor` as whole again."""
    _marks.pop(tensor, None)


def original_of(tensor: Tensor) -> Tensor:
    """The user's parameter that `tensor` stands for."""
    return _marks[tensor].original if tensor in _marks else tensor


def stand_ins() -> list[tuple[Tensor, Tensor]]:
    """Every living tensor that stands for a part of a parameter, with that parameter."""
    return [(tensor, mark.original) for tensor, mark in _marks.items()]


def shard_of(tensor: Tensor, like: Tensor | None = None) -> Shard:
    """Locate a parameter or buffer, or an optimizer state that is laid out `like` a parameter."""
    mark = _marks.get(tensor if like is None else like)
    if mark is None:
        return Shard(tensor.detach(), tensor.shape)
    return Shard(mark.local(tensor), mark.shape, mark.start, mark.columns, mark.is_copy)


def follows_parameter(key: str, value: Any, shape: torch.Size) -> bool:
    """Whether an optimizer state has one element for each of its parameter's."""
    return isinstance(value, Tensor) and value.shape == shape and key not in _COUNTERS


def cut(shard: Shard, whole: Tensor) -> Tensor:
    """The elements of `whole` that `shard` stands for: a view, where they can be one."""
    return whole if shard.start is None else shard.span.of(whole).reshape(-1)


def paste(span: Span, values: Tensor, whole: Tensor) -> None:
    """Copy a shard's values to their place in a contiguous whole."""
    (target := span.of(whole)).copy_(values.view_as(target))


def once_each(spans: Sequence[Span]) -> list[Span]:
    """The workers' spans, with an empty one for each that an earlier worker holds too."""
    firsts = {span: at for at, span in reversed(list(enumerate(spans)))}
    return [span if firsts[span] == at else Span(0, 0) for at, span in enumerate(spans)]


def fill(shard: Shard, whole: Tensor) -> None:
    """Copy the shard's part of `whole` into it."""
    shard.tensor.copy_(cut(shard, whole))


def join_shards(peers: Collectives, shard: Shard) -> Tensor:
    """The whole tensor that this is a part of. This is a collective."""
    return next(join_all(peers, [shard]))


def join_all(peers: Collectives, shards: Sequence[Shard]) -> Iterator[Tensor]:
    """`join_shards` for many, with few collectives. Every worker must take all of the results."""
    if not shards:
        return
    spans, first, held = _spans_of_holders(peers, shards), 0, 0
    for at, shard in enumerate(shards):
        size = shard.shape.numel() * shard.tensor.element_size()
        if held and held + size > _BULK_BYTES:
            yield from _join(peers, shards[first:at], spans[first:at])
            first, held = at, 0
        held += size
    yield from _join(peers, shards[first:], spans[first:])


def _spans_of_holders(peers: Collectives, shards: Sequence[Shard]) -> list[list[Span]]:
    """For each shard, what each of the workers that hold a copy between them is to send."""
    holders = peers.worker_mesh.holders
    table = torch.zeros(len(shards), holders.size, 4, dtype=torch.int64)
    places = ((*s.span[:2], s.columns or range(0)) for s in shards)
    table[:, holders.index] = torch.tensor([(a, n, c.start, c.stop) for a, n, c in places])
    return [
        once_each(
            [Span(start, length, range(*columns) or None) for start, length, *columns in rows]
        )
        for rows in peers._reduced(table, group=holders).tolist()
    ]


def _join(peers: Collectives, shards: Sequence[Shard], spans: list[list[Span]]) -> list[Tensor]:
    holders, pairs = peers.worker_mesh.holders, list(zip(shards, spans, strict=True))
    sizes = [[span.length * s.tensor.element_size() for span in its] for s, its in pairs]
    flats = (
        s.tensor.to(peers.device()).reshape(-1)[: its[holders.index].length] for s, its in pairs
    )
    own, by_worker = [flat.view(torch.uint8) for flat in flats], list(zip(*sizes, strict=True))
    if holders.size == 1:
        runs = [each.clone() for each in own]
    elif len(own) == 1:  # It may be too large for further copies.
        runs = [peers._gathered(own[0], sizes[0], holders)]
    else:  # Not `all_gather`, to which a worker adds nothing during a filler micro-batch.
        joined = peers._gathered(torch.cat(own), list(map(sum, by_worker)), holders)
        parts = joined.split([size for its in by_worker for size in its])
        runs = [torch.cat(parts[at :: len(own)]) for at in range(len(own))]
    typed = (run.view(shard.tensor.dtype) for run, shard in zip(runs, shards, strict=True))
    return [assemble(run, s.shape, its) for run, (s, its) in zip(typed, pairs, strict=True)]


def assemble(runs: Tensor, shape: torch.Size, spans: Sequence[Span]) -> Tensor:
    """The whole tensor, from its shards' values end to end."""
    starts = [span.start for span in spans if span.length]
    if starts == sorted(starts) and not any(span.columns for span in spans):
        return runs.view(shape)
    whole = runs.new_empty(shape)
    for span, values in zip(spans, runs.split([span.length for span in spans]), strict=True):
        paste(span, values, whole)
    return whole


def as_stored(peers: Collectives, shards: Mapping[str, Shard]) -> dict[str, Shard]:
    """Flat runs that hold each element once, as a checkpoint has them. A copy becomes empty.

    It is a collective among the workers of a split layer, which trade their columns for rows.
    """
    stored = dict(shards)
    for key, shard in sorted(shards.items()):
        if shard.is_copy or (shard.columns and not shard.tensor.numel()):
            stored[key] = Shard(shard.tensor[:0], shard.shape, 0)
        elif shard.columns:
            stored[key] = _as_rows(Subgroup(peers.job, peers.worker_mesh.tensor), shard)
    return stored


def _as_rows(group: Subgroup, shard: Shard) -> Shard:
    rows, width = shard.span.rows, shard.shape[1]
    heights = part_sizes(len(rows), group.size)
    shapes = [(heights[group.index], each) for each in part_sizes(width, group.size)]
    received = group.trade(shard.tensor.view(len(rows), -1).split(heights), shapes)
    start = (rows.start + sum(heights[: group.index])) * width
    # A device may have no room for a second copy of every such weight and its optimizer state.
    return Shard(torch.cat(received, 1).view(-1).cpu(), shard.shape, start)


def stepped_by(*optimizers: Optimizer) -> set[Tensor]:
    """Every tensor that these optimizers step."""
    return {p for each in optimizers for group in each.param_groups for p in group["params"]}


def rebind(optimizer: Optimizer, handles: Mapping[Tensor, Tensor]) -> None:
    """Point an optimizer at the tensors that stand for its parameters, cutting its state to fit."""
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            new = group["params"][place] = handles.get(old, old)
            cut_state(optimizer, new, optimizer.state.pop(old, None))


def cut_state(optimizer: Optimizer, handle: Tensor, state: dict[str, Any] | None) -> None:
    """Give the optimizer a parameter's state, with each whole tensor cut to what `handle` holds."""
    if state and (keeper := keepers_of(optimizer).get(handle)):
        optimizer.state[handle] = {
            key: value if key in _COUNTERS else map_tensors(value, lambda t: t.to(handle.device))
            for key, value in (state if keeper.holds else flags_in(state)).items()
        }
        return
    if not state or not handle.numel():
        return
    optimizer.state[handle] = state = dict(state)
    for key, value in state.items():
        # One of FSDP's shards has the whole's shape, but a type of its own.
        if follows_parameter(key, value, shard_of(handle).shape) and type(value) is Tensor:
            state[key] = torch.empty_like(handle)
            fill(shard_of(state[key], like=handle), value.to_dense())
