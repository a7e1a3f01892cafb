"""A forecast network whose rows of latitude may be split over several workers."""

import torch
from simulation import wind_filters
from torch import Tensor, nn
from torch.nn import functional

from itw import sample

ROWS, COLUMNS = -2, -1


def winds(vorticity: Tensor) -> Tensor:
    """They depend on the whole field, so the split moves to the columns for the second FFT."""
    points = vorticity.shape[COLUMNS]
    spectrum = torch.fft.fft(sample.swap(torch.fft.rfft(vorticity), COLUMNS, ROWS), dim=ROWS)
    spectrum = spectrum * sample.split(wind_filters(points, vorticity.device), COLUMNS)
    return torch.fft.irfft(sample.swap(torch.fft.ifft(spectrum, dim=ROWS), ROWS, COLUMNS), points)


class PeriodicConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, kernel_size=3)

    def forward(self, field: Tensor) -> Tensor:
        field = sample.halo(field, ROWS, 1, periodic=True)
        return super().forward(functional.pad(field, (1, 1, 0, 0), "circular"))


class Block(nn.Module):
    """A product of two stencils, as advection is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stencils, self.mix = PeriodicConv(width, 2 * width), nn.Conv2d(width, width, 1)

    def forward(self, field: Tensor) -> Tensor:
        gate, value = self.stencils(field).chunk(2, dim=1)
        return field + self.mix(functional.silu(gate) * value)


class Forecaster(nn.Module):
    """Maps a square field to the next `steps` of them, each forecast from the one before."""

    def __init__(self, width: int, depth: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        blocks = (Block(width) for _ in range(depth))
        self.change = nn.Sequential(PeriodicConv(3, width), *blocks, nn.Conv2d(width, 1, 1))

    def forward(self, start: Tensor, steps: int | None = None) -> Tensor:
        field, forecast = sample.split(start.unsqueeze(1), ROWS), []
        for _ in range(steps or self.steps):
            # The winds are about a quarter of the vorticity's size.
            field = field + self.change(torch.cat([field, 4 * winds(field)], dim=1)) / 2
            forecast.append(field)
        return sample.join(torch.cat(forecast, dim=1), ROWS)
