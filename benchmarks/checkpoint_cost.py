"""What a checkpoint of 100 M parameters and their AdamW state costs. Start it with torchrun.

It reports how long training is blocked, beside `torch.save` with fsync, and the memory that saving
and loading add on the worker that needs most.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from memory import forget_peak, megabytes, return_freed_tensors
from torch import nn
from torch.utils.data import TensorDataset

import itw

SAVES = 4
DATA = TensorDataset(torch.randn(64, 2048), torch.randn(64, 2048))


def model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))


def torch_save_seconds(folder: Path) -> float:
    network = model()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    network(DATA[:1][0]).sum().backward()
    optimizer.step()
    times = []
    for _ in range(SAVES):
        start = time.perf_counter()
        with open(folder / "plain.pt", "wb") as file:
            torch.save([network.state_dict(), optimizer.state_dict()], file)
            file.flush()
            os.fsync(file.fileno())
        times.append(time.perf_counter() - start)
        (folder / "plain.pt").unlink()
    return statistics.median(times)


class Measure(itw.Callback):
    """A save comes right after an update, so it shows as the gap before the next one starts."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.blocked: list[float] = []
        self.computed: list[float] = []
        """The training thread's CPU time in each of those gaps."""
        self.saving = self.training = 0.0
        self._ended: float | None = None

    def on_step_end(self, trainer: itw.TorchTrainer) -> None:
        if trainer.train_glob_step == 1:
            self.training = megabytes("VmHWM")
        if trainer.train_glob_step % self.every == 0:
            trainer.strategy.barrier()
            self._ended, self._cpu = time.perf_counter(), time.thread_time()

    def on_step_start(self, trainer: itw.TorchTrainer) -> None:
        if self._ended is None:
            return
        self.blocked.append(time.perf_counter() - self._ended)
        self.computed.append(time.thread_time() - self._cpu)
        self._ended = None
        # Real runs save minutes apart, so let each write finish before the next.
        assert trainer.run_folder
        while not list(trainer.run_folder.glob(f"*-step{trainer.train_glob_step}-periodic")):
            time.sleep(0.05)
        if trainer.train_glob_step == self.every:
            self.saving = megabytes("VmHWM") - self.training
        if trainer.train_glob_step == SAVES * self.every:
            forget_peak()
            before = megabytes()
            trainer.load_checkpoint("last")
            self.loading = megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--every", type=int, default=4, help="the updates between saves")
    args = parser.parse_args()
    return_freed_tensors()
    strategy, measure = itw.get_strategy(args.strategy), Measure(args.every)
    folder = Path(
        strategy.broadcast_obj(strategy.is_main_worker and tempfile.mkdtemp(dir=args.folder))
    )
    config = {"batch_size": 1, "loss": "mse", "optimizer": "adamw", "optim_lr": 1e-5}
    config |= {"max_steps": SAVES * args.every + 1, "checkpoint_every_steps": args.every}
    config |= {"keep_checkpoints": 1}
    arguments = {"random_seed": 0, "checkpoints_location": folder, "callbacks": [measure]}
    itw.TorchTrainer(config | {"progress": False}, 1, model, strategy, **arguments).execute(DATA)

    own = [measure.blocked[0], statistics.median(measure.blocked[1:])]
    own += [measure.training, measure.saving, measure.loading, measure.computed[0]]
    most = strategy.all_reduce(torch.tensor(own), "max").tolist()
    first, later, training, saving, loading, computed = most
    if strategy.is_main_worker:
        plain = torch_save_seconds(folder)
        shutil.rmtree(folder)
        print(
            f"{args.strategy}, {strategy.global_world_size()} workers. torch.save with fsync: "
            f"{plain:.2f} s. Blocked by the first save: {first:.2f} s ({first / plain:.2f} of it), "
            f"with {computed:.2f} s of CPU time; "
            f"by later ones: {later:.2f} s ({later / plain:.2f}). Peak MB per worker: "
            f"{training:.0f} in training; saving adds {saving:.0f}, loading {loading:.0f}."
        )


if __name__ == "__main__":
    main()
