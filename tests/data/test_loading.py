"""Samplers, streams and batch shapes, on real workers."""

import contextlib
import dataclasses
import itertools
import multiprocessing
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import itw
from tests.support import problems as p
from tests.support.pool import ENGINES, ONE_OF_EACH_KIND, on

INPUTS, TARGETS = p.data(40).tensors
ROWS = TensorDataset(INPUTS, torch.arange(40), TARGETS)


class Recording(itw.TorchTrainer):
    def compute_loss(self, batch):
        if not self.is_filler and self.split == "train":
            seen = vars(self).setdefault("seen", [])
            turn = sum(step == self.train_glob_step for (step, _, _), *_ in seen)
            place = self.train_glob_step, turn, self.strategy.global_rank()
            seen.append((place, self.epoch, batch[1].tolist()))
        return super().compute_loss([batch[0], batch[2]])


def recorded(strategy, dataset, epochs=1, validation=None, arguments=(), **config):
    """The weights, and the ids of each update and each epoch in global order."""
    trainer = p.trainer(strategy, None, epochs, Recording, config, **dict(arguments))
    weights, history = p.fit(trainer, dataset, validation)
    everyone = trainer.strategy.allgather_obj(vars(trainer).get("seen", []))
    updates, by_epoch = {}, {}
    for (step, _, _), epoch, ids in sorted(entry for own in everyone for entry in own):
        updates.setdefault(step, []).extend(ids)
        by_epoch.setdefault(epoch, []).extend(ids)
    return weights, list(updates.values()), list(by_epoch.values()), history


def reference(updates):
    return p.plain_loop(p.network(), [(INPUTS[ids], TARGETS[ids]) for ids in updates])[0]


def chunks(ids, size=6):
    ids = list(ids)
    return [ids[at : at + size] for at in range(0, len(ids), size)]


class Stream(IterableDataset):
    def __init__(self, ids, by_process=False):
        self.ids, self.shards_across_loader_processes = ids, by_process

    def __iter__(self):
        info = get_worker_info() if self.shards_across_loader_processes else None
        return (ROWS[i] for i in (self.ids[info.id :: info.num_workers] if info else self.ids))


@on(ONE_OF_EACH_KIND, (3,))
@pytest.mark.parametrize("processes", [0, 2])
def test_a_plain_stream_gives_the_one_process_result(job, processes):
    stream = Stream(range(23))
    results = job.run(lambda s: recorded(s, stream, 2, stream, num_workers_dataloader=processes))
    model = p.network()
    model.load_state_dict(reference(2 * chunks(range(23))))
    for weights, updates, _, history in results:
        assert updates == 2 * chunks(range(23))
        p.assert_same(weights, model.state_dict())
        expected = p.cross_entropy(model, (INPUTS[:23], TARGETS[:23])).item()
        assert history.validation_loss[1] == pytest.approx(expected, abs=1e-5)


@on(["ddp", "zero3"])
@pytest.mark.parametrize("by_process", [False, True])
def test_a_self_sharding_stream_with_loader_processes_gives_each_id_once(job, by_process):
    def work(strategy):
        stream = Stream(range(23)[itw.get_strategy(strategy).global_rank() :: 2], by_process)
        return recorded(strategy, stream, num_workers_dataloader=2)

    for weights, updates, (epoch,), _ in job.run(work):
        assert sorted(epoch) == list(range(23))
        p.assert_same(weights, reference(updates))


@on()
@pytest.mark.parametrize("shares", [(range(9), range(9, 24)), (range(0), range(7))])
def test_self_sharding_streams_of_unequal_length_are_all_used(job, shares):
    results = job.run(lambda s: recorded(s, Stream(shares[itw.get_strategy(s).global_rank()])))
    pairs = itertools.zip_longest(*(chunks(share, 3) for share in shares), fillvalue=[])
    expected = [first + second for first, second in pairs]
    for weights, updates, *_ in results:
        assert updates == expected
        p.assert_same(weights, reference(expected))


def weighted():
    weights = torch.arange(1.0, 41)
    return WeightedRandomSampler(weights, 14, generator=torch.Generator().manual_seed(5))


@on(ONE_OF_EACH_KIND, (3,))
def test_a_sampler_keeps_its_meaning(job):
    def work(strategy):
        samplers = [range(13, -1, -1), weighted(), DistributedSampler(ROWS, 3, 1, seed=4)]
        loaders = [DataLoader(ROWS, 2, sampler=sampler) for sampler in samplers]
        return [recorded(strategy, loader, 2) for loader in loaders]

    sampler = weighted()
    shuffles = [torch.randperm(40, generator=torch.Generator().manual_seed(s)) for s in (4, 5)]
    expected = [2 * [list(range(13, -1, -1))], [list(sampler), list(sampler)]]
    expected.append([order.tolist() for order in shuffles])
    assert expected[1][0] != expected[1][1]
    for runs in job.run(work):
        for (weights, _, epochs, _), orders in zip(runs, expected, strict=True):
            assert epochs == orders
            p.assert_same(weights, reference(chunks(orders[0]) + chunks(orders[1])))


class Uneven:
    batches = [[0], [1, 2, 3, 4], [5, 6], [7, 8, 9], [10, 11]]

    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return 5


@on(ONE_OF_EACH_KIND, (2, 3))
def test_a_batch_sampler_yields_micro_batches(job):
    def work(strategy):
        runs = []
        for config in ({"global_batch_size": None}, {"global_batch_size": 5}):
            sampler = Uneven()
            runs.append(recorded(strategy, DataLoader(ROWS, batch_sampler=sampler), 2, **config))
            assert sampler.epochs == [0, 1]
        return runs

    one_each = [sum(group, []) for group in chunks(Uneven.batches, job.workers)]
    for runs in job.run(work):
        for run, expected in zip(runs, (one_each, chunks(range(12), 5)), strict=True):
            assert run[1] == 2 * expected
            p.assert_same(run[0], reference(2 * expected))


@on(["ddp"], (1, 3))
def test_shuffling_depends_on_the_seed_and_epoch_alone(job, jobs):
    def work(strategy):
        subset = Subset(Subset(ROWS, range(-1, -41, -1)), torch.arange(20))
        fast = recorded(strategy, subset, 2, shuffle_train=True)
        slow = recorded(strategy, [subset[i] for i in range(20)], 2, shuffle_train=True)
        other = recorded(strategy, subset, 1, None, {"random_seed": 1}, shuffle_train=True)
        assert fast[2] == slow[2] and other[2][0] != fast[2][0]
        return fast[2]

    first, second = job.run(work)[0]
    assert first != second and sorted(first) == sorted(second) == list(range(20, 40))
    assert jobs("none", 1).run(work)[0] == [first, second]


@on(["ddp"])
def test_steps_per_epoch_and_drop_last(job):
    def work(strategy):
        rows = Subset(ROWS, range(20))
        settings = [{"steps_per_epoch": n} for n in (2, 0.75, 5)] + [{"drop_last": True}]
        return [recorded(strategy, rows, 2, **config)[1] for config in settings]

    one_pass = chunks(range(20))
    expected = [one_pass[:2], one_pass[:3], one_pass + one_pass[:1], one_pass[:3]]
    assert job.run(work)[0] == [2 * epoch for epoch in expected]


class Endless(IterableDataset):
    def __iter__(self):
        return (ROWS[i % 40] for i in itertools.count())


class Stateful(IterableDataset):
    def __init__(self, length):
        self.at, self.length = 0, length

    def __iter__(self):
        while self.at < self.length:
            self.at += 1
            yield ROWS[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def random_rows(size):
    return ROWS[torch.randint(40, (size,))]


@pytest.mark.parametrize(
    ("make", "config", "expected"),
    [
        (Endless, {"steps_per_epoch": 3}, chunks(i % 40 for i in range(54))),
        (lambda: Stream(range(16)), {}, 3 * chunks(range(16))),
        (lambda: Stateful(16), {}, 3 * chunks(range(16))),
        (lambda: Stateful(18), {"num_workers_dataloader": 1}, 3 * chunks(range(18))),
        (lambda: Stateful(16), {"steps_per_epoch": 2}, 3 * chunks(range(16))),
        (lambda: DataLoader(ROWS, 2, sampler=weighted()), {}, None),
        (lambda: random_rows, {"steps_per_epoch": 3}, None),
    ],
    ids=["endless", "plain", "stateful", "in-a-process", "passes", "sampler", "function"],
)
def test_data_resumes_in_place_on_other_workers(jobs, make, config, expected):
    def part(until, location):
        arguments = {"checkpoints_location": location, "resume": location and "auto"}
        settings = {"batch_size": 2, "max_steps": until, **config}
        return lambda strategy: recorded(strategy, make(), None, None, arguments, **settings)

    unbroken = jobs("none", 1).run(part(9, None))[0][1]
    updates = []
    for label, workers, until in [("ddp", 2, 2), ("fsdp", 3, 3), ("none", 1, 7), ("zero2", 2, 9)]:
        weights, more, *_ = jobs(label, workers).run(part(until, "saved"))[0]
        updates += more
    assert updates == unbroken == (expected or unbroken) and len(updates) == 9
    assert len({tuple(ids) for ids in updates}) > 2
    p.assert_same(weights, reference(updates))


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Stateful(40), 6, num_workers=1),
        lambda: DataLoader([ROWS[i] for i in range(40)], 6, num_workers=2, persistent_workers=True),
    ],
    ids=["stream", "persistent"],
)
def test_loader_processes_end_with_the_run(here, make, fails):
    class Stop(itw.Callback):
        def on_step_end(self, trainer):
            self.processes = multiprocessing.active_children()
            if fails:
                raise ValueError("planted")

    stop = Stop()
    trainer = p.trainer("none", kind=Recording, config={"max_steps": 1}, callbacks=[stop])
    with pytest.raises(ValueError, match="planted") if fails else contextlib.nullcontext():
        trainer.execute(make())
    assert stop.processes and not [each for each in stop.processes if each.is_alive()]


@pytest.mark.parametrize("make", [Endless, lambda: Stateful(40)], ids=["plain", "stateful"])
def test_a_stream_reads_on_in_place_after_its_loader_process_has_ended(here, make):
    config = {"steps_per_epoch": 2, "num_workers_dataloader": 1}
    trainer = p.trainer("none", kind=Recording, config=config)
    trainer.execute(make())
    assert [batch[1].tolist() for batch in trainer.train_dataloader] == chunks(range(12, 24))
    trainer.train_dataloader.source.end_processes()


def test_a_self_sharding_stream_resumes_only_on_as_many_workers(jobs):
    def part(until):
        def work(strategy):
            rank = itw.get_strategy(strategy).global_rank()
            arguments = {"checkpoints_location": "saved", "resume": "auto"}
            return recorded(
                strategy, Stream(range(rank, 24, 2)), 1, None, arguments, max_steps=until
            )

        return work

    def refused(strategy):
        with pytest.raises(itw.UnsupportedError, match="Resume on 2 workers"):
            part(None)(strategy)

    updates = jobs("ddp", 2).run(part(1))[0][1]
    jobs("ddp", 3).run(refused)
    updates += jobs("fsdp", 2).run(part(None))[0][1]
    assert [sorted(ids) for ids in updates] == chunks(range(24))


@on(ENGINES, (3,))
def test_predict_keeps_the_order_and_collect_averages_by_id(job):
    def work(strategy):
        config = {"batch_size": 2, "optim_lr": 0, "loss": "mse", "gather_model": False}
        trainer = p.trainer(strategy, p.one_weight(2.0), config=config)
        ids = torch.arange(7.0)[:, None]
        trainer.execute(TensorDataset(ids, ids))
        by_id = trainer.collect(TensorDataset(ids), lambda b: (b[0][:, 0] % 3, trainer.model(b[0])))
        results = trainer.predict(TensorDataset(ids)), trainer.evaluate(TensorDataset(ids, ids))
        trainer.strategy.clean_up()
        return *results, {key: value.item() for key, value in by_id.items()}

    for rank, (predictions, figures, by_id) in enumerate(job.run(work)):
        assert predictions.tolist() == [[2.0 * i] for i in range(7)]
        assert figures == {"loss": pytest.approx(13.0)}
        assert by_id == ({} if rank else {0: 6.0, 1: 5.0, 2: 7.0})


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    label: torch.Tensor


Pair = namedtuple("Pair", "left right")


class TwoHalves(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = p.network()

    def forward(self, pair):
        return self.inner(torch.cat([pair.left, pair.right["rest"].x], dim=1))


@on(["ddp"])
def test_batches_may_be_dicts_dataclasses_or_nested(job):
    def work(strategy):
        rows = list(zip(*p.data().tensors, strict=True))
        nested = [(Pair(x[:2], {"rest": Sample(x[2:], y)}), y) for x, y in rows]
        flat = [[{"input": x, "target": y} for x, y in rows], [Sample(x, y) for x, y in rows]]
        model = p.trainer(strategy, TwoHalves()).execute(nested)[3]
        return [model.inner.state_dict(), *(p.fit(p.trainer(strategy), d)[0] for d in flat)]

    expected, _ = p.plain_loop(p.network(), p.batches(p.data(), 6))
    p.assert_same(job.run(work)[1], 3 * [expected])


class OverTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = p.network()

    def forward(self, sequences):
        return self.inner(sequences.sum(0))


def sequence_first(samples):
    return pad_sequence([x for x, _ in samples]), torch.stack([y for _, y in samples])


@on(["ddp", "zero3"], (3,))
def test_sequence_first_batches_weigh_their_samples(job):
    dataset = [(INPUTS[: 1 + i % 7], INPUTS[i, :3]) for i in range(17)]

    def work(strategy):
        loader = DataLoader(dataset, 2, collate_fn=sequence_first)
        return p.fit(p.trainer(strategy, OverTime(), config={"loss": "mse"}), loader)[0]

    updates = [sequence_first(samples) for samples in chunks(dataset)]
    expected, _ = p.plain_loop(
        OverTime(), updates, loss=lambda model, b: nn.functional.mse_loss(model(b[0]), b[1])
    )
    p.assert_same(job.run(work)[2], expected)


@pytest.mark.parametrize(
    ("dataset", "config", "message"),
    [
        (TensorDataset(torch.zeros(0, 5), torch.zeros(0)), {}, "dataset is empty"),
        (Stream([]), {}, "too few samples"),
        (p.data(3), {"drop_last": True}, "too small for one update"),
        (random_rows, {}, "set steps_per_epoch"),
        (Endless(), {"steps_per_epoch": 0.5}, "has no length"),
        (TensorDataset(INPUTS), {}, "has no target"),
        (7, {}, "not a dataset"),
        (None, {}, "got no data"),
    ],
)
def test_unusable_data_is_refused(here, dataset, config, message):
    with pytest.raises(itw.DataError, match=message):
        p.trainer("none", config=config).execute(dataset)
