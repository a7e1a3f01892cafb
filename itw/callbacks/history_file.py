"""history.json, beside a run's checkpoints."""

import time

from itw.checkpoint.manager import CheckpointManager
from itw.loop.hooks import Hook
from itw.loop.state import TrainingState

_SHORT_ROWS = 100
_NEW_PART = 0.1
_SECONDS_PER_ROW = 0.002


class HistoryFile(Hook):
    """The file is replaced whole, so that a reader or a kill never finds it half written.

    A long one therefore waits until a tenth of it is new, or for a time in proportion to its
    length. That keeps the cost per epoch from growing.
    """

    def __init__(self, checkpoints: CheckpointManager, state: TrainingState) -> None:
        self._checkpoints, self._state = checkpoints, state
        self._is_behind = False
        self._written, self._due = 0, 0.0
        checkpoints.before_close.append(self._catch_up)

    def on_history_change(self) -> None:
        self._is_behind, rows = True, len(self._state.rows)
        is_cheap = rows <= _SHORT_ROWS or rows - self._written >= _NEW_PART * rows
        if is_cheap or time.monotonic() >= self._due:
            self._catch_up()

    def on_step_start(self) -> None:
        if self._is_behind and time.monotonic() >= self._due:
            self._catch_up()

    def on_save_start(self, labels: list[str]) -> None:
        if "last" in labels:  # The job may be killed at any moment.
            self._catch_up()

    def on_run_end(self) -> None:
        self._catch_up()

    def _catch_up(self) -> None:
        if self._is_behind:
            self._is_behind, self._written = False, len(self._state.rows)
            rows = zip(self._state.rows, self._state.timings, strict=True)
            self._checkpoints.write_json("history.json", [row | timings for row, timings in rows])
            self._due = time.monotonic() + _SECONDS_PER_ROW * self._written
