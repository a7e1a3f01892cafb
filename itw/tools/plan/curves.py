"""A layout's memory and traffic at any micro-batch size, from traces at two sizes."""

import gc
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from itw.data.batches import map_tensors, tensors_in
from itw.data.first_batch import first_batch
from itw.strategies import holdings
from itw.strategies.planning.trace import Trace, Traffic
from itw.trainers.parts import RunParts
from itw.trainers.rehearsal import rehearse

# With one sample, kernels take short cuts and BatchNorm refuses to train.
_SMALL, _MOST_READ = 2, 256


class _Point(NamedTuple):
    size: int
    timeline: Any
    traffic: Traffic


@dataclass
class Curve:
    """The memory at each moment of an update is a line in the size, and the peak is the highest."""

    small: _Point
    large: _Point

    def __post_init__(self) -> None:
        low, high = self.small.timeline, self.large.timeline
        if len(low) != len(high):  # Other operators ran, so only the peaks can be compared.
            low, high = low.max(keepdims=True), high.max(keepdims=True)
        self._slopes = (high - low) / (self.large.size - self.small.size)
        self._bases = high - self._slopes * self.large.size

    def peak(self, size: float) -> float:
        return float((self._bases + self._slopes * size).max())

    def largest(self, limit: float) -> float:
        """The size at which the peak reaches `limit`. Infinite if memory does not grow with it."""
        if self.peak(0) > limit:
            return 0.0
        grows = self._slopes > 0
        return float(((limit - self._bases[grows]) / self._slopes[grows]).min(initial=np.inf))

    def traffic(self, size: float) -> Traffic:
        along = (size - self.small.size) / (self.large.size - self.small.size)
        return self.small.traffic.plus(self.large.traffic, along).plus(self.small.traffic, -along)


class Tracer:
    """Rehearses the updates of a run that was built on fake weights."""

    def __init__(self, trainer: Any, parts: RunParts, trace: Trace, size: int) -> None:
        self._trainer, self._parts, self._trace = trainer, parts, trace
        self._sizes = _SMALL, min(max(size, _SMALL + 1), _MOST_READ)
        self._batch = self._read(self._sizes[1])
        for tensors in holdings.held_by(trainer.strategy, parts.updater.models.modules).values():
            trace.add(tensors)
        self.curve = cache(self._curve)
        self._point(_SMALL, 1)  # Optimizers and engines allocate in their first update.

    def _curve(self, turns: int) -> Curve:
        """For updates of one micro-batch on each worker, or of two."""
        return Curve(*(self._point(size, turns) for size in self._sizes))

    def _point(self, size: int, turns: int) -> _Point:
        trace, batch = self._trace, self._resized(size)
        gc.collect()
        trace.timeline, trace.traffic = [], Traffic()
        with trace:
            on_device = map_tensors(batch, torch.clone)
            rehearse(self._trainer, self._parts, on_device, size, turns, applies=True)
        return _Point(size, np.array(trace.timeline, dtype=float), trace.traffic)

    def _read(self, size: int) -> Any:
        loader = self._trainer.train_dataloader
        loader.recipe.sizes.batch = size
        return first_batch(loader)

    def _resized(self, size: int) -> Any:
        """Rows of the same batch if it has rows, so that both sizes are padded alike."""
        if not (rows := rows_in(self._batch)):
            return self._read(size)
        return map_tensors(self._batch, lambda tensor: tensor[torch.arange(size) % rows])


def rows_in(batch: Any) -> int:
    """The length that all of its tensors share, or 0."""
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors_in(batch)}
    return lengths.pop() if len(lengths) == 1 else 0
