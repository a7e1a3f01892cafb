"""Promise 1, on every strategy at 1, 2 and 3 workers."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

import itw
from tests.support import problems as p
from tests.support.pool import everywhere, on


class Recording(itw.TorchTrainer):
    """Batches are (inputs, ids, targets)."""

    def compute_loss(self, batch):
        if not self.is_filler:
            seen = vars(self).setdefault("seen", {})
            seen.setdefault(self.train_glob_step, []).extend(batch[1].tolist())
        return super().compute_loss([batch[0], batch[2]])


def with_ids(dataset):
    inputs, targets = dataset.tensors
    return TensorDataset(inputs, torch.arange(len(inputs)), targets)


@everywhere
def test_uneven_updates_hold_the_same_samples_and_match_plain_pytorch(job):
    def work(strategy):
        trainer = p.trainer(strategy, epochs=2, kind=Recording)
        return *p.fit(trainer, with_ids(p.data())), trainer.seen

    results = job.run(work)
    expected, losses = p.plain_loop(p.network(), 2 * p.batches(p.data(), 6))
    for step in range(10):
        ids = sorted(sample for *_, seen in results for sample in seen.get(step, []))
        assert ids == list(range(25))[step % 5 * 6 :][:6]
    epoch_losses = np.average(np.reshape(losses, (2, 5)), axis=1, weights=[6, 6, 6, 6, 1])
    for weights, history, _ in results:
        p.assert_same(weights, expected)
        assert history.train_loss.tolist() == pytest.approx(epoch_losses, abs=1e-5)
        assert history.step.tolist() == [5, 10]


@everywhere
def test_gradient_is_clipped_only_when_asked(job):
    def work(strategy):
        dataset, moved = TensorDataset(torch.full((6, 1), 10.0), torch.zeros(6)), []
        for clip in (None, 2):
            config = {"loss": lambda output, _: output.mean(), "grad_clip_norm": clip}
            weights, _ = p.fit(p.trainer(strategy, p.one_weight(), config=config), dataset)
            moved.append(-weights["weight"].item())
        return moved

    for moved in job.run(work):
        assert moved == pytest.approx([1.0, 0.2], abs=1e-6)


def counted_tokens(counts):
    generator = torch.Generator().manual_seed(0)
    inputs, targets = torch.randint(7, (2, len(counts), 10), generator=generator)
    targets[torch.arange(10) >= torch.tensor(counts)[:, None]] = -100
    return TensorDataset(inputs, targets)


@everywhere
def test_micro_batches_weigh_as_many_tokens_as_they_count(job):
    # The second update's total differs from the first's, and holds a micro-batch with no token.
    dataset = counted_tokens([1, 7, 2, 10, 3, 0, 1, 1])
    config = {"batch_size": 1, "global_batch_size": 4}
    results = job.run(lambda strategy: p.fit(p.trainer(strategy, p.Tied(), config=config), dataset))

    def loss(model, batch):
        return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    expected, losses = p.plain_loop(p.Tied(), p.batches(dataset, 4), loss=loss)
    for weights, history in results:
        p.assert_same(weights, expected)
        assert history.train_loss[0] == pytest.approx(np.average(losses, weights=[20, 5]), abs=1e-5)


@everywhere
def test_a_short_accumulation_window_has_full_scale(job):
    dataset = p.data(5 * 2 * job.workers)
    size = 4 * 2 * job.workers
    config = {"batch_size": 2, "global_batch_size": size}
    expected, _ = p.plain_loop(p.network(), 2 * p.batches(dataset, size))
    results = job.run(lambda strategy: p.fit(p.trainer(strategy, None, 2, config=config), dataset))
    for weights, history in results:
        assert history.step.tolist() == [2, 4]
        p.assert_same(weights, expected)


@everywhere
def test_the_schedule_counts_updates_whatever_the_accumulation(job):
    schedule = {"name": "step", "step_size": 4, "gamma": 0.5}
    config = {"batch_size": 1, "lr_scheduler": schedule}
    model = p.network()
    optimizer = p.sgd(model)
    halving = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    expected, _ = p.plain_loop(model, 2 * p.batches(p.data(), 6), optimizer, after=halving.step)
    for weights, history in job.run(lambda s: p.fit(p.trainer(s, epochs=2, config=config))):
        p.assert_same(weights, expected)
        assert history.learning_rate.tolist() == [0.05, 0.025]


class Augmented(Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        inputs, target = p.data()[index]
        draws = torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])
        return inputs + draws.sum(), draws, target


class Drawing(itw.TorchTrainer):
    def compute_loss(self, batch):
        if not self.is_filler:
            vars(self).setdefault("draws", []).extend([*batch[1].flatten(), torch.rand(())])
        return super().compute_loss([batch[0], batch[2]])


def random_run(strategy, loader_processes=0):
    config = {"batch_size": 2, "shuffle_train": True, "num_workers_dataloader": loader_processes}
    trainer = p.trainer(strategy, p.network(nn.Dropout(0.5)), 2, Drawing, config)
    return p.fit(trainer, Augmented())[0], [draw.item() for draw in trainer.draws]


@pytest.fixture(scope="module")
def one_process_random_run(pools, tmp_path_factory):
    return pools[1].run(lambda: random_run("none"), tmp_path_factory.mktemp("random"))[0]


def check_random_run(results, expected):
    draws = [draw for _, own in results for draw in own]
    assert len(set(draws)) == len(draws) == 2 * (13 * 3 + 7)
    assert set(draws) == set(expected[1])
    for weights, _ in results:
        p.assert_same(weights, expected[0])


@everywhere
def test_random_draws_differ_everywhere_but_not_between_runs(job, one_process_random_run):
    check_random_run(job.run(random_run), one_process_random_run)


@on(["none", "ddp", "accelerate", "horovod", "fsdp", "zero2", "zero3"], (1, 2))
def test_loader_processes_do_not_change_the_draws(job, one_process_random_run):
    check_random_run(job.run(lambda strategy: random_run(strategy, 2)), one_process_random_run)


@everywhere
def test_evaluation_counts_each_sample_once(job):
    def work(strategy):
        config = {"loss": "l1", "optim_lr": 0, "batch_size": 1}
        dataset = TensorDataset(torch.ones(5, 1), torch.tensor([[10.0], [0], [0], [0], [0]]))
        metrics = {"error": lambda prediction, target: (prediction - target).abs().mean()}
        trainer = p.trainer(strategy, p.one_weight(), config=config, metrics=metrics)
        return p.fit(trainer, dataset, dataset, dataset)[1].iloc[0]

    for row in job.run(work):
        assert row.validation_loss == row.validation_error == row.test_loss == 2.0


@everywhere
def test_tied_and_frozen_weights_stay_so(job):
    def work(strategy):
        config = {"optimizer": "adamw", "optim_lr": 0.01, "optim_weight_decay": 0.1}
        model = p.trainer(strategy, p.Tied(), 2, config=config).execute(p.tokens())[3]
        assert type(model) is p.Tied
        assert model.output.weight is model.embedding.weight
        assert not model.frozen.weight.requires_grad
        return model

    reference = p.Tied()
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0.1)
    expected, _ = p.plain_loop(reference, 2 * p.batches(p.tokens(), 6), optimizer)
    for model in job.run(work):
        p.assert_same(model.state_dict(), expected)
        assert torch.equal(model.frozen.weight, p.Tied().frozen.weight)
        p.assert_same(model(torch.arange(7)), reference(torch.arange(7)))


@on(workers=(3,))
def test_all_start_from_the_main_workers_weights_and_seed(job):
    def work(strategy):
        rank = itw.get_strategy(strategy).global_rank()
        model = p.network(seed=1 + rank)
        before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
        trainer = p.trainer(strategy, model, random_seed=None)
        weights, _ = p.fit(trainer)
        assert torch.equal(before[0], torch.get_rng_state())
        assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()
        return weights, trainer.torch_rng.initial_seed()

    results = job.run(work)
    for weights, seed in results:
        p.assert_same(weights, p.plain_loop(p.network(), p.batches(p.data(), 6))[0])
        assert f"this run uses {seed}" in job.output


@on(workers=(3,))
def test_a_filler_leaves_no_trace_in_buffers(job):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, inputs):
            self.calls.data += 1
            return inputs

    class Watch(itw.Callback):
        def on_step_end(self, trainer):
            self.calls = trainer.model[1].calls.item()

    def work(strategy):
        watch = Watch()
        p.fit(p.trainer(strategy, p.network(Counting()), callbacks=[watch]), p.data(8))
        return watch.calls

    assert job.run(work) == [2, 1, 1]
