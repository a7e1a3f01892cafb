"""A toy atmosphere: barotropic vorticity on a doubly periodic beta plane, solved spectrally."""

import math

import torch
from torch import Tensor

_BETA = 1.0
_HYPERVISCOSITY = 20.0
"""The rate at which the shortest wave that is kept decays."""
_LONGEST_STEP = 1.3
"""In units of time per grid point, for a stable Runge-Kutta step."""


def wavenumbers(points: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Along the rows and the columns of `rfft2`'s result."""
    rows = torch.fft.fftfreq(points, 1 / points, device=device)
    return torch.meshgrid(
        rows, torch.fft.rfftfreq(points, 1 / points, device=device), indexing="ij"
    )


def wind_filters(points: int, device: torch.device | None = None) -> Tensor:
    """What turns the vorticity's spectrum into those of the eastward and the northward wind."""
    north, east = wavenumbers(points, device)
    return 1j * torch.stack([north, -east]) / (north**2 + east**2).clamp_min(1)


def random_eddies(count: int, points: int, seed: int) -> Tensor:
    """Fields of variance 1, with most of it near wavenumber 4."""
    size = torch.hypot(*wavenumbers(points))
    noise = torch.randn(count, points, points, generator=torch.Generator().manual_seed(seed))
    fields = torch.fft.irfft2(torch.fft.rfft2(noise) * size * (-((size / 4) ** 2)).exp())
    return fields / fields.std((1, 2), keepdim=True)


def solve(start: Tensor, frames: int, interval: float, beta: float = _BETA) -> Tensor:
    """The vorticity at the start and at so many later times, as (fields, times, rows, columns)."""
    points = start.shape[-1]
    north, east = wavenumbers(points)
    # Products of the waves beyond two thirds of the range would alias.
    reach = torch.hypot(north, east) / (points / 3)
    filters = torch.cat([wind_filters(points), 1j * torch.stack([east, north])])[:, None]

    def tendency(spectrum: Tensor) -> Tensor:
        u, v, along_x, along_y = torch.fft.irfft2(filters * spectrum)
        advection = torch.fft.rfft2(u * along_x + v * (along_y + beta))
        return (-advection - _HYPERVISCOSITY * reach**8 * spectrum) * (reach < 1)

    steps = math.ceil(interval * max(points / _LONGEST_STEP / math.tau, _HYPERVISCOSITY / 2))
    spectrum, step, found = torch.fft.rfft2(start), interval / steps, [start]
    for _ in range(frames):
        for _ in range(steps):
            first = tendency(spectrum)
            second = tendency(spectrum + step / 2 * first)
            third = tendency(spectrum + step / 2 * second)
            fourth = tendency(spectrum + step * third)
            spectrum = spectrum + step / 6 * (first + 2 * second + 2 * third + fourth)
        found.append(torch.fft.irfft2(spectrum))
    return torch.stack(found, 1)
