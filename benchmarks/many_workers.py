"""Worker 0's own work in an update under ddp, as the first of so many simulated workers.

The trainer and DDP are real. The process group is torch's fake one, whose collectives return at
once, and the other workers are taken to agree with this one. liveness.py has the watchdog's cost.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from models import many_tensors
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.utils.data import TensorDataset

import itw
from itw.cluster import rendezvous
from itw.cluster.watchdog import Watchdog
from itw.strategies.ddp import DDPReplica
from itw.strategies.planning.fakes import pose_as_first_of

TRACED = 20


def measure(workers: int, updates: int) -> tuple[int, float]:
    """The lines of Python in one update, and the median processor time of the later ones."""
    lines, marks = [0], []

    def count(frame: Any, event: str, argument: Any) -> Any:
        lines[0] += event == "line"
        return count

    class Watching(itw.TorchTrainer):
        def batch_weight(self, batch: Any) -> float:
            sys.settrace(count if self.train_glob_step == TRACED else None)
            marks.append(time.thread_time())
            return super().batch_weight(batch)

    def meet(store: Any, rank: int, size: int, me: rendezvous.Member) -> Any:
        return store, [me] * size

    def gather(objects: list[Any], own: Any, group: Any) -> None:
        objects[:] = [own] * workers

    def make_engine(*arguments: Any) -> Any:
        engine = real_engine(*arguments)
        engine.register_comm_hook(None, noop_hook)  # The fake group gives DDP no result.
        return engine

    pose_as_first_of(workers)
    real_engine = DDPReplica._make_engine
    mock.patch.object(DDPReplica, "_make_engine", make_engine).start()
    mock.patch.object(rendezvous, "meet", meet).start()
    mock.patch.object(Watchdog, "connect").start()
    mock.patch("itw.cluster.job.Job.new_group", lambda *_: torch.distributed.group.WORLD).start()
    mock.patch("torch.distributed.all_gather_object", gather).start()
    mock.patch("itw.cluster.butterfly.all_reduce", lambda own, *_: own.mul_(workers)).start()
    samples = 2 * workers * (TRACED + updates)
    data = TensorDataset(torch.randn(samples, 4), torch.randint(4, (samples,)))
    config = {"batch_size": 2, "optimizer": "adamw", "progress": False, "device": "cpu"}
    options = {"random_seed": 0, "checkpoints_location": None}
    Watching(config, 1, many_tensors(10), "ddp", **options).execute(data)
    later = marks[TRACED + 1 :]
    return lines[0], statistics.median(b - a for a, b in pairwise(later))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--updates", type=int, default=2000)
    arguments = parser.parse_args()
    print("| Workers | Lines of Python in an update | Its processor time |\n|---|---|---|")
    for workers in arguments.workers:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            lines, seconds = fresh.submit(measure, workers, arguments.updates).result()
        print(f"| {workers:,} | {lines:,} | {seconds * 1e3:.2f} ms |", flush=True)


if __name__ == "__main__":
    main()
