"""When worker 0 asks the workers for a heartbeat, and what it tells them.

Each heartbeat costs worker 0 two messages, so a large job that is going well has few. Bad news
does not wait for one, and brings a roll call on every beat until it is settled.
"""

import math
from dataclasses import asdict
from typing import Any

from itw.cluster.failure_detector import FailureDetector

_HEARTBEATS_A_SECOND = 128
_HEARTBEATS_IN_A_TIMEOUT = 50
_USUAL_TIMEOUT = 600.0


def beat_of(workers: int) -> float:
    """The seconds between a watchdog's looks at its worker, and between worker 0's decisions."""
    return 0.25 if workers <= 16 else 1.0


def calm_interval(workers: int, timeout: float | None) -> float:
    """The seconds between heartbeats while nothing is wrong: a whole number of beats."""
    beat, longest = beat_of(workers), (timeout or _USUAL_TIMEOUT) / _HEARTBEATS_IN_A_TIMEOUT
    return beat * max(1, min(workers / _HEARTBEATS_A_SECOND, longest) // beat)


class RollCall:
    """Turns what the detector has heard into announcements. Knows nothing of sockets or clocks."""

    def __init__(self, detector: FailureDetector) -> None:
        self._detector, self._workers = detector, len(detector.statuses)
        self._beat, self._called = beat_of(self._workers), -math.inf
        self.excused = True
        """Whether the workers were last told that worker 0 may be silent."""

    def news(self, now: float) -> dict[str, Any]:
        """What to tell every worker now, if anything. Ask on each beat, and on urgent reports."""
        statuses, news = self._detector.statuses, dict[str, Any]()
        if verdict := self._detector.decide(now):
            news["verdict"] = asdict(verdict)
        if now >= self._called + self._interval(now):
            self._called, news["roll_call"] = now, True
            if any(status.asking for status in statuses):
                news["furthest"] = self._detector.furthest()
        excused = statuses[0].timeout is None
        if news or excused != self.excused:
            news["excused"] = self.excused = excused
        return news

    def _interval(self, now: float) -> float:
        statuses = self._detector.statuses
        timeout = min(filter(None, (status.timeout for status in statuses)), default=None)
        # A stall is judged by fresh reports, since a worker may have gone on after its last one.
        nearly_stalled = timeout and self._detector.idle_for(now) > 0.9 * timeout
        if nearly_stalled or any(status.is_urgent for status in statuses):
            return self._beat
        return calm_interval(self._workers, timeout)
