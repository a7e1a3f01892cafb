"""Set the network beside the exact posterior, on held-out datasets and on the user's points."""

from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from model import bucket_nll, bucket_quantile
from prior import Prior
from torch import nn

import itw

LEVELS = {"low": 0.025, "median": 0.5, "high": 0.975}


def read_points(path: Path, most: int) -> pd.DataFrame:
    try:
        points = pd.read_csv(path, usecols=["x", "y"], dtype=float)
    except (OSError, ValueError) as error:
        raise itw.DataError(
            f"{path} cannot be used ({error}). Give a CSV file with the number columns x and y."
        ) from None
    if not points.abs().lt(float("inf")).all(axis=None) or (points.nunique() < 2).any():
        raise itw.DataError(f"{path}: x and y must be finite, and each take 2 values or more.")
    if len(points) > most:
        raise itw.DataError(
            f"{path} has {len(points)} points, but the network learns from at most {most}. "
            f"Set max_context={len(points)}."
        )
    return points


@torch.no_grad()
def likelihoods(model: nn.Module, prior: Prior, datasets: int) -> pd.DataFrame:
    """The negative log-likelihood of a query, in nats, with a row for each context length."""
    rows, marginal = {}, torch.distributions.Normal(0, (1 + prior.noise**2) ** 0.5)
    for context in range(1, prior.max_context + 1):
        *inputs, y = prior.draw(datasets, context)
        rows[context] = {
            "network": bucket_nll(model(*inputs), y).item(),
            "exact": -prior.posterior(*inputs).log_prob(y).mean().item(),
            "no_context": -marginal.log_prob(y).mean().item(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("context")


@torch.no_grad()
def bands(model: nn.Module, prior: Prior, points: pd.DataFrame, rescale: bool) -> pd.DataFrame:
    """Both medians and 95% intervals along x. `rescale` brings points to the prior's units."""
    left, span, mean, spread = 0.0, 1.0, 0.0, 1.0
    if rescale:
        left, span = points.x.min(), points.x.max() - points.x.min()
        mean, spread = points.y.mean(), points.y.std()
    x = torch.tensor([((points.x - left) / span).tolist()])
    y = torch.tensor([((points.y - mean) / spread).tolist()])
    grid = torch.linspace(0, 1, 200)[None]
    logits, exact = model(x, y, grid), prior.posterior(x, y, grid)
    columns = {f"network_{name}": bucket_quantile(logits, at) for name, at in LEVELS.items()}
    columns |= {f"exact_{name}": exact.icdf(torch.tensor(at)) for name, at in LEVELS.items()}
    scaled = {name: (mean + spread * values[0]).numpy() for name, values in columns.items()}
    return pd.DataFrame({"x": left + span * grid[0].double().numpy(), **scaled})


def picture(points: pd.DataFrame, curves: pd.DataFrame, table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    network, exact, scores = figure.subplots(1, 3)
    exact.sharey(network)
    for axes, name, colour in ((network, "network", "C0"), (exact, "exact", "C1")):
        low, median, high = (curves[f"{name}_{level}"] for level in LEVELS)
        axes.fill_between(curves.x, low, high, color=colour, alpha=0.25)
        axes.plot(curves.x, median, colour)
        axes.plot(points.x, points.y, "k.")
        axes.set(title=f"{name.capitalize()}: median and 95%", xlabel="x", ylabel="y")
    scores.plot(table.index, table.to_numpy(), label=list(table))
    scores.set(title="Held-out datasets", xlabel="context length", ylabel="NLL (nats)")
    scores.locator_params(axis="x", integer=True)
    scores.legend()
    return figure
