"""Measuring, scaling and silencing gradients, whichever engine holds them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from itw.strategies import _compat


def squared_norm(gradients: list[Tensor]) -> Tensor:
    """The sum of squares, as a float64 scalar on the gradients' device."""
    gradients = list(filter(Tensor.numel, gradients))
    if not gradients:
        return torch.zeros((), dtype=torch.float64)
    norms = torch.stack(_compat.foreach_norm(gradients)).double()
    return norms.dot(norms)


def flat_squared_norm(buffers: list[Tensor]) -> float:
    """The same for a few flat buffers on a CPU, where a dot product is several times as fast."""
    return sum(abs(each.vdot(each).item()) for each in buffers)


def scale(gradients: list[Tensor], factor: float) -> None:
    """Multiply the gradients in place."""
    if gradients and factor != 1:
        _compat.foreach_mul_(gradients, factor)


def clip_factor(norm: float, max_norm: float | None) -> float:
    """What `torch.nn.utils.clip_grad_norm_` would multiply by."""
    return 1.0 if max_norm is None else min(max_norm / (norm + 1e-6), 1.0)


class LeafHooks(contextlib.ExitStack):
    """Changes the gradient that reaches each parameter, until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._hooked: set[Tensor] = set()

    def add(self, results: Sequence[Tensor], hook: Callable[[Tensor], Tensor | None]) -> None:
        """Call `hook` on the gradient of each leaf that `results` depend on."""
        # Found through the graph, which holds the gathered copies that an engine computes with.
        waiting: list[Any] = [result.grad_fn for result in results]
        leaves: dict[Tensor, Any] = dict.fromkeys(result for result in results if result.is_leaf)
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen:
                seen.add(node)
                waiting.extend(following for following, _ in node.next_functions)
                if hasattr(node, "variable"):
                    leaves[node.variable] = node

        def changed(gradient: Tensor | None) -> Tensor | None:
            new = None if gradient is None else hook(gradient)
            return gradient if new is None else new

        for leaf, node in leaves.items():
            if leaf.requires_grad and leaf not in self._hooked:
                self._hooked.add(leaf)
                self.callback(self._hooked.discard, leaf)
                if node is None:
                    self.enter_context(leaf.register_hook(changed))
                else:  # A hook on the leaf would also change a derivative that the loss takes.
                    handle = node.register_prehook(lambda given: (changed(given[0]),))
                    self.callback(_remove_hook, handle, node)


def _remove_hook(handle: Any, node: Any) -> None:
    """`node` is passed to keep it alive, since its leaf would get a new one without the hook."""
    handle.remove()


def without_nan(gradient: Tensor) -> Tensor:
    """For a loss that is scaled by 0: turn what 0 times NaN gives back into 0."""
    return gradient.nan_to_num(0.0, 0.0, 0.0)
