"""Keep workers from entering different collectives, at no cost while they do what they did before.

A sharding engine matches collectives by their order alone, so workers that gather different blocks
mix their weights, abort or hang. Each worker therefore says what it is about to do. All have the
same past, and so expect the same next action:

- A worker whose action is the expected one goes on, without any message.
- Any other stops first, and asks the rest. If all ask about one action, they go on.
- If one of the rest has gone on instead, the collective that it entered can never finish. The
  worker that asked then calls for heartbeats, sees that one is past the place, and raises.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import cycle, zip_longest
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from itw.cluster.watchdog import Watchdog
from itw.errors import UnsupportedError

_REMEMBERED = 1 << 16
_OVERDUE_AFTER = timedelta(seconds=0.5)
_LOOK_EVERY = timedelta(seconds=0.1)


class Forecast:
    """Expects what followed the last time that the longest run of the latest actions was seen."""

    def __init__(self) -> None:
        self._letters: dict[str, str] = {}
        self._actions: dict[str, str] = {}
        self._past, self._period = "", 1
        """A letter for each action up to the last surprise, latest first, so `find` is fast."""
        self._upcoming: Iterator[str] = iter(())
        self.expected, self.met = "", 0
        """The next action, and how many have been as expected since the last surprise."""

    def add(self, action: str) -> None:
        if action == self.expected:
            self.expected, self.met = next(self._upcoming), self.met + 1
            return
        letter = self._letters.setdefault(action, chr(len(self._letters)))
        self._actions[letter] = action
        rounds, rest = divmod(self.met, self._period)
        loop = self._past[: self._period]
        since = loop[len(loop) - rest :] + loop * min(rounds, _REMEMBERED // self._period + 1)
        past, period, length = (letter + since + self._past)[:_REMEMBERED], 1, 1
        while (found := past.find(past[:length], period)) > 0:
            period, length = found, 2 * length
        self._past, self._period, self.met = past, period, 0
        self._upcoming = cycle(map(self._actions.__getitem__, reversed(past[:period])))
        self.expected = next(self._upcoming)


class Lockstep:
    """One for the job. It does nothing unless a replica is inside `required`."""

    def __init__(self, watchdog: Watchdog, rank: int, new_group: Callable[[], Any]) -> None:
        self._watchdog, self._rank, self._new_group = watchdog, rank, new_group
        self.group: Any = None
        """Its own, since a worker may ask while another is in a collective of any other."""
        self._fixes: list[str] = []
        self._questions = 0

    @contextlib.contextmanager
    def required(self, fix: str) -> Iterator[None]:
        """Compare the workers' actions inside. `fix` ends the error. Entering is a collective."""
        self.group = self.group or self._new_group()
        if not self._fixes:
            self._start_afresh()
        self._fixes.append(fix)
        try:
            yield
        finally:
            self._fixes.remove(fix)

    def about_to(self, action: str, fix: str = "") -> None:
        """Call this before a collective, with words that follow "about to", such as "gather x".

        An action of several steps has a line for each, and an error names the first that differs.
        `fix` takes the place of the one given to `required`, if this worker raises.

        Raises:
            UnsupportedError: Another worker does something else at this point.
        """
        if not self._fixes:
            return
        if self._errors != self._watchdog.errors:  # It may have stopped each at another place.
            self._start_afresh()
        forecast = self._forecast
        if action != forecast.expected:
            self._ask(action, fix or self._fixes[-1])
        forecast.add(action)
        self._watchdog.place = self._questions, forecast.met

    def _start_afresh(self) -> None:
        self._forecast, self._errors = Forecast(), self._watchdog.errors
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._questions += 1
        self._watchdog.place = self._questions, 0

    def _ask(self, action: str, fix: str) -> None:
        stretch, unasked, expected = self._questions, self._forecast.met, self._forecast.expected
        self._begin_stretch()
        code = zlib.crc32(f"{unasked} {action}".encode())
        bounds = torch.tensor([code, -code])
        answer = dist.all_reduce(bounds, dist.ReduceOp.MAX, self.group, async_op=True)
        if not _completes(answer, _OVERDUE_AFTER):
            with self._watchdog.asking():
                while not _completes(answer, _LOOK_EVERY):
                    its_stretch, its_unasked, other = self._watchdog.furthest
                    if its_stretch == stretch and its_unasked > unasked:
                        self._refuse(fix, (self._rank, action), (other, expected))
        answer.wait()
        if bounds.sum():
            asked: list[Any] = [None] * self.group.size()
            dist.all_gather_object(asked, (unasked, self._rank, action, expected), self.group)
            place, first, action, expected = min(asked)
            # One that asked at a later place did what was expected at this one.
            done = ((rank, its if at == place else expected) for at, rank, its, _ in asked)
            self._refuse(fix, (first, action), next(each for each in done if each[1] != action))

    def _refuse(self, fix: str, *workers: tuple[int, str]) -> NoReturn:
        (one, ones), (other, others) = sorted(workers)
        steps = zip_longest(ones.splitlines(), others.splitlines(), fillvalue="go on")
        ones, others = next((pair for pair in steps if pair[0] != pair[1]), (ones, others))
        error = UnsupportedError(
            f"The workers are out of step: worker {one} was about to {ones}, but worker {other} to "
            f"{others}. {fix}"
        )
        # Already here, so that the others are not left waiting if the user's code catches it.
        self._watchdog.fail(error)
        raise error


def _completes(work: Any, within: timedelta) -> bool:
    with contextlib.suppress(RuntimeError):  # A timeout. The next `wait` raises any other again.
        work.wait(within)
    return work.is_completed()
