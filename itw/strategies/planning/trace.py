"""Record the memory in use after each operator, and the bytes that each collective would send."""

import math
from typing import Any, NamedTuple

import torch

from itw.data.batches import tensors_in
from itw.strategies.dispatch import family_of
from itw.strategies.planning.fakes import Fakes, ranks_in
from itw.strategies.tensor_memory import TensorMemory

_UNINITIALISED = (torch.ops.aten.empty, torch.ops.aten.empty_strided)
_LARGE = 1 << 22
# How often a ring passes each collective's whole tensor round.
_ROUNDS = {"allreduce": 2, "allgather": 1, "reducescatter": 1, "alltoall": 1}


class Cluster(NamedTuple):
    workers: int
    per_node: int


class Traffic(NamedTuple):
    sent: float = 0.0
    """By one worker."""
    between_nodes: float = 0.0
    """What leaves one node, if each collective crosses between nodes as seldom as it can."""

    def plus(self, other: "Traffic", times: float = 1) -> "Traffic":
        return Traffic(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


def ring(count: float, ranks: list[int], cluster: Cluster) -> Traffic:
    """For passing `count` bytes once round a group that is like all the other workers' groups."""
    nodes = len({rank // cluster.per_node for rank in ranks})
    groups_on_a_node = cluster.per_node * nodes / len(ranks)
    return Traffic(count * (1 - 1 / len(ranks)), groups_on_a_node * count * (1 - 1 / nodes))


class Trace(TensorMemory):
    def __init__(self, fakes: Fakes, cluster: Cluster) -> None:
        super().__init__()
        self._fakes, self._cluster = fakes, cluster
        self.timeline: list[int] = []
        self.traffic = Traffic()

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _makes_a_buffer(operator, args):
            with self._fakes:
                result = super().call(operator, args, kwargs)
        else:
            result = super().call(operator, args, kwargs)
        if "c10d" in getattr(operator, "namespace", ""):
            self._count(operator, args, result)
        self.timeline.append(self.live)
        return result

    def _count(self, operator: Any, args: Any, result: Any) -> None:
        name = str(operator).replace("_", "")
        if rounds := next((n for kind, n in _ROUNDS.items() if kind in name), 0):
            whole = max(tensor.nbytes for tensor in tensors_in([args, result]))
            boxed = [each for each in args if isinstance(each, torch.ScriptObject)]
            ranks = ranks_in(boxed[0] if boxed else args[-1])
            self.traffic = self.traffic.plus(ring(whole, ranks, self._cluster), rounds)


def _makes_a_buffer(operator: Any, args: Any) -> bool:
    """Such a tensor comes from no weight, and so would be real."""
    if family_of(operator) in _UNINITIALISED:
        return True
    is_factory = args and isinstance(args[0], list) and not tensors_in(args)
    return bool(is_factory and math.prod(args[0]) >= _LARGE)
