"""The host time that itw adds to an update, by the model's number of tensors. Start with torchrun.

It is the main thread's processor time over that of the expert's loop, so waiting does not count.
"""

import statistics
import time

import torch
import torch.distributed as dist
from contenders import CONTENDERS, Task
from models import many_tensors
from torch.utils.data import TensorDataset

import itw

ROUNDS, UPDATES, BATCH = 9, 40, 2


def microseconds(name: str, tensors: int, device: torch.device) -> float:
    samples, marks = UPDATES * BATCH * dist.get_world_size(), []
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(samples, 4), torch.randint(4, (samples,)))
    task = Task(
        many_tensors(tensors), data, BATCH, 2, device, lambda: marks.append(time.thread_time())
    )
    CONTENDERS[name](task)
    return (marks[1] - marks[0]) / UPDATES * 1e6


def main() -> None:
    strategy = itw.TorchDDPStrategy()
    strategy.job.start_group(device := strategy.device())
    for tensors in (10, 500):
        rounds = [
            [microseconds(n, tensors, device) for n in ("expert", "itw")] for _ in range(ROUNDS)
        ]
        added = sorted(own - experts for experts, own in rounds)
        experts = statistics.median(each[0] for each in rounds)
        if strategy.is_main_worker:
            print(
                f"{tensors} tensors: the expert's update takes {experts:.0f} µs, and itw adds "
                f"{statistics.median(added):.0f} ({added[0]:.0f} to {added[-1]:.0f})"
            )


if __name__ == "__main__":
    main()
