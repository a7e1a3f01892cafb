"""Keeps the table in docs/features.md true."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import itw
from tests.support import problems as p
from tests.support.pool import on
from tests.support.processes import ROOT
from tests.training import test_gan as gan
from tests.training.test_models import normalised, shifted_images

LINES = (ROOT / "docs/features.md").read_text().splitlines()
HEAD, _, *ROWS = (
    [cell.strip() for cell in line.split("|")[1:-1]] for line in LINES if line[:1] == "|"
)
COLUMNS = [name.lower().replace(" ", "") for name in HEAD[1:]]


def moves(strategy, model, dataset, **config):
    before = [parameter.detach().clone() for parameter in model.parameters()]
    history = p.fit(p.trainer(strategy, model, config=config), dataset)[1]
    assert history.train_loss.notna().all()
    return not all(map(torch.equal, before, model.parameters()))


def images(**config):
    return lambda strategy: moves(strategy, normalised(), shifted_images(), **config)


def adversarial(loss):
    def run(strategy):
        weights = gan.fit(strategy, gan.networks(), config={"loss": loss}, epochs=1)[0]
        return not torch.equal(weights[1]["0.weight"], gan.networks()[1][0].weight)

    return run


FEATURES = {
    "Accumulation and clipping": images(batch_size=2, grad_clip_norm=1),
    "bf16": images(precision="bf16"),
    "fp16": images(precision="fp16", loss=lambda output, _: output.float().mean() / 1000),
    "Channels-last": images(channels_last=True),
    "Compile": images(compile={"backend": "aot_eager"}, drop_last=True),
    "Activation checkpointing": images(activation_checkpointing=True),
    "Synchronised BatchNorm": images(sync_batchnorm=True),
    "Parameter groups and freezing": images(freeze="0", param_groups=[{"pattern": "1", "lr": 1}]),
    "LARS": images(optimizer="lars"),
    "Adafactor": images(optimizer="adafactor"),
    "Sparse embeddings": lambda s: moves(s, nn.Embedding(7, 7, sparse=True), p.tokens()),
    "float64 weights": lambda s: moves(
        s, p.network().double(), TensorDataset(p.data()[:][0].double(), p.data()[:][1])
    ),
    "TorchScript modules": lambda s: moves(s, torch.jit.script(p.network()), p.data()),
    "GAN": adversarial("hinge"),
    "GAN with `wgan_gp`": adversarial("wgan_gp"),
}


@on(COLUMNS)
def test_each_cell_of_the_table_is_true(job):
    def work(strategy):
        column = {}
        for name, feature in FEATURES.items():
            try:
                column[name] = "yes" if feature(strategy) else "did not train"
            except itw.UnsupportedError:
                column[name] = "refused"
        return column

    assert job.run(work)[1] == {row[0]: row[1 + COLUMNS.index(job.label)] for row in ROWS}


@pytest.mark.parametrize("name", FEATURES)
def test_one_process_takes_everything(here, name):
    assert FEATURES[name]("none")
