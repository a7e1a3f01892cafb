"""Hand tensors and optimizer state from one engine's shards to the next one's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from itw.strategies.core import StrategyCore
from itw.strategies.owners.traits import family_of
from itw.strategies.shards import (
    Shard,
    cut_state,
    fill,
    follows_parameter,
    join_shards,
    keepers_of,
    map_tensors,
    original_of,
    shard_of,
    stepped_by,
)


def refill(peers: StrategyCore, new: Shard, old: Shard) -> None:
    """Copy between two cuts of one tensor. A collective if `old` is a part."""
    peers.job.watchdog.tick()
    if old.start is None:
        fill(new, old.tensor)
        return
    moved = new.start is None or old.span != new.span
    if peers.sum_in_place(torch.tensor([int(moved)])):
        fill(new, join_shards(peers, old))
    else:
        new.tensor.copy_(old.tensor)


class _Cut(NamedTuple):
    """One parameter's state, where each worker has what goes with its own elements."""

    parts: dict[str, Shard]
    """Each tensor that is laid out like the parameter."""
    rest: dict[str, Any]
    dtype: torch.dtype
    """The parameter's."""


class _Owned(NamedTuple):
    """One parameter's state, where one worker has it whole. On the others it is empty."""

    state: dict[str, Any]


class CarriedState:
    """Takes an optimizer's state out, and points it at the originals. This is a collective.

    `order` has all of these, in the same order on every worker.
    """

    def __init__(self, peers: StrategyCore, optimizer: Optimizer, order: list[Tensor]) -> None:
        self._peers, self._order, family = peers, order, family_of(optimizer)
        held = [
            p for each in family for p in (*stepped_by(each), *each.state) if torch.is_tensor(p)
        ]
        handles = {original_of(each): each for each in held if original_of(each) is not each}
        tables = {id(each.state): each for each in reversed(family)}  # A wrapper may share one.
        self._states = {each: self._take(each, handles) for each in tables.values()}
        for each in family:
            keepers_of(each).clear()
            for group in each.param_groups:
                group["params"][:] = map(original_of, group["params"])

    def give_back(self) -> None:
        """A collective. Each old part is freed as soon as it has been handed on."""
        for optimizer, states in self._states.items():
            handles = {original_of(each): each for each in stepped_by(optimizer)}
            for at in sorted(states):
                state, handle = states.pop(at), handles.get(self._order[at])
                if handle is None:  # It has been taken out of the optimizer.
                    continue
                if isinstance(state, _Owned) or handle in keepers_of(optimizer):
                    cut_state(optimizer, handle, self._whole(state))
                elif (recut := self._recut(state, handle)) and handle.numel():
                    optimizer.state[handle] = recut

    def _take(
        self, optimizer: Optimizer, handles: dict[Tensor, Tensor]
    ) -> dict[int, _Cut | _Owned]:
        found: dict[int, _Cut | _Owned] = {}
        outlines: dict[int, Any] = {}
        for at, original in enumerate(self._order):
            handle = handles.get(original, original)
            state, keeper = optimizer.state.pop(handle, None), keepers_of(optimizer).get(handle)
            if state and keeper and keeper.saves:
                found[at] = _Owned(state)
                outlines[at] = None
            elif state and not keeper:
                like = [key for key in state if follows_parameter(key, state[key], handle.shape)]
                parts = {key: shard_of(state[key], like=handle) for key in like}
                found[at] = cut = _Cut(
                    parts, {k: state[k] for k in state if k not in like}, handle.dtype
                )
                if shard_of(handle).start is not None:
                    outlines[at] = _outline(cut)

        # A worker with no element of a parameter has no state for it, but may get some now.
        for at, outline in (
            pair for its in self._peers.allgather_obj(outlines) for pair in its.items()
        ):
            handle = handles.get(self._order[at], self._order[at])
            if outline is None:
                found.setdefault(at, _Owned({}))
            elif at not in found:
                types, rest, on_device = outline
                place = shard_of(handle)
                parts = {k: place._replace(tensor=place.tensor[:0].to(types[k])) for k in types}
                rest |= {key: rest[key].to(handle.device) for key in on_device}
                found[at] = _Cut(parts, rest, handle.dtype)
        return found

    def _whole(self, state: _Cut | _Owned) -> dict[str, Any]:
        self._peers.job.watchdog.tick()
        if isinstance(state, _Owned):
            sent = self._peers.allgather_obj(map_tensors(state.state, lambda t: t.cpu().clone()))
            return next(filter(None, sent))
        return state.rest | {
            key: part.tensor if part.start is None else join_shards(self._peers, part)
            for key, part in sorted(state.parts.items())
        }

    def _recut(self, cut: _Cut, handle: Tensor) -> dict[str, Any]:
        state = cut.rest
        for key in sorted(cut.parts):
            part = cut.parts.pop(key)
            dtype = handle.dtype if part.tensor.dtype == cut.dtype else part.tensor.dtype
            if part.start is None and shard_of(handle).start is None:
                state[key] = part.tensor.to(handle.device, dtype)
            elif part.start is not None or handle.numel():
                state[key] = torch.empty_like(handle, dtype=dtype)
                refill(self._peers, shard_of(state[key], like=handle), part)
        return state


def _outline(cut: _Cut) -> tuple[dict[str, torch.dtype], dict[str, Any], list[str]]:
    on_device = [k for k, v in cut.rest.items() if isinstance(v, Tensor) and not v.is_cpu]
    types = {key: part.tensor.dtype for key, part in cut.parts.items()}
    return types, cut.rest | {key: cut.rest[key].cpu() for key in on_device}, on_device
