"""A DCGAN (Radford, Metz and Chintala, 2015) for 28 by 28 images with values from 0 to 1."""

from torch import nn


def generator(z_dim: int, channels: int) -> nn.Module:
    hidden, maps = 4 * channels, (2 * channels, 7, 7)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(z_dim, hidden),
        nn.ReLU(),
        nn.BatchNorm1d(hidden),
        nn.Linear(hidden, 2 * channels * 7 * 7),
        nn.ReLU(),
        nn.BatchNorm1d(2 * channels * 7 * 7),
        nn.Unflatten(1, maps),
        nn.ConvTranspose2d(2 * channels, channels, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.BatchNorm2d(channels),
        nn.ConvTranspose2d(channels, 1, 4, stride=2, padding=1),
        nn.Sigmoid(),
    )


def discriminator(channels: int) -> nn.Module:
    """Gives logits. It has no BatchNorm, which would let it tell batches apart, not images."""
    return nn.Sequential(
        nn.Conv2d(1, channels // 2, 5),
        nn.MaxPool2d(2),
        nn.LeakyReLU(0.1),
        nn.Conv2d(channels // 2, 2 * channels, 5),
        nn.MaxPool2d(2),
        nn.LeakyReLU(0.1),
        nn.Flatten(),
        nn.Linear(2 * channels * 4 * 4, 4 * channels),
        nn.LeakyReLU(0.1),
        nn.Linear(4 * channels, 1),
    )
