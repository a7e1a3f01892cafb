"""What every strategy offers without a trainer."""

import contextlib
import copy
import os

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import itw
from tests.support import problems as p
from tests.support.pool import ENGINES, STRATEGIES, everywhere, on


@on(["none", "ddp", "accelerate", "horovod", "fsdp", "zero2"], (1, 2, 3))
def test_identity_and_collectives(job):
    workers = job.workers

    def work(spec):
        variables, strategy = dict(os.environ), itw.get_strategy(spec)
        assert not strategy.is_initialized
        with strategy:
            rank, ranks = strategy.global_rank(), list(range(workers))
            assert strategy.is_initialized and strategy.is_distributed == (workers > 1)
            assert (strategy.local_rank(), strategy.is_main_worker) == (rank, rank == 0)
            assert strategy.global_world_size() == strategy.local_world_size() == workers
            assert strategy.device() == torch.device("cpu")
            assert strategy.allgather_obj({"rank": rank}) == [{"rank": r} for r in ranks]
            assert strategy.broadcast_obj(rank, workers - 1) == workers - 1
            assert strategy.gather_obj(rank, workers - 1) == (
                ranks if rank == workers - 1 else None
            )
            gathered = strategy.gather(torch.full((rank + 1,), rank))
            assert (
                gathered is None
                if rank
                else [t.tolist() for t in gathered] == [[r] * (r + 1) for r in ranks]
            )
            own = torch.tensor([rank + 1.0])
            reduced = [strategy.all_reduce(own, op).item() for op in ("sum", "mean", "max", "min")]
            assert reduced == [sum(ranks) + workers, (workers + 1) / 2, workers, 1]
            assert own.item() == rank + 1
            for dtype in (torch.bfloat16, torch.bool, torch.int64):
                rows = torch.full((2, rank), rank).to(dtype).T
                expected = torch.tensor([[r, r] for r in ranks for _ in range(r)]).to(dtype)
                assert torch.equal(strategy.all_gather(rows), expected.view(-1, 2))
            strategy.barrier()
        assert not strategy.is_initialized
        changed = {name for name, _ in variables.items() ^ os.environ.items()}
        assert not changed & {"RANK", "LOCAL_RANK", "PATH", "GLOO_SOCKET_IFNAME", "HOROVOD_RANK"}
        return rank

    assert job.run(work) == list(range(workers))


def warmed_up():
    """A model whose optimizer has groups, state and a scheduler before it is distributed."""
    model = p.network()
    groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    p.plain_loop(model, [p.data(4, seed=9)[:]], optimizer, after=scheduler.step)
    optimizer.zero_grad()
    return model, optimizer, scheduler


@everywhere
def test_a_hand_written_loop_matches_plain_pytorch(job):
    def work(spec):
        results = []
        for plain_backward in (True, False):
            with itw.get_strategy(spec) as strategy:
                model, optimizer, scheduler = strategy.distributed(*warmed_up())
                for batch in strategy.create_dataloader(p.data(), batch_size=2):
                    optimizer.zero_grad()
                    loss = p.cross_entropy(model, batch)
                    loss.backward() if plain_backward else strategy.backward(loss)
                    strategy.clip_grad_norm_(model, 0.8)
                    optimizer.step()
                    scheduler.step()
            results.append(model.state_dict())
        return results

    model, optimizer, scheduler = warmed_up()
    updates = p.batches(p.data(), 2 * job.workers)
    expected, _ = p.plain_loop(model, updates, optimizer, clip=0.8, after=scheduler.step)
    for results in job.run(work):
        p.assert_same(results, [expected, expected])


@on([*ENGINES, "zero2-offload", "zero3-offload"])
def test_gradients_accumulate_by_hand_and_can_be_dropped(job):
    def work(spec):
        with itw.get_strategy(spec) as strategy:
            model = p.network()
            model, optimizer, _ = strategy.distributed(model, p.sgd(model))
            first, second, third = strategy.create_dataloader(p.data(12), batch_size=2)
            for quiet in (strategy.no_sync, contextlib.nullcontext):
                with quiet():
                    strategy.backward(p.cross_entropy(model, third))
                model.zero_grad()
                with quiet():
                    strategy.backward(p.cross_entropy(model, first) / 2)
                strategy.backward(p.cross_entropy(model, second) / 2)
                optimizer.step()
        return model.state_dict()

    expected, _ = p.plain_loop(p.network(), 2 * [p.data(12)[:8]])
    for weights in job.run(work):
        p.assert_same(weights, expected)


@on()
def test_two_models_train_in_one_backward_pass(job):
    def work(spec):
        with itw.get_strategy(spec) as strategy:
            whole = p.network()
            parts = [whole[:2], whole[2:]]
            optimizers = [strategy.distributed(part, p.sgd(part))[1] for part in parts]
            with pytest.raises(itw.StrategyError, match="distributed already"):
                strategy.distributed(parts[0], optimizers[0])
            for inputs, targets in strategy.create_dataloader(p.data(24), batch_size=3):
                nn.functional.cross_entropy(parts[1](parts[0](inputs)), targets).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        return whole.state_dict()

    for weights in job.run(work):
        p.assert_same(weights, p.plain_loop(p.network(), p.batches(p.data(24), 6))[0])


@on(["ddp", "accelerate", "horovod", "zero0"])
def test_a_backward_pass_that_bypasses_the_engine_names_the_call_to_use(job):
    def work(spec):
        with itw.get_strategy(spec) as strategy:
            model = p.network()
            model, optimizer, _ = strategy.distributed(model, p.sgd(model))
            model.forward(p.data(2)[:][0]).sum().backward()
            with pytest.raises(itw.StrategyError, match=r"strategy\.backward\(loss\)"):
                optimizer.step()
        return model.state_dict()

    for weights in job.run(work):
        p.assert_same(weights, p.network().state_dict(), 0)


@on()
def test_clean_up_gives_back_a_plain_module(job):
    def work(spec):
        model = p.network(nn.BatchNorm1d(7))
        before = [sorted(vars(module)) for module in model.modules()]
        p.trainer(spec, model, config={"batch_size": 3}).execute(p.data(24))
        assert [sorted(vars(module)) for module in model.modules()] == before
        assert all(type(q) is nn.Parameter and not vars(q) for q in model.parameters())
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        # On one worker alone, which would hang if an engine were still attached.
        if itw.get_strategy(spec).is_main_worker:
            twin = copy.deepcopy(model)
            p.assert_same(*(p.plain_loop(m, [p.data()[:]])[0] for m in (model, twin)), 0)
        return True

    assert all(job.run(work))


@on(workers=(3,))
def test_models_that_differ_between_workers_are_refused(job):
    def work(spec):
        rank = itw.get_strategy(spec).global_rank()
        with pytest.raises(itw.WorkerMismatchError) as error:
            p.fit(p.trainer(spec, nn.Linear(5, 4 if rank == 2 else 3)))
        return str(error.value)

    for message in job.run(work):
        assert (
            "weight is (3, 5)" in message
            and "(4, 5) torch.float32 trainable on worker 2" in message
        )


@on(["ddp"])
def test_bad_launches_and_data_are_refused_on_every_worker(job):
    def work(spec):
        rank = itw.get_strategy(spec).global_rank()
        with pytest.raises(itw.LaunchError, match="'none', but 2 workers"):
            p.fit(p.trainer("none"))
        with pytest.raises(itw.WorkerMismatchError, match="samples=25 but worker 1 has 26"):
            p.fit(p.trainer(spec), p.data(25 + rank))
        with pytest.raises(itw.WorkerMismatchError, match="Only the first dimension"):
            itw.get_strategy(spec).all_gather(torch.zeros(1, 1 + rank))
        return True

    assert all(job.run(work))


def plain_training(model, train_dataloader, validation_dataloader, device, optimizer=None):
    optimizer, orders = optimizer or p.sgd(model), []
    for _ in range(2):
        p.plain_steps(model, train_dataloader, optimizer)
        with torch.no_grad():
            orders.append(
                [row for inputs, _ in validation_dataloader for row in inputs[:, 0].tolist()]
            )
    return device, orders


@on()
def test_the_decorator_shards_loaders_and_returns_the_result(job):
    def work(spec):
        model, strategy = p.network(), itw.get_strategy(spec)
        train = itw.distributed(strategy=strategy)(plain_training)
        loaders = DataLoader(p.data(), 3), DataLoader(p.data(8), 2, shuffle=True)
        optimizer = None
        if strategy.needs_optimizer:
            with pytest.raises(itw.UnsupportedError, match="pass it as an argument"):
                train(model, *loaders, "anything")
            optimizer = p.sgd(model)
        result = train(model, *loaders, optimizer=optimizer)
        assert not strategy.is_initialized
        return model.state_dict(), *result

    results = job.run(work)
    expected, _ = p.plain_loop(p.network(), 2 * p.batches(p.data(), 6))
    for weights, device, _ in results:
        p.assert_same(weights, expected)
        assert device == torch.device("cpu")
    first, second = ([row for *_, orders in results for row in orders[epoch]] for epoch in (0, 1))
    assert first != second and sorted(first) == sorted(second) == sorted(p.data(8)[:][0][:, 0])


@on(["ddp", "fsdp"])
def test_the_decorator_cleans_up_after_an_error(job):
    def work(spec):
        strategy, model = itw.get_strategy(spec), p.network()

        @itw.distributed(strategy=strategy)
        def train(model):
            raise KeyError("mine")

        with pytest.raises(KeyError, match="mine"):
            train(model)
        assert not strategy.is_initialized
        return model.state_dict(), itw.distributed(plain_training)(model, [], [])[0]

    for weights, device in job.run(work):
        p.assert_same(weights, p.network().state_dict(), 0)
        assert device == torch.device("cpu")


def test_every_strategy_is_in_the_suite():
    from itw.strategies.registry import BUILT_IN_NAMES, as_mapping

    assert {as_mapping(spec)["name"] for spec in STRATEGIES.values()} == set(BUILT_IN_NAMES)
