"""Find out whether an unknown optimizer's tensors can be stepped apart, by trying it on a copy.

The copy has small tensors in place of the parameters. It runs once with all of them, and once as
this worker would run it. Any bit of difference counts against it.
"""

import copy
import pickle
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from itw.data.seeds import seeded
from itw.strategies.owners.traits import family_of
from itw.strategies.shards import flags_in, map_tensors, original_of, shard_of

_LONGEST_SIDE = 32
# Gradients on both sides of any threshold for clipping.
_SCALES = (1.0, 1e-3, 1.0, 1e4)
# For an optimizer that those break: they can make a preconditioner singular in fp32.
_MILD_SCALES = (1.0, 1e-3, 1.0, 30.0)
# A step count that is past any warm-up, and a multiple of the usual periods.
_LATE = 1_260_000
# itw or a scheduler may have patched these, to call the real optimizer.
_METHODS = (
    "step",
    "zero_grad",
    "train",
    "eval",
    "state_dict",
    "load_state_dict",
    "add_param_group",
)
_first_states: WeakKeyDictionary[Optimizer, dict[Tensor, Any]] = WeakKeyDictionary()
"""Shortened, for a later trial: by then only its owner has a parameter's state."""


def stand_in(like: Tensor, shape: torch.Size) -> Tensor:
    """For a tensor that another worker steps. It takes no memory, and reading it shows."""
    value = torch.nan if like.is_floating_point() or like.is_complex() else 0
    return like.new_full((), value).expand(shape)


def torch_generators() -> list[bytes]:
    """Their states, which any draw changes."""
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in states]


def objection(optimizer: Optimizer, handles: Mapping[Tensor, Tensor], own: set[Tensor]) -> str:
    """Why this worker cannot step its `own` parameters without the others, if it cannot.

    `handles` has the shard of each parameter that gets an owner.
    """
    for scales in (_SCALES, _MILD_SCALES):
        try:
            together, drew = _run(optimizer, handles, own, scales, apart=False)
            break
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    else:
        return f"could not be tried on small tensors ({failure})"
    if drew:
        return "draws random numbers"
    try:
        apart, _ = _run(optimizer, handles, own, scales, apart=True)
    except Exception as error:
        return f"fails when only some parameters have gradients ({type(error).__name__}: {error})"
    return "" if together == apart else "gives another result when its tensors are stepped apart"


def _run(
    optimizer: Optimizer,
    handles: Mapping[Tensor, Tensor],
    own: set[Tensor],
    scales: tuple[float, ...],
    *,
    apart: bool,
) -> tuple[list[Any], bool]:
    """What would be saved after the steps, and whether they drew random numbers."""
    dice = torch.Generator().manual_seed(0)

    def draw(shape: torch.Size, like: Tensor) -> Tensor:
        return torch.randn(shape, generator=dice).to(like)

    small: dict[Tensor, Tensor] = {}
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        like, shape, *_ = shard_of(handles.get(parameter, parameter))
        values = draw(shortened(torch.empty(shape, device="meta")).shape, like)
        is_trained = handles.get(parameter, parameter).requires_grad
        if apart and parameter in handles and not (parameter in own and is_trained):
            values = stand_in(values, values.shape)
        small[parameter] = nn.Parameter(values, is_trained)
        vars(small[parameter]).update(vars(original_of(parameter)))
    absent = handles.keys() - own if apart else set()
    with seeded("trial"), warnings.catch_warnings(action="ignore"):
        twin = _twin(optimizer, small, absent)
        generators = _all_generators()
        getattr(twin, "train", lambda: None)()
        for turn, scale in enumerate(2 * scales, 1):
            for at, (parameter, weight) in enumerate(small.items()):
                gradient = draw(weight.shape, weight) * scale * (1 + at % 3)
                if weight.requires_grad and parameter not in absent:
                    weight.grad = gradient
            before = {(id(table), key): float(table[key]) for table, key in _numbers(twin)}
            twin.step()
            for table, key in list(_numbers(twin)) if turn == len(scales) else ():
                if float(table[key]) - before.get((id(table), key), torch.nan) == 1:
                    table[key] += _LATE - 2 - int(table[key])
        drew = generators != _all_generators()
    mine = [weight for parameter, weight in small.items() if parameter in own]
    return [_bits(list(_outcome(each, mine))) for each in family_of(twin)], drew


def shortened(tensor: Tensor) -> Tensor:
    """The corner of it that the trial works with."""
    return tensor[(slice(_LONGEST_SIDE),) * tensor.ndim]


def _short_copy(tensor: Tensor) -> Tensor:
    return shortened(tensor).detach().clone()


def _twin(optimizer: Optimizer, small: dict[Tensor, Tensor], absent: set[Tensor]) -> Any:
    """Not `copy.deepcopy` alone, for which torch leaves out a subclass's attributes."""
    family = family_of(optimizer)
    copies: dict[int, Any] = {id(parameter): weight for parameter, weight in small.items()}
    copies |= {id(original_of(parameter)): weight for parameter, weight in small.items()}
    copies |= {id(each): object.__new__(type(each)) for each in family}
    for each in family:
        state = copies[id(each.state)] = defaultdict(dict)
        first = _first_states.setdefault(each, {})
        state |= copy.deepcopy({k: v for k, v in each.state.items() if not isinstance(k, Tensor)})
        for parameter, weight in small.items():
            if (original := original_of(parameter)) not in first:
                first[original] = map_tensors(each.state.get(parameter, {}), _short_copy)
            if entries := flags_in(first[original]) if parameter in absent else first[original]:
                state[weight] = copy.deepcopy(entries)
    for each in family:
        twin = copies[id(each)]
        for name, value in vars(each).items():
            if name.startswith("_optimizer_") and name.endswith("_hooks"):
                vars(twin)[name] = OrderedDict()
            elif name not in _METHODS:
                vars(twin)[name] = copy.deepcopy(value, copies)
    for group in (group for each in family for group in copies[id(each)].param_groups):
        if group.get("lr") == 0:  # As a warm-up begins.
            group["lr"] = 1e-3
    return copies[id(optimizer)]


def _all_generators() -> Any:
    return torch_generators(), pickle.dumps(np.random.get_state()), random.getstate()


def _numbers(optimizer: Optimizer) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Each place where it may count its steps."""
    for each in family_of(optimizer):
        states = [state for state in each.state.values() if isinstance(state, dict)]
        tables: list[Any] = [vars(each), each.state, *each.param_groups, *states]
        for table in tables:
            for key, value in table.items():
                scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
                if scalar or type(value) in (int, float):
                    yield table, key


def _outcome(optimizer: Optimizer, own: list[Tensor]) -> Iterator[Any]:
    for weight in own:
        yield weight if weight.requires_grad else None, optimizer.state.get(weight) or None
    yield {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    for group in optimizer.param_groups:
        yield {key: value for key, value in group.items() if key != "params"}
    yield {k: v for k, v in vars(optimizer).items() if isinstance(v, int | float | Tensor)}


def _bits(value: Any) -> Any:
    """In a form that `==` compares."""
    if isinstance(value, Tensor):
        return value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, Mapping):
        return [_bits(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_bits(item) for item in value]
    return repr(value) if isinstance(value, int | float | str | np.generic) else type(value)
