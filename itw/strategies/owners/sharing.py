"""Decide which worker steps each of an optimizer's tensors, and so keeps its state."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from itw.messages import warn
from itw.strategies.collectives import Collectives
from itw.strategies.owners import trial
from itw.strategies.owners.traits import is_per_tensor, stepped_whole
from itw.strategies.owners.whole_view import Place
from itw.strategies.shards import Keeper, keepers_of, map_tensors, once_each, shard_of

_coupled: WeakSet[Optimizer] = WeakSet()


def share_out(
    peers: Collectives, family: list[Optimizer], handles: Mapping[Tensor, Tensor]
) -> tuple[dict[Tensor, Place], bool]:
    """Each handle's place, and whether every worker must step them all. This is a collective.

    It runs again when parameters join. A state then stays where it is.
    """
    optimizer, rank = family[0], peers.global_rank()
    pairs = ((each, handles.get(each, each)) for each in stepped_whole(optimizer))
    sharded = {each: handle for each, handle in pairs if shard_of(handle).start is not None}
    earlier = dict(keepers_of(optimizer))
    for each in family:
        for new in (new for new in sharded if new in each.state and new not in earlier):
            each.state[new] = map_tensors(each.state[new], _joined)

    def saves(parameter: Tensor) -> bool:
        has_state = any(each.state.get(parameter) for each in family)
        return has_state and parameter in earlier and earlier[parameter].saves

    reports = peers.allgather_obj([(shard_of(h).span, saves(p)) for p, h in sharded.items()])
    spans, settled = {}, {}
    for parameter, *by_worker in zip(sharded, *reports, strict=True):
        spans[parameter] = [span for span, _ in by_worker]
        for at in (at for at, (_, has_state) in enumerate(by_worker) if has_state):
            settled[parameter] = at
    trained = {parameter for parameter, handle in sharded.items() if handle.requires_grad}
    counts = {parameter: [span.length for span in its] for parameter, its in spans.items()}
    owners = _balanced(counts, settled, trained, peers.global_world_size())

    everywhere = is_per_tensor(optimizer) is False or optimizer in _coupled
    if is_per_tensor(optimizer) is None and peers.is_distributed and not everywhere:
        own = {parameter for parameter in sharded if owners[parameter] == rank}
        if everywhere := _is_coupled(peers, optimizer, sharded, own):
            _coupled.add(optimizer)
            _copy_to_all(peers, family, settled)
    places = {
        h: Place(0 if everywhere else owners[p], spans[p], once_each(spans[p]))
        for p, h in sharded.items()
    }
    for keepers in map(keepers_of, family):
        for parameter, handle in sharded.items():
            keepers.pop(parameter, None)
            is_owner = places[handle].owner == rank
            keepers[handle] = Keeper(holds=everywhere or is_owner, saves=is_owner)
    return places, everywhere


def _balanced(
    counts: dict[Tensor, list[int]], settled: dict[Tensor, int], trained: set[Tensor], workers: int
) -> dict[Tensor, int]:
    """The largest first, each to the worker with the least so far. Frozen ones count apart."""
    owners, loads = dict(settled), {True: [0] * workers, False: [0] * workers}
    for parameter in sorted(counts, key=lambda each: (each not in settled, -sum(counts[each]))):
        load, held = loads[parameter in trained], counts[parameter]
        # Of those, the one that has the most of it already.
        _, _, best = min((load[at], -held[at], at) for at in range(workers))
        load[owners.setdefault(parameter, best)] += sum(held)
    return owners


def _is_coupled(
    peers: Collectives, optimizer: Optimizer, sharded: dict[Tensor, Tensor], own: set[Tensor]
) -> bool:
    objections = peers.allgather_obj(trial.objection(optimizer, sharded, own))
    if (reason := next(filter(None, objections), "")) and peers.is_main_worker:
        warn(
            f"{type(optimizer).__name__} {reason}. So every worker steps all of its tensors and "
            "keeps all of its state, which is exact, but saves no memory in the step. Set "
            "`optimizer.per_tensor = False` to accept that; or True, if each tensor's update "
            "depends on that tensor alone."
        )
    return bool(reason)


def _copy_to_all(peers: Collectives, family: list[Optimizer], owners: dict[Tensor, int]) -> None:
    for parameter, owner in owners.items():
        for each in family:
            own = map_tensors(each.state.get(parameter), Tensor.cpu)
            if state := peers.broadcast_obj(own, owner):
                each.state[parameter] = state


def _joined(tensor: Any) -> Tensor:
    """An optimizer that was built on FSDP's shards may have made its first state from them."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
