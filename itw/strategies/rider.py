"""Sum a few numbers over the workers inside the gradients' own all-reduce."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

SLOTS = 5


class Rider(nn.Module):
    """The numbers leave as `values`, and their means come back as the gradient of `slots`.

    DDP takes `slots` for a parameter of the model. Horovod's last bucket has room for them.
    """

    def __init__(self, like: Tensor, workers: int) -> None:
        super().__init__()
        self._workers = workers
        # Of the gradients' type, or it would get a bucket and a collective of its own.
        self.slots = nn.Parameter(like.new_zeros(SLOTS))
        self.values = like.new_zeros(SLOTS)
        self._numbers = self.values.numpy()

    def load(self, numbers: Sequence[float]) -> None:
        """For the next backward pass that is averaged. Others carry zeros."""
        self._numbers[:] = numbers

    def attach(self, loss: Tensor) -> Tensor:
        """The same loss, whose backward pass also gives this parameter its gradient."""
        self.slots.grad = None
        return torch.add(loss, self.slots.dot(self.values))

    def take(self) -> list[float] | None:
        """The sums, to rounding, if any came. Zeros take their place, and so stay out of a norm."""
        if self.slots.grad is None:
            return None
        means, self.slots.grad = self.slots.grad.numpy(), None
        sums = [mean * self._workers for mean in means.tolist()]
        means[:] = self._numbers[:] = 0
        return sums
