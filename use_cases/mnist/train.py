"""Train a small convolutional network on MNIST, under any strategy and on any number of workers."""

from pathlib import Path

import torch
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import itw


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def main() -> None:
    parser = itw.ScriptParser(Path(__file__).with_name("config.yaml"), description=__doc__)
    parser.add_argument("--data", help="a folder of IDX files, gzipped or not")
    parser.add_argument("--download", action="store_true", help="fetch all of MNIST, once")
    args = parser.parse_args()

    # Given as a function, the model is built from the run's seed.
    accuracy = MulticlassAccuracy(10, average="micro")
    trainer = itw.TorchTrainer(**args.trainer, model=network, metrics={"accuracy": accuracy})
    with trainer.strategy.main_worker_first():
        splits = ("train", "validation", "test")
        datasets = [itw.load_mnist(split, args.data, args.download) for split in splits]
    *_, model = trainer.execute(*datasets)

    if trainer.strategy.is_main_worker and not trainer.interrupted:
        args.output.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), args.output / "model.pt")
        trainer.history.to_csv(args.output / "history.csv", index=False)
        print(f"Test accuracy: {trainer.figures['test_accuracy']:.2%}. Results: {args.output}")


if __name__ == "__main__":
    main()
