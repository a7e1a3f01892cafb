"""The benchmark's models, each with data that it can learn."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset


def mlp() -> nn.Module:
    hidden = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def many_tensors(count: int) -> nn.Module:
    """So small that an update is all host time."""
    return nn.Sequential(*(nn.LayerNorm(4) for _ in range(count // 2)))


class Transformer(nn.Module):
    def __init__(self, width: int = 128, depth: int = 2, norm_first: bool = False) -> None:
        super().__init__()
        options = {"dropout": 0.0, "batch_first": True, "norm_first": norm_first}
        self.embedding = nn.Embedding(1000, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width) if norm_first else nn.Identity()
        self.head = nn.Linear(width, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(self.norm(hidden.mean(1)))


def images(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randn(10, 1, 28, 28, generator=generator)
    labels = torch.randint(10, (count,), generator=generator)
    noise = torch.randn(count, 1, 28, 28, generator=generator)
    # Noisy labels keep the gradients from shrinking to denormals, which CPUs are slow with.
    return TensorDataset(noise.add_(patterns[labels], alpha=0.5), _blurred(labels, generator))


def sentences(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(10, (count,), generator=generator)
    tokens = labels[:, None] * 100 + torch.randint(100, (count, 32), generator=generator)
    return TensorDataset(tokens, _blurred(labels, generator))


def _blurred(labels: Tensor, generator: torch.Generator) -> Tensor:
    wrong = torch.rand(len(labels), generator=generator) < 0.1
    return torch.where(wrong, torch.randint(10, labels.shape, generator=generator), labels)


class OneByOne(Dataset):
    """Decodes each sample from bytes when it is asked for, as a dataset on disk would."""

    def __init__(self, count: int) -> None:
        pixels, labels = images(count).tensors
        self.records = [row.tobytes() for row in (pixels * 32 + 128).clamp(0, 255).byte().numpy()]
        self.labels = labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = torch.frombuffer(bytearray(self.records[index]), dtype=torch.uint8)
        return (pixels.view(1, 28, 28) - 128.0) / 32, self.labels[index]


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[int], Dataset]
    batch_size: int
    updates: int
    """In one epoch: about a second's worth on a CPU core."""


WORKLOADS = {
    "mlp": Workload(mlp, images, 64, 150),
    "cnn": Workload(cnn, images, 64, 45),
    "transformer": Workload(Transformer, sentences, 16, 25),
    "mlp-by-sample": Workload(mlp, OneByOne, 64, 110),
}
FOR_GPUS = {"large-transformer": Workload(lambda: Transformer(512, 8, True), sentences, 256, 20)}
"""Large enough to keep a GPU busy. The others measure the host's time there."""
