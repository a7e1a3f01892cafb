"""Save the checkpoints that hooks and users ask for, at points where all workers are in step."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from itw.checkpoint.folders import RANKED
from itw.checkpoint.identity import Job
from itw.checkpoint.manager import CheckpointManager
from itw.checkpoint.remote.urls import Place
from itw.checkpoint.writing import SaveLostError
from itw.cluster.activity import doing
from itw.errors import CheckpointError, ItwError
from itw.loop.hooks import Hook
from itw.loop.requests import Requests
from itw.loop.snapshots import Snapshots
from itw.loop.state import TrainingState
from itw.messages import warn

_LAST_SAVE_ATTEMPTS = 3


@dataclass
class Saver:
    """Answers three requests.

    "label" comes with why a save is due, "save" with a name and notes, and "prepare_save" ahead of
    the run's first.
    """

    checkpoints: CheckpointManager
    snapshots: Snapshots
    state: TrainingState
    requests: Requests
    hooks: Hook
    _saved_place: tuple[int, int, bool] | None = None
    """That of the newest checkpoint that the run can resume from."""
    _has_memory: bool = False

    def open(self, resumed_from: Place | None, job: Job) -> None:
        """A collective. Claim the run's folder, and find now what would make a later save fail."""
        checkpoints = self.checkpoints
        checkpoints.open(resumed_from, job, sharded=self.snapshots.models.is_sharded)
        self.snapshots.gather()
        checkpoints.require_space(self.snapshots.contents(checkpoints.writers))
        if resumed_from and checkpoints.holds(resumed_from):
            self._saved_place = self._place()

    def save_named(self) -> None:
        for name, notes in dict(self.requests.take("save")).items():
            self._save([], name, notes)

    def save_due(self, *, last: bool = False) -> None:
        self.save_named()
        if labels := sorted(set(self.requests.take("label"))) + ["last"] * last:
            self._save(labels)
        if self.requests.take("prepare_save") and self.checkpoints.is_open and not self._has_memory:
            self._settle()
            self.checkpoints.prepare(self.snapshots.contents(self.checkpoints.writers))
            self._has_memory = True

    def save_last(self) -> None:
        """A collective. Afterwards the run's present place is on the disk."""
        for _ in range(_LAST_SAVE_ATTEMPTS):
            if not self._is_saved():
                self._save(["last"])
            self.wait()
            if self._is_saved() or not self.checkpoints.is_open:
                return
        raise CheckpointError(
            f"Something keeps deleting the checkpoints in {self.checkpoints.folder}, so the run "
            "is not saved. Stop it, or change checkpoints_location."
        )

    def save_after_run(self, name: str, notes: Any) -> None:
        """Scripts often call this on the main worker alone, which does unless it is sharded."""
        checkpoints = self.checkpoints
        writers = checkpoints.writers_outside_run()
        contents = self.snapshots.contents(writers, notes)
        checkpoints.write(contents, writers, self.state.step, [], name, final=True)
        checkpoints.close(failed=False)

    def poll(self) -> None:
        """Take note of a save that has ended in the background."""
        self._raise_failure()
        self._collect_finished(wait=False)

    def wait(self, *, flush: bool = True) -> None:
        """A collective. Afterwards any worker can read what has been saved.

        Without `flush`, uploads go on, and only the next save can begin.
        """
        with doing("checkpoint"):
            self._collect_finished(wait=True, flush=flush)
        self.requests.exchange(listen=False)
        self._raise_failure()

    def _save(self, labels: list[str], name: str | None = None, notes: Any = None) -> None:
        """A collective. The files are written while training goes on."""
        checkpoints = self.checkpoints
        if not checkpoints.is_open:
            return  # Saving is off, or this run only evaluates.
        self._settle()
        self.wait(flush=False)
        self.snapshots.gather()
        contents = self.snapshots.contents(checkpoints.writers, notes)
        checkpoints.write(contents, checkpoints.writers, self.state.step, labels, name)
        self._has_memory = True
        self.hooks.on_save_start(labels)
        if not name and not RANKED.issuperset(labels):
            self._saved_place = self._place()

    def _settle(self) -> None:
        self.snapshots.guard.settle()
        self.snapshots.freezing.follow()
        self.hooks.on_weights_needed()

    def _collect_finished(self, *, wait: bool, flush: bool = False) -> None:
        try:
            paths = self._finish(wait=wait, flush=flush)
            if wait and self.checkpoints.remake_if_deleted():
                self.requests.ask("saves_deleted")
        except ItwError as error:
            self.requests.ask("save_failed", error)  # So that all workers raise it together.
            return
        for path in paths:
            self.hooks.on_save_end(path)

    def _finish(self, *, wait: bool, flush: bool) -> list[Place]:
        paths = []
        try:
            with self._excusing_a_loss():
                paths += self.checkpoints.finish(wait=wait)
        finally:
            if flush:  # After a failure too, since the other workers wait for this one's uploads.
                with self._excusing_a_loss():
                    self.checkpoints.flush()
        return paths + (self.checkpoints.finish(wait=False) if flush else [])

    @contextlib.contextmanager
    def _excusing_a_loss(self) -> Iterator[None]:
        try:
            yield
        except SaveLostError as error:
            warn(f"{error} Training goes on.")
            self.requests.ask("saves_deleted")

    def _is_saved(self) -> bool:
        return self._saved_place == self._place()

    def _place(self) -> tuple[int, int, bool]:
        return self.state.step, self.state.epoch, bool(self.state.step_row)

    def _raise_failure(self) -> None:
        if self.requests.take("saves_deleted"):
            self._saved_place = None
        for error in self.requests.take("save_failed"):
            raise error
