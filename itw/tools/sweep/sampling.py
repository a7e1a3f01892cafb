"""Choose the next trial's parameters, from the seed, its number and the trials before it alone."""

import json
from collections.abc import Sequence
from itertools import count
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from itw.data.seeds import derive_seed
from itw.tools.sweep.journal import quietly
from itw.tools.sweep.parameters import Parameter
from itw.tools.sweep.records import Record, ranked
from itw.tools.sweep.sweep_file import Sweep

RANDOM_TRIALS = 5
"""Before `bayes` has anything to go by."""
_DRAWS = 30


def next_point(
    sweep: Sweep, seed: int, trials: Sequence[FrozenTrial], records: list[Record]
) -> tuple[FrozenTrial, dict[str, Any]]:
    """Optuna's coordinates, and the values that they stand for.

    A trial that repeated another would also repeat its score, so such a draw is made again.
    """
    tried = {_key(record.values) for record in records}
    for draw in range(_DRAWS if sweep.method != "grid" else 0):
        own_seed = derive_seed(seed, "trial", len(tried), draw) % 2**32
        if sweep.method == "bayes" and draw < 3:
            sampler = optuna.samplers.TPESampler(seed=own_seed, n_startup_trials=RANDOM_TRIALS)
            study = _by_rank(sweep, trials, records, sampler)
        else:
            study = _by_rank(sweep, [], [], optuna.samplers.RandomSampler(own_seed))
        space = {parameter.name: _distribution(parameter) for parameter in sweep.parameters}
        drawn = study.ask(space).params
        values = {each.name: _value(each, drawn[each.name]) for each in sweep.parameters}
        if _key(values) not in tried or (draw == _DRAWS - 1 and not sweep.size):
            return create_trial(state=TrialState.RUNNING, params=drawn, distributions=space), values
    start = len(tried) if sweep.method == "grid" else 0
    points = map(sweep.grid_point, count(start))
    values = next(point for point in points if _key(point) not in tried)
    return _on_grid(sweep, values), values


def _by_rank(
    sweep: Sweep, trials: Sequence[FrozenTrial], records: list[Record], sampler: Any
) -> optuna.Study:
    """A study in memory that is told the trials' order only, and so learns from failures too."""
    with quietly():
        study = optuna.create_study(sampler=sampler)
    ranks = {record.number: at for at, record in enumerate(ranked(records, sweep.metric.sign))}
    for trial in trials:
        rank = ranks.get(trial.number)
        state = TrialState.RUNNING if rank is None else TrialState.COMPLETE
        point: dict[str, Any] = {"params": trial.params, "distributions": trial.distributions}
        study.add_trial(create_trial(state=state, value=rank, **point))
    return study


def _distribution(parameter: Parameter) -> BaseDistribution:
    if parameter.is_categorical:
        return CategoricalDistribution(list(map(_key, parameter.choices)))
    if parameter.size and not parameter.choices:
        first, last = parameter.grid_value(0), parameter.grid_value(parameter.size - 1)
        if isinstance(first, int):
            return IntDistribution(first, last, step=int(parameter.q or 1))
        return FloatDistribution(first, last, step=parameter.q)
    return FloatDistribution(parameter.low, parameter.high, log=parameter.log)


def _value(parameter: Parameter, drawn: Any) -> Any:
    if parameter.is_categorical:
        return next(choice for choice in parameter.choices if _key(choice) == drawn)
    return parameter.value(drawn)


def _on_grid(sweep: Sweep, values: dict[str, Any]) -> FrozenTrial:
    direct = [parameter for parameter in sweep.parameters if not parameter.quantile]
    return create_trial(
        state=TrialState.RUNNING,
        params={p.name: _key(values[p.name]) if p.choices else values[p.name] for p in direct},
        distributions={parameter.name: _distribution(parameter) for parameter in direct},
    )


def _key(value: Any) -> str:
    by_name = sorted(value.items(), key=str) if isinstance(value, dict) else value
    return json.dumps(by_name)
