"""Searches on real workers of this machine, held against plain PyTorch."""

import json
import os
import re
import shlex
import signal
import statistics
from pathlib import Path

import pandas as pd
import pytest
from torch.utils.data import DataLoader

import itw
from itw.tools.sweep.folds import Folds
from tests.slurm.cluster import wait_until
from tests.support.needs import need_module
from tests.support.processes import BIN, ROOT, Command
from tests.sweep import toy
from tests.test_docs import blocks

PAGE = ROOT / "docs/sweep.md"
MNIST = blocks(PAGE, "console")[0].splitlines()[0].removeprefix("$ ")
SHORT = ["steps_per_epoch=6", "test_dataset=null"]


def history(run):
    (file,) = Path(run).glob("**/history.json")
    return [row["validation_loss"] for row in json.loads(file.read_text())]


def test_trials_and_scores_do_not_depend_on_the_workers_or_the_strategy(tmp_path):
    config = {
        "method": "bayes",
        "run_cap": 9,
        "early_terminate": {"type": "hyperband", "min_iter": 1},
    }
    config["parameters"] = {"lr": {"distribution": "log_uniform_values", "min": 1e-3, "max": 0.2}}
    job = toy.write_job(tmp_path / "job")
    one = itw.sweep(job, config, output="one", strategy="none").trials
    with pytest.warns(itw.ItwWarning, match="shares one batch"):
        two = itw.sweep(job, config, output="two", workers=2, strategy="fsdp").trials
    same = ["trial", "state", "lr", "measurements"]
    assert one[same].equals(two[same]) and set(one.state) == {"complete", "pruned"}

    reached = {1: [], 3: []}
    for trial in two.itertuples():
        curve = toy.plain_curve(trial.lr)
        for rung, values in reached.items():  # Hyperband, by hand.
            values.append(curve[rung - 1])
            if curve[rung - 1] > sorted(values)[len(values) // 3]:
                curve = curve[:rung]
                break
        assert (trial.state == "pruned") == (len(curve) < 4)
        assert history(f"two/trials/{trial.trial:04d}") == pytest.approx(curve, abs=1e-5)
        scores = [trial.validation_loss, one.validation_loss[trial.trial]]
        assert scores == pytest.approx([curve[-1]] * 2, abs=1e-5)

    with pytest.raises(itw.ConfigurationError, match="differs from this one in: the job's epochs"):
        itw.sweep(job, config, output="one", overrides={"epochs": 5})


def test_failures_are_recorded_and_a_stopped_trial_resumes(itw_here, tmp_path):
    kinds = ["raise", "kill", "none", "wait"]
    config = {"callbacks.0.kind": {"values": kinds}, "optim_lr": {"values": [0.05, 1e30]}}
    (tmp_path / "s.json").write_text(json.dumps({"method": "grid", "parameters": config}))
    words = ["sweep", toy.write_job(tmp_path / "job"), "s.json", "global_batch_size=8"]
    waited = tmp_path / "sweep/trials/0006/checkpoints/run-0001/waited"
    with Command(BIN / "itw", *words, "-n", 2, "batch_size=4", cwd=tmp_path) as command:
        wait_until(lambda: waited.exists() or command.returncode, lambda: command.output, 400)
        assert "Another search is running" in itw_here(*words).error
        command.process.send_signal(signal.SIGINT)
        assert command.wait() == 0 and "Stopped early (SIGINT)" in command.output
        wait_until(lambda: not command.alive(), command.alive, 10)
    table = pd.read_csv("sweep/trials.csv")
    assert table.state.tolist() == [*["failed"] * 4, "complete", "failed", "unfinished"]
    assert table.cause[0] == "ValueError: =planted <b>here</b>"
    assert table.cause[2] == "Worker 1 of 2 was ended by signal 9 (Killed)."
    assert re.search("The loss is (inf|nan) on worker 0", table.cause[5])
    page = Path("sweep/report.html").read_text()
    assert "&lt;b&gt;here" in page and "<b>here" not in page
    assert 'alt="Effect of optim_lr"' in page and 'alt="All curves"' in page

    Path("mended").touch()
    with pytest.warns(itw.ItwWarning, match="Changing callbacks.0.kind made no difference"):
        output = itw_here(*words, "batch_size=4", "--retry-failed", "--run-cap", 7).out
    assert re.findall(r"^Trial (\d+)", output, re.M) == ["6", "7", "8", "9", "10", "11"]
    assert "(epoch 0, step 2)" in Path("sweep/trials/0006/output.log").read_text()
    table = pd.read_csv("sweep/trials.csv").query("state == 'complete'")
    assert table.trial.tolist() == [4, 6, 7, 9]
    assert table.validation_loss.tolist() == pytest.approx(
        [toy.plain_curve(0.05)[-1]] * 4, abs=1e-5
    )
    assert itw_here("run", "sweep/best.yaml").code == 0
    assert history("checkpoints") == pytest.approx(toy.plain_curve(0.05), abs=1e-5)


def test_a_script_is_cross_validated_by_groups(itw_here, tmp_path):
    need_module("sklearn")
    # The first leads from the start, so it survives whichever trial reports first.
    parameters = {"start_weight": {"values": [0.9, -2.0, -3.0]}, "lr": {"value": 0.1}}
    parameters["unread"] = {"value": 1}
    config = {"method": "grid", "parameters": parameters}
    config["early_terminate"] = {"type": "hyperband", "min_iter": 1}
    with pytest.warns(itw.ItwWarning, match="never read unread"):
        result = itw.sweep(toy.SCRIPT, config, folds=3, group_by="patient", parallel=2)
    assert not Path("score.txt").exists()
    data = toy.points()
    scores = [
        toy.plain_curve(0.1, 2, data[train], data[held_out], start=0.9)[-1]
        for train, held_out in Folds(3, 0, group_by="patient").indices(data)
    ]
    row = pd.read_csv("sweep/trials.csv").iloc[0]
    assert row.filter(like="_fold_").tolist() == pytest.approx(scores, abs=1e-5)
    expected = pytest.approx([statistics.mean(scores), statistics.stdev(scores)], abs=1e-5)
    assert [row.validation_loss, row.validation_loss_std] == expected
    assert [result.best_score, result.best_spread] == expected
    assert result.trials.state[2] == "pruned" and os.listdir("sweep/trials/0002") == ["fold-0"]

    with pytest.warns(itw.ItwWarning, match="mean nothing to itw"):
        assert itw_here("run", "sweep/best.yaml").code == 0
    whole = toy.plain_curve(0.1, 2, start=0.9)[-1]
    assert float(Path("score.txt").read_text()) == pytest.approx(whole, abs=1e-5)


def test_a_wrong_metric_stops_the_search_and_folds_need_nothing_to_search(itw_here, tmp_path):
    need_module("sklearn")
    words = ["sweep", toy.write_job(tmp_path / "job"), "--folds", 2, "--metric"]
    assert "Unknown metric 'val_loss'" in itw_here(*words, "val_loss").error
    output = itw_here(*words, "validation_loss").out
    data = toy.points()
    scores = [toy.plain_curve(1e-3, 4, data[a], data[b])[-1] for a, b in Folds(2, 0).indices(data)]
    assert f"{statistics.mean(scores):.5g} ± {statistics.stdev(scores):.2g} over 2 folds" in output
    assert Path("sweep/earlier-1/journal.log").exists()


def test_the_documented_function_runs_and_its_best_repeats(itw_here, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    names = {"__name__": "notebook"}
    exec(blocks(PAGE, "py")[0], names)
    result = names["result"]
    assert len(result.trials) == 4 and result.best_score == result.trials.validation_loss.min()
    shown = capsys.readouterr().out
    assert f"Best so far: {result.best_score:.5g}" in shown and "Running: 3" in shown
    assert itw_here("run", result.folder / "best.yaml").code == 0
    assert history("checkpoints")[-1] == pytest.approx(result.best_score, abs=1e-6)


def test_a_loader_is_shared_and_an_endless_search_ends_when_all_fail(monkeypatch):
    monkeypatch.setattr("itw.tools.sweep.search._MOST_FAILURES", 2)

    def train(parameters):
        if Path("once").exists():
            return
        settings = {"loss": "mse", "optimizer": "sgd", "optim_momentum": 0, **parameters}
        trainer = itw.TorchTrainer(settings, 4, toy.line(), callbacks=[Once()])
        trainer.execute(DataLoader(toy.points(), 8), toy.points(16, 100))

    class Once(itw.Callback):
        def on_run_end(self, trainer):
            Path("once").write_text(str(trainer.config.batch_size))

    config = {"method": "random", "parameters": {"lr": {"min": 0.01, "max": 0.1}}}
    with pytest.warns(itw.ItwWarning, match="shares one batch"):
        result = itw.sweep(train, config, workers=2)
    assert result.trials.state.tolist() == ["complete", "failed", "failed"]
    assert "ended without training" in result.trials.cause[1]
    expected = toy.plain_curve(result.best_parameters["lr"])[-1]
    assert result.best_score == pytest.approx(expected, abs=1e-5)
    assert Path("once").read_text() == "4"


def results_in(folder):
    """When each trial's run ended."""
    return {file: file.stat().st_mtime_ns for file in folder.glob("trials/*/result.json")}


def assert_mnist_search_is_whole(folder, ended, itw_here):
    """`ended` is what `results_in` gave when the search was killed."""
    table = pd.read_csv(folder / "trials.csv")
    assert table.trial.tolist() == list(range(12)) and set(table.state) == {"complete", "pruned"}
    assert 6 <= len(ended) < 12 and ended.items() <= results_in(folder).items()
    for file in ended:
        assert (file.parent / "output.log").read_text().count("Epoch 1/4") == 1
    assert itw_here("run", folder / "best.yaml").code == 0
    best = table.query("state == 'complete'").validation_loss.min()
    return history("outputs/mnist/checkpoints")[-1], best


def test_the_mnist_search_is_killed_and_continued(itw_here, tmp_path):
    need_module("mlxtend")
    (tmp_path / "use_cases").symlink_to(ROOT / "use_cases")
    words, folder = [*shlex.split(MNIST), *SHORT], tmp_path / "outputs/mnist-sweep"
    with Command(*words, cwd=tmp_path) as command:
        command.wait_for("Trial 5 (", timeout=400)
        command.process.kill()
        wait_until(lambda: not command.alive(), command.alive, 70)  # Its workers follow it.
    ended = results_in(folder)
    assert "Trial 5 (" not in itw_here(*words[1:]).out
    repeated, best = assert_mnist_search_is_whole(folder, ended, itw_here)
    assert repeated == pytest.approx(best, abs=1e-6)
