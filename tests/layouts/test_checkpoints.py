"""A run moves between layouts and engines, and its weights come out whole."""

import json

import pytest
import torch
from torch import nn

import itw
from tests.layouts import models as m
from tests.layouts.models import LAYOUTS
from tests.support import problems as p
from tests.support.pool import STRATEGIES, need_engine

ADAMW = {"optimizer": "adamw", "optim_lr": 0.01, "optim_options": {"eps": 1e-3}}


def plain_run(epochs):
    """The weights, their average, and each epoch's loss."""
    model = m.Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0)
    average = {name: weight.clone() for name, weight in model.state_dict().items()}

    def after():
        for name, weight in model.state_dict().items():
            average[name].lerp_(weight, 0.5)

    weights, losses = m.plain(model, epochs=epochs, optimizer=optimizer, after=after)
    return weights, average, (torch.tensor(losses).view(-1, 3) @ torch.tensor([10.0, 10, 3])) / 23


def test_a_run_is_handed_through_every_layout_and_engine(four, pools, tmp_path):
    engines = {"ddp": 3, "horovod": 2, "zero2": 2, "zero3": 2}
    for label in engines:
        need_engine(label)
    legs = [*LAYOUTS][::-1]
    for at, label in enumerate(engines):
        legs.insert(2 * at + 1, label)
    legs.append("sample-tensor")
    for steps, place in enumerate(legs, 1):

        def work(place=place, steps=steps):
            # Another seed, so that only a checkpoint can give the right weights.
            model, config = m.Net(seed=steps - 1), ADAMW | {"max_steps": steps}
            saving = {"checkpoints_location": "saved", "resume": "auto"}
            trainer = m.trainer(
                STRATEGIES.get(place, place), model, 5, config, callbacks=[itw.EMA(0.5)], **saving
            )
            return p.fit(trainer, m.rings())

        results = pools[engines.get(place, 4)].run(work, tmp_path)

    expected, average, losses = plain_run(5)
    for weights, history in results:
        p.assert_same(weights, expected)
        assert history.train_loss.tolist() == pytest.approx(losses.tolist(), abs=1e-5)
    p.assert_same(itw.load_weights(tmp_path / "saved"), expected)
    p.assert_same(itw.load_weights(tmp_path / "saved", ema=True), average)
    manifests = [json.loads(file.read_text()) for file in tmp_path.rglob("manifest.json")]
    parts = [part for each in manifests for t in each["tensors"].values() for part in t["parts"]]
    assert {each["format"] for each in manifests} == {1}
    assert {tuple(sorted(part)) for part in parts} == {("count", "file", "start")}


@pytest.mark.parametrize("layout", ["hybrid", "tensor-sharded", "tensor-replicated"])
def test_whole_weights_can_be_read_and_changed(four, layout):
    def clamp(model):
        for weight in model.parameters():
            weight.data.clamp_(-0.2, weight.data.mean() + 0.2)

    class Clamp(itw.Callback):
        def on_step_end(self, trainer):
            with trainer.strategy.whole_weights(trainer.model):
                clamp(trainer.model)

    def work():
        average = itw.EMA(0.5)
        return p.fit(m.trainer(layout, callbacks=[Clamp(), average]), m.rings(), m.rings(4))

    model = m.Net()
    expected, _ = m.plain(model, after=lambda: clamp(model))
    for weights, _ in four(work):
        p.assert_same(weights, expected)


def test_a_model_that_is_never_whole_trains_predicts_and_is_saved(four, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, 3))

    def work():
        plan = {0: "colwise", 2: "rowwise"}
        strategy = {"name": "fsdp", "tensor_parallel": 2, "tensor_plan": plan}
        config = {"gather_model": False, "optim_lr": 0.01}
        trainer = p.trainer(strategy, build, config=config, checkpoints_location="saved")
        trainer.execute(p.data())
        predictions = trainer.predict(p.data())
        trainer.strategy.clean_up()
        return predictions

    expected, _ = p.plain_loop(model := build(), p.batches(p.data(), 6), p.sgd(model, 0.01))
    p.assert_same(four(work), [model(p.data()[:][0])] * 4)
    p.assert_same(itw.load_weights(tmp_path / "saved"), expected)


def test_frozen_split_weights_are_stored_once_across_layouts(four, tmp_path):
    def build():
        torch.manual_seed(0)
        frozen = nn.Sequential(nn.Linear(5, 200), nn.Tanh(), nn.Linear(200, 101))
        return nn.Sequential(*frozen.requires_grad_(False), nn.Linear(101, 3))

    def work():
        split = {"tensor_parallel": 2, "tensor_plan": {0: "colwise", 2: "rowwise"}}
        for steps, options in enumerate([split, {"shard_size": 2}, split | {"shard_size": 2}], 1):
            saving = {"checkpoints_location": "saved", "resume": "auto"}
            config = {"max_steps": steps, "keep_checkpoints": None}
            p.fit(p.trainer({"name": "fsdp", **options}, build(), config=config, **saving))

    four(work)
    expected, _ = p.plain_loop(build(), p.batches(p.data(), 6)[:3])
    p.assert_same(itw.load_weights(tmp_path / "saved"), expected)
    files = list(tmp_path.rglob("frozen-*"))
    assert len(files) == 3 * len({file.stat().st_ino for file in files}) == 12
