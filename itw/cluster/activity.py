"""What a worker's main thread is waiting for, so that a stall there gets the right advice."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Literal

from itw.cluster import outputs

Activity = Literal["", "collective", "output", "logger", "checkpoint", "receipts"]

_SLOW_DISK = (
    "A checkpoint is being written. If the file system is only slow, raise worker_timeout; "
    "otherwise change checkpoints_location"
)
# Where stalled workers differ, the first that applies is given.
ADVICE: dict[Activity, str] = {
    "collective": (
        "The workers wait for each other in different collectives, so more time would not help. "
        "Make the same calls in the same order on every worker; if they do, check the network"
    ),
    "output": (
        "Nothing reads its output, so more time would not help. Send the output to a file, or "
        "leave the pager"
    ),
    "logger": (
        "A logger has not returned. Set `runs_in_background = True` on its class, and training "
        "will not wait for it"
    ),
    "checkpoint": _SLOW_DISK,
    "receipts": _SLOW_DISK,
    "": (
        "If the work is meant to take that long, raise worker_timeout or put it inside "
        "`with strategy.long_task():`"
    ),
}

_MODULES = (
    "torch.distributed.distributed_c10d",
    "itw.strategies.collectives",
    "itw.cluster.butterfly",
)
_COLLECTIVE = re.compile("^barrier|reduce|gather|broadcast|scatter|all_to_all|sum_in_place")
_LOOKS = 4
_declared: Activity = ""


@contextlib.contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Declare what the main thread waits for inside. Other threads' waits stall nobody."""
    global _declared
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before, _declared = _declared, activity
    try:
        yield
    finally:
        _declared = before


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


class Observer:
    """Looks at the main thread from another, once a heartbeat."""

    def __init__(self, workers: int) -> None:
        self._workers, self._looks = workers, 0
        self._place: object = None

    def look(self, calls: int) -> Activity:
        frame = main_frame()
        place = frame and (id(frame), frame.f_lasti, calls)
        self._looks, self._place = self._looks + 1 if place == self._place else 1, place
        if frame and self._looks >= _LOOKS and self._is_collective(frame):
            return "collective"
        return "output" if outputs.is_blocked() else _declared

    def _is_collective(self, frame: FrameType) -> bool:
        """Of all the workers. In a smaller group, one may rightly wait while no count shows it."""
        if frame.f_globals.get("__name__") in _MODULES and _COLLECTIVE.search(frame.f_code.co_name):
            group = frame.f_locals.get("group")
            return not hasattr(group, "size") or group.size() == self._workers  # type: ignore[union-attr]
        return False
