"""The search's Optuna study, in a journal file that the trials' main workers write to as well."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from itw.errors import DataError
from itw.tools.sweep.records import COMPLETE, FAILED, PRUNED, Record

FILE = "journal.log"
_STATES = {COMPLETE: TrialState.COMPLETE, PRUNED: TrialState.PRUNED, FAILED: TrialState.FAIL}
_NAMES = {state: name for name, state in _STATES.items()}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Optuna announces each study and trial."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


class Journal:
    def __init__(self, folder: Path, goal: Any) -> None:
        file = folder / FILE
        lock = JournalFileOpenLock(str(file), grace_period=10)
        _drop_torn_line(file, lock)
        try:
            self._storage = JournalStorage(JournalFileBackend(str(file), lock))
            with quietly():
                self._study = optuna.create_study(
                    storage=self._storage, study_name="itw", direction=goal, load_if_exists=True
                )
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{file} is damaged ({error}). Restore it, or choose another --output."
            ) from None

    def remember(self, key: str, value: Any) -> Any:
        """Keep a fact about the search, unless it has one of that name. Returns the one it has."""
        if key not in self._study.user_attrs:
            self._study.set_user_attr(key, value)
        return self._study.user_attrs[key]

    def trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def records(self) -> list[Record]:
        return [_record(trial) for trial in self.trials()]

    def add(self, point: FrozenTrial, values: Mapping[str, Any], repeats: int | None) -> Record:
        """In one write, so that a kill cannot leave a trial with half of its parameters."""
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=point.params,
                distributions=point.distributions,
                user_attrs={"values": dict(values), "repeats": repeats},
            )
        )
        return _record(self.trials()[-1])

    def finish(self, record: Record) -> None:
        outcome = {key: getattr(record, key) for key in ("curves", "cause", "seconds", "settled")}
        self._storage.set_trial_user_attr(self._id(record.number), "outcome", outcome)
        scores = None if record.score is None else [record.score]
        self._storage.set_trial_state_values(self._id(record.number), _STATES[record.state], scores)

    def report(self, number: int, count: int, value: float) -> None:
        """Note a trial's value at its `count`th measurement."""
        self._storage.set_trial_intermediate_value(self._id(number), count, value)

    def values_at(self, count: int) -> list[float]:
        """Those of all trials that have come so far."""
        reached = (trial for trial in self.trials() if count in trial.intermediate_values)
        return [trial.intermediate_values[count] for trial in reached]

    def _id(self, number: int) -> int:
        study = self._storage.get_study_id_from_name("itw")
        return self._storage.get_trial_id_from_study_id_trial_number(study, number)


def _record(trial: FrozenTrial) -> Record:
    notes = trial.user_attrs
    ended = {"state": _NAMES[trial.state], **notes["outcome"]} if trial.state in _NAMES else {}
    return Record(trial.number, notes["values"], repeats=notes["repeats"], **ended)


def _drop_torn_line(file: Path, lock: JournalFileOpenLock) -> None:
    """A full disk or a lost node may leave one, and the next entry would be joined to it."""
    if not file.exists() or file.read_bytes()[-1:] in (b"", b"\n"):
        return
    lock.acquire()
    try:
        with file.open("rb+") as stream:
            stream.truncate(stream.read().rfind(b"\n") + 1)
    finally:
        lock.release()
