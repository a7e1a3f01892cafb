"""What grows with the checkpoints, epochs, tensors, samples or predictions of a job.

Each case runs in new processes, and prints worker 0's CPU time, that of all its threads.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from forking import fork_workers
from memory import forget_peak, megabytes
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import itw

TINY = TensorDataset(torch.ones(4, 4), torch.ones(4, 4))
show = itw.rank_zero_only(partial(print, flush=True))


class Clock(itw.Callback):
    """The CPU time at which each update began and ended."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []

    def on_step_start(self, trainer: itw.TorchTrainer) -> None:
        self.starts.append(time.process_time())

    def on_step_end(self, trainer: itw.TorchTrainer) -> None:
        self.ends.append(time.process_time())

    def mean_ms(self, first: int, last: int) -> float:
        """From one update's start to the next one's."""
        return 1000 * (self.starts[last] - self.starts[first]) / (last - first)


def trainer(
    epochs: int = 1, model: Any = None, strategy: Any = "ddp", callbacks: Any = (), **config: Any
) -> itw.TorchTrainer:
    config = {"loss": "mse", "batch_size": 4, "progress": False} | config
    model = model or nn.Linear(4, 4)
    return itw.TorchTrainer(config, epochs, model, strategy, random_seed=0, callbacks=callbacks)


def checkpoints(earlier: int, label: str) -> None:
    class Crowd(itw.Callback):
        def on_run_start(self, trainer: itw.TorchTrainer) -> None:
            for serial in range(earlier * trainer.strategy.is_main_worker):
                Path(f"{trainer.run_folder}/0-step{serial}-periodic").mkdir()

    clock = Clock()
    config = {"checkpoint_every_steps": 1} if label == "periodic" else {"optim_lr": 1e-4}
    validation = TINY if label == "best" else None
    trainer(9, callbacks=[Crowd(), clock], **config).execute(TINY, validation)
    show(f"| An update and a {label} save | {earlier:,} earlier | {clock.mean_ms(3, 8):.0f} ms |")


def epochs(saves: bool) -> None:
    clock = Clock()
    config = {"checkpoint_every_steps": 1 if saves else None, "keep_checkpoints": 1}
    trainer(2001, callbacks=[clock], **config).execute(TINY)
    for last in (200, 2000):
        case = "An epoch" + " and a save" * saves
        show(f"| {case} | Up to epoch {last:,} | {clock.mean_ms(last * 3 // 4, last):.1f} ms |")


def tensors(count: int, strategy: Any, name: str) -> None:
    clock, model = Clock(), nn.Sequential(*(nn.Linear(4, 4) for _ in range(count // 2)))
    trainer(5, model, strategy, [clock], optimizer="adamw").execute(TINY)
    first, second, *rest = (
        end - start for start, end in zip(clock.starts, clock.ends, strict=True)
    )
    times = f"{first:.2f}, {second:.2f}, {statistics.median(rest):.2f} s"
    show(f"| {name}: update 1, 2 and later ones | {count:,} tensors | {times} |")


class Lazy(Dataset[Any]):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return TINY[index % 4]


def samples(count: int, shuffle: bool) -> None:
    trainer().execute(TINY)
    clock = Clock()
    forget_peak()
    before = megabytes()
    trainer(3, callbacks=[clock], steps_per_epoch=5, shuffle_train=shuffle).execute(Lazy(count))
    cost = f"{5 * clock.mean_ms(4, 14):.0f} ms, {megabytes('VmHWM') - before:.0f} MB"
    show(f"| An epoch of 5 updates, {'un' * (not shuffle)}shuffled | {count:,} samples | {cost} |")


def predictions(rows: int, to_files: bool) -> None:
    predictor = trainer(model=nn.Linear(4, 1000), batch_size=256)
    predictor.predict(TINY)
    forget_peak()
    before, start = megabytes(), time.process_time()
    predictor.predict(TensorDataset(torch.ones(rows, 4)), **({"to": "out"} if to_files else {}))
    cost = f"{time.process_time() - start:.1f} s, {megabytes('VmHWM') - before:.0f} MB"
    show(f"| `predict`{' to files' * to_files} | {rows * 4000 / 2**20:.0f} MB of output | {cost} |")


ZERO3 = {"name": "deepspeed", "zero_stage": 3}
CASES: dict[str, list[Callable[[], None]]] = {
    "checkpoints": [partial(checkpoints, n, k) for k in ("periodic", "best") for n in (200, 2000)],
    "epochs": [partial(epochs, saves) for saves in (False, True)],
    "tensors": [
        *(partial(tensors, n, "fsdp", "FSDP") for n in (100, 1000)),
        *(partial(tensors, n, ZERO3, "ZeRO 3") for n in (200, 2000)),
    ],
    "samples": [partial(samples, 10**n, s) for s in (True, False) for n in (7, 8, 9)],
    "predictions": [partial(predictions, n, f) for f in (False, True) for n in (10_000, 100_000)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    print("| Case | Size | CPU time, and memory added at the peak |\n|---|---|---|", flush=True)
    for case in (case for name in args.only for case in CASES[name]):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            workers = fork_workers(args.workers, case)
            for worker in workers:
                worker.join()
        if any(worker.exitcode for worker in workers):
            raise SystemExit("A worker failed.")


if __name__ == "__main__":
    main()
