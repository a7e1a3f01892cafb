"""A config file that describes a whole job: read it, check it, and run it on this worker."""

import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from itw.config.files import naming_file
from itw.config.settings import near_miss, undeclared
from itw.config.training import TrainingConfiguration, has_target
from itw.data.seeds import seeded
from itw.errors import ConfigurationError
from itw.loggers import get_logger
from itw.strategies.registry import as_mapping, get_strategy
from itw.tools.run import instantiate
from itw.tools.run.instantiate import TARGET
from itw.trainers.arguments import named_metrics
from itw.trainers.overrides import ARGUMENTS, Overrides
from itw.trainers.scripts import checked_arguments, normalised, overridden, split_settings

MODELS = ("model", "generator", "discriminator")
DATASETS = ("train_dataset", "validation_dataset", "test_dataset")
OBJECTS = ("trainer", *MODELS, *DATASETS, "metrics", "callbacks")
MODULES = "_modules_"
"""The folder of the job's own modules, for a file that is not beside them."""
_STOCK = ("itw.TorchTrainer", "itw.GANTrainer")


class JobFile:
    """Reading one imports nothing that it names, and checks all that can be checked without."""

    def __init__(
        self, path: Path, written: dict[str, Any], overrides: list[str], strategy: str | None
    ) -> None:
        self.path = path
        self.modules = (path.resolve().parent / str(written.get(MODULES) or "")).resolve()
        self._has_moved = written.pop(MODULES, None) is not None
        with naming_file(self.path):
            settings = _normalised(written)
            if strategy and not _same_engine(settings.get("strategy"), strategy):
                settings["strategy"] = strategy
            if any(word.lower().startswith("strategy.") for word in overrides):
                settings["strategy"] = as_mapping(settings.get("strategy", "ddp"))
            self.settings = _normalised(overridden(settings, overrides, OBJECTS))
            self._check_shape()

    def resolved(self) -> dict[str, Any]:
        """The job with overrides applied and values in their true types, as a file can hold it."""
        arguments, config = split_settings(self._without_objects())
        typed = checked_arguments(self.settings).as_json()
        typed |= config.as_json()
        if "strategy" in arguments and not has_target(strategy := arguments["strategy"]):
            options = as_mapping(strategy)
            typed["strategy"] = options if len(options) > 1 else options["name"]
        job = {key: typed.get(key, value) for key, value in self.settings.items()}
        return job | ({MODULES: str(self.modules)} if self._has_moved else {})

    def check(self) -> None:
        """Follow every import path, and build what is cheap and changes nothing."""
        self._find_modules()
        with naming_file(self.path):
            for key, value in self.settings.items():
                instantiate.check(self._trainer_recipe() if key == "trainer" else value, key)
            for key, value in self.settings.items():
                paths = [recipe[TARGET] for _, recipe in instantiate.recipes(value, key)]
                if paths and all(path.startswith("torch.nn.") for path in paths):
                    with torch.device("meta"):
                        instantiate.build(value, key)
            get_strategy(Overrides().strategy(self._built("strategy", "ddp")))
            get_logger(self._built("logger"))
            named_metrics(self._built("metrics"))

    def execute(self) -> None:
        """Build the trainer and the datasets, and train."""
        self._find_modules()
        with naming_file(self.path):
            built = {key: self._built(key) for key in self._without_objects()}
            arguments, config = split_settings(built)
            arguments |= {k: self._built(k) for k in ("metrics", "callbacks") if self._has(k)}
            # As functions, so that the trainer builds them from the run's seed.
            arguments |= {k: functools.partial(self._model, k) for k in MODELS if self._has(k)}
            kind = instantiate.prepare(self._trainer_recipe(), "trainer")
            trainer = kind(**{"epochs": None, **arguments}, config=config)
        # Seeded, so that a random split or random data is the same on every worker.
        same_draws = seeded(trainer.random_seed, "datasets")
        with trainer.strategy.main_worker_first(), same_draws, naming_file(self.path):
            datasets = [self._built(key) for key in DATASETS]
        trainer.execute(*datasets)

    def _check_shape(self) -> None:
        settings, has = self.settings, self._has
        checked_arguments(self.settings)
        if not has_target(strategy := settings.get("strategy", "ddp")):
            as_mapping(strategy)
        for key in filter(has, (*MODELS, *DATASETS)):
            value = settings[key]
            is_named_sets = key in DATASETS[1:] and isinstance(value, Mapping) and len(value) > 0
            list(instantiate.recipes(value, key))
            if not (has_target(value) or is_named_sets and all(map(has_target, value.values()))):
                raise ConfigurationError(
                    f"{key} must name what builds it, as in {{{TARGET}: module.function}}, "
                    f"but it is {value!r:.80}."
                )
        callbacks = settings.get("callbacks") or []
        if not (isinstance(callbacks, list) and all(map(has_target, callbacks))):
            raise ConfigurationError(f"callbacks must be a list of mappings with a {TARGET}.")
        if not any(map(has, ("epochs", "max_steps", "time_limit_minutes"))) and has(DATASETS[0]):
            raise ConfigurationError("Nothing ends this run. Set epochs or max_steps.")
        if has("trainer") and self._trainer_recipe()[TARGET] not in _STOCK:
            return  # It may build its own models and data.
        needed = MODELS[1:] if self._trainer_recipe()[TARGET] == _STOCK[1] else MODELS[:1]
        if tuple(filter(has, MODELS)) != needed or not any(map(has, DATASETS)):
            raise ConfigurationError(
                "A job needs a train_dataset, and either a model or a generator and a "
                "discriminator. If this file holds a script's settings, run that script."
            )

    def _trainer_recipe(self) -> Mapping[str, Any]:
        given: Any = self.settings.get("trainer") or _STOCK[self._has("generator")]
        return given if has_target(given) else {TARGET: given}

    def _model(self, key: str) -> Any:
        with naming_file(self.path):
            model = self._built(key)
        return model() if self.settings[key].get(instantiate.PARTIAL) else model

    def _built(self, key: str, default: Any = None) -> Any:
        return instantiate.build(self.settings.get(key, default), key)

    def _has(self, key: str) -> bool:
        return self.settings.get(key) is not None

    def _without_objects(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in OBJECTS}

    def _find_modules(self) -> None:
        sys.path[:0] = [str(self.modules), str(Path.cwd())]


def _normalised(settings: Mapping[str, Any]) -> dict[str, Any]:
    objects = {key.lower(): value for key, value in settings.items() if key.lower() in OBJECTS}
    rest = normalised({k: v for k, v in settings.items() if k.lower() not in OBJECTS})
    declared = split_settings(rest)[1].own_keys
    for key in rest.keys() - {*ARGUMENTS, *TrainingConfiguration.model_fields, *declared}:
        meant = near_miss(key, OBJECTS)
        if meant or key == "config" or has_target(rest[key]):
            hint = f"Did you mean {meant!r}?" if meant else f"A job has: {', '.join(OBJECTS)}."
            hint = "Write its settings at the top level." if key == "config" else hint
            raise undeclared(key, hint)
    return rest | objects


def _same_engine(written: Any, wanted: str) -> bool:
    """A bare name keeps the file's options for that engine, as it does a script's."""
    return (
        bool(written) and not has_target(written) and as_mapping(written)["name"] == wanted.lower()
    )
