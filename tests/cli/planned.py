"""Jobs to plan, and to run for comparison. As a script, it writes their plans to plans.json."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import itw

SCRIPT = Path(__file__)


class Encoder(nn.Module):
    """Its weights, gradients, optimizer state and activations all take megabytes."""

    def __init__(self, width=256):
        super().__init__()
        self.embedding = nn.Embedding(100, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, 100)
        nn.init.trunc_normal_(self.head.weight)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)))


def encoder(strategy="ddp", callbacks=(), **config):
    config = {"global_batch_size": 16, "optimizer": "adamw", "progress": False} | config
    tokens = torch.arange(2 * 16 * 48).view(-1, 48) % 100
    arguments = {"checkpoints_location": None, "random_seed": 0, "callbacks": callbacks}
    trainer = itw.TorchTrainer(config | {"device": "cpu"}, 1, Encoder(), strategy, **arguments)
    trainer.execute(TensorDataset(tokens, tokens))


def accumulating(strategy="ddp"):
    encoder(strategy, [itw.EMA(0.9)], batch_size=2, activation_checkpointing=True)


def llama():
    """1.5 billion parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8192, "intermediate_size": 32768, "vocab_size": 32768}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes, **heads))
    samples = [{"input_ids": row, "labels": row} for row in torch.ones(8, 512).long()]
    config = {"batch_size": "auto", "global_batch_size": 64, "precision": "bf16"}
    itw.TorchTrainer(config, 1, model).execute(samples)


class Curious(itw.TorchTrainer):
    def compute_loss(self, batch):
        output = self.model(batch[0])
        loss = output[output > 0].mean()
        assert loss.isfinite() and not output.isnan().any() and loss.item() > 0
        return loss


def own_mesh():
    """Two layers of a million weights, with samples of 4 MB."""
    plan = {"0": "colwise", "1": "rowwise"}
    strategy = {"name": "fsdp", "tensor_parallel": 2, "tensor_plan": plan, "workers_per_sample": 2}
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(2)))
    config = {"batch_size": 4, "optimizer": "sgd"}
    Curious(config, 1, model, strategy).execute(TensorDataset(torch.ones(4, 1000, 1000)))


def four_turns():
    """One layer of a million weights, and four micro-batches for each of four workers."""
    config = {"batch_size": 1, "global_batch_size": 16, "loss": "mse"}
    model = nn.Linear(1000, 1000, bias=False)
    itw.TorchTrainer(config, 1, model).execute(TensorDataset(*torch.ones(2, 16, 1000)))


def write_plans(*requests):
    from itw.cluster.memory import peak_bytes
    from itw.strategies.planning.trace import Cluster
    from itw.tools.plan.planning import make_plan
    from itw.tools.run.program import Program

    found = {}
    for name, workers, per_node, memory in requests:
        plan = make_plan(Program(str(SCRIPT), [], [name]), Cluster(workers, per_node), memory)
        assert not plan.failures, plan.failures
        found[name] = {str(row.layout): vars(row) for row in plan.rows}
        found[name]["pick"] = vars(plan.recommended())
    found["resident"] = peak_bytes(torch.device("cpu"))
    Path("plans.json").write_text(json.dumps(found, default=str))


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    globals()[name](*map(json.loads, arguments))
