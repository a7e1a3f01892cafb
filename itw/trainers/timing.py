"""Where a worker's time goes."""

from __future__ import annotations

from time import perf_counter

PARTS = ("data", "forward", "backward", "exchange", "optimizer", "other")


class Stopwatch:
    """Wall time on the host. On a GPU, queued work shows in the part that next waits for it."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.restart()

    def restart(self) -> None:
        self._last = perf_counter()

    def lap(self, part: str) -> None:
        """Count the time since the last lap as `part`."""
        now = perf_counter()
        self.seconds[part] += now - self._last
        self._last = now
