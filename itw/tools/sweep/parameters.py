"""The `parameters` of a sweep file, with the distributions that W&B defines."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from itw.config.files import naming_file
from itw.config.settings import Lower, Settings, numbers_from_text
from itw.errors import ConfigurationError, unknown_name


def _number(value: Any) -> Any:
    value = numbers_from_text(value.strip() if isinstance(value, str) else value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise ValueError("Input should be a finite number")
    return value


Number = Annotated[Any, BeforeValidator(_number)]
"""Keeps 1 and 1.0 apart, since whole bounds mean whole values."""

_BOUNDS = ("min", "max")
_PLAIN = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    **dict.fromkeys(("inv_log_uniform", "inv_log_uniform_values"), _BOUNDS),
}
_QUANTIZABLE = {
    **dict.fromkeys(("uniform", "log_uniform", "log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("normal", "log_normal"), ("mu", "sigma")),
    "beta": ("a", "b"),
}
_KEYS = _PLAIN | _QUANTIZABLE | {f"q_{name}": (*keys, "q") for name, keys in _QUANTIZABLE.items()}
_HAVE_DEFAULTS = ("q", "mu", "sigma", "a", "b")
_TAIL = 1e-9


class _Written(Settings):
    synonyms = {"min": "low minimum", "max": "high maximum", "values": "choices", "q": "step"}

    value: Any = None
    values: list[Any] = []
    probabilities: list[Number] = []
    distribution: Annotated[str | None, Lower] = None
    min: Number = 0
    max: Number = 0
    q: Number = 1
    mu: Number = 0
    sigma: Number = 1
    a: Number = 1
    b: Number = 1
    parameters: dict[Any, Any] = {}


@dataclass(frozen=True)
class Parameter:
    """A sampler draws a coordinate, which `value` turns into the setting.

    The coordinate is a place in `choices`, or a number from `low` to `high`.
    """

    key: str
    """With dots between the names of nested parameters."""
    choices: tuple[Any, ...] = ()
    low: float = 0
    high: float = 1
    log: bool = False
    q: float | None = None
    quantile: Callable[[float], Any] | None = None
    """For other distributions than the uniform ones. The coordinate is then a probability."""

    @property
    def name(self) -> str:
        """Without the dashes of a script's option."""
        return self.key.removeprefix("--")

    @property
    def is_categorical(self) -> bool:
        return bool(self.choices) and not self.quantile

    @property
    def size(self) -> int | None:
        """How many values a grid has for it, if it can have any."""
        if self.choices:
            return len(self.choices)
        if self.q and not (self.log or self.quantile):
            first, last = self._multiples()
            return last - first + 1
        return None

    def value(self, coordinate: float) -> Any:
        if self.choices:
            return self.choices[int(self.quantile(coordinate) if self.quantile else coordinate)]
        number = self.quantile(coordinate) if self.quantile else coordinate
        if not self.q:
            return float(number)
        count = round(number / self.q)
        if not self.quantile:
            first, last = self._multiples()
            count = min(max(count, first), last)
        return count * int(self.q) if self.q == int(self.q) else float(f"{count * self.q:.12g}")

    def grid_value(self, place: int) -> Any:
        if self.choices:
            return self.choices[place]
        return self.value((self._multiples()[0] + place) * (self.q or 1))

    def examples(self) -> list[Any]:
        """Values to check the job with."""
        middle = math.sqrt(self.low * self.high) if self.log else (self.low + self.high) / 2
        return list(self.choices) or [self.value(middle)]

    def _multiples(self) -> tuple[int, int]:
        q = self.q or 1
        return math.ceil(self.low / q - _TAIL), math.floor(self.high / q + _TAIL)


def read_parameters(written: Mapping[Any, Any], prefix: str = "") -> Iterator[Parameter]:
    for name, given in written.items():
        key = f"{prefix}{name}"
        with naming_file(f"parameter {key}"):
            if "=" in key or not all(key.removeprefix("--").split(".")) or key != key.strip():
                raise ConfigurationError("Name a setting, such as optim_lr or lr_scheduler.gamma.")
            if not isinstance(given, Mapping) or not given:
                form = "values" if isinstance(given, list) else "value"
                raise ConfigurationError(
                    f"It must be a mapping, such as {{{form}: {json.dumps(given)[:60]}}} or "
                    "{min: 0.1, max: 0.5}."
                )
            spec = _Written(given)
            if not spec.is_set("parameters"):
                yield _parameter(key, spec)
                continue
            if len(given) > 1 or not spec.parameters:
                raise ConfigurationError("`parameters` must stand alone, and hold at least one.")
        yield from read_parameters(spec.parameters, f"{key}.")


def _parameter(key: str, spec: _Written) -> Parameter:
    kind = _distribution(spec)
    if kind == "constant":
        return Parameter(key, (spec.value,))
    if kind.startswith("categorical"):
        return _categorical(key, spec)
    if min(spec.q, spec.sigma, spec.a, spec.b) <= 0:
        raise ConfigurationError("q, sigma, a and b must be above 0.")
    q, kind = spec.q if kind.startswith(("q_", "int_")) else None, kind.removeprefix("q_")
    if not kind.endswith(("uniform", "values")):
        return Parameter(key, low=_TAIL, high=1 - _TAIL, q=q, quantile=_quantile(kind, spec))
    low, high = _bounds(kind, spec)
    if low == high and not q:
        return Parameter(key, (float(low),))
    found = Parameter(key, low=low, high=high, log="log" in kind, q=q)
    if q and found._multiples()[0] > found._multiples()[1]:
        raise ConfigurationError(f"No multiple of q ({q}) lies between {low:g} and {high:g}.")
    return found


def _distribution(spec: _Written) -> str:
    given = spec.given().keys() - {"distribution"}
    if spec.distribution:
        kind = spec.distribution
        if kind not in _KEYS:
            raise unknown_name("distribution", kind, _KEYS)
    elif given & {"value", "values"}:
        kind = "constant" if "value" in given else "categorical"
    elif given & {*_BOUNDS}:
        whole = isinstance(spec.min, int) and isinstance(spec.max, int)
        kind = "q_uniform" if "q" in given else "int_uniform" if whole else "uniform"
    else:
        raise ConfigurationError("Give it a value, values, a min and a max, or a distribution.")
    if kind == "categorical" and "probabilities" in given:
        kind = "categorical_w_probabilities"
    takes = f"The {kind} distribution takes {' and '.join(_KEYS[kind])}"
    if extra := sorted(given - {*_KEYS[kind]}):
        raise ConfigurationError(f"{takes}. Remove {' and '.join(extra)}.")
    if missing := [key for key in _KEYS[kind] if key not in {*given, *_HAVE_DEFAULTS}]:
        raise ConfigurationError(f"{takes}. Add {' and '.join(missing)}.")
    return kind


def _categorical(key: str, spec: _Written) -> Parameter:
    if not spec.values:
        raise ConfigurationError("values is empty. List at least one.")
    if len(set(map(json.dumps, spec.values))) < len(spec.values):
        raise ConfigurationError("values lists a value twice. Remove one, or give probabilities.")
    if not spec.is_set("probabilities"):
        return Parameter(key, tuple(spec.values))
    shares = np.array(spec.probabilities, dtype=float)
    if len(shares) != len(spec.values) or shares.min() < 0 or abs(shares.sum() - 1) > 1e-3:
        raise ConfigurationError("probabilities needs one for each value, and they must sum to 1.")
    values = tuple(value for value, share in zip(spec.values, shares, strict=True) if share)
    edges = shares[shares > 0].cumsum()[:-1]
    return Parameter(key, values, quantile=edges.searchsorted)


def _bounds(kind: str, spec: _Written) -> tuple[float, float]:
    low, high = spec.min, spec.max
    if low > high:
        raise ConfigurationError(f"min ({low}) is above max ({high}). Swap them.")
    if kind == "int_uniform" and not (low == int(low) and high == int(high)):
        raise ConfigurationError("int_uniform needs whole numbers. Or use uniform.")
    if kind.endswith("_values") and low <= 0:
        raise ConfigurationError(f"{kind} needs a min above 0, but it is {low}.")
    if not kind.endswith("log_uniform"):
        return low, high
    # Bounds such as 1e-5 and 1e-2 would give values that are all about 1.
    if 0 < low < high <= 1 or max(-low, high) > 100:
        raise ConfigurationError(
            f"For {kind}, min and max are natural logarithms, which {low} and {high} do not seem "
            f"to be. For values between these two, write `distribution: "
            f"{spec.distribution}_values`."
        )
    return (math.exp(-high), math.exp(-low)) if "inv" in kind else (math.exp(low), math.exp(high))


def _quantile(kind: str, spec: _Written) -> Callable[[float], float]:
    if kind == "beta":
        from scipy.special import betaincinv

        return lambda share: float(betaincinv(spec.a, spec.b, share))
    normal = NormalDist(spec.mu, spec.sigma)
    if kind == "normal":
        return normal.inv_cdf
    if normal.inv_cdf(1 - _TAIL) > 700:
        raise ConfigurationError("mu and sigma are those of the value's logarithm. Lower them.")
    return lambda share: math.exp(normal.inv_cdf(share))
