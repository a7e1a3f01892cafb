"""Draw docs/relay.png and docs/tutorial-spirals.png from real runs. It needs every engine."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import cloudpickle
import torch
from matplotlib.figure import Figure
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import itw

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "use_cases/tutorial"))
import spirals  # noqa: E402

COLOURS = ("#2563b0", "#e0731d", "#1a936f", "#c2417d", "#7456c4")
#: Each leg's label, strategy, workers and last update.
LEGS = (
    ("DDP", "ddp", 2, 70),
    ("DeepSpeed", "deepspeed", 3, 160),
    ("Horovod", "horovod", 2, 240),
    ("FSDP", "fsdp", 4, 330),
    ("No engine", "none", 1, 400),
)


def problem():
    torch.manual_seed(0)
    return spirals.points(6400), spirals.points(1000), spirals.network()


def plain_loop():
    train, validation, model = problem()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    losses = []
    for inputs, labels in [*DataLoader(train, batch_size=64)] * 4:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        losses.append(cross_entropy(model(validation.tensors[0]), validation.tensors[1]).item())
    return losses, model, validation


def leg(strategy, max_steps, folder):
    train, validation, model = problem()
    config = {"optimizer": "sgd", "optim_lr": 0.03, "shuffle_train": False, "progress": False}
    config |= {"global_batch_size": 64, "batch_size": 16, "device": "cpu"}
    config |= {"validation_every_steps": 5, "max_steps": max_steps}
    trainer = itw.TorchTrainer(
        config, 4, model, strategy, random_seed=0, checkpoints_location=folder, resume="auto"
    )
    trainer.execute(train, validation)
    return trainer.history, model.state_dict()


def draw_relay(losses, history, difference):
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    axes = figure.add_subplot(xlabel="updates", ylabel="validation loss", ylim=(0, 1.25))
    axes.plot(range(1, 401), losses, color="#9aa3b0", label="A plain PyTorch loop")
    first = 0
    for colour, (label, _, workers, last) in zip(COLOURS, LEGS, strict=True):
        rows = history[history.step.between(first + 1, last)]
        axes.plot(rows.step, rows.validation_loss, "o", color=colour, markersize=3.5)
        axes.axvspan(first, last, color=colour, alpha=0.07, linewidth=0)
        text = f"{label}\n{workers} worker{'s' * (workers > 1)}"
        axes.text((first + last) / 2, 1.2, text, color=colour, ha="center", va="top", weight="bold")
        first = last
    axes.plot([], "o", color="#555e6b", markersize=3.5, label="itw, stopped and resumed 4 times")
    axes.text(398, 0.3, f"The weights end\n{difference:.0e} apart", ha="right", fontsize=9)
    axes.legend(loc="lower left", frameon=False, fontsize=9)
    axes.set_xlim(0, 402)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/relay.png", dpi=100)


def draw_spirals(model, validation):
    figure = Figure(figsize=(2.6, 2.6))
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[])
    side = torch.linspace(-2.1, 2.1, 300)
    classes = model(torch.cartesian_prod(side, side)).argmax(1).view(300, 300).T
    axes.contourf(side, side, classes, [-0.5, 0.5, 1.5, 2.5], colors=COLOURS[:3], alpha=0.15)
    points, labels = validation.tensors
    axes.scatter(*points.T, s=4, c=[COLOURS[label] for label in labels], linewidths=0)
    figure.savefig(ROOT / "docs/tutorial-spirals.png", dpi=100)


if __name__ == "__main__":
    cloudpickle.register_pickle_by_value(spirals)
    losses, model, validation = plain_loop()
    with tempfile.TemporaryDirectory() as folder:
        for _, strategy, workers, last in LEGS:
            history, weights = itw.launch(partial(leg, strategy, last, folder), workers=workers)
    difference = max((weights[k] - v).abs().max().item() for k, v in model.state_dict().items())
    draw_relay(losses, history, difference)
    draw_spirals(model, validation)
