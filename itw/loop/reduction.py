"""How the gradients of an update's micro-batches become one."""

from itw.loop.buffers import Buffers
from itw.loop.models import Models
from itw.loop.phase import Phase
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.ordered_sum import OrderedSum


class Reduction:
    """The engine's own: each worker accumulates, and the last backward pass averages."""

    engine_reduces = True

    def __init__(self, strategy: TorchDistributedStrategy, models: Models) -> None:
        self._strategy = strategy
        self.divisor = strategy.worker_mesh.data_size
        """What the sum of the gradients is divided by, and so the losses are multiplied by."""

    def start(self, phase: Phase) -> None:
        """Called before the first micro-batch."""

    def after_micro_batch(self, phase: Phase) -> None:
        """Called with the gradients of `phase.turn` in place."""


class OrderedReduction(Reduction):
    """For `bitwise`. Nothing in it depends on which worker has which micro-batch."""

    engine_reduces = False

    def __init__(self, strategy: TorchDistributedStrategy, models: Models) -> None:
        super().__init__(strategy, models)
        self.divisor = 1
        self._sums: dict[str, OrderedSum] = {}
        self._at_start, self._after_first = Buffers(models.modules), Buffers(models.modules)

    def start(self, phase: Phase) -> None:
        trained = [p for replica in phase.replicas for p in replica.parameters if p.requires_grad]
        if phase.name not in self._sums or not self._sums[phase.name].is_for(trained):
            self._sums[phase.name] = OrderedSum(self._strategy, trained)
        self._sums[phase.name].start()
        if len(phase.steps) > 1:
            self._at_start.remember()

    def after_micro_batch(self, phase: Phase) -> None:
        total, is_last = self._sums[phase.name], phase.turn == len(phase.steps) - 1
        total.add(counts=not phase.steps[phase.turn].micro.filler)
        if is_last:
            total.finish()
            for replica in phase.replicas:
                replica.reduced_elsewhere()
        # Every micro-batch starts from the same buffers, and what the first does to them is kept.
        if len(phase.steps) > 1:
            if not phase.turn:
                self._after_first.remember()
            (self._after_first if is_last else self._at_start).restore()
