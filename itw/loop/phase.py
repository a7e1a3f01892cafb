"""What is known about a gradient while it is being computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from itw.loop.micro_batches import MicroStep
from itw.strategies.replica import Replica
from itw.strategies.rider import Rider


@dataclass
class Phase:
    """One gradient's worth of an update. Most updates have one; a GAN's has two."""

    name: str
    replicas: Sequence[Replica]
    steps: list[MicroStep]
    number: int
    """The update's, counted from 1 over the whole run."""
    metrics: dict[str, float]
    """The update's, to which the guard adds this phase's."""
    expected_weight: float = 1.0
    """The total weight that the micro-batches were scaled for."""
    weight: float = 0.0
    """The true one, once the guard has heard from every worker."""
    turn: int = 0
    """Which of `steps` is running."""
    stepped_manually: bool = False
    withheld: bool = False
    """Whether a manual step was made to do nothing, because its gradient was not finite."""
    is_search: bool = False
    """Whether L-BFGS steps it, and so may yet find that the update must be `undone`."""
    is_trial: bool = False
    """Whether it repeats the micro-batches at a point that L-BFGS tries, and is not counted."""
    undone: bool = False
    rider: Rider | None = None
    """What carries its weight and loss along with the gradients, if anything does."""

    def own_weights(self) -> list[float]:
        return [step.weight for step in self.steps]

    def counted(self) -> list[MicroStep]:
        return [step for step in self.steps if step.weight and step.loss is not None]

    def counted_weights(self) -> list[float]:
        return [step.weight for step in self.counted()]

    def weighted_losses(self) -> list[float]:
        return [float(step.loss) * step.weight for step in self.counted()]

    def gradients(self) -> list[Tensor]:
        return list(chain.from_iterable(replica.gradients() for replica in self.replicas))

    def discard_gradients(self) -> None:
        for replica in self.replicas:
            replica.discard()
