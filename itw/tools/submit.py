"""Write a Slurm job script around a command, and hand it to sbatch."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from itw.errors import ConfigurationError, LaunchError
from itw.tools.run.program import CONFIG_SUFFIXES

# Queued jobs and copies of slurm/common.sh name this file by its path, so it cannot move.
_BODY = Path(__file__).resolve().parents[1] / "cli" / "job.sh"
_CHECKOUT_SITE = Path("slurm/site.sh")
_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|infinite|unlimited", re.IGNORECASE)


def command_for(target: Path, arguments: Sequence[str] = ()) -> list[str]:
    """What each worker runs for a config file or a Python script."""
    if not target.is_file():
        raise ConfigurationError(f"{target} is not a file. Name a Python script or a config file.")
    verb = ["-m", "itw", "run"] if target.suffix.lower() in CONFIG_SUFFIXES else []
    return ["python", *verb, str(target.absolute()), *arguments]


def render(
    command: Sequence[str],
    *,
    name: str = "itw",
    nodes: int = 1,
    gpus_per_node: int = 0,
    strategy: str | None = None,
    time: str | None = None,
    options: Sequence[str] = (),
    site: Path | None = None,
    min_nodes: int | None = None,
    max_restarts: int | None = None,
) -> str:
    """The script of a job that runs `command` once per worker, in the current folder.

    A first word of "python" is the site's interpreter, or else this one. `options` are further
    sbatch options, such as "--mem=32G"; they win over the script's own. `min_nodes` and
    `max_restarts` win over the site file's ITW_MIN_NODES and ITW_MAX_RESTARTS.
    """
    if nodes < 1 or gpus_per_node < 0:
        raise ConfigurationError("--nodes must be 1 or more, and --gpus-per-node 0 or more.")
    if min_nodes is not None and not 1 <= min_nodes <= nodes:
        raise ConfigurationError(f"--min-nodes must be from 1 to --nodes ({nodes}).")
    if max_restarts is not None and max_restarts < 0:
        raise ConfigurationError("--max-restarts must be 0 or more.")
    if time is not None and not _TIME.fullmatch(time):
        raise ConfigurationError(
            f"--time is {time!r}. Write minutes (90), H:M:S (1:30:00) or D-H:M:S (2-00:00:00)."
        )
    directives = [f"--job-name={name}", f"--nodes={nodes}"]
    # A cluster without GPUs refuses any mention of them.
    directives += [f"--gpus-per-node={gpus_per_node}"] if gpus_per_node else []
    directives += [f"--time={time}"] if time else []
    directives += ["--requeue", "--no-kill", "--open-mode=append", "--signal=B:USR1@60", *options]
    return _script(
        [*map(_directive, directives), ""],
        _find_site(site),
        {"ITW_MIN_NODES": min_nodes, "ITW_MAX_RESTARTS": max_restarts},
        ["itw_job", _checked_strategy(strategy), *command],
    )


def render_step(
    command: Sequence[str],
    *,
    nodes: int,
    workers_per_node: int,
    gpus_per_node: int,
    steps_per_node: int,
    site: Path | None = None,
) -> str:
    """The script that runs `command` as one of several steps in the current allocation."""
    layout = map(str, (nodes, workers_per_node, gpus_per_node, steps_per_node))
    return _script([], _find_site(site), {}, ["itw_step", *layout, *command])


def _script(
    head: Sequence[str], site: Path | None, variables: Mapping[str, int | None], call: Sequence[str]
) -> str:
    lines = [
        "#!/usr/bin/env bash",
        *head,
        f"cd {_quote(os.getcwd())} || exit",
        *([f"ITW_SITE={_quote(str(site))}"] if site else []),
        *(f"{name}={value}" for name, value in variables.items() if value is not None),
        f"ITW_DEFAULT_PYTHON={_quote(sys.executable)}",
        f"source {_quote(str(_BODY))} || exit",
        " ".join(map(_quote, call)),
    ]
    return "\n".join(lines) + "\n"


def submit_script(script: str, env: Mapping[str, str] | None = None) -> int:
    """Queue the script, and return the job's id."""
    if not shutil.which("sbatch"):
        raise LaunchError(
            "sbatch is not on PATH. Run this on the cluster's login node, "
            "or add --dry-run to see the job script."
        )
    result = subprocess.run(
        ["sbatch", "--parsable"], input=script, capture_output=True, text=True, env=env
    )
    job = re.search(r"^(\d+)(;\S+)?$", result.stdout, re.MULTILINE)
    if result.returncode or not job:
        raise LaunchError(f"Slurm did not take the job:\n{(result.stdout + result.stderr).strip()}")
    sys.stderr.write(result.stderr)
    return int(job[1])


def keep_script(script: str, job: int) -> Path:
    """Write a submitted script beside its job's log, and return the file."""
    (file := Path(f"slurm-{job}.sh")).write_text(script)
    return file


def _find_site(site: Path | None) -> Path | None:
    file = site or os.environ.get("ITW_SITE", _CHECKOUT_SITE if _CHECKOUT_SITE.is_file() else "")
    if file and not Path(file).is_file():
        raise ConfigurationError(f"The site file {file} does not exist. Check --site or ITW_SITE.")
    return Path(file).absolute() if file else None


def _checked_strategy(strategy: str | None) -> str:
    """A wrong name should fail now, not after hours in the queue."""
    if strategy is None:
        return ""
    from itw.strategies.registry import as_mapping, is_preset

    name = as_mapping(strategy)["name"]
    return str(Path(strategy).absolute()) if is_preset(strategy) else name


def _directive(option: str) -> str:
    """sbatch reads these lines itself: it knows quotes, backslashes and #, but no line breaks."""
    flag, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", flag):
        raise ConfigurationError(
            f"{option!r} is not a long sbatch option. Write it like --mem=32G or --exclusive."
        )
    if not value.isprintable():
        raise ConfigurationError(
            f"The value of {flag}, {value!r}, holds a line break or another control character, "
            "which sbatch cannot read. Remove it."
        )
    if value != shlex.quote(value):
        value = '"' + re.sub(r"""(["'\\])""", r"\\\1", value) + '"'
    return f"#SBATCH {flag}{equals}{value if equals else ''}"


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A word stays on one line, because sbatch obeys #PBS lines even inside a quoted string.
    escaped = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", r"\x27") + "'"
