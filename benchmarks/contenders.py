"""One training job, written once for each library in the way that its own docs teach.

Each trains with AdamW and calls `epoch_ended()` after each epoch, then returns the model.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import itw
from itw.cluster import cores
from itw.cluster.threads import patient_gloo

LR = 1e-3


@dataclass
class Task:
    model: nn.Module
    dataset: Dataset
    batch_size: int
    epochs: int
    device: torch.device
    epoch_ended: Callable[[], None]


def _sharded_epochs(task: Task, step: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    sampler = DistributedSampler(task.dataset)
    loader = DataLoader(task.dataset, task.batch_size, sampler=sampler)
    for epoch in range(task.epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            step(inputs.to(task.device), targets.to(task.device))
        task.epoch_ended()


def _plain_step(model: nn.Module, optimizer: Any, inputs: Any, targets: Any) -> None:
    optimizer.zero_grad()
    cross_entropy(model(inputs), targets).backward()
    optimizer.step()


def by_hand_ddp(task: Task) -> nn.Module:
    model = task.model.to(task.device)
    if dist.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model)
    _sharded_epochs(task, partial(_plain_step, model, torch.optim.AdamW(model.parameters(), LR)))
    return model


def by_hand_placed(task: Task) -> nn.Module:
    """The same loop with its threads placed as itw's are, to show how much of the gain that is."""
    job = itw.TorchDDPStrategy().job
    own = cores.share_of(job.members, job.rank, torch.get_num_threads())
    with patient_gloo(), cores.bound_to(own if task.device.type == "cpu" else set()):
        return by_hand_ddp(task)


def expert(task: Task) -> nn.Module:
    """All that a DDP loop can be tuned by, and no guard: not even a look at the loss."""
    job, model = itw.TorchDDPStrategy().job, task.model.to(task.device)
    if dist.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    own = cores.share_of(job.members, job.rank, torch.get_num_threads())
    with patient_gloo(), cores.bound_to(own if task.device.type == "cpu" else set()):
        for epoch in range(task.epochs):
            generator = torch.Generator().manual_seed(epoch)
            order = torch.randperm(len(task.dataset), generator=generator)
            for rows in order[job.rank :: job.world_size].split(task.batch_size):
                batch = (
                    each.index_select(0, rows).to(task.device) for each in task.dataset.tensors
                )
                _plain_step(model, optimizer, *batch)
            task.epoch_ended()
    return model


def by_hand_fsdp(task: Task) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = task.model, init_device_mesh(task.device.type, (dist.get_world_size(),))
    for block in [*getattr(model, "layers", ()), model]:
        fully_shard(block, mesh=mesh)
    _sharded_epochs(task, partial(_plain_step, model, torch.optim.AdamW(model.parameters(), LR)))
    return model


def by_hand_horovod(task: Task) -> nn.Module:
    # The strategy only starts Horovod, which cannot start itself under torchrun.
    with itw.HorovodStrategy():
        import horovod.torch as hvd

        model = task.model.to(task.device)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = torch.optim.AdamW(model.parameters(), LR)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        _sharded_epochs(task, partial(_plain_step, model, optimizer))
    return model


def by_hand_deepspeed(task: Task) -> nn.Module:
    # The strategy only keeps DeepSpeed from compiling an operator that training does not use.
    with itw.DeepSpeedStrategy():
        import deepspeed

        config = {
            "train_micro_batch_size_per_gpu": task.batch_size,
            "zero_optimization": {"stage": 2},
            "gradient_clipping": 0,
        }
        optimizer = torch.optim.AdamW(task.model.parameters(), LR)
        engine = deepspeed.initialize(model=task.model, optimizer=optimizer, config=config)[0]

        def step(inputs: Any, targets: Any) -> None:
            engine.backward(cross_entropy(engine(inputs), targets))
            engine.step()

        _sharded_epochs(task, step)
        engine.destroy()
    return task.model


def accelerate(task: Task) -> nn.Module:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    accelerator = Accelerator(cpu=task.device.type == "cpu")
    model, optimizer, loader = accelerator.prepare(
        task.model,
        torch.optim.AdamW(task.model.parameters(), LR),
        DataLoader(task.dataset, task.batch_size, shuffle=True),
    )
    for _ in range(task.epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(inputs), targets))
            optimizer.step()
        task.epoch_ended()
    AcceleratorState._reset_state(True)
    return model


def lightning(task: Task) -> nn.Module:
    import lightning as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = task.model

        def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
            return cross_entropy(self.model(batch[0]), batch[1])

        def on_train_epoch_end(self) -> None:
            task.epoch_ended()

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), LR)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(
        accelerator=task.device.type,
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=task.epochs,
        enable_model_summary=False,
        **quiet,
    )
    trainer.fit(Module(), DataLoader(task.dataset, task.batch_size, shuffle=True))
    return task.model.to(task.device)


def with_itw(task: Task, strategy: str = "ddp", ema: bool = False, **settings: Any) -> nn.Module:
    class Clock(itw.Callback):
        def on_epoch_end(self, trainer: itw.TorchTrainer) -> None:
            task.epoch_ended()

    config = {"batch_size": task.batch_size, "optimizer": "adamw", "optim_lr": LR}
    config |= {"optim_weight_decay": 0.01, "progress": False, **settings}
    if "bitwise" in settings:
        config["global_batch_size"] = task.batch_size * dist.get_world_size()
    callbacks = [Clock(), itw.EMA()] if ema else [Clock()]
    arguments = {"random_seed": 0, "checkpoints_location": None, "callbacks": callbacks}
    trainer = itw.TorchTrainer(config, task.epochs, task.model, strategy, **arguments)
    return trainer.execute(task.dataset)[3]


def limit(task: Task) -> nn.Module:
    """No loading and no communication: batches are made beforehand, and each worker is alone."""
    model = task.model.to(task.device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    loader = DataLoader(task.dataset, task.batch_size, sampler=DistributedSampler(task.dataset))
    batches = [[part.to(task.device) for part in batch] for batch in loader]
    for _ in range(task.epochs):
        for batch in batches:
            _plain_step(model, optimizer, *batch)
        task.epoch_ended()
    return model


CONTENDERS: dict[str, Callable[[Task], nn.Module]] = {
    "by hand, ddp": by_hand_ddp,
    "by hand, ddp, threads placed": by_hand_placed,
    "expert": expert,
    "itw": with_itw,
    "itw, channels_last": partial(with_itw, channels_last=True),
    "itw, compile": partial(with_itw, compile=True),
    "itw, bitwise": partial(with_itw, bitwise=True),
    "accelerate": accelerate,
    "lightning": lightning,
    "limit": limit,
    "by hand, deepspeed": by_hand_deepspeed,
    "itw, deepspeed": partial(with_itw, strategy="deepspeed"),
    "by hand, horovod": by_hand_horovod,
    "itw, horovod": partial(with_itw, strategy="horovod"),
    "by hand, fsdp": by_hand_fsdp,
    "itw, fsdp": partial(with_itw, strategy="fsdp"),
    "itw, fsdp, ema": partial(with_itw, strategy="fsdp", ema=True),
    "itw, accelerate": partial(with_itw, strategy="accelerate"),
}
BASELINES = {
    "itw, bitwise": "itw",
    "itw, deepspeed": "by hand, deepspeed",
    "itw, horovod": "by hand, horovod",
    "itw, fsdp": "by hand, fsdp",
    "itw, fsdp, ema": "itw, fsdp",
    "itw, accelerate": "accelerate",
}
"""What a contender is compared with, where that is not the plain and the expert's DDP loop."""
