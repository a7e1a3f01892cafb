"""Decide, from the workers' reports, whether the job must end and whose fault that is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from itw.cluster.activity import ADVICE, Activity

# How long the others get to raise the same error, which then stays an ordinary exception.
FAILURE_GRACE = 5.0


@dataclass
class Status:
    """What a worker says of itself."""

    state: Literal["running", "failed", "left", "dead"] = "running"
    calls: int = 0
    """Collectives begun."""
    subgroup_calls: dict[str, int] = field(default_factory=dict)
    """Those begun in each smaller group, which other groups may have more or fewer of."""
    place: Sequence[int] = (0, 0)
    """For `Lockstep`: the questions that it has asked, and its actions since the last one."""
    ticks: int = 0
    """Units of work done between collectives."""
    timeout: float | None = None
    """None during start-up and long tasks."""
    strict: bool = False
    """Whether it is a stall even when nobody waits for anybody."""
    error: str = ""
    errors: int = 0
    """Errors reported so far, which tells a new one from a repeat of the last."""
    activity: Activity = field(default="", compare=False)
    """What its main thread is in, where that is known. A change of it alone is not progress."""
    asking: bool = field(default=False, compare=False)
    """For `Lockstep`: whether its question is overdue, so that it needs the others' places."""

    @property
    def is_urgent(self) -> bool:
        """Whether what happens next depends on where the other workers are."""
        return self.state != "running" or self.asking


@dataclass
class Verdict:
    kind: Literal["together", "failed", "lost", "stalled"]
    culprits: list[int] = field(default_factory=list)
    text: str = ""


class FailureDetector:
    """Holds each worker's latest report. Knows nothing of sockets or clocks."""

    def __init__(self, hosts: list[str], now: float, beat: float) -> None:
        self._hosts, self._beat = hosts, beat
        self.statuses = [Status() for _ in hosts]
        self._heard = [now] * len(hosts)
        self._changed = [now] * len(hosts)
        self._settled = [-1] * len(hosts)

    def hear(self, rank: int, status: Status, now: float) -> None:
        self._heard[rank] = now
        if status.state == "failed" and status.errors == self._settled[rank]:
            # Sent before the worker heard that all share this error.
            status = replace(status, state="running", error="")
        if status != self.statuses[rank]:
            self._changed[rank] = now
        self.statuses[rank] = status

    def lose(self, rank: int, now: float) -> None:
        if self.statuses[rank].state != "left":
            self.hear(rank, Status("dead"), now)

    def decide(self, now: float) -> Verdict | None:
        if dead := self._in_state("dead"):
            first = min(dead, key=self._changed.__getitem__)
            return lost(self._hosts, first, DIED)
        most_calls = max(status.calls for status in self.statuses)
        for rank in self._in_state("left"):
            if self.statuses[rank].calls < most_calls:
                return lost(self._hosts, rank, LEFT)
        if failed := self._in_state("failed"):
            return self._failure(failed, now)
        return self._stall(now)

    def laggards(self) -> list[int]:
        """The running workers that have begun the fewest collectives: the rest wait for them."""
        running = self._in_state("running")
        fewest = min((self.statuses[rank].calls for rank in running), default=0)
        last = [rank for rank in running if self.statuses[rank].calls == fewest]
        least: dict[str, int] = {}
        for group, calls in (pair for s in self.statuses for pair in s.subgroup_calls.items()):
            least[group] = min(calls, least.get(group, calls))
        last = [r for r in last if self.statuses[r].subgroup_calls.items() <= least.items()] or last
        # Waiting for the other workers' parts of a checkpoint is like being in a collective.
        return [rank for rank in last if self.statuses[rank].activity != "receipts"] or last

    def activity(self, ranks: list[int]) -> Activity:
        """What best explains that these laggards do not move.

        One that is itself in a collective proves a mismatch: all the others have begun as many.
        """
        found = {self.statuses[rank].activity for rank in ranks}
        return next((activity for activity in ADVICE if activity in found), "")

    def furthest(self) -> list[int]:
        """The place and rank of the worker that has gone furthest without asking the others."""
        places = [[*status.place, rank] for rank, status in enumerate(self.statuses)]
        return min(places, key=lambda place: (place[0], -place[1]))

    def idle_for(self, now: float) -> float:
        return now - max(self._changed)

    def _failure(self, failed: list[int], now: float) -> Verdict | None:
        running = self._in_state("running")
        first = min(failed, key=lambda rank: (self.statuses[rank].calls, self._changed[rank]))
        ahead = any(status.calls > self.statuses[first].calls for status in self.statuses)
        if not running and not ahead:
            for rank in failed:
                self._settled[rank] = self.statuses[rank].errors
                self.hear(rank, self.statuses[rank], now)
            return Verdict("together")
        if ahead or now - self._changed[first] > FAILURE_GRACE:
            text = f"{name(self._hosts, [first])} failed with {self.statuses[first].error}"
            return Verdict("failed", [first], text)
        return None

    def _stall(self, now: float) -> Verdict | None:
        running = self._in_state("running")
        timeouts = [self.statuses[rank].timeout for rank in running]
        if not running or None in timeouts:
            return None
        timeout = max(filter(None, timeouts))
        idle = self.idle_for(now) > timeout
        # A silent worker's last report is stale, so its count of collectives proves nothing.
        quiet = min(silence_limit(timeout, self._beat), timeout / 2 if idle else timeout)
        if silent := [rank for rank in running if now - self._heard[rank] > quiet]:
            return lost(self._hosts, min(silent, key=self._heard.__getitem__), SILENT)
        if not idle:
            return None
        culprits = self.laggards()
        nobody_waits = culprits == running and self.activity(culprits) != "collective"
        if nobody_waits and not all(self.statuses[rank].strict for rank in running):
            return None
        text = (
            f"{name(self._hosts, culprits)} stalled: no progress for {timeout:g} s "
            f"(worker_timeout). {ADVICE[self.activity(culprits)]}"
        )
        return Verdict("stalled", culprits, text)

    def _in_state(self, state: str) -> list[int]:
        return [rank for rank, status in enumerate(self.statuses) if status.state == state]


DIED = "died without a Python error: it was killed, crashed or ran out of memory"
LEFT = "exited while the other workers still needed it"
SILENT = "does not answer: it is frozen, stalled in native code, or its node or link is down"


def silence_limit(timeout: float, beat: float) -> float:
    """A little under the timeout, so that the job has ended by the time it is up."""
    return max(timeout - 2 * beat - 5, timeout * 0.6, 3 * beat)


def lost(hosts: list[str], rank: int, how: str) -> Verdict:
    return Verdict("lost", [rank], f"{name(hosts, [rank])} {how}")


def name(hosts: list[str], ranks: list[int]) -> str:
    shown = ", ".join(f"{rank} (host {hosts[rank]})" for rank in ranks[:8])
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"Worker{'s' * (len(ranks) > 1)} {shown}{more}"
