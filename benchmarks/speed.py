"""Samples per second of each contender, taken in turns. Start it with torchrun.

It runs on GPUs where there are any. A turn is a warm-up epoch and a timed one, from new weights.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
import warnings

import torch
import torch.distributed as dist
from contenders import BASELINES, CONTENDERS, Task
from models import FOR_GPUS, WORKLOADS, Workload
from torch.utils.data import Dataset, default_collate

import itw

if torch.cuda.is_available():
    WORKLOADS |= FOR_GPUS
ONLY_FOR = {
    "itw, channels_last": ["cnn"],
    "itw, compile": ["cnn", "transformer"],
    **{
        name: ["mlp", "cnn", "transformer", *FOR_GPUS]
        for pair in BASELINES.items()
        for name in pair
    },
    **dict.fromkeys(("itw", "accelerate"), list(WORKLOADS)),
    "itw, fsdp, ema": ["transformer"],
    "expert": ["mlp", "cnn", "transformer", *FOR_GPUS],
}


def one_turn(name: str, workload: Workload, dataset: Dataset, device: torch.device) -> float:
    marks = []

    def epoch_ended() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()
        dist.barrier()
        marks.append(time.perf_counter())

    torch.manual_seed(0)
    gc.collect()
    task = Task(workload.model(), dataset, workload.batch_size, 2, device, epoch_ended)
    model = CONTENDERS[name](task)
    inputs, targets = default_collate([dataset[index] for index in range(256)])
    with torch.no_grad():
        accuracy = (model(inputs.to(device)).argmax(1).cpu() == targets).float().mean()
    if accuracy < 0.7:
        raise SystemExit(f"{name} did not train: its accuracy is {accuracy:.2f}, where 0.9 is due.")
    return len(dataset) / (marks[1] - marks[0])


def table(title: str, speeds: dict[str, list[float]]) -> str:
    """Ratios are taken within each round, so that slow drift of the machine cancels out."""
    lines = [f"\n{title}", "| Contender | Samples/s | Ratio (range) | Over |", "|---|---|---|---|"]
    for name, own in speeds.items():
        baselines = [BASELINES[name]] if name in BASELINES else ["by hand, ddp", "expert"]
        for baseline in filter(speeds.__contains__, baselines):
            ratios = [a / b for a, b in zip(own, speeds[baseline], strict=True)]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            lines.append(f"| {name} | {statistics.median(own):,.0f} | {ratio} | {baseline} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    strategy = itw.TorchDDPStrategy()
    device = strategy.device()
    strategy.job.start_group(device)

    for title in args.workloads:
        workload = WORKLOADS[title]
        dataset = workload.data(workload.updates * workload.batch_size * dist.get_world_size())
        names = [name for name in args.contenders if title in ONLY_FOR.get(name, WORKLOADS)]
        speeds: dict[str, list[float]] = {name: [] for name in names}
        for number in range(args.rounds):
            for name in reversed(names) if number % 2 else names:
                speeds[name].append(one_turn(name, workload, dataset, device))
        if strategy.is_main_worker:
            print(
                table(f"{title}, {dist.get_world_size()} workers, {device.type}", speeds),
                flush=True,
            )


if __name__ == "__main__":
    main()
