"""Linear probes on frozen features."""

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def probe(
    encoders: dict[str, nn.Module], train: TensorDataset, test: TensorDataset, size: int
) -> pd.DataFrame:
    """Test accuracy: a column per encoder, and a row per count of labelled training images."""
    (images, labels), (test_images, test_labels) = _some(train, size), _some(test, size)
    counts = [n for n in (100, 300, 1000, 3000, 10_000) if n < len(images)] + [len(images)]
    table = pd.DataFrame(index=pd.Index(counts, name="labels"))
    for name, encoder in encoders.items():
        known, unknown = _features(encoder, images), _features(encoder, test_images)
        linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        table[name] = [
            linear.fit(known[:n], labels[:n]).score(unknown, test_labels) for n in counts
        ]
    return table


def picture(history: pd.DataFrame, table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    losses, probes = figure.subplots(1, 2)
    for column in history.filter(like="_loss"):
        rows = history.dropna(subset=column)
        losses.plot(rows["step"], rows[column], ".-", label=column)
    losses.set(title="Contrastive loss", xlabel="update")
    probes.plot(table.index, 100 * table.to_numpy(), "o-", label=list(table))
    probes.set(title="Linear probe", xlabel="labelled images", ylabel="test accuracy (%)")
    losses.legend()
    probes.legend()
    return figure


@torch.no_grad()
def _features(encoder: nn.Module, images: Tensor) -> np.ndarray:
    encoder = encoder.cpu().eval()
    return torch.cat([encoder(part) for part in images.split(256)]).double().numpy()


def _some(dataset: TensorDataset, size: int) -> tuple[Tensor, np.ndarray]:
    # At random, since a file may be sorted by class.
    images, labels = dataset[np.random.default_rng(0).permutation(len(dataset))[:size]]
    return images, labels.numpy()
