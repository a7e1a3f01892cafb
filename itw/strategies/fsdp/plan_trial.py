"""Prove a tensor-parallel plan on the first input that each of its regions gets.

A split activation has a valid shape for much that it is wrong for: a softmax over its features, or
a fused projection that is cut into queries, keys and values. So each region runs twice beforehand,
with its activations whole and split.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from itw.data.batches import tensors_in
from itw.data.seeds import generators_kept
from itw.errors import UnsupportedError
from itw.strategies._compat import outside_transforms
from itw.strategies.partners import generator_state
from itw.strategies.subgroup import Subgroup

_FIX = (
    "Between a colwise layer and a rowwise one, each feature or head must be treated on its own, "
    "and shapes must follow from the tensor, as in `view(batch, length, -1, head_dim)`. For a "
    "layer that cannot be, such as a fused query-key-value projection, put colwise_gather_output "
    "in tensor_plan."
)


def try_at_first_call(
    regions: Mapping[nn.Module, str],
    whole_outputs: Callable[[], contextlib.AbstractContextManager[None]],
    group: Subgroup,
    device: torch.device,
    undo: contextlib.ExitStack,
) -> None:
    untried, running = dict(regions), list[nn.Module]()

    @torch.compiler.disable
    def before_call(region: nn.Module, args: Any, kwargs: Any) -> None:
        if region not in untried or running:
            return
        name = untried.pop(region) or "the model"
        with contextlib.ExitStack() as trial:
            running.append(region)
            trial.callback(running.clear)
            trial.enter_context(_evaluating(region))
            before = generator_state(device)
            with generators_kept(), whole_outputs():
                whole = _outputs(region, args, kwargs)
                draws = not torch.equal(before, generator_state(device))
            try:
                with generators_kept():
                    split = _outputs(region, args, kwargs)
            except (RuntimeError, ValueError, AssertionError) as error:
                raise UnsupportedError(
                    f"{name} fails when it is split ({error}). {_FIX}"
                ) from error
        gaps = [_gap(a, b) for a, b in zip(whole, split, strict=True) if a.shape == b.shape]
        gap = max(each for (each,) in group.table([max(gaps, default=0.0)]))
        if gap > _tolerance(whole, device) and not draws:
            raise UnsupportedError(
                f"The output of {name} changes by {gap:.2%} when it is split. {_FIX}"
            )

    for region in regions:
        undo.enter_context(region.register_forward_pre_hook(before_call, with_kwargs=True))


@contextlib.contextmanager
def _evaluating(region: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in region.modules()}
    try:
        for part in modes:
            part.training = False
        with torch.no_grad(), outside_transforms():
            yield
    finally:
        for part, training in modes.items():
            part.training = training
        torch.clear_autocast_cache()  # Its casts were made without gradients.


def _outputs(region: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    with _CopyingValues():  # The call may write to its arguments, as it does to a cache.
        args, kwargs = copy.deepcopy((args, kwargs))
    return [t for t in tensors_in(region.forward(*args, **kwargs)) if t.is_floating_point()]


class _CopyingValues(TorchFunctionMode):
    """`deepcopy` alone refuses a tensor that has a history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _gap(whole: Tensor, split: Tensor) -> float:
    """Relative. Values that are not finite are left to the loop's guard."""
    return float(((whole.double() - split).norm() / whole.double().norm()).nan_to_num(0, 0, 0))


def _tolerance(outputs: list[Tensor], device: torch.device) -> float:
    is_tf32 = device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
    is_half = torch.is_autocast_enabled(device.type) or any(t.element_size() < 4 for t in outputs)
    return 5e-2 if is_half else 1e-2 if is_tf32 else 1e-4
