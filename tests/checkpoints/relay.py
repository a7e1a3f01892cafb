"""The job that the resume tests stop and carry on: dropout, shuffling, AdamW and a schedule."""

import pandas as pd
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from tests.support import problems as p

SETTINGS = {
    "batch_size": 2,
    "shuffle_train": True,
    "optimizer": "adamw",
    "optim_lr": 0.01,
    "optim_weight_decay": 0.1,
    "lr_scheduler": {"name": "cosine", "warmup_steps": 2},
    "grad_clip_norm": 0.7,
}


def trainer(strategy, location="saved", epochs=3, seed=1, arguments=(), **config):
    arguments = {
        "metrics": {"accuracy": MulticlassAccuracy(3)},
        "checkpoints_location": location,
        "resume": location and "auto",
        **dict(arguments),
    }
    model = p.network(nn.Dropout(0.3), seed=seed)
    return p.trainer(strategy, model, epochs, config=SETTINGS | config, **arguments)


def leg(*args, **kwargs):
    return lambda strategy: p.fit(trainer(strategy, *args, **kwargs), p.data(), p.data(7, seed=4))


def assert_same_run(actual, expected, tolerance=1e-5):
    p.assert_same(actual[0], expected[0], tolerance)
    exact = {"check_exact": True} if tolerance == 0 else {"atol": tolerance, "rtol": 0}
    pd.testing.assert_frame_equal(actual[1], expected[1], **exact)
