"""The parts of SimCLR (Chen, Kornblith, Norouzi and Hinton, 2020)."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def network(channels: int) -> nn.Sequential:
    """An `encoder`, whose features are kept, and a `projector`, which only the loss sees."""
    widths = (1, channels, 2 * channels, 4 * channels, 4 * channels)
    blocks = [
        _block(nn.Conv2d(a, b, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(b))
        for a, b in pairwise(widths)
    ]
    width = widths[-1]
    encoder = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    hidden = _block(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width))
    projector = nn.Sequential(hidden, nn.Linear(width, 64))
    return nn.Sequential(OrderedDict(encoder=encoder, projector=projector))


def _block(layer: nn.Module, norm: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layer=layer, norm=norm, activation=nn.ReLU()))


def random_view(images: Tensor) -> Tensor:
    """Turn, stretch, shear, shift and dim each image. No flips: they change what a digit is."""

    def within(limit: float, *shape: int) -> Tensor:
        return limit * (2 * torch.rand(len(images), *shape, device=images.device) - 1)

    angle, shear = within(0.35), within(0.3)
    cos, sin = angle.cos(), angle.sin()
    turn = torch.stack([cos, shear - sin, sin, cos], dim=1).view(-1, 2, 2)
    affine = torch.cat([turn * (within(0.3, 1, 2) - 0.1).exp(), within(0.25, 2, 1)], dim=2)
    with torch.autocast(images.device.type, enabled=False):  # 16 bits would blur the positions.
        grid = F.affine_grid(affine, list(images.shape), align_corners=False)
        moved = F.grid_sample(images, grid, align_corners=False)
    return moved * (0.8 + within(0.2, 1, 1, 1))


def nt_xent(pairs: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The loss, and how often a view's nearest neighbour is its partner, for (images, 2, width)."""
    views = F.normalize(pairs.flatten(0, 1).float(), dim=1)
    itself = torch.eye(len(views), dtype=torch.bool, device=views.device)
    logits = (views @ views.T / temperature).masked_fill(itself, -torch.inf)
    partner = torch.arange(len(views), device=views.device) ^ 1
    return F.cross_entropy(logits, partner), (logits.argmax(1) == partner).float().mean()
