"""What layouts save: activation memory when a sample is split, and traffic between nodes.

The second figure needs root and Slurm's programs, since it runs on the tests' two-node cluster.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import memory
import torch
from forking import FORK, fork_workers
from torch import nn
from torch.utils.data import TensorDataset

import itw

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT), str(ROOT / "use_cases" / "weather")]

POINTS, ROLL_OUT = 384, 4
MICRO_BATCHES, WORKERS, UPDATES = 4, 4, 4
SETTINGS = {"optimizer": "adamw", "optim_lr": 1e-4, "loss": "mse", "progress": False}


class Watch(itw.Callback):
    """The rise of `read` over each update but the first, which builds the optimizer's state."""

    def __init__(self, before: Any, after: Any) -> None:
        self._before, self._after, self.rises = before, after, []

    def on_step_start(self, trainer: itw.TorchTrainer) -> None:
        trainer.strategy.barrier()
        self._start = self._before()
        trainer.strategy.barrier()

    def on_step_end(self, trainer: itw.TorchTrainer) -> None:
        trainer.strategy.barrier()
        if trainer.train_glob_step > 1:
            self.rises.append(self._after() - self._start)


def train(strategy: Any, model: nn.Module, data: TensorDataset, watch: Watch, **sizes: int) -> Any:
    """Each worker's rises."""
    arguments = {"random_seed": 0, "checkpoints_location": None, "callbacks": [watch]}
    trainer = itw.TorchTrainer(SETTINGS | sizes, 1, model, strategy, **arguments)
    trainer.execute(data)
    return trainer.strategy.allgather_obj(watch.rises)


def activation_megabytes(workers: int, results: Any) -> None:
    from model import Forecaster

    def now() -> float:
        memory.forget_peak()
        return memory.megabytes()

    memory.return_freed_tensors(2**16)
    fields = torch.randn(UPDATES, 1 + ROLL_OUT, POINTS, POINTS, generator=torch.Generator())
    watch = Watch(now, partial(memory.megabytes, "VmHWM"))
    strategy = itw.get_strategy({"name": "ddp", "workers_per_sample": workers})
    data = TensorDataset(fields[:, 0], fields[:, 1:])
    rises = train(strategy, Forecaster(16, 4, ROLL_OUT), data, watch, global_batch_size=1)
    if strategy.is_main_worker:
        results.put(max(map(max, rises)))


def compare_memory() -> None:
    found, results = {}, FORK.Queue()
    for count in (1, 2, 4):
        workers = fork_workers(count, partial(activation_megabytes, count, results))
        found[count] = results.get(timeout=600)
        for worker in workers:
            worker.join()
        share = found[count] / found[1]
        print(f"workers_per_sample {count}: {found[count]:.0f} MiB of activations, {share:.2f}")


def node_bytes() -> int:
    """What this node's interface has sent, by the kernel's count."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.strip().startswith("eth0:"))


def on_the_cluster() -> None:
    found = {}
    for shard_size in (None, "node"):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
        data = TensorDataset(*torch.randn(2, UPDATES * MICRO_BATCHES * WORKERS, 512))
        strategy = itw.get_strategy({"name": "fsdp", "shard_size": shard_size})
        sizes = {"batch_size": 1, "global_batch_size": MICRO_BATCHES * WORKERS}
        rises = train(strategy, model, data, Watch(node_bytes, node_bytes), **sizes)
        by_node = {
            each.host: sum(its) / len(its)
            for each, its in zip(strategy.job.members, rises, strict=True)
        }
        found[shard_size or "all"] = sum(by_node.values())
    if strategy.is_main_worker:
        Path("traffic.json").write_text(json.dumps(found))


def compare_traffic() -> None:
    from tests.slurm.cluster import Cluster

    with tempfile.TemporaryDirectory(prefix="itw-slurm-") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            launch = (
                "srun",
                "--nodes=2",
                "--ntasks-per-node=2",
                sys.executable,
                __file__,
                "worker",
            )
            cluster.run(*launch, cwd=folder, timeout=600)
        finally:
            cluster.stop()
        found = json.loads(Path(folder, "traffic.json").read_text())
    for size, sent in found.items():
        share = sent / found["all"]
        print(f"shard_size {size}: {sent / 1e6:.1f} MB between nodes per update, {share:.2f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        on_the_cluster()
    else:
        compare_memory()
        compare_traffic()
