"""Notice when workers have changed their whole copies of a weight in different ways.

An engine that rebuilds a weight from each worker's part of its own copy would mix such changes,
and leave the workers looking alike. `Embedding(max_norm=...)` makes them, in the rows of its batch.
"""

import math
import time
from collections.abc import Iterable

import torch
from torch import Tensor

from itw.errors import WorkerMismatchError
from itw.messages import warn
from itw.strategies._compat import edit_count
from itw.strategies.collectives import Collectives

Members = tuple[int, ...]

_LONGEST_INTERVAL = 512
_FIRST_STEPS, _SHARE_OF_TIME, _LONGEST_STRIDE = 16, 0.001, 33
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def bits_of(tensor: Tensor) -> Tensor:
    """A view as integers, whose sum is the same in any order and on any machine."""
    return tensor.view(-1).view(_INTEGERS.get(tensor.element_size(), torch.int64))


def processors_round_alike(peers: Collectives) -> bool:
    """Whether the same computation gives the same bits on every worker. This is a collective."""
    device = peers.device()
    gpu = device.type == "cuda" and torch.cuda.get_device_name(device)
    kernels = gpu or torch.backends.cpu.get_cpu_capability(), str(torch.__version__)
    return len(set(peers.allgather_obj(kernels))) == 1


class CopyChecksums:
    """Adds up checksums of the copies that were used, so that comparing seldom misses nothing.

    A write through `.data` leaves no trace, so every step's copies are summed. Only where that
    would slow the steps, as with a tiny batch, are those without a trace summed in some steps.
    """

    def __init__(self, peers: Collectives, names: list[str]) -> None:
        self._peers, self._names = peers, names
        self.split: list[int] = []
        """The parameters of which a worker gathers only its own piece."""
        self._latest: dict[Members, Tensor] = {}
        self._totals: dict[Members, Tensor] = {}
        self._edits: dict[Members, int] = {}
        self._steps = self._compared = 0
        self._stride, self._seconds, self._began = 1, 0.0, time.perf_counter()
        self._is_written = self._warned = False
        self._errors = peers.job.watchdog.errors

    def note(self, members: Members, copies: Iterable[Tensor], bits: Iterable[Tensor]) -> None:
        """Look at the copies of the parameters with these numbers. The last look counts."""
        edits = sum(map(edit_count, copies))
        written, self._edits[members] = self._edits.get(members, edits) != edits, edits
        self._is_written |= written
        due = (self._steps - self._compared) % self._stride == 0
        if (written or due) and members and self._peers.is_distributed:
            began = time.perf_counter()
            self._latest[members] = torch.stack([each.sum(dtype=each.dtype) for each in bits])
            self._seconds += time.perf_counter() - began

    def replaced(self, members: Members) -> None:
        """The engine makes new copies of them."""
        if (latest := self._latest.pop(members, None)) is not None:
            self._totals[members] = latest + self._totals.get(members, 0)

    def before_step(self) -> None:
        """Compare in the first steps, and then ever more seldom."""
        self._steps += 1
        if self._steps - self._compared >= min(self._compared, _LONGEST_INTERVAL):
            self.compare()

    def compare(self) -> None:
        """Raise if any copies differed since the last call. This is a collective."""
        for members in list(self._latest):
            self.replaced(members)
        totals, self._totals, since, self._compared = self._totals, {}, self._compared, self._steps
        # An error may have stopped each worker at another place.
        before, self._errors = self._errors, self._peers.job.watchdog.errors
        if not totals or before != self._errors or self._peers.job.watchdog.ending:
            return
        own = torch.zeros(len(self._names) + 1, dtype=torch.int64)
        own[-1] = self._affordable_stride()
        for members, sums in totals.items():
            own[list(members)] = sums.to("cpu", torch.int64)
        pieces = self._peers.worker_mesh.tensor
        bounds = torch.stack([own, ~own]).repeat(pieces.size, 1, 1)
        for other in set(range(pieces.size)) - {pieces.index}:
            bounds[other][:, self.split] = torch.iinfo(torch.int64).min
        highest, inverse = self._peers._reduced(bounds, "max").unbind(1)
        self._stride = int(~inverse[0, -1])  # The lowest.
        if differing := (highest != ~inverse).any(0)[:-1].nonzero().flatten().tolist():
            self._report(self._names[differing[0]], since)

    def _affordable_stride(self) -> int:
        began, self._began = self._began, time.perf_counter()
        share, self._seconds = self._seconds * self._stride / (self._began - began), 0.0
        if self._is_written or self._steps < _FIRST_STEPS:
            return 1
        return min(math.ceil(share / _SHARE_OF_TIME), _LONGEST_STRIDE) or 1

    def _report(self, name: str, since: int) -> None:
        text = (
            f"The workers changed {name} in different ways, after {since} to {self._steps} "
            "optimizer steps, and sharding keeps a part of each one's change. "
            "Embedding(max_norm=...) does that, as does any forward pass that writes what depends "
            "on its batch into a weight. Make the change the same on every worker: in a callback, "
            "say, inside `with strategy.whole_weights(model):`."
        )
        if processors_round_alike(self._peers):
            raise WorkerMismatchError(text)
        if self._peers.is_main_worker and not self._warned:
            self._warned = True
            warn(f"{text} If it is the same, this is only because their processors differ.")
