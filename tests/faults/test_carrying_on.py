"""Faults that a job survives, or reports on every worker alike."""

import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import itw
from tests.checkpoints import relay
from tests.support import problems as p
from tests.support.pool import ENGINES, on


class SignalInBackward(itw.Callback):
    def __init__(self, *signals):
        self.signals = signals

    def on_run_start(self, trainer):
        def send(gradient):
            if trainer.train_glob_step == 6 and trainer.strategy.global_rank() == 1:
                while self.signals:
                    os.kill(os.getpid(), self.signals[0])
                    self.signals = self.signals[1:]

        def attach(module, args, output):
            if output.requires_grad:
                output.register_hook(send)

        trainer.model.register_forward_hook(attach)


def interrupted_then_resumed(*signals):
    def work(strategy):
        handlers = [signal.getsignal(number) for number in signals]
        trainer = relay.trainer(
            strategy, epochs=2, arguments={"callbacks": [SignalInBackward(*signals)]}
        )
        trainer.execute(p.data(), p.data(7, seed=4), p.data())
        assert trainer.interrupted and trainer.train_glob_step == 7
        assert "test_loss" not in trainer.history and len(trainer.history) == 1
        assert handlers == [signal.getsignal(number) for number in signals]
        return relay.leg(epochs=2)(strategy), relay.leg(None, epochs=2)(strategy)

    return work


@on(ENGINES)
def test_sigterm_twice_on_one_worker_saves_at_one_update(job):
    for resumed, unbroken in job.run(interrupted_then_resumed(signal.SIGTERM, signal.SIGTERM)):
        relay.assert_same_run(resumed, unbroken, tolerance=0)
    assert "Stopped after update 7: SIGTERM" in job.output


@on(["ddp"])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_the_other_signals_do_the_same(job, number):
    for resumed, unbroken in job.run(interrupted_then_resumed(number)):
        relay.assert_same_run(resumed, unbroken, tolerance=0)


@on(["ddp"])
def test_a_time_limit_on_one_worker_stops_all_after_some_progress(job):
    def work(strategy):
        late = itw.get_strategy(strategy).global_rank() == 1
        os.environ["ITW_INTERRUPTED_FILE"] = "interrupted"
        try:
            trainer = relay.trainer(strategy, time_limit_minutes=1e-9 if late else None)
            p.fit(trainer)
        finally:
            del os.environ["ITW_INTERRUPTED_FILE"]
        return trainer.interrupted, trainer.train_glob_step

    assert job.run(work) == 2 * [(True, 1)]
    assert job.run(work) == 2 * [(True, 2)]
    assert (job.folder / "interrupted").read_text() == "time_limit\n"


def test_a_signal_during_validation_leaves_it_for_the_resumed_run(here):
    class Signal(itw.Callback):
        def on_evaluation_start(self, trainer):
            os.kill(os.getpid(), signal.SIGTERM)

    assert relay.leg(arguments={"callbacks": [Signal()]})("none")[1].empty
    relay.assert_same_run(relay.leg()("none"), relay.leg(None)("none"), tolerance=0)


class SignalsItsLoader(Dataset):
    def __len__(self):
        return 25

    def __getitem__(self, index):
        if index == 7:
            for number in ("TERM", "USR1", "INT"):
                os.system(f"kill -{number} {os.getpid()}")
        return p.data()[index]


@on(["ddp"])
def test_loader_processes_outlive_a_signal_sent_to_every_process(job):
    config = {"num_workers_dataloader": 1}
    weights, _ = job.run(lambda s: p.fit(p.trainer(s, config=config), SignalsItsLoader()))[0]
    p.assert_same(weights, p.plain_loop(p.network(), p.batches(p.data(), 6))[0])


def poisoned(value=float("nan")):
    dataset = p.data(24)
    dataset.tensors[0][10] = value  # In worker 1's half of the second update.
    return dataset


def normalised():
    return p.network(nn.BatchNorm1d(7))


@on([*ENGINES, "zero2-offload", "zero3-offload"])
def test_one_nan_makes_all_raise_or_all_skip(job):
    config = {"optimizer": "adamw", "optim_lr": 0.01}

    def work(strategy):
        clean = TensorDataset(*(torch.cat([t[:6], t[12:]]) for t in p.data(24).tensors))
        model, saving = normalised(), {"checkpoints_location": "saved"}
        with pytest.raises(itw.NonFiniteError, match="nan on worker 1 in update 2"):
            p.fit(p.trainer(strategy, model, config=config, **saving), poisoned())
        first = p.fit(
            p.trainer(strategy, normalised(), config=config), TensorDataset(*p.data(24)[:6])
        )[0]
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        p.assert_same(
            dict(model.named_parameters()), {k: first[k] for k, _ in model.named_parameters()}, 0
        )
        skipping = p.trainer(strategy, normalised(), config=config | {"on_nonfinite": "skip"})
        return p.fit(skipping, poisoned()), p.fit(
            p.trainer(strategy, normalised(), config=config), clean
        )

    for (weights, history), (expected, clean_history) in job.run(work):
        p.assert_same(weights, expected, 0)
        assert history.skipped_updates.tolist() == [1] and history.step.tolist() == [4]
        assert history.train_loss[0] == clean_history.train_loss[0]
    assert not list(job.folder.rglob("*.safetensors"))


@on(ENGINES)
def test_a_finite_loss_with_an_infinite_gradient_is_caught(job):
    def work(strategy):
        inputs = torch.ones(12, 1)
        inputs[10] = 0
        config = {"loss": lambda output, _: output.sqrt().mean()}
        with pytest.raises(itw.NonFiniteError) as error:
            p.fit(
                p.trainer(strategy, p.one_weight(1.0), config=config), TensorDataset(inputs, inputs)
            )
        return str(error.value)

    for message in job.run(work):
        assert "gradient is not finite on worker 1 in update 2" in message


@on(["ddp", "zero2"])
def test_a_step_by_hand_is_guarded_too(job):
    from tests.training.test_overrides import ByHand

    def work(strategy):
        return p.fit(p.trainer(strategy, kind=ByHand, config={"on_nonfinite": "skip"}), poisoned())

    updates = p.batches(p.data(24), 6)
    for weights, history in job.run(work):
        p.assert_same(weights, p.plain_loop(p.network(), updates[:1] + updates[2:])[0])
        assert history.skipped_updates.tolist() == [1]


@on(["ddp", "fsdp"])
@pytest.mark.parametrize("every", [1, None])
def test_weights_that_overflow_never_reach_a_checkpoint(job, every):
    def work(strategy):
        config = {"optim_lr": 3e38, "optim_momentum": 0, "checkpoint_every_steps": every}
        config["loss"] = lambda output, _: (output - output.detach()).mean()
        dataset = TensorDataset(torch.tensor(6 * [1.0] + 6 * [0.5])[:, None], torch.ones(12))
        with pytest.raises(itw.NonFiniteError, match="weight is not finite"):
            p.fit(
                p.trainer(strategy, p.one_weight(), config=config, checkpoints_location="saved"),
                dataset,
            )

    job.run(work)
    saved = list((job.folder / "saved/run-0001").glob("0*"))
    assert [itw.load_weights(path)["weight"].item() for path in saved] == [
        pytest.approx(-3e38)
    ] * bool(every)


def test_skipping_for_ever_is_an_error(here):
    dataset = TensorDataset(torch.full((120, 5), torch.nan), torch.zeros(120, dtype=torch.int64))
    config = {"on_nonfinite": "skip", "global_batch_size": 1}
    with pytest.raises(itw.NonFiniteError, match="99 before"), pytest.warns(itw.ItwWarning):
        p.fit(p.trainer("none", config=config), dataset)


@on(["ddp", "horovod"])
def test_start_up_and_declared_work_may_outlast_the_timeout(job):
    class Preparing(itw.TorchTrainer):
        def create_model_loss_optimizer(self):
            time.sleep(3.5 * self.strategy.global_rank())

        def set_epoch(self, epoch):
            with self.strategy.main_worker_first() as first:
                if first:
                    time.sleep(3.5)
                    with open("prepared", "a") as file:
                        file.write("once")
                with open("prepared") as file:
                    self.found = file.read()

    def work(strategy):
        trainer = p.trainer(strategy, kind=Preparing, config={"worker_timeout": 3})
        p.fit(trainer)
        return trainer.found, trainer.train_glob_step

    assert job.run(work) == 2 * [("once", 5)]


@on(["ddp"], (3,))
def test_if_the_main_workers_preparation_raises_all_fail(job):
    def work(spec):
        strategy = itw.get_strategy(spec)
        with pytest.raises((OSError, itw.WorkerError)) as error, strategy.main_worker_first():
            raise OSError(f"no data for {strategy.global_rank()}")
        return str(error.value)

    assert job.run(work) == ["no data for 0"] + 2 * [
        "Worker 0 failed in main_worker_first with OSError: no data for 0"
    ]


@on(["ddp"])
def test_a_caught_error_is_not_held_against_a_worker_that_hears_the_verdict_late(job):
    def work(spec):
        strategy = itw.get_strategy(spec)
        watchdog = strategy.job.watchdog
        read = watchdog._read

        def report_once_more_then_read():
            if watchdog._status.state == "failed":
                time.sleep(0.2)
                watchdog._report()
                time.sleep(0.6)
            read()

        strategy.barrier()
        if not strategy.is_main_worker:
            watchdog._read = report_once_more_then_read
        try:
            with pytest.raises(ValueError) as error, strategy:
                raise ValueError("on every worker")
            strategy.barrier()
            time.sleep(1.5)  # Longer than a bystander takes to stop.
            return str(error.value), strategy.allgather_obj(strategy.global_rank())
        finally:
            vars(watchdog).pop("_read", None)

    assert job.run(work) == 2 * [("on every worker", [0, 1])]
