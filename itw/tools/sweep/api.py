"""`itw.sweep`, which is also all that the command does."""

import contextlib
import hashlib
import importlib.util
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from itw.cluster import outputs
from itw.config.settings import Count, Settings, Size
from itw.errors import ConfigurationError, MissingDependencyError
from itw.messages import notice, warn
from itw.tools.run.program import Program
from itw.tools.run.writing import as_word
from itw.tools.sweep.folds import TARGET, Folds
from itw.tools.sweep.jobs import FunctionJob, Job
from itw.tools.sweep.local import LocalRunner
from itw.tools.sweep.progress import Progress
from itw.tools.sweep.records import UNFINISHED, Record, best_of
from itw.tools.sweep.results import BEST, PAGE, TABLE, SweepResult, table_of, write_table
from itw.tools.sweep.slurm import StepRunner, requeue, runner_for
from itw.tools.sweep.sweep_file import Sweep, plain, read_sweep
from itw.tools.trials import require_own_launch

_PAGE_SECONDS = 60


class _Numbers(Settings):
    workers: Size | None
    parallel: Size
    folds: Size | None
    run_cap: Size | None
    seed: Count


def sweep(
    job: str | os.PathLike[str] | Callable[[dict[str, Any]], Any],
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    output: str | os.PathLike[str] = "sweep",
    workers: int | None = None,
    parallel: int = 1,
    strategy: str | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    arguments: Sequence[str] = (),
    run_cap: int | None = None,
    seed: int = 0,
    folds: int | None = None,
    stratify: bool | str = False,
    group_by: str | None = None,
    retry_failed: bool = False,
    slurm: bool | Mapping[str, Any] = False,
) -> SweepResult:
    """Search a job's hyperparameters, or cross-validate it, as `itw sweep` does.

    Called again with the same `output`, it continues the search. After Ctrl-C the trials that are
    under way save, and it returns what there is so far.

    Args:
        job: A config file, a script, or a function. A function gets a dict of the parameters, and
            must build a trainer and call its `execute`. It is sent with cloudpickle.
        config: A sweep file in W&B's form, or its contents. With None there is nothing to search.
        output: The search's folder.
        workers: The workers of one trial. By default the GPUs are shared out, or else it is 1.
        parallel: How many trials, or folds of trials, run at once.
        strategy: A name or a preset file, in place of the job's own.
        overrides: Settings to change in every trial, as a mapping or as `key=value` words.
        arguments: A script's own arguments.
        run_cap: How many trials to run in all, in place of the sweep's own `run_cap`.
        seed: Decides the trials and the folds, and seeds a job that has no `random_seed`.
        folds: Score each trial by cross-validation of its training set, with so many folds.
        stratify: Keep the classes' shares equal in the folds. True goes by the samples' targets,
            and text names a field as for `group_by`.
        group_by: Keep samples in one fold if they share this field: an attribute of the dataset
            with a value for each sample, or a key or a position in a sample.
        retry_failed: Run the trials that have failed again, under new numbers.
        slurm: True runs the trials under Slurm. So does a mapping of the options of `itw submit`,
            such as `{"nodes": 2, "gpus_per_node": 4, "time": "2:00:00"}`.

    Returns:
        The table of trials, and the best of them.

    Raises:
        ConfigurationError: The sweep or the job is wrong, or `output` holds another search.
        LaunchError: It was called under a launcher, or Slurm refused a trial.
        MissingDependencyError: The `sweep` extra is not installed.
    """
    require_own_launch("sweep")
    given = _Numbers(workers=workers, parallel=parallel, folds=folds, run_cap=run_cap, seed=seed)
    _require_extra("optuna", *["sklearn"] * bool(folds))
    if config is None and not folds:
        raise ConfigurationError("There is nothing to do. Give a sweep file, or --folds.")
    wanted, split = read_sweep(config or {}), _folds(given, stratify, group_by)
    wanted.run_cap = given.run_cap or wanted.run_cap
    folder = Path(output).expanduser().resolve()
    if isinstance(overrides, Mapping):
        overrides = [as_word(key, value) for key, value in plain(overrides).items()]
    told: dict[str, Any] = {"overrides": list(overrides), "strategy": strategy}
    if callable(job):
        task: Job = FunctionJob(job, folder, told, given.seed)
    else:
        program = Program(os.fspath(job), arguments=list(map(str, arguments)), **told)
        task = Job(program, wanted.parameters, given.seed)
    task.check()
    sizes = given.workers, given.parallel
    options = {} if isinstance(slurm, bool) else slurm
    runner = LocalRunner(*sizes) if slurm is False else runner_for(options, *sizes)

    from itw.tools.sweep.folder import claimed
    from itw.tools.sweep.search import Search

    definition = {f"the job's {key}": value for key, value in task.deciding().items()}
    definition |= wanted.deciding | {"the seed": given.seed, "the folds": split and asdict(split)}
    with claimed(folder, wanted.metric.goal, definition) as journal, contextlib.closing(runner):
        code = hashlib.sha256(task.source().encode(errors="replace")).hexdigest()
        if journal.remember("code", code) != code and any(r.scores for r in journal.records()):
            warn(
                f"{task.name} has been edited since this search began, and the earlier trials are "
                "kept. If the edit changes their scores, choose another --output."
            )
        if isinstance(task, FunctionJob):
            task.keep()
        search = Search(folder, task, wanted, split, given.seed, given.parallel, runner, journal)
        if retry_failed:
            search.retry_failed()
        _announce(wanted, search.records, runner.workers, folder)
        files = _Files(folder, task, wanted, split, search.records)
        with (
            outputs.errors_ignored(),
            contextlib.closing(Progress(wanted, search.records)) as shown,
        ):

            def on_end(record: Record) -> None:
                files.write()
                shown.ended(record)

            try:
                search.run(on_end, lambda: shown.draw(search.live))
            finally:
                files.write(final=True)
    if search.stopped in ("time_limit", "SIGUSR1") and isinstance(runner, StepRunner):
        requeue()
    return files.result(search.stopped or None)


class _Files:
    def __init__(
        self, folder: Path, job: Job, sweep: Sweep, folds: Folds | None, records: list[Record]
    ) -> None:
        self._folder, self._job, self._sweep, self._records = folder, job, sweep, records
        self._folds = folds.count if folds else 0
        self._page_due = time.monotonic() + _PAGE_SECONDS

    def table(self) -> Any:
        return table_of(self._records, self._sweep, self._folds)

    def result(self, stopped: str | None) -> SweepResult:
        table, folder = self.table(), self._folder
        if best := best_of(self._records, self._sweep.metric.sign):
            found = best.number, best.values, best.score, best.spread
            return SweepResult(table, *found, folder, stopped)
        return SweepResult(table, None, None, None, None, folder, stopped)

    def write(self, *, final: bool = False) -> None:
        from itw.tools.sweep.page import write_page

        write_table(self.table(), self._folder / TABLE)
        metric = self._sweep.metric
        if best := best_of(self._records, metric.sign):
            over = f" over {self._folds} folds" * bool(self._folds)
            note = (
                f"The best trial is {best.number}, with {metric.name} {best.shown_score()}{over}."
            )
            self._job.write(self._folder / BEST, best.values, best.settled, note)
        if final or time.monotonic() > self._page_due:
            write_page(self._folder / PAGE, self._job.name, self._sweep, self._records)
            self._page_due = time.monotonic() + _PAGE_SECONDS


def _folds(given: _Numbers, stratify: bool | str, group_by: str | None) -> Folds | None:
    if given.folds == 1 or (not given.folds and (stratify or group_by)):
        raise ConfigurationError("Cross-validation needs --folds of 2 or more.")
    by = TARGET if stratify is True else stratify or None
    return Folds(given.folds, given.seed, by, group_by) if given.folds else None


def _require_extra(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingDependencyError(
                f"A search needs {module}. Install it with `pip install 'itw[sweep]'`."
            )


def _announce(wanted: Sweep, records: list[Record], workers: int, folder: Path) -> None:
    length = f"{wanted.length:,} trial(s)" if wanted.length else "trials until Ctrl-C"
    aim = f"{wanted.metric.goal} {wanted.metric.name}"
    notice(f"Running {length} on {workers} worker(s) each, to {aim}. Their logs are in {folder}.")
    if ended := sum(record.state != UNFINISHED for record in records):
        notice(f"Continuing the search: {ended} trial(s) have ended, and are not run again.")
