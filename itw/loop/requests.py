"""What any one worker may ask of the run, and the one collective through which all learn of it."""

from collections.abc import Sequence
from typing import Any

import torch

from itw.cluster.signals import Interruptions
from itw.strategies.collectives import Collectives


class Requests:
    """Carries "stop", "skip", "save" and the like from the worker that asks to all the others."""

    def __init__(self, peers: Collectives) -> None:
        self._peers = peers
        self._asked: list[tuple[str, Any]] = []
        self.interruptions: Interruptions | None = None
        self._agreed: dict[str, list[Any]] = {}
        """Requests that every worker knows of, each with the details that its askers gave."""

    def ask(self, what: str, detail: Any = None) -> None:
        """On any one worker. The others learn of it in the next exchange."""
        self._asked.append((what, detail))

    def agree(self, what: str, detail: Any = None) -> None:
        """For what every worker decides alike, which needs no exchange."""
        self._agreed.setdefault(what, []).append(detail)

    def has_news(self) -> bool:
        """Whether this worker has a request for the others, such as one from a signal."""
        listening = not self.interrupted and self.interruptions
        if (
            listening
            and (reason := listening.reason())
            and ("interrupt", reason) not in self._asked
        ):
            self.ask("interrupt", reason)
        return bool(self._asked)

    def exchange(self, numbers: Sequence[float] = (), *, listen: bool = True) -> list[float]:
        """Sum `numbers` over the workers. Requests ride along as one flag, and rarely cost more.

        Without `listen`, a signal or the time limit is left for the next exchange.
        """
        if listen:
            self.has_news()
        totals = [float(len(self._asked)), *numbers]
        if self._peers.is_distributed:
            totals = self._peers.sum_in_place(torch.tensor(totals, dtype=torch.float64)).tolist()
        if totals[0]:
            asked, self._asked = self._asked, []
            for what, detail in (pair for own in self._peers.allgather_obj(asked) for pair in own):
                self.agree(what, detail)
        return totals[1:]

    def take(self, what: str) -> list[Any]:
        """The details of each agreed request of this kind, which is then forgotten."""
        return self._agreed.pop(what, [])

    @property
    def interrupted(self) -> str | None:
        return self._agreed["interrupt"][0] if "interrupt" in self._agreed else None

    @property
    def stop_reason(self) -> str | None:
        return self.interrupted or (self._agreed["stop"][0] if "stop" in self._agreed else None)
