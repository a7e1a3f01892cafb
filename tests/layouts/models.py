"""A model that every layout can split, and the layouts that fit four workers."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import itw
from tests.support import problems as p

PLAN = {
    "blocks.*.[qkv]": "colwise",
    "blocks.*.out": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
    "head": "colwise",
}


def fsdp(**options):
    plan = {"tensor_plan": PLAN} if "tensor_parallel" in options else {}
    return {"name": "fsdp", "blocks": ["Block"], **plan, **options}


LAYOUTS = {
    "hybrid": fsdp(shard_size=2),
    "replicated": fsdp(shard_size=1),
    "tensor": fsdp(tensor_parallel=4),
    "tensor-sharded": fsdp(tensor_parallel=2),
    "tensor-replicated": fsdp(tensor_parallel=2, shard_size=2),
    "sample": {"name": "ddp", "workers_per_sample": 4},
    "sample-ddp": {"name": "ddp", "workers_per_sample": 2},
    "sample-sharded": fsdp(workers_per_sample=2),
    "sample-hybrid": fsdp(workers_per_sample=2, shard_size=2),
    "sample-tensor": fsdp(workers_per_sample=2, tensor_parallel=2),
}
ONE_OF_EACH = ["hybrid", "tensor-sharded", "sample-ddp"]


class Block(nn.Module):
    """Attention along a sequence that may be split. `gate` and `norm` meet split features."""

    def __init__(self):
        super().__init__()
        self.head_dim = 2
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))
        self.norm, self.gate = nn.RMSNorm(2), nn.Linear(8, 1)
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        def heads(y):
            return y.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

        keys, values = (itw.sample.join(heads(layer(x)), 2) for layer in (self.k, self.v))
        mixed = functional.scaled_dot_product_attention(self.norm(heads(self.q(x))), keys, values)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).tanh() * self.gate(x))


class Net(nn.Module):
    """From a ring of 9 cells, which splits unevenly, to 5 classes, which do too."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv1d(3, 8, 3)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 5)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        x = self.conv(itw.sample.halo(itw.sample.split(x, 2), 2, 1, periodic=True)).mT
        for block in self.blocks:
            x = block(x)
        return self.head(itw.sample.join(x, 1).mean(1)) * self.scale


def rings(samples=23, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(samples, 3, 9, generator=generator)
    return TensorDataset(inputs, torch.randint(5, (samples,), generator=generator))


# Five micro-batches an update, so that groups accumulate and need fillers. The last has 3 samples.
UPDATE = 10
SIZES = {"batch_size": 2, "global_batch_size": UPDATE, "grad_clip_norm": 0.5}


def trainer(layout, model=None, epochs=1, config=(), **arguments):
    strategy = LAYOUTS.get(layout, layout) if isinstance(layout, str) else layout
    model = Net() if model is None else model
    return p.trainer(strategy, model, epochs, config=SIZES | dict(config), **arguments)


def plain(model=None, dataset=None, epochs=1, **options):
    updates = epochs * p.batches(dataset or rings(), UPDATE)
    return p.plain_loop(Net() if model is None else model, updates, **{"clip": 0.5, **options})
