"""Turn the user's job and a trial's parameters into a file that `itw run` takes."""

import ast
import contextlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle

from itw.checkpoint.folders import replacing, write_whole
from itw.config.training import INCIDENTAL, TrainingConfiguration
from itw.errors import ConfigurationError, ItwError, LaunchError
from itw.tools.run.job_file import MODULES
from itw.tools.run.program import SCRIPT, SCRIPT_ARGUMENTS, SCRIPT_SEED, Program, ScriptFile
from itw.tools.run.writing import as_word, as_yaml
from itw.tools.sweep.parameters import Parameter
from itw.trainers.overrides import ARGUMENTS

_MAY_CHANGE = (
    *INCIDENTAL,
    *("strategy", "logger", "name", "checkpoints_location", "checkpoint_every", MODULES, SCRIPT),
)
_CHECKED_VALUES = 30
_FUNCTION_SCRIPT = '''\
"""Calls the function that itw.sweep was given, with the parameters in its argument."""

import json
import pickle
import sys
from pathlib import Path

sys.path[:], function = pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes())
pickle.loads(function)(json.loads(sys.argv[1]))
'''


class Job:
    """A config or a script, as it was when the command began."""

    def __init__(self, program: Program, parameters: list[Parameter], seed: int) -> None:
        self._program, self._parameters, self._seed = program, parameters, seed
        self._written = program.read()
        self._source = ast.Module([], [])
        self._script = None if program.is_config else program
        if SCRIPT in self._written:
            self._script = ScriptFile(program, dict(self._written)).program
        if self._script:
            with contextlib.suppress(SyntaxError, ValueError):  # Its first run will say so.
                self._source = ast.parse(Path(self._script.path).read_bytes())

    @property
    def name(self) -> str:
        return Path(self._program.path).name

    def source(self) -> str:
        """The code that a script or a function runs, without its comments."""
        return ast.dump(self._source)

    def settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The contents of a trial's job file, with absolute paths."""
        settings = (
            self._of_script(self._script, values) if self._script else self._of_config(values)
        )
        if settings.pop("resume", None) not in (None, "auto"):
            raise ConfigurationError(
                "A trial cannot resume another run. To start from its weights, set initial_weights."
            )
        return settings

    def write(
        self, file: Path, values: Mapping[str, Any], more: Mapping[str, Any], note: str
    ) -> None:
        settings = self.settings(values) | dict(more)
        for key in settings.keys() & {SCRIPT, MODULES}:
            settings[key] = os.path.relpath(settings[key], file.resolve().parent)
        write_whole(file, f"# {' '.join(note.split())}\n{as_yaml(settings)}")

    def deciding(self) -> dict[str, Any]:
        """What must stay the same for a search to go on."""
        settings = self.settings({p.name: p.examples()[0] for p in self._parameters})
        own = {key: value for key, value in settings.items() if key not in _MAY_CHANGE}
        script = {"script": Path(settings[SCRIPT]).name} if self._script else {}
        return script | {"arguments" if k == SCRIPT_ARGUMENTS else k: v for k, v in own.items()}

    def check(self) -> None:
        """Each listed value must be valid, and some combination must build."""
        examples = {parameter.name: parameter.examples() for parameter in self._parameters}
        first = {name: values[0] for name, values in examples.items()}
        points = [first] + [
            first | {name: value}
            for name, values in examples.items()
            for value in values[1:_CHECKED_VALUES]
        ]
        for point in points:
            self.settings(point)
        if self._script:
            return self._script.check()
        errors = []
        for point in points:
            try:
                return self._with(point).check()
            except ItwError as error:
                errors.append(error)
        raise errors[0]

    def _with(self, values: Mapping[str, Any]) -> Program:
        words = [as_word(parameter.key, values[parameter.name]) for parameter in self._parameters]
        return replace(self._program, overrides=[*self._program.overrides, *words])

    def _of_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        job = self._with(values).job_file(dict(self._written))
        settings = job.resolved() | {MODULES: str(job.modules)}
        if settings.get("random_seed") is None:
            settings["random_seed"] = self._seed
        return settings

    def _of_script(self, script: Program, values: Mapping[str, Any]) -> dict[str, Any]:
        """Each parameter goes where the script would look for it."""
        nodes = list(ast.walk(self._source))
        names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
        options, arguments, nested = _options(nodes), list(script.arguments), dict[str, Any]()
        for parameter in self._parameters:
            key, value = parameter.key, values[parameter.name]
            spellings = (key, f"--{key}", f"--{key}".replace("_", "-"))
            option = next((each for each in spellings if each in options), key)
            if option.startswith("--"):
                arguments += _option_words(option, value, options.get(option, ""))
            elif "ScriptParser" in names and not _is_itws(key):
                arguments.append(as_word(key, value))
            else:
                _put(nested, key, value)
        words = [*script.overrides, *(as_word(key, value) for key, value in nested.items())]
        settings = replace(script, overrides=words).resolved()
        head = {SCRIPT: os.path.abspath(script.path), SCRIPT_ARGUMENTS: arguments}
        seed = {SCRIPT_SEED: self._written.get(SCRIPT_SEED, self._seed)}
        return head | seed | settings.pop("config", {}) | settings


class FunctionJob(Job):
    """A function of the parameters. It is kept in the search's folder, behind a script."""

    def __init__(
        self, function: Callable[..., Any], folder: Path, program: dict[str, Any], seed: int
    ) -> None:
        try:
            self._pickled = cloudpickle.dumps((sys.path, cloudpickle.dumps(function)))
        except Exception as error:
            raise LaunchError(
                f"The function cannot be sent to the workers: {error}. Create open files, locks, "
                "loggers and trainers inside it, rather than using ones from outside."
            ) from error
        self._file, self._function = folder / "function.py", function
        # Until `keep`, any existing file serves to check the settings with.
        super().__init__(Program(__file__, **program), [], seed)

    @property
    def name(self) -> str:
        return str(getattr(self._function, "__name__", "function"))

    def source(self) -> str:
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(self._function)
        return ""

    def deciding(self) -> dict[str, Any]:
        return super().deciding() | {"function": self.name}

    def keep(self) -> None:
        with replacing(self._file.with_suffix(".pickle")) as scratch:
            scratch.write_bytes(self._pickled)
        write_whole(self._file, _FUNCTION_SCRIPT)

    def settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for key, value in values.items():
            _put(nested, key, value)
        own = {SCRIPT: str(self._file), SCRIPT_ARGUMENTS: [json.dumps(nested)]}
        return super().settings({}) | own


def _is_itws(key: str) -> bool:
    known = {*ARGUMENTS, *TrainingConfiguration.model_fields, *TrainingConfiguration.aliases}
    return key.lower() in known


def _options(nodes: list[ast.AST]) -> dict[str, str]:
    """The long options that the script declares with argparse or click, and their actions."""
    found: dict[str, str] = {}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "attr", None) in ("add_argument", "option"):
            action = [
                ast.unparse(k) for k in call.keywords if k.arg in ("action", "nargs", "is_flag")
            ]
            names = (str(word.value) for word in call.args if isinstance(word, ast.Constant))
            found |= {name: " ".join(action) for name in names if name.startswith("--")}
    return found


def _option_words(option: str, value: Any, action: str) -> list[str]:
    if isinstance(value, bool) and "BooleanOptionalAction" in action:
        return [option if value else f"--no-{option[2:]}"]
    if isinstance(value, bool) and ("'store_" in action or "is_flag=True" in action):
        return [option] * value
    if isinstance(value, list) and "nargs" in action:
        return [option, *map(str, value)]
    return [f"{option}={value}"]


def _put(nested: dict[str, Any], key: str, value: Any) -> None:
    *above, last = key.split(".")
    for name in above:
        if not isinstance(inner := nested.get(name, {}), dict):
            raise ConfigurationError(f"The parameter {key} lies inside {name}, which has no keys.")
        nested[name] = dict(inner)
        nested = nested[name]
    nested[last] = value
