"""What every logger offers. A subclass needs to define only `log`."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from itw.errors import ConfigurationError


class Logger(ABC):
    """A place to log to.

    `log_freq` is "epoch", "batch" or a number of batches. `log_on_workers` is a global rank, a
    list of them, or -1 for all.
    """

    # Defaults for a subclass whose constructor does not call this one.
    savedir = Path("mllogs")
    log_freq: int | str = "epoch"
    log_on_workers: int | list[int] = 0
    worker_rank = 0

    def __init__(
        self,
        savedir: str | os.PathLike[str] = "mllogs",
        log_freq: int | str = "epoch",
        log_on_workers: int | Sequence[int] = 0,
    ) -> None:
        if not isinstance(savedir, str | os.PathLike):
            raise ConfigurationError(f"savedir must be the path of a folder, not {savedir!r}.")
        self.savedir = Path(savedir).expanduser()
        self.log_freq = _frequency(log_freq)
        self.log_on_workers = _workers(log_on_workers)

    @abstractmethod
    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Record one item. Give `batch_idx` for an item that `log_freq` should thin out."""

    def create_logger_context(
        self,
        rank: int = 0,
        *,
        run_name: str | None = None,
        state: Mapping[str, Any] | None = None,
        key: str | None = None,
    ) -> None:
        """Start a run, or continue the one that `state` came from.

        `key` is a random text that all workers of a new run share. With it, a worker finds its
        own run again from another worker's `state`.
        """
        self.worker_rank = rank

    def destroy_logger_context(self, failed: bool = False) -> None:  # noqa: B027
        """End the run."""

    def save_hyperparameters(self, params: Mapping[str, Any]) -> None:
        self.log(params, "hyperparameters", kind="dict", step=None, batch_idx=None)

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the plain JSON from which a later job continues this run."""
        return {}

    def should_log(self, batch_idx: int | None = None) -> bool:
        """Whether `log_freq` takes this batch. All workers agree, so it can guard a collective."""
        if batch_idx is None or self.log_freq == "batch":
            return True
        return isinstance(self.log_freq, int) and batch_idx % self.log_freq == 0

    def logs_on(self, rank: int) -> bool:
        workers = self.log_on_workers
        return workers in (-1, rank) if isinstance(workers, int) else rank in workers

    @contextmanager
    def start_logging(self, rank: int = 0, **options: Any) -> Iterator[Self]:
        """Hold a run open for a `with` block. The options are `create_logger_context`'s."""
        self.create_logger_context(rank, **options)
        try:
            yield self
        except BaseException:
            self.destroy_logger_context(failed=True)
            raise
        self.destroy_logger_context()

    def _not_started(self) -> ConfigurationError:
        return ConfigurationError(
            f"{type(self).__name__} has no open run. Log while the trainer runs, or inside "
            f"`with logger.start_logging():`."
        )

    def _already_started(self) -> ConfigurationError:
        return ConfigurationError(
            f"{type(self).__name__} already has an open run. A trainer starts its own loggers: "
            f"take it out of `start_logging`, or call `destroy_logger_context()` first."
        )


def _whole(value: Any) -> int | None:
    """An integer, also when a config file quotes it."""
    if isinstance(value, str) and value.strip().removeprefix("-").isdecimal():
        return int(value)
    return value if type(value) is int else None


def _frequency(value: Any) -> int | str:
    if isinstance(value, str) and value.lower() in ("epoch", "batch"):
        return value.lower()
    number = _whole(value)
    if number is None or number < 1:
        raise ConfigurationError(
            f'log_freq must be "epoch", "batch" or a number of batches from 1, not {value!r}.'
        )
    return number


def _workers(value: Any) -> int | list[int]:
    if (rank := _whole(value)) is not None and rank >= -1:
        return rank
    if isinstance(value, list | tuple | range | set) and value:
        ranks = [rank for rank in map(_whole, value) if rank is not None and rank >= 0]
        if len(ranks) == len(value):
            return ranks
    raise ConfigurationError(
        f"log_on_workers must be a rank, a list of ranks, or -1 for all, not {value!r}."
    )
