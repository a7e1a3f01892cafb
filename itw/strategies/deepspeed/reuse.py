"""Which weights ZeRO 3 keeps gathered, because a module will soon use them again.

After each module of its second update, DeepSpeed walks all the modules that follow, which takes
the square of their number. An index of the trace gives the same answers.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from itw.strategies.deepspeed import _compat


class _Index:
    def __init__(self, trace: Sequence[Any], recurse: bool) -> None:
        self.trace = trace
        self.uses: dict[int, list[int]] = {}
        self.elements_before = [0]
        for step, module in enumerate(trace):
            weights = _compat.gathered_for(module, recurse)
            self.elements_before.append(self.elements_before[-1] + sum(w.ds_numel for w in weights))
            for weight in weights:
                self.uses.setdefault(weight.ds_id, []).append(step)


def index_reuse(coordinator: Any) -> None:
    indexes: dict[bool, _Index] = {}

    def is_reused(trace: Sequence[Any], recurse: bool, step: int, key: int, distance: int) -> bool:
        if recurse not in indexes or indexes[recurse].trace is not trace:
            indexes[recurse] = _Index(trace, recurse)
        uses, before = indexes[recurse].uses.get(key, []), indexes[recurse].elements_before
        following = bisect_left(uses, step)
        return following < len(uses) and before[uses[following]] - before[step] < distance

    _compat.take_over_reuse(coordinator, is_reused)
