"""Ask a classifier of real images what the generator has drawn."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from torch import Tensor
from torch.utils.data import TensorDataset

NEIGHBOURS = 5


def judge(samples: Tensor, train: TensorDataset, test: TensorDataset, size: int) -> dict[str, Any]:
    """A sample counts for a class only if all its nearest real images are of that class."""
    images, labels = _some(train, size)
    components = PCA(min(40, len(images)), random_state=0)
    classifier = make_pipeline(components, KNeighborsClassifier(NEIGHBOURS)).fit(images, labels)
    real, truth = _some(test, size)
    votes = classifier.predict_proba(samples.flatten(1).numpy())
    counts = (votes == 1).sum(0)
    return {
        "classifier_accuracy": classifier.score(real, truth),
        "clear_real": float((classifier.predict_proba(real) == 1).any(1).mean()),
        "clear_samples": float(counts.sum() / len(samples)),
        "classes_found": int((counts > 0).sum()),
        "counts": dict(zip(map(str, classifier.classes_), counts.tolist(), strict=True)),
    }


def picture(samples: Tensor, counts: dict[str, int]) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    grid, bars = figure.subplots(1, 2)
    side = min(10, int(len(samples) ** 0.5))
    tiles = samples[: side * side].reshape(side, side, 28, 28).permute(0, 2, 1, 3)
    grid.imshow(tiles.reshape(side * 28, side * 28), cmap="gray_r", interpolation="nearest")
    grid.set_title(f"The first {side * side} samples")
    grid.set_axis_off()
    bars.bar(list(counts), list(counts.values()))
    bars.set(title=f"Clear samples, of {len(samples):,}", xlabel="class")
    return figure


def _some(dataset: TensorDataset, size: int) -> tuple[np.ndarray, np.ndarray]:
    # At random, since a file may be sorted by class.
    images, labels = dataset[np.random.default_rng(0).permutation(len(dataset))[:size]]
    return images.flatten(1).numpy(), labels.numpy()
