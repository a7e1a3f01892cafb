"""A small regression with faults to choose from, as parts for a config and as a script."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import itw

SCRIPT = Path(__file__)
JOB = """\
epochs: 4
batch_size: 8
shuffle_train: false
loss: mse
optimizer: sgd
optim_momentum: 0
model: {_target_: parts.line}
train_dataset: {_target_: parts.points}
validation_dataset: {_target_: parts.points, count: 16, start: 100}
callbacks: [{_target_: parts.Fault, kind: none}]
"""


def write_job(folder):
    """Its parts can be imported only from beside it."""
    folder.mkdir(exist_ok=True)
    (folder / "parts.py").write_text(SCRIPT.read_text())
    (folder / "job.yaml").write_text(JOB)
    return folder / "job.yaml"


def points(count=24, start=0):
    inputs = (torch.arange(count * 3.0) + start).view(count, 3).square().sin()
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True) + 1)
    dataset.patient = [f"p{at // 4}" for at in range(count)]
    return dataset


def line(start=0.1):
    model = nn.Linear(3, 1)
    nn.init.constant_(model.weight, start), nn.init.zeros_(model.bias)
    return model


def plain_curve(lr, epochs=4, train=None, validation=None, start=0.1):
    """The validation loss after each epoch of plain PyTorch."""
    (inputs, targets), held_out = train or points().tensors, validation or points(16, 100).tensors
    model, curve = line(start), []
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(epochs):
        for x, y in zip(inputs.split(8), targets.split(8), strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        curve.append(nn.functional.mse_loss(model(held_out[0]), held_out[1]).item())
    return curve


class Fault(itw.Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_step_start(self, trainer):
        strategy = trainer.strategy
        is_last = strategy.global_rank() == strategy.global_world_size() - 1
        if trainer.train_glob_step != 1 or not is_last or Path("mended").exists():
            return
        if self.kind == "raise":
            raise ValueError("=planted <b>here</b>")
        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "wait" and not (mark := trainer.run_folder / "waited").exists():
            mark.touch()
            while not trainer._run_status.requests.interruptions.reason():
                time.sleep(0.02)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--start-weight", type=float, required=True)
    start = parser.parse_args().start_weight
    config = {"batch_size": 8, "shuffle_train": False, "loss": "mse", "optimizer": "sgd"}
    trainer = itw.TorchTrainer(config | {"optim_momentum": 0}, 2, line(start))
    trainer.execute(points(), points(16, 100))
    Path("score.txt").write_text(str(trainer.figures["validation_loss"]))


if __name__ == "__main__":
    main()
