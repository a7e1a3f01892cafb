"""The search itself: start trials while there is room, and record how each one ends."""

import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from itw.cluster.signals import handled
from itw.errors import ConfigurationError
from itw.messages import notice, warn
from itw.tools.sweep.folds import Folds
from itw.tools.sweep.jobs import Job
from itw.tools.sweep.journal import Journal
from itw.tools.sweep.records import COMPLETE, FAILED, PRUNED, UNFINISHED, Record, best_of
from itw.tools.sweep.runs import Ending, Run
from itw.tools.sweep.sampling import next_point
from itw.tools.sweep.sweep_file import Sweep

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_ECHO_SECONDS = 0.1
_MOST_FAILURES = 10
"""In a row, for a search that nothing else would end."""
_NO_TRAINING = (
    "The job ended without training. It must call execute() on an itw.TorchTrainer or "
    "itw.GANTrainer, with a training set."
)


class Runner(Protocol):
    """Where runs go: to this machine, or to Slurm."""

    workers: int

    def start(self, run: Run) -> None: ...

    def adopt(self, run: Run) -> bool:
        """Take the run over, if an earlier command has started it and it is still under way."""

    def poll(self, run: Run) -> Ending | None: ...

    def stop(self, number: int) -> bool:
        """The search got this signal. Returns whether its runs will now save and end."""

    def close(self) -> None: ...


@dataclass(eq=False)
class _Open:
    """A trial that has not been recorded yet. Its runs are numbered by fold."""

    record: Record
    runs: list[Run]
    is_inherited: bool
    started: set[int] = field(default_factory=set)
    live: set[int] = field(default_factory=set)
    results: dict[int, dict[str, Any]] = field(default_factory=dict)
    cause: str = ""

    @property
    def is_pruned(self) -> bool:
        return bool(self.results.get(0, {}).get("pruned"))

    @property
    def is_decided(self) -> bool:
        return bool(self.cause) or self.is_pruned or len(self.results) == len(self.runs)


@dataclass
class Search:
    folder: Path
    job: Job
    sweep: Sweep
    folds: Folds | None
    seed: int
    parallel: int
    runner: Runner
    journal: Journal

    def __post_init__(self) -> None:
        self.records = self.journal.records()
        self.stopped = ""
        """Why the search ended early, if it did."""
        self._signals: list[tuple[int, float]] = []
        self._failures_in_a_row = 0
        self._said: set[str] = set()
        self._open = [self._opened(r, True) for r in self.records if r.state == UNFINISHED]

    @property
    def live(self) -> dict[int, Run]:
        """A run of each trial that is under way."""
        return {t.record.number: t.runs[max(t.live)] for t in self._open if t.live}

    def retry_failed(self) -> None:
        trials, retried = self.journal.trials(), {record.repeats for record in self.records}
        for record in [r for r in self.records if r.state == FAILED and r.number not in retried]:
            self._add(trials[record.number], record.values, record.number)

    def run(self, on_end: Callable[[Record], None], meanwhile: Callable[[], None]) -> None:
        handlers: dict[signal.Signals, Any] = dict.fromkeys(_SIGNALS, self._on_signal)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Under nohup.
            del handlers[signal.SIGHUP]
        with handled(handlers):
            try:
                self._until_done(on_end, meanwhile)
            except ConfigurationError:
                self._wind_down(signal.SIGINT)
                raise
            if self._signals:
                notice("Stopping. Trials that are under way save first. Ctrl-C again ends them.")
                self._wind_down(self._signals[0][0])

    def _until_done(self, on_end: Callable[[Record], None], meanwhile: Callable[[], None]) -> None:
        while True:
            self._collect()
            if self._signals:  # Those that failed just now may have got the signal too.
                return
            for trial in [each for each in self._open if each.is_decided and not each.live]:
                on_end(self._close(trial))
            while not self.stopped and sum(len(each.live) for each in self._open) < self.parallel:
                if not self._start_one():
                    break
            if not self.live and (self.stopped or not self._open):
                return
            meanwhile()
            time.sleep(0.05)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signals.append((number, time.monotonic()))
        self.stopped = signal.Signals(self._signals[0][0]).name

    def _wind_down(self, number: int) -> None:
        live = [trial.runs[fold] for trial in self._open for fold in trial.live]
        since, waits = time.monotonic() + _ECHO_SECONDS, self.runner.stop(number)
        while waits and (live := [run for run in live if self.runner.poll(run) is None]):
            if any(kind == signal.SIGINT and when > since for kind, when in self._signals):
                return
            time.sleep(0.2)

    # Starting

    def _start_one(self) -> bool:
        for trial, fold in self._waiting():
            run = trial.runs[fold]
            if not (trial.is_inherited and self.runner.adopt(run)):
                if run.is_live():
                    self._say(f"Waiting for the earlier workers of {run.folder} to end.", notice)
                    return False
                self._prepare(trial.record, run, fold)
                self.runner.start(run)
            trial.started.add(fold)
            trial.live.add(fold)
            return True
        if any(trial.is_decided and not trial.live for trial in self._open):
            return False  # The next draw should know of it.
        return self._draw()

    def _waiting(self) -> Iterator[tuple[_Open, int]]:
        for trial in self._open:
            for fold, run in enumerate(trial.runs):
                # The first fold decides whether the others are worth their time.
                if trial.is_decided or (fold and self.sweep.rungs and 0 not in trial.results):
                    break
                if fold in trial.started:
                    continue
                if result := run.read("result"):
                    trial.started.add(fold)
                    trial.results[fold] = result
                else:
                    yield trial, fold

    def _draw(self) -> bool:
        sweep, metric = self.sweep, self.sweep.metric
        if sweep.length and sum(r.repeats is None for r in self.records) >= sweep.length:
            return False
        if not sweep.length and self._failures_in_a_row >= _MOST_FAILURES:
            self._say(f"{_MOST_FAILURES} trials in a row have failed, so the search ends.", notice)
            return False
        best = None if metric.target is None else best_of(self.records, metric.sign)
        if best and metric.sign * (best.score or 0) <= metric.sign * metric.target:
            self._say(f"Trial {best.number} has reached the metric's target.", notice)
            return False
        self._add(*next_point(sweep, self.seed, self.journal.trials(), self.records), None)
        return True

    def _add(self, point: Any, values: dict[str, Any], repeats: int | None) -> None:
        self.records.append(self.journal.add(point, values, repeats))
        self._open.append(self._opened(self.records[-1], False))

    def _opened(self, record: Record, is_inherited: bool) -> _Open:
        folds = range(self.folds.count) if self.folds else [None]
        return _Open(record, [Run.of(self.folder, record.number, f) for f in folds], is_inherited)

    def _prepare(self, record: Record, run: Run, fold: int) -> None:
        metric, name = (
            self.sweep.metric,
            f"trial-{record.number}" + f"-fold-{fold}" * bool(self.folds),
        )
        run.folder.mkdir(parents=True, exist_ok=True)
        run.forget("error-*")
        run.forget("interrupted")
        plan = {"search": str(self.folder), "trial": record.number, "fold": fold, "name": name}
        plan |= {"metric": metric.name, "goal": metric.goal, "sign": metric.sign, "seed": self.seed}
        plan |= {"rungs": self.sweep.rungs, "eta": self.sweep.eta, "names": list(record.values)}
        run.write("plan", plan | {"folds": self.folds and asdict(self.folds)})
        self.job.write(run.job_file, record.values, {}, f"Trial {record.number}.")

    # Ending

    def _collect(self) -> None:
        for trial in self._open:
            for fold in sorted(trial.live):
                if ending := self.runner.poll(trial.runs[fold]):
                    trial.live.remove(fold)
                    self._judge(trial, fold, ending)

    def _judge(self, trial: _Open, fold: int, ending: Ending) -> None:
        run = trial.runs[fold]
        error, interrupted = run.first_error, run.read("interrupted")
        if not (error or ending.description):
            error = {"cause": _NO_TRAINING, "is_fatal": True}
        if result := run.read("result"):
            trial.results[fold] = result
        elif interrupted or ending.was_stopped:
            reason = interrupted.get("reason") or ending.description
            notice(f"Trial {trial.record.number} was stopped ({reason}), so no other is started.")
            self.stopped = self.stopped or reason
        elif error.get("is_fatal") and not any(record.scores for record in self.records):
            raise ConfigurationError(error["cause"])
        elif not trial.cause:
            # When a worker is killed, what the others raise is only the echo of that.
            is_echo = "signal" in ending.description
            cause = error["cause"] if error and not is_echo else f"{ending.description}."
            cause += f" {run.last_words}" if not (error or is_echo) else ""
            trial.cause = f"Fold {fold}: " * bool(self.folds) + cause.strip()

    def _close(self, trial: _Open) -> Record:
        record, results = trial.record, [result for _, result in sorted(trial.results.items())]
        record.state = FAILED if trial.cause else PRUNED if trial.is_pruned else COMPLETE
        record.curves = [trial.runs[0].curve] if trial.cause else [r["curve"] for r in results]
        record.cause, record.seconds = trial.cause, sum(result["seconds"] for result in results)
        record.settled = results[0]["settled"] if results else {}
        self.journal.finish(record)
        self._open.remove(trial)
        self._failures_in_a_row = self._failures_in_a_row + 1 if trial.cause else 0
        for note in (note for result in results for note in result["notes"]):
            self._say(note, warn)
        self._look_for_twin(record)
        return record

    def _look_for_twin(self, record: Record) -> None:
        """Curves that agree in every digit show a parameter that does not reach the training."""
        values = {value for curve in record.curves for _, value in curve}
        if record.state != COMPLETE or "loss" not in self.sweep.metric.name and len(values) < 4:
            return
        for other in self.records:
            if other is not record and other.state == COMPLETE and other.curves == record.curves:
                names = " or ".join(k for k, v in record.values.items() if v != other.values[k])
                self._say(f"Changing {names} made no difference at all. Does the job use it?", warn)

    def _say(self, text: str, how: Callable[[str], None]) -> None:
        if text not in self._said:
            self._said.add(text)
            how(text)
