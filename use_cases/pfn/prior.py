"""A Gaussian-process prior over functions on [0, 1], and its exact posterior."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Normal

import itw

Batch = tuple[Tensor, Tensor, Tensor, Tensor]
"""The context's x and y, then the queries' x and y. Each has a row per dataset."""


@dataclass
class Prior:
    """A squared-exponential kernel of variance 1, with Gaussian noise on each observation."""

    length_scale: float
    noise: float
    max_context: int
    queries: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise itw.ConfigurationError(f"{name} must be above 0, but it is {value}.")

    def batch(self, size: int) -> Batch:
        """The endless stream. The trainer seeds the generator anew for each micro-batch."""
        return self.draw(size, int(torch.randint(1, self.max_context + 1, ())))

    def draw(self, size: int, context: int) -> Batch:
        x = torch.rand(size, context + self.queries)
        white = torch.randn(*x.shape, 1, dtype=torch.float64)
        y = (self._cholesky(x) @ white).squeeze(2).float()
        return x[:, :context], y[:, :context], x[:, context:], y[:, context:]

    def posterior(self, x: Tensor, y: Tensor, query_x: Tensor) -> Normal:
        """The exact distribution of a new, noisy observation at each query."""
        between = self._kernel(x, query_x)
        weights = torch.cholesky_solve(between, self._cholesky(x))
        variance = 1 + self.noise**2 - (weights * between).sum(1)
        return Normal((weights * y[..., None]).sum(1), variance.sqrt())

    def _kernel(self, a: Tensor, b: Tensor) -> Tensor:
        # In float64: the kernel of nearby points is close to singular.
        distance = (a.double()[:, :, None] - b.double()[:, None]) / self.length_scale
        return torch.exp(-(distance**2) / 2)

    def _cholesky(self, x: Tensor) -> Tensor:
        return torch.linalg.cholesky(self._kernel(x, x) + self.noise**2 * torch.eye(x.shape[1]))
