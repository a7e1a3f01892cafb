"""The user's job, a config file or a script, with what the command line says about it."""

from __future__ import annotations

import json
import os
import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itw.errors import ConfigurationError

if TYPE_CHECKING:
    from itw.tools.run.job_file import JobFile

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".jsonc")
# A config may stand for a script, its arguments, and the seed that the script starts from.
SCRIPT, SCRIPT_ARGUMENTS, SCRIPT_SEED = "_script_", "_args_", "_seed_"


@dataclass
class Program:
    """Its methods import torch when called, because `itw --help` loads this module."""

    path: str
    overrides: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    strategy: str | None = None

    def __post_init__(self) -> None:
        if not Path(self.path).is_file():
            raise ConfigurationError(f"{self.path} is not a file. Name a config file or a script.")
        if self.is_config and self.arguments:
            raise ConfigurationError(
                f"What follows -- is for a script, but {self.path} is a config. "
                "Write key=value instead."
            )

    @property
    def is_config(self) -> bool:
        """Whether it is a config file rather than a script."""
        return self.path.lower().endswith(CONFIG_SUFFIXES)

    def resolved(self) -> dict[str, Any]:
        """A config's whole job, or the settings that are laid over a script's."""
        return self._job().resolved() if self.is_config else self._script_overrides()

    def check(self) -> None:
        """Find what can be found wrong before any worker starts."""
        if self.is_config:
            self._job().check()
        elif "strategy" in (overrides := self._script_overrides()):
            from itw.strategies.registry import get_strategy

            get_strategy(overrides["strategy"])

    def execute(self, forced: Mapping[str, Any] | None = None) -> None:
        """Run as one worker. `forced` holds trainer overrides that win over all others."""
        if self.is_config:
            job = self._job()
            if isinstance(job, ScriptFile):
                job.execute(forced)
            else:
                os.environ["ITW_OVERRIDES"] = merged_overrides(forced or {})
                job.execute()
            return
        os.environ["ITW_OVERRIDES"] = merged_overrides(self._script_overrides(), forced or {})
        sys.argv = [self.path, *self.arguments]
        sys.path.insert(0, str(Path(self.path).resolve().parent))
        runpy.run_path(self.path, run_name="__main__")

    def run_words(self) -> list[str]:
        """What `python` is given so that a worker runs this."""
        strategy = [f"--strategy={self.strategy}"] if self.strategy else []
        path = f"./{self.path}" if self.path.startswith("-") else self.path
        return ["run", path, *strategy, *self.overrides, "--", *self.arguments]

    def read(self) -> dict[str, Any]:
        """What a config file holds. A script gives nothing."""
        from itw.config.files import read_mapping

        return read_mapping(self.path) if self.is_config else {}

    def job_file(self, written: dict[str, Any]) -> JobFile:
        from itw.tools.run.job_file import JobFile

        return JobFile(Path(self.path), written, self.overrides, self.strategy)

    def _job(self) -> JobFile | ScriptFile:
        written = self.read()  # First, so that a wrong file does not wait for torch.
        return ScriptFile(self, written) if SCRIPT in written else self.job_file(written)

    def _script_overrides(self) -> dict[str, Any]:
        from itw.config.files import apply_overrides
        from itw.strategies.registry import as_mapping
        from itw.trainers.overrides import ARGUMENTS
        from itw.trainers.scripts import checked_arguments, normalised

        for word in self.overrides:
            key, equals, _ = word.partition("=")
            if "." in key or not equals:
                raise ConfigurationError(
                    f"{word!r} cannot go over a script's settings. Give a whole setting, like "
                    "`lr_scheduler={name: cosine}`, or put -- before the script's own arguments."
                )
        settings = normalised(apply_overrides({}, self.overrides))
        checked_arguments(settings)
        overrides = {key: value for key, value in settings.items() if key in ARGUMENTS}
        overrides = ({"strategy": self.strategy} if self.strategy else {}) | overrides
        if "strategy" in overrides:
            as_mapping(overrides["strategy"])
        config = {key: value for key, value in settings.items() if key not in ARGUMENTS}
        return overrides | ({"config": config} if config else {})


class ScriptFile:
    """A config that names a script. Its other keys are laid over the script's settings."""

    def __init__(self, given: Program, written: dict[str, Any]) -> None:
        from itw.tools.run.writing import as_word

        script, arguments = written.pop(SCRIPT), written.pop(SCRIPT_ARGUMENTS, None) or []
        self._seed = written.pop(SCRIPT_SEED, None)
        names_script = isinstance(script, str) and not script.lower().endswith(CONFIG_SUFFIXES)
        if not (names_script and isinstance(arguments, list)):
            raise ConfigurationError(
                f"{given.path}: {SCRIPT} must be the path of a Python script, and "
                f"{SCRIPT_ARGUMENTS} a list of its arguments."
            )
        if given.strategy:
            written.pop("strategy", None)
        words = [as_word(key, value) for key, value in written.items()]
        path = os.path.normpath(Path(given.path).resolve().parent / script)
        self.program = Program(
            path, [*words, *given.overrides], list(map(str, arguments)), given.strategy
        )

    def resolved(self) -> dict[str, Any]:
        program, settings = self.program, self.program.resolved()
        head = {SCRIPT: program.path, SCRIPT_ARGUMENTS: program.arguments, SCRIPT_SEED: self._seed}
        return head | settings.pop("config", {}) | settings

    def check(self) -> None:
        self.program.check()

    def execute(self, forced: Mapping[str, Any] | None) -> None:
        from itw.data.seeds import seed_all

        if self._seed is not None:
            seed_all(self._seed, "script")
        self.program.execute(forced)


def merged_overrides(*layers: Mapping[str, Any]) -> str:
    """The value of ITW_OVERRIDES, with `layers` over what it holds now."""
    from itw.trainers.overrides import VARIABLE, Overrides

    Overrides()  # It explains what is wrong with the variable, if anything is.
    merged = dict(json.loads(os.environ.get(VARIABLE) or "{}"))
    for layer in layers:
        merged |= {**layer, "config": {**merged.get("config", {}), **layer.get("config", {})}}
    return json.dumps(merged)
