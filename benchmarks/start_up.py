"""Seconds from launching two workers to the end of their first update, for itw and by hand."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

COMMON = """
import time, torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
dataset = TensorDataset(torch.randn(128, 784), torch.randint(10, (128,)))
"""
SCRIPTS = {
    "by hand": """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for inputs, targets in DataLoader(dataset, 64, sampler=DistributedSampler(dataset)):
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()
    print(f"updated {time.time()}\\n", end="")
torch.distributed.destroy_process_group()
""",
    "itw": """
import itw
class Clock(itw.Callback):
    def on_step_end(self, trainer):
        print(f"updated {time.time()}\\n", end="")
config = {"batch_size": 64, "optimizer": "adamw", "device": "cpu"}
itw.TorchTrainer(config, 1, model, callbacks=[Clock()]).execute(dataset)
""",
}


def seconds(script: str) -> float:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "--no-python", sys.executable, "-c", COMMON + script]
    with tempfile.TemporaryDirectory() as folder:
        launched = time.time()
        output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    marks = [line.split()[1] for line in output.stdout.splitlines() if line.startswith("updated")]
    return max(map(float, marks)) - launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = [list(map(seconds, SCRIPTS.values())) for _ in range(parser.parse_args().rounds)]
    for name, times in zip(SCRIPTS, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f})")
    print(f"itw over by hand: {statistics.median(ours / plain for plain, ours in rounds):.2f}")


if __name__ == "__main__":
    main()
