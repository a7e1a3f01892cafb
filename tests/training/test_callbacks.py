import pytest

import itw
from tests.support import problems as p
from tests.support.pool import ENGINES, on

UPDATES = p.batches(p.data(), 6)


class OnLastWorker(itw.Callback):
    """Calls the trainer's method `action` once, from one hook, on the last worker alone."""

    def __init__(self, hook, step, action):
        def act(trainer):
            last = trainer.strategy.global_rank() == trainer.strategy.global_world_size() - 1
            counter = "validation_glob_step" if "evaluation" in hook else "train_glob_step"
            if last and getattr(trainer, counter) == step:
                getattr(trainer, action)()

        setattr(self, hook, act)


@on(ENGINES)
def test_all_follow_one_workers_callback(job):
    cases = [
        (("on_step_start", 1, "skip_step"), [0, 2, 3, 4, 0, 1, 2, 3, 4], [5, 10]),
        (("on_step_end", 2, "end_epoch"), [0, 1, 0, 1, 2, 3, 4], [2, 7]),
        (("on_step_end", 7, "stop"), [0, 1, 2, 3, 4, 0, 1], [5, 7]),
        (("on_epoch_end", 5, "stop"), [0, 1, 2, 3, 4], [5]),
    ]

    def work(strategy):
        trainers = [p.trainer(strategy, epochs=2, callbacks=[OnLastWorker(*c[0])]) for c in cases]
        return list(map(p.fit, trainers))

    for results in job.run(work):
        for (weights, history), (_, taken, steps) in zip(results, cases, strict=True):
            p.assert_same(weights, p.plain_loop(p.network(), [UPDATES[n] for n in taken])[0])
            assert history.step.tolist() == steps


@on(["ddp", "zero3"])
def test_a_callback_steers_evaluation_too(job):
    def work(strategy):
        callbacks = [
            OnLastWorker("on_evaluation_step_start", 1, "skip_step"),
            OnLastWorker("on_evaluation_step_end", 3, "end_epoch"),
        ]
        return p.fit(p.trainer(strategy, callbacks=callbacks), p.data(), p.data())

    model = p.network()
    p.plain_loop(model, UPDATES)
    expected = sum(p.cross_entropy(model, UPDATES[n]).item() for n in (0, 2)) / 2
    for _, history in job.run(work):
        assert history.validation_loss[0] == pytest.approx(expected, abs=1e-5)


def test_hooks_run_in_order(here):
    from itw.trainers.callbacks import HOOKS

    calls = []
    hooks = {name: lambda self, trainer, name=name: calls.append(name[3:]) for name in HOOKS}
    callback = type("Noting", (itw.Callback,), hooks)()
    p.fit(p.trainer("none", callbacks=[callback]), p.data(6), p.data(6))
    assert calls == [
        *("run_start", "epoch_start", "step_start", "step_end", "evaluation_start"),
        *("evaluation_step_start", "evaluation_step_end", "evaluation_end", "epoch_end", "run_end"),
    ]


def test_early_stopping_counts_across_a_resume_and_stays_stopped(jobs):
    def part(epochs):
        def work(strategy):
            arguments = {"checkpoints_location": "saved", "resume": "auto"}
            arguments["callbacks"] = [itw.EarlyStopping(patience=3, min_delta=10)]
            return p.fit(p.trainer(strategy, epochs=epochs, **arguments), *2 * [p.data()])[1]

        return work

    assert len(jobs("ddp", 2).run(part(3))[1]) == 3
    assert len(jobs("fsdp", 3).run(part(None))[2]) == 4
    assert len(jobs("none", 1).run(part(None))[0]) == 4


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (itw.EarlyStopping("validation_los"), "not among this run's figures.*validation_loss"),
        (type("Typo", (itw.Callback,), {"on_epoch_ends": print})(), "Did you mean 'on_epoch_end'"),
        (print, "not an instance of itw.Callback"),
    ],
)
def test_mistaken_callbacks_are_named(here, callback, message):
    with pytest.raises(itw.ConfigurationError, match=message):
        p.fit(p.trainer("none", callbacks=[callback]), p.data(), p.data())


@on(["ddp"], (3,))
def test_rank_zero_only(job):
    assert job.run(lambda _: itw.rank_zero_only(lambda word: word)("ran")) == ["ran", None, None]
