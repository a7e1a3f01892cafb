"""Can a linear model read a unit's brain region from its embedding?"""

import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def probe(features: np.ndarray, regions: np.ndarray, held_out: np.ndarray) -> float:
    """The balanced accuracy on the held-out units, of a probe fitted to the others."""
    linear = LogisticRegression(max_iter=2000, class_weight="balanced")
    fitted = make_pipeline(StandardScaler(), linear).fit(features[~held_out], regions[~held_out])
    return float(balanced_accuracy_score(regions[held_out], fitted.predict(features[held_out])))


def picture(
    embeddings: dict[str, np.ndarray], regions: np.ndarray, scores: dict[str, float], source: str
) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    figure.suptitle(f"Units of held-out recordings ({source}): two principal components")
    for axes, (name, features) in zip(figure.subplots(1, 2), embeddings.items(), strict=True):
        points = PCA(2, random_state=0).fit_transform(StandardScaler().fit_transform(features))
        for region in np.unique(regions):
            axes.scatter(*points[regions == region].T, s=12, label=str(region))
        axes.set(title=f"{name}: probe {scores[name]:.1%}", xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure
