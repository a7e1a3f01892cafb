"""Set a forecast beside the simulation."""

from matplotlib.figure import Figure
from torch import Tensor


def forecast_picture(forecast: Tensor, truth: Tensor, errors: dict[str, list[float]]) -> Figure:
    """`truth` begins with the field that `forecast` was made from."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    maps, chart = figure.subfigures(1, 2, width_ratios=(2, 1))
    last, limit = len(forecast), float(truth.abs().max())
    leads = (1, (last + 1) // 2, last)
    rows = {"Simulation": truth[1:], "Forecast": forecast}
    for row, (name, fields) in zip(maps.subplots(2, 3), rows.items(), strict=True):
        for axes, lead in zip(row, leads, strict=True):
            image = axes.imshow(fields[lead - 1], "RdBu_r", vmin=-limit, vmax=limit, origin="lower")
            axes.set(title=f"{name}, step {lead}", xticks=[], yticks=[])
    maps.colorbar(image, ax=maps.axes, label="vorticity", shrink=0.8)
    axes = chart.subplots()
    for name, values in errors.items():
        axes.plot(range(1, last + 1), values, marker="o", label=name)
    axes.set(xlabel="steps ahead", ylabel="root-mean-square error", ylim=(0, None))
    axes.locator_params("x", integer=True)
    axes.legend(loc="center right")
    return figure
