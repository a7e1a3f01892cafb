"""What a default update sends, and how much Python it runs. Both are counted, not timed."""

import collections
import math
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import TensorDataset

import itw
from itw.cluster.butterfly import rounds
from itw.strategies import _compat
from tests.support import problems as p
from tests.support.pool import on
from tests.support.processes import ROOT, run


def collectives_by_update(strategy, model, data, kind=itw.TorchTrainer, **config):
    begun = {}

    class Counting(kind):
        def batch_weight(self, batch):
            begun.setdefault(self.train_glob_step, self.strategy.job._calls())
            return super().batch_weight(batch)

    weights, history = p.fit(p.trainer(strategy, model, kind=Counting, config=config), data)
    return weights, history, [begun[step + 1] - begun[step] for step in range(3, len(begun) - 1)]


@on(["ddp", "accelerate", "horovod"], (2, 3))
def test_the_gradients_carry_unequal_weights_the_loss_and_the_norm(job):
    inputs, targets = p.data(47)[:]
    data = TensorDataset(inputs, targets.masked_fill(inputs[:, 0] > 0.5, -100))
    config = {"batch_size": 2, "grad_clip_norm": 0.3}
    expected, losses = p.plain_loop(p.network(), updates := p.batches(data, 6), clip=0.3)
    counts = [(batch[1] >= 0).sum().item() for batch in updates]
    mean = sum(map(math.prod, zip(losses, counts, strict=True))) / sum(counts)
    for weights, history, sent in job.run(
        lambda s: collectives_by_update(s, p.network(), data, **config)
    ):
        assert sent == [1] * 4
        p.assert_same(weights, expected)
        assert history.train_loss.item() == pytest.approx(mean)


@on(["ddp", "horovod"], (3,))
def test_only_an_update_with_a_request_sends_more(job):
    class Stopping(itw.TorchTrainer):
        def compute_loss(self, batch):
            if self.train_glob_step == 5 and self.strategy.global_rank() == 2:
                self.end_epoch()
            return super().compute_loss(batch)

    for _, history, sent in job.run(
        lambda s: collectives_by_update(s, p.network(), p.data(60), Stopping)
    ):
        assert sent == [1, 1] and history.step.item() == 6


@on(["ddp", "horovod"])
def test_a_buffer_that_a_late_backward_pass_writes_to_still_reaches_all(job):
    class Late(itw.TorchTrainer):
        def compute_loss(self, batch):
            loss = super().compute_loss(batch)
            seen.append(self.model.note.item())
            if self.train_glob_step == 2 and self.strategy.is_main_worker:
                loss.register_hook(lambda _: self.model.note.fill_(7) * 0 + 1)
            return loss

    def work(strategy):
        (model := p.network()).register_buffer("note", torch.zeros(()))
        p.fit(p.trainer(strategy, model, kind=Late))
        return seen[-1]

    seen = []
    assert job.run(work) == [7, 7]


@on(["ddp", "accelerate"])
def test_the_first_updates_buckets_are_freed_before_the_second_gets_its_own(job):
    def work(strategy):
        first, alive, prepare = [], [], _compat.ddp_prepare_backward

        def note(optimizer, *_):
            first.append(StorageWeakRef(next(model.parameters()).grad.untyped_storage()))

        def prepare_and_look(ddp):
            prepare(ddp)
            alive.extend(not storage.expired() for storage in first[:1])

        with (
            register_optimizer_step_pre_hook(note),
            mock.patch.object(_compat, "ddp_prepare_backward", prepare_and_look),
        ):
            p.fit(p.trainer(strategy, model := p.network()), p.data(36))
        return alive

    for alive in job.run(work):
        assert alive and not any(alive)


@on(["ddp"])
@pytest.mark.parametrize("clip", [None, 1e-3])
def test_no_line_of_itw_runs_once_for_each_parameter(job, clip):
    def lines_in_an_update(strategy, layers):
        ran = collections.Counter()

        def trace(frame, event, argument):
            if frame.f_globals.get("__name__", "").startswith("itw."):
                ran[frame.f_code.co_qualname] += 1
                return trace

        class Traced(itw.TorchTrainer):
            def batch_weight(self, batch):
                sys.settrace(trace if self.train_glob_step == 4 else None)
                return super().batch_weight(batch)

        model = p.network(*(nn.Linear(7, 7).requires_grad_(at % 2 == 0) for at in range(layers)))
        config = {"optimizer": "adamw", "optim_lr": 1e-3, "grad_clip_norm": clip}
        p.fit(p.trainer(strategy, model, kind=Traced, config=config), p.data(36))
        return ran

    for few, many in job.run(lambda s: [lines_in_an_update(s, n) for n in (2, 250)]):
        assert few and many == few


def test_worker_0_runs_as_many_lines_in_an_update_among_1024_as_among_8(tmp_path):
    script = ROOT / "benchmarks/many_workers.py"
    output = run(
        sys.executable, script, "--workers", "8", "1024", "--updates=5", cwd=tmp_path
    ).output
    lines = dict(re.findall(r"^\| ([\d,]+) \| ([\d,]+) \|", output, re.MULTILINE))
    assert lines["1,024"] == lines["8"] != "0"


@on(["ddp"], (3,))
def test_a_small_sum_counts_as_one_collective_on_every_worker(job):
    def work(name):
        strategy = itw.get_strategy(name)
        before, own = strategy.job._calls(), torch.tensor([10 ** strategy.global_rank()])
        return strategy.sum_in_place(own).item(), strategy.job._calls() - before

    assert job.run(work) == [(111, 1)] * 3


@pytest.mark.parametrize("workers", [*range(1, 10), 24, 1024])
def test_a_small_sum_takes_each_worker_a_logarithm_of_exchanges(workers):
    plans = [collections.deque(rounds(rank, workers)) for rank in range(workers)]
    assert max(map(len, plans)) <= math.floor(math.log2(workers)) + 2
    # A bit for each worker, so that one that is missed or counted twice shows.
    values, waiting = [1 << rank for rank in range(workers)], list(range(workers))
    while waiting:
        rank = waiting.pop()
        if plans[rank] and plans[peer := plans[rank][0].peer] and plans[peer][0].peer == rank:
            sent = {rank: values[peer], peer: values[rank]}
            own = {each: plans[each].popleft() for each in sent}
            for each, exchange in own.items():
                assert own[exchange.peer].sends == (exchange.adds or exchange.takes)
                values[each] = (
                    sent[each] if exchange.takes else values[each] + sent[each] * exchange.adds
                )
            waiting += sent
    assert not any(plans) and set(values) == {2**workers - 1}
