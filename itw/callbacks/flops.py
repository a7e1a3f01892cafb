"""Count the floating-point operations of micro-batches, with torch's formulas."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from itw.loop.micro_batches import MicroBatchRunner, MicroStep
from itw.strategies.dispatch import Watcher, family_of, is_recomputing

_aten = torch.ops.aten
# torch has no formulas for the CPU's attention kernels, which take the same arguments.
_ALIKE = {
    _aten._scaled_dot_product_flash_attention_for_cpu: _aten._scaled_dot_product_flash_attention,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        _aten._scaled_dot_product_flash_attention_backward
    ),
}


class FlopCount(Watcher):
    """`FlopCounterMode` would decompose operators and hook modules, and so change the update."""

    total = 0

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        from torch.utils.flop_counter import flop_registry  # Late, since it imports Triton.

        result, family = operator(*args, **kwargs), family_of(operator)
        formula = flop_registry.get(_ALIKE.get(family, family))
        if formula and not is_recomputing():  # That is the hardware's work, not the model's.
            # A formula may not know a kind of tensor, which must not end the run.
            with contextlib.suppress(Exception):
                self.total += formula(*args, **kwargs, out_val=result)
        return result

    @contextlib.contextmanager
    def of_micro_batches(self, runner: MicroBatchRunner) -> Iterator[None]:
        """Inside, count what the runner's micro-batches compute, but for fillers."""
        running = runner.running

        @contextlib.contextmanager
        def counted(step: MicroStep, *args: Any) -> Iterator[Any]:
            mode = contextlib.nullcontext() if step.micro.filler else self
            with running(step, *args) as batch, mode:
                yield batch

        # On the instance, so that the other updates pay nothing for it.
        vars(runner)["running"] = counted
        try:
            yield
        finally:
            del vars(runner)["running"]
