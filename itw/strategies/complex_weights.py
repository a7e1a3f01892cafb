"""What engines lack for complex weights: their gradients travel as pairs of real numbers."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from itw.strategies import _compat


def as_real(tensor: Tensor) -> Tensor:
    """A view with the real and imaginary parts in a last dimension, or a real tensor itself."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def resolve_conjugates(parameters: Iterable[Tensor], undo: contextlib.ExitStack) -> None:
    """`weight.conj()` leaves a gradient that is only marked as conjugate, and cannot be scaled."""
    for parameter in parameters:
        if parameter.is_complex() and parameter.requires_grad:
            undo.enter_context(
                parameter.register_hook(lambda g: g if g is None else g.resolve_conj())
            )


def own_part_of_mean(gradient: Tensor, each: int, group: Any = None) -> Tensor:
    """A collective. The group's mean, cut into runs of `each` elements: this worker's, padded."""
    workers, flat = dist.get_world_size(group), gradient.detach().to_dense().reshape(-1)
    padded = functional.pad(flat / workers, (0, each * workers - len(flat)))
    part = padded.new_empty(each)
    _compat.reduce_scatter(as_real(part).view(-1), as_real(padded).view(-1), group=group)
    return part
