"""Read a sweep file, which has the form of a W&B sweep."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from itw.config.files import naming_file, read_mapping
from itw.config.settings import Lower, Settings, Size
from itw.errors import ConfigurationError, unknown_name
from itw.messages import notice
from itw.tools.sweep.parameters import Number, Parameter, read_parameters

DEFAULT_METRIC = "validation_loss"
_GOALS = {"min": "minimize", "minimise": "minimize", "max": "maximize", "maximise": "maximize"}
_METHODS = ("grid", "random", "bayes")
_PASSED_OVER = {
    "": "program command name description project entity controller scheduler job apiVersion kind "
    "docker_image_uri launch launch_scheduler",
    "metric": "impute impute_while_running imputewhilerunning",
    "early_terminate": "strict",
}


def _one_of(what: str, name: Any, names: Any) -> str:
    if str(name).lower() not in names:
        raise unknown_name(what, name, names)
    return str(name).lower()


def _goal(name: Any) -> str:
    return _one_of("goal", _GOALS.get(str(name).lower(), name), {*_GOALS.values()})


class Metric(Settings):
    synonyms = {"goal": "direction mode"}

    name: Annotated[str, Field(min_length=1)]
    goal: Annotated[str, BeforeValidator(_goal)] = "minimize"
    target: Number = None

    @property
    def sign(self) -> int:
        """Times a score, it gives a number for which lower is better."""
        return 1 if self.goal == "minimize" else -1


class Hyperband(Settings):
    type: Annotated[Literal["hyperband"], Lower]
    min_iter: Size | None = None
    max_iter: Size | None = None
    s: Size | None = None
    eta: Annotated[float, Field(ge=1.01)] = 3

    def rungs(self) -> list[int]:
        """The numbers of measurements after which a trial may be pruned."""
        if self.max_iter and self.s:
            sizes = takewhile(
                lambda size: size >= 1, (self.max_iter / self.eta**k for k in count(1))
            )
            found = list(sizes)[: self.s]
        elif self.min_iter and not self.s:
            first, end = self.min_iter, self.max_iter or 1e9
            found = list(takewhile(lambda size: size < end, (first * self.eta**k for k in count())))
        else:
            raise ConfigurationError("Give either min_iter, or max_iter and s.")
        if not found:
            raise ConfigurationError("No trial could be pruned before max_iter. Raise it.")
        return sorted({int(size + 1e-9) for size in found})


class _Written(Settings):
    synonyms = {"run_cap": "count n_trials max_trials num_samples", "parameters": "params"}

    method: Annotated[Any, AfterValidator(lambda name: _one_of("method", name, _METHODS))] = None
    metric: Any = None
    parameters: dict[Any, Any] | None = None
    run_cap: Size | None = None
    early_terminate: Any = None


@dataclass
class Sweep:
    method: str
    metric: Metric
    parameters: list[Parameter]
    run_cap: int | None
    rungs: list[int]
    eta: float
    deciding: dict[str, Any]
    """What must stay the same for a search to go on."""

    @property
    def searched(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.size != 1]

    @property
    def size(self) -> int | None:
        """How many different trials there can be, if not endlessly many."""
        sizes = [parameter.size or 0 for parameter in self.parameters]
        return math.prod(sizes) or None

    @property
    def length(self) -> int | None:
        """How many trials the search is to have."""
        return min(filter(None, (self.run_cap, self.size)), default=None)

    def grid_point(self, place: int) -> dict[str, Any]:
        """The last parameter changes fastest."""
        values = {}
        for parameter in reversed(self.parameters):
            place, own = divmod(place, parameter.size or 1)
            values[parameter.name] = parameter.grid_value(own)
        return dict(reversed(values.items()))


def read_sweep(source: str | os.PathLike[str] | Mapping[str, Any]) -> Sweep:
    """From a file or its contents. The keys that mean nothing here are named in a notice."""
    is_file = not isinstance(source, Mapping)
    name = str(source) if is_file else "The sweep"
    written = plain(source) if isinstance(source, Mapping) else read_mapping(source)
    unused: list[str] = []
    with naming_file(name):
        if is_file and not written:
            raise ConfigurationError("It is empty. Give a method and parameters.")
        sweep = _checked(written, unused)
    if unused:
        notice(
            f"{name} has keys that mean nothing to itw, which are passed over: {', '.join(unused)}."
        )
    return sweep


def plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """As a file would hold it. Values from NumPy, ranges and paths are common in a notebook."""

    def convert(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, range | os.PathLike):
            return list(value) if isinstance(value, range) else os.fspath(value)
        raise ConfigurationError(
            f"{value!r:.60} cannot be a setting of a search. Use numbers, text, lists and dicts, "
            "and let the job look an object up by its name."
        )

    return dict(json.loads(json.dumps(dict(given), default=convert)))


def _checked(written: dict[str, Any], unused: list[str]) -> Sweep:
    top = _Written(_without_unused(written, "", unused))
    with naming_file("metric"):
        given = {"name": top.metric} if isinstance(top.metric, str) else top.metric
        metric = Metric(_without_unused(given or {"name": DEFAULT_METRIC}, "metric", unused))
    rungs, eta = [], 3.0
    if top.early_terminate is not None:
        with naming_file("early_terminate"):
            rule = Hyperband(_without_unused(top.early_terminate, "early_terminate", unused))
            rungs, eta = rule.rungs(), rule.eta
    parameters = list(read_parameters(top.parameters or {}))
    names = Counter([metric.name, *(parameter.name for parameter in parameters)])
    for name in (name for name, times in names.items() if times > 1):
        raise ConfigurationError(f"{name} is named twice, among the parameters and the metric.")
    deciding = {"method": top.method, "metric": [metric.name, metric.goal]}
    deciding |= {"early_terminate": [rungs, eta]}
    deciding |= {f"parameter {each.name}": _marks(each) for each in parameters}
    sweep = Sweep(top.method or "grid", metric, parameters, top.run_cap, rungs, eta, deciding)
    if sweep.searched and not top.method:
        raise ConfigurationError(f"Give a method: {', '.join(_METHODS)}.")
    for parameter in parameters if sweep.method == "grid" else ():
        if not parameter.size:
            raise ConfigurationError(
                f"A grid cannot cover the range of {parameter.name}. List its values, or use "
                "`method: random` or `method: bayes`."
            )
    if sweep.method == "grid":  # A trial's number gives its place only in this order.
        deciding["the order of the parameters"] = [each.name for each in parameters]
    return sweep


def _marks(parameter: Parameter) -> list[Any]:
    shape = [parameter.value(at / 16) for at in range(1, 16)] if parameter.quantile else []
    # Rounded, since another machine's exp may differ in the last bit.
    numbers = [
        f"{x:.9g}" if isinstance(x, float) else x for x in (parameter.low, parameter.high, *shape)
    ]
    return [list(parameter.choices), parameter.log, parameter.q, *numbers]


def _without_unused(written: Any, section: str, unused: list[str]) -> Any:
    if not isinstance(written, Mapping):
        return written
    names = _PASSED_OVER[section].lower().split()
    unused += [f"{section}.{key}".lstrip(".") for key in written if str(key).lower() in names]
    return {key: value for key, value in written.items() if str(key).lower() not in names}
