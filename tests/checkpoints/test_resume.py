"""Promise 2."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import itw
from tests.checkpoints.relay import SETTINGS, assert_same_run, leg
from tests.checkpoints.relay import trainer as relay_trainer
from tests.support import problems as p
from tests.support.pool import ENGINES, STRATEGIES, on


def test_a_relay_through_every_strategy_ends_as_the_unbroken_run(jobs):
    expected = jobs("none", 1).run(leg(None))[0]
    relay = [
        *(("ddp", 2), ("zero3", 3), ("horovod", 1), ("zero1", 2), ("fsdp", 3), ("zero0", 2)),
        *(("zero2", 3), ("accelerate", 2), ("none", 1), ("zero3-offload", 2), ("fsdp", 1)),
        *(("zero2-offload", 3), ("horovod", 3), ("zero3", 1)),
    ]
    assert {label for label, _ in relay} == set(STRATEGIES)
    # Five updates make an epoch, so the stops fall inside epochs and exactly at their ends.
    for steps, (label, workers) in enumerate(relay, 1):
        results = jobs(label, workers).run(leg(seed=steps, max_steps=steps))
        assert results[0][1].step.iloc[-1] == steps
    for result in jobs("ddp", 3).run(leg(seed=99)):
        assert_same_run(result, expected)


@on(STRATEGIES, (1, 2))
def test_resuming_on_the_same_strategy_is_bit_identical(job):
    def work(strategy):
        leg(epochs=2, max_steps=7)(strategy)
        return leg(epochs=2)(strategy), leg(None, epochs=2)(strategy)

    for resumed, unbroken in job.run(work):
        assert_same_run(resumed, unbroken, tolerance=0)


def test_the_seed_and_both_batch_sizes_carry_over(jobs):
    def part(location, steps, seed):
        def work(strategy):
            config = {key: SETTINGS[key] for key in ("optimizer", "optim_lr")} | {
                "max_steps": steps
            }
            model, saving = p.network(nn.Dropout()), {"checkpoints_location": location}
            trainer = itw.TorchTrainer(
                config, 1, model, strategy, 1, None, seed, **saving, resume="auto"
            )
            return (
                p.fit(trainer, p.data(200)),
                trainer.config.batch_size,
                trainer.config.global_batch_size,
            )

        return work

    expected = jobs("ddp", 2).run(part("unbroken", None, 5))[0][0]
    jobs("ddp", 2).run(part("saved", 1, 5))
    crowded = jobs("fsdp", 3)
    crowded.run(part("saved", 2, None))
    assert "leaves 1 of 3 workers idle" in crowded.output
    assert "workers 2 -> 3" in crowded.output and "max_steps 1 -> 2" in crowded.output
    alone = jobs("none", 1)
    result, *sizes = alone.run(part("saved", None, 6))[0]
    assert sizes == [32, 64] and "keeps the 5 that it began with" in alone.output
    assert_same_run(result, expected)


def test_a_changed_learning_rate_and_batch_size_take_effect(here, capsys):
    saving = {"checkpoints_location": "saved", "resume": "auto"}
    p.fit(p.trainer("none", config={"max_steps": 2}, **saving))
    weights, _ = p.fit(
        p.trainer("none", config={"optim_lr": 0.02, "global_batch_size": 5}, **saving)
    )
    assert "optim_lr 0.1 -> 0.02" in capsys.readouterr().err
    model = p.network()
    optimizer = p.sgd(model)
    p.plain_loop(model, p.batches(p.data(), 6)[:2], optimizer)
    optimizer.param_groups[0]["lr"] = 0.02
    rest = [p.data()[at : at + 5] for at in (12, 17, 22)]
    p.assert_same(weights, p.plain_loop(model, rest, optimizer)[0])


class Diary:
    def __init__(self):
        self.state = {"steps": collections.deque(maxlen=3)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


ODD_VALUES = {
    3: (1.5, float("inf"), None, b"\x00\xff"),
    "$tensor": {"a"},
    "counts": collections.Counter({4: 2}),
}


class WithExtras(itw.TorchTrainer):
    def create_model_loss_optimizer(self):
        self.diary, self.heads = Diary(), {"scale": nn.Linear(3, 3)}
        self.first_layer = self.model[0]
        self.optimizer = self.build_optimizer({"model": self.model, **self.heads})
        self.average = p.one_weight().requires_grad_(False)

    def compute_loss(self, batch):
        return self.loss(self.heads["scale"](self.model(batch[0])), batch[1])

    def set_epoch(self, epoch):
        self.average.weight += 1
        self.diary.state["steps"].append(self.train_glob_step)
        if epoch == 0:
            self.diary.state |= {"odd": ODD_VALUES, "array": np.arange(3), "tensor": torch.ones(2)}


@on(ENGINES)
def test_whatever_is_assigned_to_the_trainer_is_saved(job, jobs):
    def part(location, epochs):
        def work(strategy):
            saving = {"checkpoints_location": location, "resume": "auto"}
            trainer = p.trainer(strategy, None, epochs, WithExtras, **saving)
            weights = p.fit(trainer)[0] | trainer.heads["scale"].state_dict()
            return weights, trainer.average.weight.item(), trainer.diary.state

        return work

    job.run(part("saved", 1))
    weights, average, diary = jobs("ddp", 3).run(part("saved", 2))[2]
    p.assert_same(weights, jobs("none", 1).run(part("unbroken", 2))[0][0])
    assert (average, diary["odd"], diary["steps"]) == (2, ODD_VALUES, collections.deque([0, 5], 3))
    assert diary["array"].tolist() == [0, 1, 2] and diary["tensor"].tolist() == [1, 1]


def test_state_that_needs_pickling_is_refused_before_training(here):
    trainer = p.trainer("none", checkpoints_location="saved")
    trainer.diary = Diary()
    trainer.diary.state["function"] = print
    with pytest.raises(itw.CheckpointError, match="diary/function is a builtin_function"):
        p.fit(trainer)
    assert trainer.train_glob_step == 0


@on(["ddp", "fsdp", "zero2", "zero3"])
def test_weights_alone_and_evaluation_alone(job):
    def work(strategy):
        trained, history = leg(epochs=1)(strategy)
        judge = relay_trainer(strategy, seed=7)
        figures = judge.evaluate(p.data(7, seed=4))
        only = p.fit(relay_trainer(strategy, seed=8), None, p.data(7, seed=4))[1]
        config = {"initial_weights": "saved/best"}
        tuned = p.fit(p.trainer(strategy, p.network(nn.Identity(), seed=9), config=config))
        return trained, history, figures, only, tuned

    trained, history, figures, only, (tuned, tuned_history) = job.run(work)[1]
    for loss in (figures["loss"], only.validation_loss.iloc[-1]):
        assert loss == pytest.approx(history.validation_loss[0], abs=1e-6)
    assert [run.name for run in (job.folder / "saved").iterdir()] == ["run-0001"]
    model = p.network(nn.Identity())
    model.load_state_dict(trained)
    p.assert_same(tuned, p.plain_loop(model, p.batches(p.data(), 6))[0])
    assert tuned_history.step.tolist() == [5]


def test_weights_loaded_before_a_run_reach_a_model_that_the_run_builds(here):
    class Building(itw.TorchTrainer):
        def create_model_loss_optimizer(self):
            self.model = p.network(seed=5)

    trained, _ = p.fit(p.trainer("none", checkpoints_location="saved"))
    trainer = p.trainer("none", None, 0, Building, checkpoints_location="saved")
    trainer.load_checkpoint("last")
    p.assert_same(p.fit(trainer)[0], trained, 0)


@on(["ddp", "fsdp", "zero2", "zero3-offload"])
def test_load_checkpoint_inside_a_run_restores_the_optimizer_too(job):
    class RollBack(itw.Callback):
        def on_step_end(self, trainer):
            if trainer.train_glob_step == 1:
                trainer.save_checkpoint("safe")
            if trainer.train_glob_step == 3:
                trainer.load_checkpoint("safe")

    def work(strategy):
        trainer = p.trainer(strategy, callbacks=[RollBack()], checkpoints_location="saved")
        final = {name: weight.clone() for name, weight in p.fit(trainer)[0].items()}
        trainer.load_checkpoint("safe")
        return final, trainer.model.state_dict()

    updates = p.batches(p.data(), 6)
    for final, loaded in job.run(work):
        p.assert_same(final, p.plain_loop(p.network(), updates[:1] + updates[3:])[0])
        p.assert_same(loaded, p.plain_loop(p.network(), updates[:1])[0])
