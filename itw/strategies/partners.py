"""What workers that share a micro-batch must agree on, and what they cannot match."""

import math
from typing import Any

import torch
from torch import Tensor

from itw.data.batches import tensors_in
from itw.errors import WorkerMismatchError
from itw.messages import warn
from itw.strategies.collectives import Collectives
from itw.strategies.subgroup import Subgroup

_FIX = (
    "Under workers_per_sample, compute it from itw.sample.join or itw.sample.mean, and not from "
    "this worker's part. Under tensor_parallel, compute it from whole outputs, and not from a "
    "split layer's weights or activations. Random numbers must come from the global generators."
)


def require_alike(peers: Collectives, what: str, value: Tensor | float) -> None:
    """Raise unless this worker's partners have the same number. A collective among them."""
    if problem := unlike(peers, what, value):
        raise WorkerMismatchError(problem)


def unlike(peers: Collectives, what: str, value: Tensor | float) -> str:
    """The same, but return the message, which is empty if they agree."""
    if (group := peers.worker_mesh.partners).size == 1:
        return ""
    number = (
        value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    )
    # A GPU may add in another order each time.
    rounding = 2 * torch.finfo(number.dtype).eps if number.is_floating_point() else 0
    (first,), *others = Subgroup(peers.job, group).table([float(number)])
    for rank, (other,) in zip(group.ranks[1:], others, strict=True):
        both_nan = math.isnan(first) and math.isnan(other)
        if not (both_nan or math.isclose(first, other, rel_tol=max(rounding, 1e-5))):
            return (
                f"{what} is {first:.7g} on worker {group.ranks[0]} but {other:.7g} on worker "
                f"{rank}, which share a micro-batch. {_FIX}"
            )
    return ""


def magnitude(values: Any) -> float:
    """One number for all the tensors in a structure, to compare it by."""
    dense = (tensor.detach().to_dense() for tensor in tensors_in(values))
    return math.fsum(float((t if t.is_complex() else t.double()).abs().sum()) for t in dense)


class DrawWatch:
    """Warns once if torch draws random numbers while the tensors in hand are parts."""

    def __init__(self, peers: Collectives, warning: str) -> None:
        self._device, self._warning = peers.device(), warning * peers.is_main_worker
        self._state: Tensor | None = None

    def begin(self) -> None:
        """A whole tensor has been split."""
        if self._warning:
            self._state = generator_state(self._device)

    def check(self, *, ends: bool = True) -> None:
        """A part is being used. With `ends`, it becomes whole again."""
        before, self._state = self._state, None if ends else self._state
        if before is not None and not torch.equal(before, generator_state(self._device)):
            warning, self._warning, self._state = self._warning, "", None
            warn(warning)

    def forget(self) -> None:
        """The generators are about to be seeded."""
        self._state = None


def generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
