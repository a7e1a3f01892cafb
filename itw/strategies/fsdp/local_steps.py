"""Have torch's optimizers step this worker's own part of FSDP's shards, where DTensor does badly.

They work in place on `view_as_real` of a complex weight and its state. For a DTensor that is
sharded along its last dimension, as a bias is, that is a copy, and the step is lost.

And for a fused or foreach operator, DTensor works out the layout in a time that grows with the
square of the number of tensors.
"""

import contextlib
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from itw.strategies.fsdp._compat import laid_out_like, own_parts

_FUSED = ("adam", "adamw", "sgd", "adagrad")
_FOREACH = (
    *("abs", "add", "addcdiv", "addcmul", "copy", "div", "lerp", "maximum", "minimum", "mul"),
    *("neg", "pow", "reciprocal", "sign", "sqrt", "sub"),
)
_ELEMENTWISE = {
    *(f"_fused_{name}_" for name in _FUSED),
    *(f"_foreach_{name}{in_place}" for name in _FOREACH for in_place in ("", "_")),
}


class _OnOwnParts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.view_as_real and args and hasattr(args[0], "to_local"):
            args = (args[0].to_local(),)
        elif getattr(func, "__name__", "") in _ELEMENTWISE and (local := _local(args, kwargs)):
            results = func(*local, **kwargs)
            if not func.__name__.endswith("_"):
                return tuple(map(laid_out_like, results, args[0]))
            torch.autograd.graph.increment_version(args[0])
            return args[0]
        return func(*args, **kwargs)


def _local(args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """The arguments' own parts, if the lists of DTensors line up and nothing else is one."""
    lists = {at: own_parts(each) for at, each in enumerate(args) if isinstance(each, list | tuple)}
    if torch.is_grad_enabled() or 0 not in lists or any(own_parts([*args, *kwargs.values()])[1]):
        return None
    first = lists[0][1]
    if not any(first) or any(any(layouts) and layouts != first for _, layouts in lists.values()):
        return None
    if any(
        each.is_partial()
        for placements in {p for _, p in filter(None, first)}
        for each in placements
    ):
        return None
    return [lists[at][0] if at in lists else each for at, each in enumerate(args)]


def _steps_lists(group: dict[str, Any]) -> bool:
    by_default = group.get("foreach", False) is None and any(p.is_cuda for p in group["params"][:1])
    return bool(group.get("fused") or group.get("foreach") or by_default)


def step_own_parts(undo: contextlib.ExitStack, *, has_complex: bool) -> None:
    """For every optimizer until `undo` is closed, since one may be built at any time."""
    stepping = undo.enter_context(contextlib.ExitStack())

    def begin(optimizer: Optimizer, *_: Any) -> None:
        stepping.close()  # A step that raised has had no end.
        if has_complex or any(map(_steps_lists, optimizer.param_groups)):
            stepping.enter_context(_OnOwnParts())

    undo.enter_context(register_optimizer_step_pre_hook(begin))
    undo.enter_context(register_optimizer_step_post_hook(lambda *_: stepping.close()))
