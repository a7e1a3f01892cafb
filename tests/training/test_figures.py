"""Metrics, the history, what is shown, and what reaches the trackers."""

import json
import os
import pty
import sys
import time

import pandas as pd
import pytest
import torch
import torchmetrics
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

import itw
from tests.support import problems as p
from tests.support import trackers
from tests.support.pool import ENGINES, on
from tests.support.processes import run


def metrics():
    return {
        "per_class": MulticlassAccuracy(3, average=None),
        "auroc": MulticlassAUROC(3),
        "named": torchmetrics.ClasswiseWrapper(MulticlassAccuracy(3, average=None), prefix="c"),
    }


@on(["ddp", "horovod", "zero3"], (3,))
def test_metrics_are_computed_over_each_whole_named_set(job):
    # The small set leaves a worker without a single sample.
    sets = {"large": p.data(23, seed=1), "small": p.data(4, seed=6)}
    # torchmetrics would take a batch of logits that all lie within 0 to 1 for probabilities.
    model = p.network().append(torch.nn.LogSoftmax(1))
    results = job.run(lambda s: p.fit(p.trainer(s, model, metrics=metrics()), p.data(), sets))
    model.load_state_dict(results[0][0])
    for _, history in results:
        for name, dataset in sets.items():
            row = history.iloc[0]
            values = {key: m(model(dataset[:][0]), dataset[:][1]) for key, m in metrics().items()}
            assert row[f"validation_{name}_per_class"] == pytest.approx(
                values["per_class"].tolist()
            )
            assert row[f"validation_{name}_auroc"] == pytest.approx(values["auroc"].item())
            assert row[f"validation_{name}_named_c1"] == pytest.approx(
                values["per_class"][1].item()
            )
            loss = p.cross_entropy(model, dataset[:]).item()
            assert row[f"validation_{name}_loss"] == pytest.approx(loss)


@on(ENGINES)
def test_workers_may_report_different_figures(job):
    class Reporting(itw.TorchTrainer):
        def compute_loss(self, batch):
            own = [{"a": 1, "b": 10}, {"b": torch.tensor(30), "c": 5, "by_position": [1.0, 3.0]}]
            return super().compute_loss(batch), own[self.strategy.global_rank()]

    for _, history in job.run(lambda s: p.fit(p.trainer(s, kind=Reporting), *2 * [p.data(12)])):
        for split in ("train", "validation"):
            names = [f"{split}_{name}" for name in ("a", "b", "c", "by_position")]
            assert history.iloc[0][names].tolist() == [1, 20, 5, [1, 3]]


@on(["ddp"], (1, 2, 3))
def test_evaluation_of_a_batch_function_does_not_depend_on_the_workers(job, jobs):
    def draw(size):
        return torch.randn(size, 5), torch.randint(3, (size,))

    def work(strategy):
        trainer = p.trainer(strategy, config={"batch_size": 2, "evaluation_batches": 5})
        return trainer.evaluate(draw)["loss"], trainer.predict(draw)

    (loss, predictions), expected = job.run(work)[-1], jobs("none", 1).run(work)[0]
    assert loss == pytest.approx(expected[0]) and predictions.shape == (10, 3)
    p.assert_same(predictions, expected[1])


@pytest.mark.parametrize("name", ["csv", "jsonl", "tensorboard", "mlflow", "wandb"])
def test_a_tracker_gets_one_run_of_global_values_across_a_resume(jobs, tmp_path, name):
    trackers.need_tracker(name, tmp_path / "logs")
    offline = trackers.offline_environment(tmp_path)

    def part(steps, resume):
        def work(strategy):
            os.environ.update(offline)
            config = {"max_steps": steps, "batch_size": 2, "checkpoint_every_steps": 2}
            config["grad_clip_norm"] = 100
            logger = {"name": name, "savedir": "logs", "log_freq": "batch"}
            arguments = {"logger": logger, "checkpoints_location": "saved", "resume": resume}
            return p.fit(p.trainer(strategy, None, 2, config=config, **arguments), *2 * [p.data()])

        return work

    jobs("ddp", 3).run(part(5, None))
    # From before the end of the first job, as after a crash.
    earlier = next((tmp_path / "saved" / "run-0001").glob("*-step2-*"))
    _, history = jobs("fsdp", 2).run(part(None, earlier))[0]
    (rows,) = trackers.read_metrics(name, tmp_path / "logs")

    def logged(identifier):
        return [(step, value) for key, step, value in rows if key == identifier]

    _, losses = p.plain_loop(p.network(), 2 * p.batches(p.data(), 6))
    assert logged("step_loss") == [
        (n + 1, pytest.approx(v, abs=1e-5)) for n, v in enumerate(losses)
    ]
    for column in ("train_loss", "validation_loss", "learning_rate", "skipped_updates"):
        expected = zip([5, 10], map(pytest.approx, history[column]), strict=True)
        assert logged(column) == list(expected)
    assert [step for step, _ in logged("gradient_norm")] == list(range(1, 11))
    assert all(value > 0 for _, value in logged("samples_per_second") + logged("data_wait_seconds"))


class Keeping(itw.Logger):
    def __init__(self, fails=False):
        super().__init__(log_freq=2)
        self.items, self.fails = [], fails

    def log(self, item, identifier, kind="metric", step=None, batch_idx=None, **kwargs):
        if self.fails and step:
            raise ConnectionError("gone")
        self.items.append((kind, identifier, step, item))


def test_a_failing_tracker_warns_once_and_the_rest_get_everything(here):
    keeping, config = Keeping(), {"log_checkpoints": True, "watch_model": True}
    arguments = {"logger": [Keeping(fails=True), keeping], "checkpoints_location": "saved"}
    trainer = p.trainer("none", config=config, name="first", **arguments)
    with pytest.warns(itw.ItwWarning, match="gone") as warnings:
        weights, _ = p.fit(trainer)
    assert len(warnings) == 1
    p.assert_same(weights, p.plain_loop(p.network(), p.batches(p.data(), 6))[0])
    assert [step for _, name, step, _ in keeping.items if name == "step_loss"] == [2, 4]
    by_kind = {kind: item for kind, _, _, item in keeping.items}
    p.assert_same(itw.load_weights(by_kind["artifact"]), weights)
    assert by_kind["watch"] is trainer.model
    record = json.loads((trainer.run_folder / "run.json").read_text())
    assert record == by_kind["dict"] and record["config"]["batch_size"] == 6
    assert (record["workers"]["world_size"], record["versions"]["torch"]) == (1, torch.__version__)
    assert json.loads((trainer.run_folder / "history.json").read_text())[0]["step"] == 5


def test_what_is_logged_after_the_run_joins_it(here):
    trainer = p.trainer("none", logger="jsonl")
    p.fit(trainer)
    trainer.log(0.5, "probe")
    (rows,) = trackers.read_metrics("jsonl", here / "mllogs")
    assert ("probe", 5, 0.5) in rows


@on(["ddp"])
def test_only_the_main_worker_prints_plain_lines(job):
    job.run(lambda strategy: p.fit(p.trainer(strategy, epochs=2, config={"progress": True})))
    lines = job.output.splitlines()
    assert [line.split(":")[0] for line in lines] == ["Epoch 1/2, step 5", "Epoch 2/2, step 10"]
    assert "train_loss" in lines[0] and "\x1b" not in job.output


def test_a_terminal_gets_a_progress_bar(tmp_path):
    code = (
        "from tests.support import problems as p; p.fit(p.trainer('none', config={'progress': 1}))"
    )
    in_terminal = f"import {pty.__name__}, sys; pty.spawn([sys.executable, '-c', {code!r}])"
    output = run(sys.executable, "-c", in_terminal, cwd=tmp_path, env={"TERM": "xterm"}).output
    assert "━" in output and "1/5" in output and "Epoch 1/1, step 5: train_loss" in output


@on(["ddp"])
def test_profiling_writes_traces_and_names_the_straggler(job):
    class Slow(itw.TorchTrainer):
        def compute_loss(self, batch):
            time.sleep(0.2 * self.strategy.global_rank())
            return super().compute_loss(batch)

    job.run(lambda s: p.fit(p.trainer(s, kind=Slow, config={"profile": "traces"}), p.data(42)))
    assert "is the straggler" in job.output and "Worker 1 (host" in job.output
    for rank in (0, 1):
        trace = json.loads((job.folder / "traces" / f"worker-{rank}.json").read_text())
        assert any("addmm" in event["name"] for event in trace["traceEvents"])


def test_history_is_a_table_even_before_training(here):
    history = p.trainer("none").history
    assert isinstance(history, pd.DataFrame) and history.empty
