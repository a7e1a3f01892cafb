"""Split each sample over the workers of a strategy's `workers_per_sample`.

Outside such a run, these functions act on the whole tensor, so that the same model runs on one
process and in plain PyTorch. Gradients flow through all of them. The workers that share a sample
must make the same calls, and compute the loss from `join` or `mean`.
"""

import torch
from torch import Tensor

from itw.errors import ConfigurationError
from itw.strategies import split_samples

__all__ = ["halo", "join", "mean", "split", "swap"]


@torch.compiler.disable
def split(x: Tensor, dim: int) -> Tensor:
    """Take this worker's part of a whole tensor.

    Args:
        x: A tensor that is the same on all workers of the sample.
        dim: The dimension to cut. The parts have the sizes that `torch.tensor_split` gives.

    Returns:
        This worker's part.

    Raises:
        ConfigurationError: The dimension has fewer cells than there are workers.
    """
    dim = _dimension(x, dim)
    split_samples.refuse_while_loading()
    return workers.split(x, dim) if (workers := split_samples.current()) else x


@torch.compiler.disable
def join(x: Tensor, dim: int) -> Tensor:
    """Put the workers' parts together again.

    Args:
        x: This worker's part.
        dim: The dimension that is split.

    Returns:
        The whole tensor, on each of the workers.
    """
    dim = _dimension(x, dim)
    return workers.join(x, dim) if (workers := split_samples.current()) else x


@torch.compiler.disable
def halo(x: Tensor, dim: int, width: int, periodic: bool = False) -> Tensor:
    """Pad a part with its neighbours' cells, for a convolution that does not pad that dimension.

    Args:
        x: This worker's part.
        dim: The dimension that is split.
        width: How many cells to add on each side.
        periodic: Whether the two outer edges meet. If not, they get zeros.

    Returns:
        The part, `2 * width` cells longer.

    Raises:
        ConfigurationError: `width` is negative, or more than the smallest part has.
    """
    dim = _dimension(x, dim)
    if width < 0:
        raise ConfigurationError(f"A halo's width must be 0 or more, not {width}.")
    if width == 0:
        return x
    if workers := split_samples.current():
        lower, upper = workers.edges(x, dim, width, periodic)
    elif not periodic:
        lower = upper = x.new_zeros(*x.shape[:dim], width, *x.shape[dim + 1 :])
    elif width <= x.shape[dim]:
        lower, upper = x.narrow(dim, -width, width), x.narrow(dim, 0, width)
    else:
        raise ConfigurationError(
            f"A periodic halo of {width} is wider than the tensor. Choose a width of at most "
            f"{x.shape[dim]}."
        )
    return torch.cat([lower, x, upper], dim)


@torch.compiler.disable
def swap(x: Tensor, split_dim: int, join_dim: int) -> Tensor:
    """Split another dimension in place of the present one, as attention and FFTs need.

    Args:
        x: This worker's part, split along `join_dim`.
        split_dim: The dimension to split instead.
        join_dim: The dimension that becomes whole.

    Returns:
        This worker's part along `split_dim`.

    Raises:
        ConfigurationError: `split_dim` has fewer cells than there are workers.
    """
    split_dim, join_dim = _dimension(x, split_dim), _dimension(x, join_dim)
    workers = split_samples.current()
    return workers.swap(x, split_dim, join_dim) if workers and split_dim != join_dim else x


@torch.compiler.disable
def mean(x: Tensor) -> Tensor:
    """Average over every element of the whole tensor.

    Args:
        x: This worker's part, split along any dimension.

    Returns:
        One number, the same on each of the workers.
    """
    return workers.mean(x) if (workers := split_samples.current()) else x.mean()


def _dimension(x: Tensor, dim: int) -> int:
    """Checked on one process too, so that a slip shows before the job is queued."""
    if not -x.ndim <= dim < x.ndim:
        raise ConfigurationError(f"A tensor of shape {tuple(x.shape)} has no dimension {dim}.")
    return dim % x.ndim
