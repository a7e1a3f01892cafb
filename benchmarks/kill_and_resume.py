"""Kill a job with SIGKILL at random moments, and check that it ends as the unbroken run does.

Each restart changes the strategy and the worker count. Workers are forked from this process, which
has imported torch but never computes with it, so that a restart costs little.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Otherwise each worker would import it, with its first optimizer.
import torch.distributed.fsdp
from torch import nn
from torch.utils.data import TensorDataset

import itw
from itw import TorchTrainer
from itw.checkpoint import folders

LAYOUTS = [("ddp", 1), ("ddp", 2), ("fsdp", 2), ("ddp", 3), ("fsdp", 3)]
UPDATES_PER_LIFE = 6
FORK = multiprocessing.get_context("fork")


class Pace(itw.Callback):
    """Reports progress, and holds the job when its life is up, so that no kill comes too late."""

    def __init__(self, started_at: Any, step: Any, hold: bool) -> None:
        self.started_at, self.step, self.hold = started_at, step, hold

    def on_run_start(self, trainer: TorchTrainer) -> None:
        self.first = self.started_at.value = trainer.train_glob_step

    def on_step_start(self, trainer: TorchTrainer) -> None:
        self.step.value = trainer.train_glob_step
        if self.hold and trainer.train_glob_step >= self.first + UPDATES_PER_LIFE:
            time.sleep(600)


def work(
    rank: int, env: dict[str, str], strategy: str, folder: Path, steps: int, pace: Pace
) -> None:
    os.environ.update(env, RANK=str(rank))
    os.dup2(os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(50, 16), torch.randn(50, 4))
    model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Dropout(0.2), nn.Linear(256, 4))
    config = {"batch_size": 2, "global_batch_size": 6, "loss": "mse", "optimizer": "adamw"}
    config |= {"max_steps": steps, "checkpoint_every_steps": 1, "keep_checkpoints": 1}
    config |= {"device": "cpu", "progress": False}
    arguments = {"random_seed": 0, "checkpoints_location": folder, "resume": "auto"}
    TorchTrainer(config, None, model, strategy, callbacks=[pace], **arguments).execute(dataset)


def start(layout: tuple[str, int], folder: Path, steps: int, hold: bool) -> tuple[list[Any], Pace]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"WORLD_SIZE": str(layout[1]), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    pace = Pace(FORK.RawValue("i", -1), FORK.RawValue("i", -1), hold)
    workers = [
        FORK.Process(target=work, args=(rank, env, layout[0], folder, steps, pace), daemon=True)
        for rank in range(layout[1])
    ]
    for worker in workers:
        worker.start()
    return workers, pace


def wait_until(condition: Any, workers: list[Any], folder: Path) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline or any(worker.exitcode for worker in workers):
            for worker in workers:
                worker.kill()
            sys.exit(f"A restart failed:\n{folder.with_suffix('.log').read_text()[-3000:]}")
        time.sleep(0.001)


def kill_once(chance: random.Random, folder: Path, steps: int) -> bool:
    """Start the job, see that it resumes, and kill it. Returns whether that hit a save."""
    run = folder / "run-0001"
    saved = folders.entries(run)[:1]
    expected = int(saved[0].path.name.split("-")[1].removeprefix("step")) if saved else 0
    workers, pace = start(chance.choice(LAYOUTS), folder, steps, hold=True)
    target = expected + chance.randrange(UPDATES_PER_LIFE - 1)
    wait_until(lambda: pace.step.value >= target, workers, folder)
    time.sleep(chance.uniform(0, 0.02))
    for worker in chance.sample(workers, len(workers)):
        os.kill(worker.pid, signal.SIGKILL)
    for worker in workers:
        worker.join()
    if pace.started_at.value != expected:
        sys.exit(f"The job took up at update {pace.started_at.value}, not at {expected}.")
    return bool(folders.unfinished(run))


def finish(folder: Path, steps: int) -> None:
    workers, _ = start(("ddp", 1), folder, steps, hold=False)
    wait_until(lambda: all(worker.exitcode == 0 for worker in workers), workers, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, steps = random.Random(args.seed), (args.kills + 1) * UPDATES_PER_LIFE
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        inside = sum(kill_once(chance, killed, steps) for _ in range(args.kills))
        for folder in (killed, unbroken):
            finish(folder, steps)
        ours, theirs = itw.load_weights(killed), itw.load_weights(unbroken)
    difference = max((ours[name] - theirs[name]).abs().max().item() for name in theirs)
    print(
        f"{args.kills} kills, {inside} of them inside a save; every restart resumed. After {steps} "
        f"updates the weights differ from the unbroken run's by {difference:.1e}."
    )
    sys.exit(0 if difference <= 1e-5 else 1)


if __name__ == "__main__":
    main()
