"""Train on MNIST with a hand-written loop: once on a strategy, and once under the decorator."""

import json
import math
import sys
from pathlib import Path

import torch
from loops import decorated, on_strategy
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader

import itw

LOOPS = {"on_strategy": on_strategy, "decorated": decorated}
SETTINGS = {"epochs", "strategy", "random_seed", "batch_size", "optim_lr", "max_steps", "loops"}


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5), nn.MaxPool2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 10)
    )


def load_earlier_weights(model: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise itw.CheckpointError(f"There is no {path} to start from. Run once without --resume.")
    model.load_state_dict(torch.load(path, map_location="cpu"))


def report(curves: dict[str, list[float]], output: Path) -> None:
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("o-", "x--"), strict=False):
        axes.plot(range(1, len(curve) + 1), curve, style, label=name)
        print(f"{name}: validation accuracy {curve[-1]:.2%}")
    axes.set(xlabel="epoch", ylabel="validation accuracy")
    axes.locator_params("x", integer=True)
    axes.legend()
    figure.savefig(output / "accuracy.png")
    (output / "accuracy.json").write_text(json.dumps(curves))


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument("--data", help="a folder of IDX files, gzipped or not")
    parser.add_argument("--download", action="store_true", help="fetch all of MNIST, once")
    args = parser.parse_args()
    config, epochs, seed = args.config, args.trainer["epochs"], args.trainer["random_seed"]
    given = {*config.given(), *args.trainer} - {"config", "checkpoints_location", "resume"}
    if unused := given - SETTINGS:
        parser.error(f"these loops ignore {sorted(unused)}. They read only {sorted(SETTINGS)}.")
    if not config.loops or not set(config.loops) <= set(LOOPS):
        parser.error(f"loops is {config.loops!r}. Give a list from [{', '.join(LOOPS)}].")
    if not isinstance(epochs, int) or epochs < 1 or config.max_steps == 0:
        parser.error("epochs and max_steps must be whole numbers of 1 or more.")

    strategy = itw.get_strategy(args.trainer["strategy"])
    with strategy.main_worker_first():
        train_set = itw.load_mnist("train", args.data, args.download)
        validation_set = itw.load_mnist("validation", args.data, args.download)
    per_epoch = math.ceil(len(train_set) / (config.batch_size * strategy.global_world_size()))
    total = min(epochs * per_epoch, config.max_steps or math.inf)
    updates = [min(per_epoch, total - done) for done in range(0, total, per_epoch)]

    curves = {}
    for name in config.loops:
        torch.manual_seed(seed)
        model, weights = network(), args.output / f"{name}.pt"
        if resume := args.trainer.get("resume"):
            load_earlier_weights(model, weights if resume == "auto" else Path(resume))
        optimizer = torch.optim.Adam(model.parameters(), config.optim_lr)
        order = torch.Generator().manual_seed(seed)
        train = DataLoader(train_set, config.batch_size, shuffle=True, generator=order)
        validation = DataLoader(validation_set, config.batch_size)
        curves[name] = LOOPS[name](strategy, model, train, validation, optimizer, updates)
        if strategy.is_main_worker:  # Once the strategy has let go, the model is whole.
            args.output.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), weights)
    if strategy.is_main_worker:
        report(curves, args.output)


if __name__ == "__main__":
    try:
        main()
    except itw.ItwError as error:
        sys.exit(f"error: {error}")
