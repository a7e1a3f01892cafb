"""The tutorial's problem: tell three interleaved spirals apart."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def points(count: int) -> TensorDataset:
    labels, radius = torch.randint(3, (count,)), torch.rand(count).sqrt()
    angle = 4 * radius + labels * 2 * torch.pi / 3 + 0.35 * torch.randn(count)
    return TensorDataset(2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)
    )
