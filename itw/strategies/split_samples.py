"""The workers' side of `itw.sample`: when a split is in force, and how the parts are exchanged."""

from __future__ import annotations

import contextlib
import sys
import traceback
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from itw.errors import ConfigurationError, UnsupportedError, WorkerMismatchError
from itw.messages import warn
from itw.strategies import _compat
from itw.strategies.core import StrategyCore
from itw.strategies.partners import DrawWatch
from itw.strategies.subgroup import Subgroup, part_sizes, resized

_DRAWS = (
    "Random numbers are drawn while a sample is split, as by dropout. Drawn for a part, they are "
    "not those that one process draws, and every part gets the same ones. To match one process, "
    "draw the whole tensor and give it to itw.sample.split. Dropout2d and the like, which drop "
    "whole channels, do match."
)
# A module's own state, because a GPU runs the backward pass, and so recomputation, in a thread.
_running: list[SplitSamples] = []


def current() -> SplitSamples | None:
    """The split that is in force. Under a trainer, only steps run on all workers together."""
    if not _running:
        return None
    runtime = _running[-1].strategy.runtime
    return _running[-1] if runtime.in_micro_batch or not runtime.in_trainer else None


def refuse_while_loading() -> None:
    """A dataset would be handed the whole, which the model would then take for a part."""
    frames = traceback.walk_stack(sys._getframe()) if _running else ()
    if any(frame.f_globals.get("__name__", "").startswith("itw.data.") for frame, _ in frames):
        raise UnsupportedError(
            "itw.sample.split was called while data was being loaded. Let the dataset return "
            "whole samples, and split them in the model or in the step."
        )


@contextlib.contextmanager
def splitting(strategy: StrategyCore) -> Iterator[None]:
    """Held from the strategy's `init` to its `clean_up`."""
    _running.append(split := SplitSamples(strategy))
    try:
        yield
    finally:
        _running.remove(split)


def warn_of_local_statistics(strategy: StrategyCore, module: nn.Module) -> None:
    """These cannot tell which dimension is split. A trainer sees to BatchNorm, which need not."""
    kinds = (nn.GroupNorm, _InstanceNorm, *([] if strategy.runtime.in_trainer else [_BatchNorm]))
    found = dict.fromkeys(type(x).__name__ for x in module.modules() if isinstance(x, kinds))
    if found and strategy.is_main_worker:
        warn(
            f"Given a part of a sample, {' and '.join(found)} would take statistics of that part "
            "alone, unlike one process. Use itw.sample.swap or itw.sample.join around such a "
            "layer, and check the result with `itw verify`."
        )


class SplitSamples:
    """What `itw.sample` does among several workers. Each `dim` is 0 or more."""

    def __init__(self, strategy: StrategyCore) -> None:
        self.strategy = strategy
        self.group = Subgroup(strategy.job, strategy.worker_mesh.sample)
        self._draws = DrawWatch(strategy, _DRAWS)
        self._micro_batch = 0

    def split(self, whole: Tensor, dim: int) -> Tensor:
        self._require_cells(whole, dim)
        self._watch().begin()
        part = _no_derivative(whole, "split").tensor_split(self.group.size, dim)[self.group.index]
        return part.clone()  # A view would keep the whole in memory.

    def join(self, part: Tensor, dim: int) -> Tensor:
        self._watch().check()
        sizes = self._sizes(f"join(dim={dim})", part, dim)
        return _no_derivative(self.group.join(part, dim, sizes), "join")

    def mean(self, part: Tensor) -> Tensor:
        self._watch().check()
        count = sum(self._sizes("mean()", part.reshape(-1), 0))
        wide = torch.promote_types(part.dtype, torch.float32)
        total = self.group.sum(part.sum(dtype=wide))
        return _no_derivative((total / count).to(part.dtype), "mean")

    def swap(self, part: Tensor, split_dim: int, join_dim: int) -> Tensor:
        self._watch().check(ends=False)
        self._require_cells(part, split_dim)
        sizes = self._sizes(f"swap(split_dim={split_dim}, join_dim={join_dim})", part, join_dim)
        own = part_sizes(part.shape[split_dim], self.group.size)[self.group.index]
        shapes = [resized(resized(part.shape, split_dim, own), join_dim, size) for size in sizes]
        received = self.group.trade(part.tensor_split(self.group.size, split_dim), shapes)
        return torch.cat(received, join_dim)

    def edges(self, part: Tensor, dim: int, width: int, periodic: bool) -> tuple[Tensor, Tensor]:
        """The cells that lie just before this part and just after it."""
        self._watch().check(ends=False)
        sizes = self._sizes(f"halo(dim={dim}, width={width}, periodic={periodic})", part, dim)
        if width > min(sizes):
            raise ConfigurationError(
                f"A halo of {width} is wider than a part: {sum(sizes)} cells are split into "
                f"{', '.join(map(str, sizes))}. Choose a width of at most {min(sizes)}, or a "
                f"workers_per_sample of at most {max(sum(sizes) // width, 1)}."
            )
        size, index = self.group.size, self.group.index
        before, after = (index - 1) % size, (index + 1) % size
        first, last = part.narrow(dim, 0, width), part.narrow(dim, sizes[index] - width, width)
        # Of two workers, each is the other's neighbour on both sides.
        sent = [part.narrow(dim, 0, 0)] * size
        sent[before] = first
        sent[after] = torch.cat([sent[after], last], dim)
        received = self.group.trade(sent, [each.shape for each in sent])
        lower = received[before].narrow(dim, -width, width)
        upper = received[after].narrow(dim, 0, width)
        # The outer edges stay in the graph, since every worker must run the same backward pass.
        outside = torch.ones((), dtype=torch.bool, device=part.device)
        if index == 0 and not periodic:
            lower = lower.masked_fill(outside, 0)
        if index == size - 1 and not periodic:
            upper = upper.masked_fill(outside, 0)
        return lower, upper

    def _watch(self) -> DrawWatch:
        if self._micro_batch != (latest := self.strategy.runtime.micro_batches):
            self._micro_batch = latest
            self._draws.forget()
        return self._draws

    def _require_cells(self, tensor: Tensor, dim: int) -> None:
        if (cells := tensor.shape[dim]) < self.group.size:
            raise ConfigurationError(
                f"Dimension {dim} of a tensor of shape {tuple(tensor.shape)} cannot be split over "
                f"{self.group.size} workers. Split another, or choose a workers_per_sample of at "
                f"most {max(cells, 1)}."
            )

    def _sizes(self, call: str, part: Tensor, dim: int) -> list[int]:
        """Each part's size along `dim`. Unlike calls would mix their values, or hang."""
        shape = ", ".join("*" if at == dim else str(size) for at, size in enumerate(part.shape))
        trains = part.requires_grad and torch.is_grad_enabled()
        call = f"itw.sample.{call} on {part.dtype}[{shape}]" + " with a gradient" * trains
        codes, sizes = zip(
            *self.group.table([zlib.crc32(call.encode()), part.shape[dim]]), strict=True
        )
        if len(set(codes)) > 1:
            calls = zip(self.group.ranks, self.group.objects(call), strict=True)
            (one, ones), *rest = calls
            other, others = next(each for each in rest if each[1] != ones)
            raise WorkerMismatchError(
                f"Worker {one} called {ones}, but worker {other} called {others}. Workers that "
                "share a sample must make the same calls, on parts that differ only along the "
                "dimension that is split."
            )
        return list(map(int, sizes))


def _no_derivative(tensor: Tensor, call: str) -> Tensor:
    """Each worker has its own copy of a whole, so `autograd.grad` would count it once for each."""

    def refuse(gradient: Tensor) -> None:
        if not _compat.accumulates_gradients():
            raise UnsupportedError(
                f"torch.autograd.grad cannot pass through itw.sample.{call}. Split the input "
                "first, take the derivative of this worker's part of the output with respect to "
                "that part, and join or average afterwards."
            )

    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.view_as(tensor)
        tensor.register_hook(refuse)
    return tensor
