"""What every kind of dataset must offer a loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from itw.data.plan import Peers, Share, Sizes
from itw.errors import DataError, WorkerMismatchError


@dataclass
class Recipe:
    """Everything that decides what a loader yields."""

    dataset: Any
    peers: Peers
    sizes: Sizes
    shuffle: bool
    sampler: Any
    batch_sampler: Any
    collate_fn: Callable[[Any], Any] | None
    process_options: dict[str, Any]
    """`DataLoader`'s arguments about loader processes."""
    seed: int | None = None
    split: str = "train"
    steps: int | float | None = None
    """Updates in an epoch: a count, or a fraction of one pass."""
    most_batches: int | None = None
    """Micro-batches after which an evaluation ends, on however many workers."""


class Source(ABC):
    """Turns one kind of dataset into this worker's shares of each update."""

    is_stream = False

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @abstractmethod
    def pass_length(self) -> int | None:
        """Updates in one pass over the data, if that can be known."""

    @abstractmethod
    def shares(self, epoch: int | None, start: int, count: int | None) -> Iterator[Share]:
        """This worker's shares from position `start`: `count` of them, or up to the pass's end.

        Evaluation has no epoch.
        """

    def steps(self) -> int | None:
        """The updates in an epoch, if `steps_per_epoch` sets them."""
        steps = self.recipe.steps
        if not isinstance(steps, float):
            return steps
        if (length := self.pass_length()) is None:
            raise DataError(
                f"steps_per_epoch is the fraction {steps}, but this data has no length. "
                "Give a count."
            )
        return max(1, round(steps * length))

    def state_dict(self) -> dict[str, Any] | None:
        """This worker's place in the data, where the epoch and position do not tell it."""
        return None

    def load_states(self, states: list[Any]) -> None:  # noqa: B027
        """Take up the places that the workers of an earlier run had."""

    @abstractmethod
    def end_processes(self) -> None:
        """Let the loader processes go. Reading on starts new ones, at the same place.

        Left to the garbage collector, each would miss torch's signal to stop and cost a 5 s wait.
        """


def require_shared(recipe: Recipe, marks: list[Any]) -> None:
    """Raise unless workers that share micro-batches got equal ones. Each worker gave a mark."""
    for first, *others in recipe.peers.worker_mesh.partners.partition:
        for other in (rank for rank in others if marks[rank] != marks[first]):
            raise WorkerMismatchError(
                f"Workers {first} and {other} share each micro-batch, but got different "
                f"{recipe.split} data. Data that shards itself must do so by "
                "strategy.worker_mesh.data_rank and data_size, not by rank. Random numbers must "
                "come from the global generators."
            )
