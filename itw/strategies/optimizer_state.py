"""A sharded optimizer's `state_dict` and `load_state_dict`, which deal in whole tensors."""

import contextlib
import copy
import functools
from collections import OrderedDict, UserDict
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from itw.errors import UnsupportedError
from itw.strategies.core import StrategyCore
from itw.strategies.optimizer_calls import intercept
from itw.strategies.shards import (
    Keeper,
    assemble,
    cut_state,
    flags_in,
    follows_parameter,
    keepers_of,
    map_tensors,
    shard_of,
)

_hooked: WeakSet[Optimizer] = WeakSet()
_WAIT_FOR_CALLERS = 10.0
EVERY_WORKER = (
    "Every worker must read a sharded optimizer's state. Call "
    "`state = copy.deepcopy(optimizer.state_dict())` on all of them, and then save it on one."
)


def keep_state_whole(strategy: StrategyCore, optimizer: Optimizer) -> None:
    """The hooks stay after the run, since the optimizer then still holds shards."""

    def after_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        handles = [each for group in optimizer.param_groups for each in group["params"]]
        saved["state"] = _GatheredOnUse(
            functools.partial(_gather, strategy, handles, keepers_of(optimizer), saved["state"])
        )

    def before_load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """torch would copy the other owners' state to this worker's device too."""
        if keepers := keepers_of(optimizer):
            numbers = (number for group in saved["param_groups"] for number in group["params"])
            handles = (each for group in optimizer.param_groups for each in group["params"])
            state = saved["state"] = dict(saved["state"])
            for number, handle in zip(numbers, handles, strict=False):
                if number in state and handle in keepers and not keepers[handle].holds:
                    state[number] = flags_in(state[number])

    def after_load(optimizer: Optimizer) -> None:
        for handle in list(filter(torch.is_tensor, optimizer.state)):
            cut_state(optimizer, handle, optimizer.state.pop(handle))

    if optimizer not in _hooked:  # A rebuilt engine comes here again.
        _hooked.add(optimizer)
        if strategy.is_distributed:
            optimizer.register_state_dict_post_hook(after_state_dict)
        optimizer.register_load_state_dict_post_hook(after_load)
        optimizer.register_load_state_dict_pre_hook(before_load)
    after_load(optimizer)


def keep_own_format_whole(strategy: StrategyCore, optimizer: Optimizer) -> None:
    """For one with owners whose class makes its own state dict, which may run no hook."""

    def around_save(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own, keepers = optimizer.state, keepers_of(optimizer)
        numbered = dict(enumerate(own.get(handle, {}) for handle in keepers))
        gathered = _gather(strategy, list(keepers), keepers, numbered)
        optimizer.state = copy.copy(own)
        optimizer.state |= {each: gathered[at] for at, each in enumerate(keepers) if at in gathered}
        try:
            return save(*args, **kwargs)
        finally:
            optimizer.state = own

    def around_load(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        for handle in keepers_of(optimizer):
            cut_state(optimizer, handle, optimizer.state.pop(handle, None))
        return result

    if "state" in vars(optimizer) and "state_dict" not in vars(optimizer):
        for_good = contextlib.ExitStack()
        intercept(optimizer, "state_dict", around_save, for_good)
        intercept(optimizer, "load_state_dict", around_load, for_good)


class _GatheredOnUse(UserDict[int, Any]):
    """So that one worker alone may still read `state_dict()["param_groups"]`."""

    def __init__(self, gather: Callable[[], dict[int, Any]]) -> None:
        self._gather = gather

    @functools.cached_property
    def data(self) -> dict[int, Any]:  # type: ignore[override]
        return self._gather()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A type that `torch.load` accepts with `weights_only`.
        return OrderedDict, (), None, None, iter(self.data.items())

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy


def _gather(
    strategy: StrategyCore,
    handles: list[Tensor],
    keepers: dict[Tensor, Keeper],
    own: dict[Any, Any],
) -> dict[int, Any]:
    """The whole state on the CPU, one parameter at a time."""
    job = strategy.job
    if strategy.runtime.replicas:
        job.lockstep.about_to("read optimizer.state_dict()", EVERY_WORKER)
    elif not job.everyone_arrives(_WAIT_FOR_CALLERS):
        raise UnsupportedError(EVERY_WORKER)
    whole = {key: value for key, value in own.items() if not isinstance(key, int)}
    for number, handle in enumerate(handles):
        place, state = shard_of(handle), own.get(number, {})
        if keeper := keepers.get(handle):
            state = map_tensors(state, lambda t: t.to("cpu", copy=True)) if keeper.saves else {}
            if state := next(filter(None, strategy.allgather_obj(state)), None):
                whole[number] = state
            continue
        parts = {
            key: shard_of(value, like=handle).tensor.to("cpu", copy=True)
            for key, value in state.items()
            if follows_parameter(key, value, handle.shape)
        }
        rest = {key: value for key, value in state.items() if key not in parts}
        holds = strategy.is_main_worker if place.start is None else place.tensor.numel()
        sent = (parts, rest, place.span) if holds and not place.is_copy else None
        holders = list(filter(None, strategy.allgather_obj(sent)))
        parts, rest, _ = holders[0] if holders else ({}, {}, None)
        spans = [span for *_, span in holders]
        if parts or rest:
            whole[number] = rest | {
                key: assemble(torch.cat([its[0][key] for its in holders]), place.shape, spans)
                for key in parts
            }
    return whole
