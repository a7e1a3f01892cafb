"""A job in which one worker goes wrong: `faulty.py STRATEGY FAULT RANK`."""

import ctypes
import logging
import os
import signal
import sys
import time

from torch.utils.data import Dataset

import itw
from itw.cluster import coordinator
from tests.support import problems as p
from tests.support.pool import STRATEGIES

LAYOUTS = {
    "tensor": {"tensor_parallel": 2, "shard_size": 2, "tensor_plan": {0: "colwise"}},
}
label, fault, culprit = sys.argv[1:]
strategy = itw.get_strategy(STRATEGIES.get(label) or {"name": "fsdp", **LAYOUTS[label]})


def go_wrong(place):
    if not fault.endswith(place) or strategy.global_rank() != int(culprit):
        return
    print(f"fault at {time.time()}", flush=True)
    if fault.startswith("raise"):
        raise ValueError("this sample is bad")
    if fault.startswith("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault.startswith("exit"):
        sys.exit(0)
    if fault.startswith("freeze"):
        ctypes.PyDLL(None).sleep(600)  # Holds the interpreter lock.
    if fault.startswith("lock"):
        coordinator._NOTICE_AFTER = strategy.job.watchdog._coordinator._notice_at = 1
        logging.getLogger("itw").handlers[0].acquire()
    time.sleep(600)


class Samples(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        go_wrong("data" if index >= 18 else "first")
        return p.data(60)[index]


class Trainer(itw.TorchTrainer):
    def compute_loss(self, batch):
        late = self.train_glob_step >= 3
        if late:
            go_wrong("forward")
        loss = super().compute_loss(batch)
        loss.register_hook(lambda _: go_wrong("backward") if late else None)
        return loss


if fault.endswith("loop"):
    model = p.network()
    strategy = itw.TorchDDPStrategy(worker_timeout=4)
    model, optimizer, _ = strategy.distributed(model, p.sgd(model))
    p.plain_loop(
        model, strategy.create_dataloader(p.data(), 2), optimizer, after=lambda: go_wrong("loop")
    )
else:
    config = {"worker_timeout": 600 if "patient" in fault else 4, "checkpoint_every_steps": 1}
    p.trainer(strategy, kind=Trainer, config=config, checkpoints_location="saved").execute(
        Samples()
    )
    go_wrong("afterwards")
    strategy.barrier()
