"""A user's script: trains under each named strategy, and saves what every worker saw."""

import os
import sys

import torch

from tests.support import problems as p

names = [word for word in sys.argv[1:] if not word.startswith("--")]
results = {}
for name in names:
    trainer = p.trainer(name)
    results[name] = p.fit(trainer)[0]
strategy = trainer.strategy
seen = strategy.job.launch.launcher, strategy.global_world_size(), trainer.config.precision
torch.save((seen, results), os.path.join(os.environ["RESULTS"], f"{strategy.global_rank()}.pt"))
