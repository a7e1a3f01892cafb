"""`batch_size: auto` on the CPU, where a limit on the bytes in tensors says what fits."""

import copy
import json
import resource
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import itw
from itw.cluster import memory
from itw.strategies import holdings
from itw.trainers.auto_batch import even_sizes, largest_that_fits
from tests.support import problems as p
from tests.support.pool import ENGINES, ONE_OF_EACH_KIND, on

MB = 10**6
DATA = p.data(96)


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, width):
        ctx.save_for_backward(hidden.new_empty(len(hidden), width))  # Never written, and so quick.
        ctx.width = width
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.width < MB:
            assert ctx.saved_tensors[0].shape == (len(gradient), ctx.width)
        return gradient, None


class Hungry(nn.Module):
    """The identity, which keeps `megabytes` for each sample until the backward pass, in pieces."""

    def __init__(self, megabytes=1):
        super().__init__()
        self.width = megabytes * MB // 16

    def forward(self, hidden):
        for _ in range(4):
            hidden = Keeps.apply(hidden, self.width)
        return hidden


def auto(limit, update=48, **more):
    return {"batch_size": "auto", "global_batch_size": update, "auto_batch_memory": limit, **more}


def plain(epochs=1):
    return p.plain_loop(p.network(nn.Identity()), epochs * p.batches(DATA, 48))[0]


@on(ENGINES[1:], (2,))
def test_the_worker_with_least_memory_decides_and_the_result_is_plain_pytorchs(job):
    def work(strategy):
        limit = 7.5 * MB if itw.get_strategy(strategy).global_rank() else 100 * MB
        trainer = p.trainer(strategy, p.network(Hungry()), config=auto(int(limit)))
        weights, _ = p.fit(trainer, DATA, DATA)
        return weights, trainer.config.batch_size, trainer.validation_dataloader.batch_size

    for weights, *sizes in job.run(work):
        # Seven samples would fit too, but would cut a share of 24 into as many passes.
        assert sizes == [6, 6]
        p.assert_same(weights, plain())
    assert job.output.count("auto picked 6") == 1 and "that worker 1 may use" in job.output


@on(["ddp", "fsdp", "zero2", "zero3"], (2,))
def test_a_worker_whose_allocation_fails_in_mid_pass_keeps_in_step(job):
    def work(strategy):
        class Limited(itw.TorchTrainer):
            def batch_weight(self, batch):
                if self.strategy.global_rank() and len(batch[0]) == 2 and not limited:
                    limited.append(psutil.Process().memory_info().data + 500 * MB)
                    resource.setrlimit(resource.RLIMIT_DATA, (limited[0], before[1]))
                return super().batch_weight(batch)

        before, limited = resource.getrlimit(resource.RLIMIT_DATA), []
        strategy = {"name": "fsdp", "blocks": ["Linear"]} if strategy == "fsdp" else strategy
        model = p.network(Hungry(160))
        trainer = p.trainer(strategy, model, config=auto("100GB", 8), kind=Limited)
        try:
            return p.fit(trainer, p.data(8))[0], trainer.config.batch_size
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    expected, _ = p.plain_loop(p.network(nn.Identity()), p.batches(p.data(8), 8))
    for weights, size in job.run(work):
        assert size == 2
        p.assert_same(weights, expected)


class Restless(nn.Module):
    """Its forward pass changes a weight, a buffer, a plain attribute and a generator of its own."""

    def __init__(self, decay):
        super().__init__()
        self.decay = decay
        self.scale, self.calls = nn.Parameter(torch.ones(7)), 0
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.dice = torch.Generator().manual_seed(0)

    def forward(self, hidden):
        self.calls += 1
        self.seen = self.seen + 1
        if self.decay:
            self.scale.data.mul_(self.decay)
        noise = torch.rand((), generator=self.dice) + self.seen / self.calls**2
        return hidden * self.scale.clone() + noise


@on(ONE_OF_EACH_KIND, (2,))
def test_the_search_leaves_no_trace(job):
    decay = None if job.label == "zero3" else 0.99  # It refuses such an edit.

    class Logging(itw.TorchTrainer):
        def compute_loss(self, batch):
            self.log(len(batch[0]), "size")
            self.sizes.append(len(batch[0]))
            return super().compute_loss(batch)

    def work(strategy):
        def run(sizes):
            model = p.network(nn.BatchNorm1d(7), nn.Dropout(), Restless(decay), Hungry())
            config = sizes | {"optimizer": "adam", "lr_scheduler": "cosine", "shuffle_train": True}
            logger = {"name": "jsonl", "savedir": str(sizes["batch_size"])}
            metrics = {"hits": lambda prediction, target: (prediction.argmax(1) == target).sum()}
            arguments = {"logger": logger, "metrics": metrics, "callbacks": [itw.EMA(0.5)]}
            trainer = p.trainer(strategy, model, 1, Logging, config, **arguments)
            trainer.sizes = []
            weights, history = p.fit(trainer, DATA, DATA)
            trainer.strategy.barrier()
            logged = next(Path(logger["savedir"]).rglob("log.jsonl")).read_text().count('"size"')
            return weights, history.to_dict(), trainer.sizes, logged, torch.rand(()).item()

        return run(auto(7 * MB)), run({"batch_size": 6, "global_batch_size": 48})

    for searched, fixed in job.run(work):
        p.assert_same(searched[0], fixed[0], 0)
        assert searched[1:] == fixed[1:]


def test_a_resumed_run_keeps_the_choice_unless_that_no_longer_fits(jobs):
    def part(limit, epochs):
        def work(strategy):
            saving = {"checkpoints_location": "saved", "resume": "auto"}
            trainer = p.trainer(strategy, p.network(Hungry()), epochs, config=auto(limit), **saving)
            return p.fit(trainer, DATA)[0], trainer.config.batch_size, trainer.run_folder

        return work

    assert jobs("fsdp", 2).run(part("7MB", 1))[0][1] == 6
    assert jobs("ddp", 2).run(part("1GB", 2))[0][1] == 6
    weights, size, folder = (last := jobs("none", 1)).run(part("3.5MB", 3))[0]
    assert size == 3 and "batch_size 6 -> 3" in last.output and folder.name == "run-0001"
    assert json.loads((folder / "run.json").read_text())["config"]["batch_size"] == 3
    p.assert_same(weights, plain(epochs=3))


class OwnLoop(itw.TorchTrainer):
    def train(self):
        for _ in range(self.epochs):
            for update in self.updates():
                for batch in update:
                    self.backward(p.cross_entropy(self.model, batch))


class OwnStep(itw.TorchTrainer):
    def create_model_loss_optimizer(self):
        self.optimizer = p.sgd(self.model)

    def train_step(self, batch, batch_idx):
        self.optimizer.zero_grad()
        (loss := p.cross_entropy(self.model, batch)).backward()
        self.optimizer.step()
        return loss, {}


class Transformed(itw.TorchTrainer):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + 0 * torch.func.grad(torch.sum)(batch[0]).sum()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize(
    ("kind", "data", "limit", "size"),
    [
        (OwnLoop, DATA, "11MB", 10),
        (OwnStep, DATA, 0.9, 48),
        (Transformed, DATA, "11MB", 10),
        (None, DataLoader(DATA, 32), "11MB", 10),
        (None, Stream(), "11MB", 8),
    ],
)
def test_other_loops_and_data(here, kind, data, limit, size):
    trainer = p.trainer("none", p.network(Hungry()), kind=kind, config=auto(limit))
    p.assert_same(p.fit(trainer, data)[0], plain())
    assert trainer.config.batch_size == size


def test_a_gan_fits_its_hungrier_phase_and_a_second_run_searches_again(here):
    generator = nn.Sequential(nn.Flatten(), nn.Linear(100, 5), Hungry())
    config = auto("5MB", 12, discriminator_steps=2, loss="hinge", progress=False)
    trainer = itw.GANTrainer(config, 1, nn.Linear(5, 1), generator, checkpoints_location=None)
    trainer.execute(p.data(24))
    assert trainer.config.batch_size == 4
    trainer.config.auto_batch_memory = "50%"
    trainer.execute(p.data(24))
    assert trainer.config.batch_size == 12


@pytest.mark.parametrize(("name", "copies"), [("adamw", 2), ("sgd", 1), ("adagrad", 0)])
def test_optimizer_state_is_allowed_for_before_it_exists(here, name, copies):
    found = []

    class Looks(itw.Callback):
        def on_run_start(self, trainer):
            found.append(
                (holdings.state_to_come(trainer.strategy), copy.copy(trainer.optimizer.state))
            )

    p.fit(p.trainer("none", config={"optimizer": name}, callbacks=[Looks()]))
    assert found[0][0] == copies * 4 * (6 * 7 + 8 * 3) and bool(found[0][1]) == (not copies)


@pytest.mark.parametrize("share", [1, 2, 7, 24, 100, 1000])
def test_the_search_finds_the_largest_and_never_tries_far_past_it(share):
    sizes = even_sizes(share)
    assert sizes == sorted({-(-share // passes) for passes in range(1, share + 1)})
    for most in {0, 1, 2, 5, share // 3, share - 1, share}:
        for power in (1, 2):
            tried = []

            def load_at(size, most=most, power=power, tried=tried):
                tried.append(size)
                return 0.5 + 0.5 * (size / (most + 0.5)) ** power

            expected = max((size for size in sizes if size <= most), default=None)
            assert largest_that_fits(sizes, load_at) == expected
            assert max(tried) <= max(2 * most, 1) and len(tried) <= 16


@pytest.mark.parametrize(
    ("config", "data", "message"),
    [
        ({"batch_size": "Auto", "global_batch_size": None}, DATA, "needs global_batch_size"),
        (auto(0.9, bitwise=True), DATA, "bitwise cannot go with batch_size: auto"),
        (auto(0.9), DataLoader(DATA, batch_sampler=[[0, 1]]), "a batch_sampler decides"),
        (auto("500kB"), DATA, r"(?s)1 needs 1 MB of the 500 kB.*activation_checkpointing"),
        (auto(80), DATA, "auto_batch_memory is 80. Write an amount and its unit"),
        (auto("1,5GB"), DATA, "Write an amount and its unit"),
        ({"batch_size": "atuo"}, DATA, "batch_size: .* but it is 'atuo'"),
    ],
)
def test_what_cannot_work_is_named(here, config, data, message):
    with pytest.raises(itw.ConfigurationError, match=message):
        p.fit(p.trainer("none", p.network(Hungry()), config=config), data)


def test_free_memory_is_a_share_of_the_tightest_control_group(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("4:cpu:/\n0::/job/step\n")
    for group, limit in (("job", 1000), ("job/step", "max")):
        (folder := tmp_path / group).mkdir()
        files = {"max": limit, "current": 700, "stat": "anon 500\ninactive_file 100"}
        for name, text in files.items():
            (folder / f"memory.{name}").write_text(f"{text}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.free_bytes(torch.device("cpu"), 4) == 100


@on(["ddp", "fsdp", "zero3"], (2,))
def test_running_out_of_memory_says_what_was_held_and_what_would_help(job):
    class Greedy(itw.TorchTrainer):
        def compute_loss(self, batch):
            torch.empty(2**60 * self.train_glob_step, dtype=torch.uint8)
            return super().compute_loss(batch)

    def work(strategy):
        model, data = nn.Linear(1000, 250, bias=False), torch.ones(12, 1000)
        config = {"optimizer": "adam", "precision": "fp32"}
        with pytest.raises(RuntimeError, match="can't allocate memory") as trained:
            trainer = p.trainer(strategy, model, kind=Greedy, config=config)
            trainer.execute(TensorDataset(data, data[:, 0].long()))
        with pytest.raises(RuntimeError) as by_hand, itw.get_strategy(strategy) as engine:
            engine.distributed(model, p.sgd(model))
            torch.empty(2**60, dtype=torch.uint8)
        return trained.value.__notes__, by_hand.value.__notes__

    (note,), (own_loops,) = job.run(work)[1]
    weights, state = ("1 MB", "2 MB") if job.label == "ddp" else ("500 kB", "1 MB")
    assert f"worker 1 held {weights} of weights, 0 B of gradients, {state} of optimizer" in note
    assert "batch_size below 3" in note and "precision: bf16" in note
    assert ("the strategy fsdp" in note) == (job.label == "ddp")
    assert f"{weights} of weights" in own_loops and "no_sync" in own_loops
