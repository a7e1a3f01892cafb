"""Sweep files, and the trials that are drawn from them. Nothing is trained."""

import logging
import math
import statistics
from dataclasses import replace

import numpy as np
import pytest
import yaml

from itw.errors import ConfigurationError
from itw.tools.sweep.sweep_file import read_sweep

pytest.importorskip("optuna")
from itw.tools.sweep.journal import Journal
from itw.tools.sweep.page import explained_share
from itw.tools.sweep.records import COMPLETE, FAILED, ranked
from itw.tools.sweep.sampling import next_point

FROM_WANDB = """\
program: train.py
project: digits
command: ["${env}", python, "${program}", "${args}"]
method: Bayes
metric: {name: validation_accuracy, goal: maximise, impute: worst}
run_cap: "20"
early_terminate: {type: hyperband, max_iter: 27, s: 2, strict: true}
parameters:
  optim_lr: {distribution: log_uniform_values, min: 1e-5, max: "1e-2"}
  epochs: {value: 3}
  lr_scheduler:
    parameters:
      name: {values: [cosine, linear]}
"""


def sweep_of(method="random", **parameters):
    return read_sweep({"method": method, "parameters": parameters})


def searched(folder, sweep, count, score=lambda values: 1.0, seed=0):
    """The records of a search in which `score` stands for the training."""
    folder.mkdir(exist_ok=True)
    journal = Journal(folder, "minimize")
    for _ in range(count):
        record = journal.add(*next_point(sweep, seed, journal.trials(), journal.records()), None)
        value = score(record.values)
        record.state, record.curves = (
            (FAILED, [[]]) if value is None else (COMPLETE, [[(1, value)]])
        )
        journal.finish(record)
    return journal.records()


def test_a_file_from_wandb_is_read_and_its_other_keys_are_noted(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("itw"), "propagate", True)
    (tmp_path / "s.yaml").write_bytes(FROM_WANDB.replace("\n", "\r\n").encode("utf-8-sig"))
    sweep = read_sweep("s.yaml")
    assert (sweep.method, sweep.metric.goal, sweep.length) == ("bayes", "maximize", 20)
    assert [each.name for each in sweep.searched] == ["optim_lr", "lr_scheduler.name"]
    assert (sweep.parameters[0].low, sweep.parameters[0].high, sweep.rungs) == (1e-5, 1e-2, [3, 9])
    assert "program, project, command, metric.impute, early_terminate.strict." in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It is empty"),
        ("methd: grid", "Did you mean 'method'"),
        ("method: bayesian", "Did you mean 'bayes'"),
        ("n_trials: 3", "Did you mean 'run_cap'"),
        ("run_cap: 0", "run_cap: Input should be greater than 0"),
        ("metric: {name: a, gaol: max}", "metric: Unknown setting 'gaol'"),
        ("metric: {name: a, goal: maximze}", "Did you mean 'maximize'"),
        ("early_terminate: {type: median, min_iter: 1}", "should be 'hyperband'"),
        ("early_terminate: {type: hyperband, max_iter: 9}", "either min_iter, or max_iter and s"),
        ("parameters: {a: {values: [1, 2]}}", "Give a method"),
        ("parameters: {a: [1, 2]}", "such as {values: [1, 2]}"),
        ("parameters: {a: {vaules: [1]}}", "parameter a: Unknown setting 'vaules'. Did you mean"),
        ("parameters: {a: {values: []}}", "values is empty"),
        ("parameters: {a: {values: [1, 1]}}", "a value twice"),
        ("parameters: {a: {values: [1, 2], probabilities: [0.5, 0.6]}}", "must sum to 1"),
        ("parameters: {a: {min: 1}}", "Add max"),
        ("parameters: {a: {min: 2, max: 1}}", "Swap them"),
        ("parameters: {a: {min: 0, max: .inf}}", "finite number"),
        ("parameters: {a: {min: 0, max: 1, values: [1]}}", "Remove max and min"),
        ("parameters: {a: {min: 1, max: 3, q: 4}}", "No multiple of q"),
        ("parameters: {a: {min: 0, max: 1, distribution: loguniform}}", "mean 'log_uniform'"),
        ("parameters: {a: {min: 0, max: 1, distribution: log_uniform_values}}", "min above 0"),
        ("parameters: {a: {min: 1e-5, max: 0.1, distribution: log_uniform}}", "log_uniform_values"),
        ("parameters: {a: {parameters: {b: {min: x, max: 1}}}}", "parameter a.b: min"),
        ("parameters: {a.b: {value: 1}, a: {parameters: {b: {value: 2}}}}", "a.b is named twice"),
        ("{method: grid, parameters: {a: {min: 0.0, max: 1.0}}}", "cannot cover the range of a"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match="^s.yaml: ") as raised:
        read_sweep("s.yaml")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("rule", "rungs"),
    [
        ({"min_iter": 3}, [3, 9, 27]),
        ({"min_iter": 2, "eta": 1.5, "max_iter": 7}, [2, 3, 4, 6]),
        ({"max_iter": 100, "s": 3}, [3, 11, 33]),
    ],
)
def test_the_rungs(rule, rungs):
    found = read_sweep({"early_terminate": {"type": "hyperband", **rule}}).rungs
    assert [rung for rung in found if rung < 50] == rungs


@pytest.mark.parametrize(
    ("written", "median", "upper_quartile"),
    [
        ("{min: 0.0, max: 8}", 4, 6),
        ("{distribution: log_uniform_values, min: 1e-4, max: 1}", 1e-2, 1e-1),
        ("{distribution: log_uniform, min: -4, max: 0}", math.exp(-2), math.exp(-1)),
        ("{distribution: inv_log_uniform, min: 0, max: 4}", math.exp(-2), math.exp(-1)),
        ("{distribution: q_log_uniform_values, min: 8, max: 2048, q: 8}", 128, 512),
        ("{distribution: normal, mu: 5, sigma: 2}", 5, 6.349),
        ("{distribution: q_normal, mu: 50, sigma: 10, q: 5}", 50, 55),
        ("{distribution: log_normal}", 1, 1.963),
        ("{distribution: beta, a: 2, b: 1}", 0.5**0.5, 0.75**0.5),
        ("{values: [1, 2, 3], probabilities: [0.6, 0, 0.4]}", 1, 3),
    ],
)
def test_a_distribution_has_its_quantiles(written, median, upper_quartile):
    (parameter,) = sweep_of(a=yaml.safe_load(written)).parameters
    spaced = (np.geomspace if parameter.log else np.linspace)(parameter.low, parameter.high, 5)
    found = [parameter.value(coordinate) for coordinate in spaced[2:4]]
    assert found == pytest.approx([median, upper_quartile], rel=1e-3)


def test_values_from_a_notebook_become_plain():
    sweep = sweep_of(a={"values": np.logspace(-2, -1, 2)}, b={"values": range(2)})
    assert repr([each.choices for each in sweep.parameters]) == "[(0.01, 0.1), (0, 1)]"
    with pytest.raises(ConfigurationError, match="look an object up by its name"):
        sweep_of(a={"values": [abs]})


def test_a_grid_has_each_combination_once_and_may_be_huge(tmp_path):
    sweep = sweep_of(
        "grid", a={"values": [[1], {"b": 2}, True, 1]}, b={"min": 0.1, "max": 0.3, "q": 0.1}
    )
    values = [record.values for record in searched(tmp_path, sweep, sweep.length)]
    expected = [{"a": a, "b": b} for a in ([1], {"b": 2}, True, 1) for b in (0.1, 0.2, 0.3)]
    assert repr(values) == repr(expected)
    huge = sweep_of("grid", a={"min": 0, "max": 10**12}, b={"min": 1, "max": 10**6})
    assert huge.grid_point(10**6 + 1) == {"a": 1, "b": 2}


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_no_trial_is_drawn_twice(tmp_path, method):
    sweep = sweep_of(
        method, a={"min": 1, "max": 5}, b={"values": [0, 1], "probabilities": [0.999, 0.001]}
    )
    records = searched(tmp_path, sweep, sweep.length, lambda values: values["a"])
    pairs = sorted(tuple(record.values.values()) for record in records)
    assert pairs == [(a, b) for a in range(1, 6) for b in (0, 1)]


def test_bayes_closes_in_despite_failures_and_continues_as_if_unbroken(tmp_path):
    def score(values):
        return None if values["x"] > 6 else abs(values["x"] - 2)

    sweep = sweep_of("bayes", x={"min": -10.0, "max": 10}, idle={"values": ["a", "b"]})
    whole = searched(tmp_path / "whole", sweep, 40, score)
    drawn = searched(tmp_path / "drawn", replace(sweep, method="random"), 40, score)
    misses = [statistics.median(abs(r.values["x"] - 2) for r in rs[20:]) for rs in (whole, drawn)]
    assert misses[0] < 2 / 3 * misses[1]
    searched(tmp_path / "broken", sweep, 8, score)
    with (tmp_path / "broken/journal.log").open("a") as journal:
        journal.write('{"op_code":4,"wor')  # As a full disk leaves it.
    assert searched(tmp_path / "broken", sweep, 4, score) == whole[:12]
    assert searched(tmp_path / "other", sweep, 1, score, seed=1) != whole[:1]


def test_the_effect_is_put_down_to_the_right_parameter(tmp_path):
    sweep = sweep_of("grid", a={"values": [1, 2, 3]}, idle={"min": 1, "max": 8})
    ranking = ranked(searched(tmp_path, sweep, 24, lambda values: abs(values["a"] - 2.2)), 1)
    assert [explained_share(each, ranking) for each in sweep.parameters] == [1, 0]
