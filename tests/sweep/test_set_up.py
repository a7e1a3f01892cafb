"""What a search works out before any worker starts: folds, job files and its share of GPUs."""

import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import itw
from itw.config.files import read_mapping
from itw.tools.run.program import Program
from itw.tools.sweep.folds import Folds
from itw.tools.sweep.jobs import Job
from itw.tools.sweep.local import LocalRunner
from itw.tools.sweep.slurm import Options
from itw.tools.sweep.sweep_file import read_sweep
from tests.support.processes import ROOT
from tests.sweep import toy

CLASSES = torch.tensor([0] * 48 + [1] * 12)
SITES = np.arange(60) % 6


def rows():
    return [{"x": at, "label": CLASSES[at], "site": f"s{SITES[at]}"} for at in range(60)]


def with_attribute():
    dataset = TensorDataset(torch.arange(60), CLASSES)
    dataset.site = SITES
    return Subset(dataset, range(60))


@pytest.mark.parametrize("make", [rows, with_attribute])
@pytest.mark.parametrize("group_by", [None, "site"])
@pytest.mark.parametrize("stratify_by", [None, "target"])
def test_folds_hold_each_sample_out_once(make, stratify_by, group_by):
    folds = Folds(3, 0, stratify_by, group_by)
    parts = [[part.indices for part in folds.split(make(), fold)] for fold in range(3)]
    assert sorted(at for _, held_out in parts for at in held_out) == list(range(60))
    for train, held_out in parts:
        assert sorted(train + held_out) == list(range(60))
        assert not stratify_by or CLASSES[held_out].bincount().tolist() == [16, 4]
        assert set(SITES[train]).isdisjoint(SITES[held_out]) == bool(group_by)


def test_a_loader_keeps_its_options_in_a_fold():
    train, held_out = Folds(3, 0).split(DataLoader(rows(), 7, shuffle=True, drop_last=True), 1)
    assert (len(train), len(held_out)) == (40 // 7, 3)
    assert [int(x) for batch in held_out for x in batch["x"]] == held_out.dataset.indices
    assert type(train.sampler).__name__ == "RandomSampler"


@pytest.mark.parametrize(
    ("folds", "data", "message"),
    [
        (Folds(7, 0, group_by="site"), rows(), "6 groups, too few for 7 folds"),
        (Folds(3, 0, group_by="sight"), rows(), "Its samples have: x, label, site"),
        (Folds(3, 0, stratify_by="0"), with_attribute(), "No value of '0' occurs 3 times"),
        (Folds(3, 0), iter(rows()), "with a length and an index"),
        (Folds(3, 0), DataLoader(rows(), sampler=WeightedRandomSampler([1.0] * 60, 9)), "sampler"),
    ],
)
def test_folds_that_cannot_be_made(folds, data, message):
    with pytest.raises(itw.ItwError, match=message):
        folds.split(data, 0)


def settings_for(script, values):
    sweep = read_sweep({"parameters": {key: {"value": value} for key, value in values.items()}})
    named = {key.removeprefix("--"): value for key, value in values.items()}
    return Job(Program(str(script)), sweep.parameters, 0).settings(named)


def test_a_parameter_goes_where_the_script_looks_for_it(tmp_path):
    values = {"start_weight": 0.5, "--other": "a b", "lr": 1e-5, "lr_scheduler.name": "cosine"}
    settings = settings_for(toy.SCRIPT, values)
    assert settings["_args_"] == ["--start-weight=0.5", "--other=a b"]
    assert (settings["optim_lr"], settings["lr_scheduler"]) == (1e-5, {"name": "cosine"})
    values = {"download": True, "width": 3, "lr_scheduler.warmup_steps": 5, "epochs": 2}
    settings = settings_for(ROOT / "use_cases/mnist/train.py", values)
    assert settings["_args_"] == ["--download", "width=3", "lr_scheduler.warmup_steps=5"]
    assert settings["epochs"] == 2


@pytest.mark.parametrize("value", ["1e-3", "a: b, #c", "ü\n'\"", 1e-30, None, [1, {"no": "no"}]])
def test_a_value_reaches_the_job_file_unchanged(tmp_path, value):
    sweep = read_sweep({"parameters": {"own": {"value": value}}})
    Job(Program(str(toy.SCRIPT)), sweep.parameters, 0).write(
        tmp_path / "j.yaml", {"own": value}, {}, ""
    )
    assert read_mapping("j.yaml")["own"] == Program("j.yaml").resolved()["own"] == value


@pytest.mark.parametrize(
    ("parameters", "words", "message"),
    [
        ("{optim_rl: {value: 1}}", [], "Unknown setting 'optim_rl'"),
        ("{optimizer: {values: [sgd, adamm]}}", [], "Did you mean 'adam'"),
        ("{model.begin: {values: [1, 2]}}", [], "argument of parts.line"),
        ("{}", ["--stratify"], "needs --folds"),
        ("{}", ["--metric", "a"], "Put it in s.yaml"),
        ("{}", ["--output", "."], "holds best.yaml, but no search's journal.log"),
        ("{}", ["-n", 3, "--nodes", 2], "do not spread evenly"),
        ("{}", ["--time", "soon"], "Write minutes"),
        ("{}", ["resume=elsewhere"], "set initial_weights"),
    ],
)
def test_a_mistake_is_found_before_any_trial(itw_here, tmp_path, parameters, words, message):
    (tmp_path / "s.yaml").write_text(f"{{method: grid, parameters: {parameters}}}")
    (tmp_path / "best.yaml").write_text("mine")
    assert message in itw_here("sweep", toy.write_job(tmp_path / "job"), "s.yaml", *words).error
    assert not (tmp_path / "sweep").exists() and (tmp_path / "best.yaml").read_text() == "mine"


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(itw.MissingDependencyError, match=re.escape("itw[sweep]")):
        itw.sweep(toy.SCRIPT, folds=2)


def test_parallel_trials_get_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")

    def dealt(workers, parallel):
        runner = LocalRunner(workers, parallel)
        return [runner.environment(slot)["CUDA_VISIBLE_DEVICES"] for slot in range(parallel)]

    assert dealt(None, 2) == ["4,5", "6,7"]
    assert dealt(1, 5) == ["4", "5", "6", "7", "4"]


def test_steps_that_would_wait_for_ever_are_refused(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    with pytest.raises(itw.LaunchError, match="runs in a step of srun's"):
        itw.sweep(toy.SCRIPT, folds=2, slurm=True)


def test_the_size_of_a_slurm_job(itw_here):
    assert [Options(gpus_per_node=4).layout(n) for n in (None, 2, 8)] == [(1, 4), (1, 2), (2, 4)]
    assert [Options(nodes=2).layout(n) for n in (None, 6)] == [(2, 1), (2, 3)]
    words = ("--folds", 2, "-n", 8, "--gpus-per-node", 4, "--account", "a", "--dry-run")
    script = itw_here("sweep", toy.SCRIPT, *words).out
    assert {f"#SBATCH --{o}" for o in ("nodes=2", "gpus-per-node=4", "account=a")} <= {
        *script.split("\n")
    }
