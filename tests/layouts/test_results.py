"""On four workers, every layout gives what plain PyTorch gives."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import itw
from tests.layouts import models as m
from tests.layouts.models import LAYOUTS, ONE_OF_EACH
from tests.support import problems as p
from tests.support.pool import need_engine, zero


@pytest.mark.core
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_with_accumulation_clipping_and_a_short_last_update(four, layout):
    def work():
        from torchmetrics.classification import MulticlassAccuracy

        metrics = {"accuracy": MulticlassAccuracy(5, average="micro")}
        trainer = m.trainer(layout, metrics=metrics)
        return *p.fit(trainer, m.rings(), held_out), trainer.predict(held_out)

    held_out, model = m.rings(7, seed=1), m.Net()
    expected, losses = m.plain(model)
    inputs, labels = held_out[:]
    outputs = model(inputs)
    for weights, history, predictions in four(work):
        p.assert_same(weights, expected)
        p.assert_same(predictions, outputs)
        row = history.iloc[0]
        assert row.train_loss == pytest.approx((10 * sum(losses[:2]) + 3 * losses[2]) / 23)
        assert row.validation_loss == pytest.approx(p.cross_entropy(model, held_out[:]).item())
        assert row.validation_accuracy == pytest.approx((outputs.argmax(1) == labels).sum() / 7)
    assert "Warning" not in four.output


@pytest.mark.core
@pytest.mark.parametrize("layout", ["hybrid", "sample-tensor", "sample-ddp"])
def test_a_loop_of_ones_own(four, layout):
    def work():
        model = m.Net()
        with itw.get_strategy(LAYOUTS[layout]) as strategy:
            _, optimizer, _ = strategy.distributed(model, p.sgd(model))
            with strategy.no_sync():
                strategy.backward(p.cross_entropy(model, m.rings(2)[:]))
            optimizer.zero_grad()
            for batch in strategy.create_dataloader(m.rings(), 8 // strategy.worker_mesh.data_size):
                strategy.backward(p.cross_entropy(model, batch))
                strategy.clip_grad_norm_(model, 0.5)
                optimizer.step()
                optimizer.zero_grad()
            state = optimizer.state_dict()["state"]
        return model.state_dict(), state

    optimizer = p.sgd(model := m.Net())
    expected, _ = p.plain_loop(model, p.batches(m.rings(), 8), optimizer, clip=0.5)
    for weights, state in four(work):
        p.assert_same(weights, expected)
        p.assert_same(state, optimizer.state_dict()["state"])


@pytest.mark.parametrize("layout", ["hybrid", "tensor-sharded", "tensor-replicated"])
@pytest.mark.parametrize("kind", ["adafactor", "lars", "lbfgs"])
def test_optimizers_that_need_whole_tensors(four, layout, kind):
    def optimizer(model):
        if kind == "lbfgs":
            return torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        return (itw.LARS if kind == "lars" else torch.optim.Adafactor)(model.parameters(), lr=0.01)

    class Trainer(itw.TorchTrainer):
        def create_model_loss_optimizer(self):
            super().create_model_loss_optimizer()
            self.optimizer = optimizer(self.model)

    def build():
        model = m.Net().double()
        for block in model.blocks:  # A softmax ignores it, and Adafactor would magnify rounding.
            block.k.bias = None
        return model

    def work():
        config = {"grad_clip_norm": None}
        return p.fit(m.trainer(layout, build(), kind=Trainer, config=config), data)[0]

    data = TensorDataset(m.rings()[:][0].double(), m.rings()[:][1])
    stepper = optimizer(model := build())
    for batch in p.batches(data, m.UPDATE):

        def closure(batch=batch):
            stepper.zero_grad()
            (loss := p.cross_entropy(model, batch)).backward()
            return loss

        stepper.step(closure)
    for weights in four(work):
        p.assert_same(weights, model.state_dict())


@pytest.mark.parametrize("layout", ONE_OF_EACH)
def test_recomputing_and_unfreezing(four, layout):
    class Thawing(itw.TorchTrainer):
        def set_epoch(self, epoch):
            self.model.blocks[0].requires_grad_(epoch > 0)

    def work():
        model, config = m.Net(), {"activation_checkpointing": True}
        model.blocks[0].requires_grad_(False)
        return p.fit(m.trainer(layout, model, 2, config, kind=Thawing), m.rings())[0]

    optimizer = p.sgd(model := m.Net())
    for thawed in (False, True):
        model.blocks[0].requires_grad_(thawed)
        expected, _ = m.plain(model, optimizer=optimizer)
    for weights in four(work):
        p.assert_same(weights, expected)


@pytest.mark.parametrize("layout", ONE_OF_EACH)
def test_bf16_is_as_close_to_fp32_as_plain_autocast_is(four, layout):
    def flat(weights):
        return nn.utils.parameters_to_vector(weights.values())

    def rounded(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return p.cross_entropy(model, batch)

    exact = flat(m.plain()[0])
    rounding = flat(m.plain(loss=rounded)[0]).dist(exact)
    for weights, _ in four(
        lambda: p.fit(m.trainer(layout, config={"precision": "bf16"}), m.rings())
    ):
        assert 0.3 * rounding < flat(weights).dist(exact) < 3 * rounding


class Mixed(m.Net):
    """Weights of three types, and a layer that only some micro-batches use."""

    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
        self.wide = nn.Parameter(torch.randn(5, dtype=torch.float64))
        self.rare, self.never = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        scores = (super().forward(x) * self.phase).abs() + self.wide.float()
        chosen = x[:, :1, 0] > 1.2
        return torch.where(chosen, self.rare(scores), scores) if chosen.any() else scores


@pytest.mark.core
@pytest.mark.parametrize("layout", ["hybrid", "tensor-replicated"])
def test_mixed_types_and_unused_parameters(four, layout):
    config = {"find_unused_parameters": True, "optim_weight_decay": 0.1}
    expected, _ = m.plain(model := Mixed(), optimizer=p.sgd(model, weight_decay=0.1))
    for weights, _ in four(lambda: p.fit(m.trainer(layout, Mixed(), config=config), m.rings())):
        p.assert_same(weights, expected)


@pytest.mark.parametrize("layout", ["tensor-sharded", "sample-ddp"])
def test_gathered_rows_count_each_sample_once(four, layout):
    def contrastive(rows):
        return (rows @ rows.T).logsumexp(1).mean()

    class Contrastive(itw.TorchTrainer):
        def compute_loss(self, batch):
            rows = self.strategy.all_gather(self.model(batch[0]), differentiable=True)
            count = self.strategy.all_reduce(len(batch[0]))
            parts = self.strategy.gather(batch[1])
            assert len(rows) == count == 4 and (parts is None or len(parts) == 2)
            return contrastive(rows)

    def work():
        config = {"global_batch_size": 4}
        return p.fit(m.trainer(layout, kind=Contrastive, config=config), m.rings(8))[0]

    updates = p.batches(m.rings(8), 4)
    expected, _ = p.plain_loop(m.Net(), updates, loss=lambda n, b: contrastive(n(b[0])), clip=0.5)
    for weights in four(work):
        p.assert_same(weights, expected)


class Stream(IterableDataset):
    def __init__(self, first=0, step=1):
        self.places = range(first, 23, step)

    def __iter__(self):
        return map(m.rings().__getitem__, self.places)


def test_streams_are_dealt_out_to_the_groups(four):
    def work():
        plain = p.fit(m.trainer("sample-ddp"), Stream())[0]
        mesh = (strategy := itw.get_strategy(LAYOUTS["sample-ddp"])).worker_mesh
        own = Stream(mesh.data_rank, mesh.data_size)
        sharded = p.fit(m.trainer(strategy, config={"batch_size": 5}), own)[0]
        by_rank = m.trainer("sample-ddp", config={"batch_size": 5})
        with pytest.raises(itw.WorkerMismatchError, match="data_rank and data_size, not by rank"):
            p.fit(by_rank, Stream(strategy.global_rank(), 4))
        return plain, sharded

    for both in four(work):
        p.assert_same(both, 2 * (m.plain()[0],))


@pytest.mark.parametrize("layout", ["hybrid", "sample-tensor"])
def test_a_nan_is_skipped_by_all(four, layout):
    data = m.rings()
    data.tensors[0][12, 0, 8] = torch.nan
    first, _, last = p.batches(data, m.UPDATE)
    expected, _ = p.plain_loop(m.Net(), [first, last], clip=0.5)
    for weights, _ in four(lambda: p.fit(m.trainer(layout, config={"on_nonfinite": "skip"}), data)):
        p.assert_same(weights, expected)


def test_hybrid_sharding_crosses_the_groups_once_an_update(four):
    def work():
        from tests.support.operations import Operations

        with Operations() as seen:
            p.fit(m.trainer("hybrid", config={"global_batch_size": 32}), m.rings(32))
        return len(seen.of("_reduce_scatter_base_")), sum(
            args[0] == [torch.float32] for args in seen.of("allreduce_")
        )

    # Three units, and four micro-batches on each worker.
    assert four(work) == [(12, 3)] * 4


@pytest.mark.parametrize(
    ("label", "strategy"),
    [
        ("zero3", zero(3, shard_size=2)),
        ("accelerate", {"name": "accelerate", "workers_per_sample": 2}),
    ],
)
def test_the_other_engines_options(four, label, strategy):
    need_engine(label)

    class Look(itw.Callback):
        def on_step_end(self, trainer):
            if label == "zero3":
                assert trainer.strategy.runtime.replicas[0].zero.zero_hpz_partition_size == 2

    for weights, _ in four(lambda: p.fit(m.trainer(strategy, callbacks=[Look()]), m.rings())):
        p.assert_same(weights, m.plain()[0])


def test_the_guard_for_gpus_counts_a_split_sample_once(four):
    def work():
        with mock.patch("itw.loop.deferred_guard.DEVICE_TYPES", ("cpu",)):
            config = {"optimizer": "adamw", "optim_lr": 0.01, "optim_options": {"eps": 1e-3}}
            trainer = m.trainer("sample-ddp", config=config)
            return p.fit(trainer, m.rings()), type(trainer._run_parts.updater.guard).__name__

    optimizer = torch.optim.AdamW((model := m.Net()).parameters(), 0.01, eps=1e-3, weight_decay=0)
    expected, losses = m.plain(model, optimizer=optimizer)
    for (weights, history), guard in four(work):
        assert guard == "DeferredGuard"
        p.assert_same(weights, expected)
        assert history.train_loss.item() == pytest.approx(
            (10 * sum(losses[:2]) + 3 * losses[2]) / 23
        )


def test_a_gan_whose_plan_names_layers_of_only_one_network(four):
    from tests.training import test_gan as gan

    def networks():
        critic, generator = gan.networks(probabilities=True)
        critic[1], critic[3] = nn.Linear(4, 6), nn.Linear(6, 1)
        return nn.Sequential(critic), generator

    def work():
        return gan.fit({"name": "fsdp", "tensor_parallel": 2, "tensor_plan": plan}, networks())[0]

    plan = {"0.1": "colwise", "0.3": "rowwise"}
    for weights in four(work):
        p.assert_same(weights, gan.plain_gan(networks(), "bce"))
