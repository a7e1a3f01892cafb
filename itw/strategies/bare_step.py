"""Step an optimizer without torch's wrappers, which take 3% of a small model's update."""

from collections.abc import Callable, Container
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import optim

from itw.strategies import _compat

_KINDS = (optim.Adam, optim.AdamW, optim.SGD)
_FOLDER = str(Path(optim.__file__).parent)


def step_bare(optimizer: optim.Optimizer, idle_hooks: Container[Any]) -> None:
    """Do what `optimizer.step()` does. That is called after all if anyone could tell.

    Args:
        optimizer: Any optimizer.
        idle_hooks: The functions of step hooks that would do nothing now.
    """
    kind = type(optimizer)
    bare = kind in _KINDS and _unwrapped(vars(optimizer).get("step", kind.step))
    if not bare or _is_watched(optimizer, idle_hooks):
        optimizer.step()
        return
    _compat.note_step(optimizer)
    with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
        bare(optimizer)


def _is_watched(optimizer: optim.Optimizer, idle_hooks: Container[Any]) -> bool:
    for hook in _compat.step_hooks(optimizer):
        if getattr(hook, "__func__", None) not in idle_hooks:
            return True
    return _compat.is_profiling()


def _unwrapped(step: Any) -> Callable[[optim.Optimizer], Any] | None:
    """The innermost function, if it and all around it are those of `torch.optim`."""
    while isinstance(step, FunctionType) and step.__code__.co_filename.startswith(_FOLDER):
        if not hasattr(step, "__wrapped__"):
            return step
        step = step.__wrapped__
    return None
