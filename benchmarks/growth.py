"""Time per update and memory with ten times the samples, or the updates. Start it with torchrun."""

from __future__ import annotations

import statistics
import time

import torch
from memory import forget_peak, megabytes
from torch import nn
from torch.utils.data import TensorDataset

import itw


def measure(samples: int, updates: int) -> tuple[float, float]:
    """Milliseconds per update in the run's last half, and MB that the run added at its peak."""
    marks = torch.zeros(updates, dtype=torch.float64)

    class Timed(itw.TorchTrainer):
        def compute_loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
            marks[self.train_glob_step] = time.perf_counter()
            return super().compute_loss(batch)

    dataset = TensorDataset(torch.randn(samples, 16), torch.randint(10, (samples,)))
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 10))
    config = {"batch_size": 64, "max_steps": updates, "progress": False}
    trainer = Timed(config, None, model, random_seed=0, checkpoints_location=None)
    forget_peak()
    before = megabytes()
    trainer.execute(dataset)
    each = marks[updates // 2 :].diff().tolist()
    return 1000 * statistics.median(each), megabytes("VmHWM") - before


def main() -> None:
    measure(1000, 50)  # The first run pays for imports.
    show = itw.rank_zero_only(print)
    show(
        "| Samples | Updates | ms per update | MB added | The epoch's index, MB |\n"
        + "|---" * 5
        + "|"
    )
    for samples, updates in ((500_000, 1000), (5_000_000, 1000), (500_000, 10_000)):
        each, added = measure(samples, updates)
        show(
            f"| {samples:,} | {updates:,} | {each:.2f} | {added:.0f} | {samples * 8 / 2**20:.0f} |"
        )


if __name__ == "__main__":
    main()
