"""Horovod: gradients go through its own all-reduce, bucket by bucket as they become ready.

Its `DistributedOptimizer` is not used, because that drops optimizer state, detaches schedulers and
fixes the number of micro-batches in an update.
"""

import itertools
import os
import time
from typing import Any

import torch
from torch import Tensor, nn

from itw.errors import UnsupportedError
from itw.strategies.compiled_graphs import cut_at_buckets
from itw.strategies.complex_weights import as_real
from itw.strategies.hooked_replica import HookedReplica
from itw.strategies.rider import SLOTS, Rider

_SPIN_SECONDS, _POLL_SECONDS = 0.05, 1e-3
_bucket_numbers = itertools.count()


class _Bucket:
    """Consecutive gradients in one contiguous buffer, of a type that Horovod accepts."""

    def __init__(self, members: dict[int, Tensor], rider: Rider | None) -> None:
        self.members, self.name = members, f"bucket{next(_bucket_numbers)}"
        first = next(iter(members.values()))
        sizes = [parameter.numel() for parameter in members.values()]
        dtype = torch.promote_types(first.dtype, torch.float)
        elements = first.new_zeros(sum(sizes) + SLOTS * bool(rider), dtype=dtype)
        self.buffer, self._rider = as_real(elements).view(-1), rider
        parts = elements[: sum(sizes)].split(sizes)
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, members.values(), strict=True)
        ]
        self.missing = len(members)
        self.handle: int | None = None

    def collect(self) -> None:
        for view, parameter in zip(self.views, self.members.values(), strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad)
        if self._rider:
            self.buffer[-SLOTS:] = self._rider.values

    def deliver(self, used: set[int]) -> None:
        for view, (at, parameter) in zip(self.views, self.members.items(), strict=True):
            parameter.grad = view.to(parameter.dtype) if at in used else None
        if self._rider:
            self._rider.slots.grad = self.buffer[-SLOTS:]


class HorovodReplica(HookedReplica):
    """A whole model whose gradients Horovod averages."""

    strategy: Any

    def _wrap(self) -> None:
        self._in_bf16 = self.reduce_dtype is torch.bfloat16
        alters_mean = self.options.use_adasum or self.options.fp16_allreduce
        if self._in_bf16 and alters_mean:
            raise UnsupportedError(
                "reduce_precision: bf16 cannot go with use_adasum or fp16_allreduce. Use fp16."
            )
        super()._wrap()
        # Adasum weighs each tensor that it is given by itself, and is meant to do so per layer.
        capacity = 0 if self.options.use_adasum else self.options.bucket_cap_mb * 2**20
        groups: list[dict[int, Tensor]] = []
        held, dtype = 0, None
        for at in reversed(self.trained):
            parameter = self.parameters[at]
            if held >= capacity or parameter.dtype != dtype:
                groups.append({})
                held, dtype = 0, parameter.dtype
            groups[-1][at] = parameter
            held += parameter.nbytes
            self.watch(at, parameter)
        if groups and not alters_mean:
            self.rider = self._new_rider()
        self._buckets = [
            _Bucket(members, self.rider if members is groups[-1] else None) for members in groups
        ]
        self._bucket_of = {at: bucket for bucket in self._buckets for at in bucket.members}
        cut_at_buckets(self, self.options.bucket_cap_mb * 2**20)

    def why_not_bitwise(self) -> str:
        options = self.options
        if options.use_adasum or options.fp16_allreduce or options.gradient_predivide_factor != 1:
            return "use_adasum, fp16_allreduce or gradient_predivide_factor. Leave them out."
        return super().why_not_bitwise()

    def begin_backward(self) -> None:
        for bucket in self._buckets:
            bucket.missing, bucket.handle = len(bucket.members), None

    def _on_gradient(self, at: int, parameter: Tensor) -> None:
        if not (self._in_backward and self.runtime.syncs):
            self._reached.add(at)
            return
        bucket = self._bucket_of[at]
        if bucket.handle is not None:
            raise UnsupportedError(
                f"{self.names[at]} got a second gradient in one backward pass. "
                "Use use_reentrant=False for activation checkpointing."
            )
        bucket.missing -= at not in self._reached
        self._reached.add(at)
        if not bucket.missing:
            self._send(bucket)

    def end_backward(self) -> None:
        used = self.reached_anywhere(self.with_gradients())
        if not self.runtime.syncs or not used:
            return
        hvd = self.strategy.hvd
        for bucket in self._buckets:
            if bucket.handle is None:
                self._send(bucket)
        for bucket in self._buckets:
            _wait(hvd, bucket.handle)
            received = hvd.synchronize(bucket.handle)
            if self._in_bf16:
                received = self._share_mean(bucket, received[0])
            bucket.buffer.copy_(received[: len(bucket.buffer)])
            bucket.deliver(used)

    def _send(self, bucket: _Bucket) -> None:
        hvd, options = self.strategy.hvd, self.options
        bucket.collect()
        self.strategy.job.engine_calls += 1
        if self._in_bf16:
            padding = -len(bucket.buffer) % hvd.size()
            rounded = nn.functional.pad(bucket.buffer.bfloat16(), (0, padding))
            bucket.handle = hvd.alltoall_async(rounded.view(torch.uint8), name=bucket.name)
            return
        in_fp16 = options.fp16_allreduce or self.reduce_dtype
        compression = hvd.Compression.fp16 if in_fp16 else hvd.Compression.none
        bucket.handle = hvd.allreduce_async_(
            compression.compress(bucket.buffer)[0],
            name=bucket.name,
            op=hvd.Adasum if options.use_adasum else hvd.Average,
            prescale_factor=1 / options.gradient_predivide_factor,
            postscale_factor=options.gradient_predivide_factor,
        )

    def _share_mean(self, bucket: _Bucket, parts: Tensor) -> Tensor:
        """Horovod cannot add bf16, so each worker gets the bytes of a part, and averages that."""
        hvd = self.strategy.hvd
        mean = parts.view(torch.bfloat16).view(hvd.size(), -1).mean(0)
        self.strategy.job.engine_calls += 1
        handle = hvd.allgather_async(mean.view(torch.uint8), name=f"{bucket.name} mean")
        _wait(hvd, handle)
        return hvd.synchronize(handle).view(torch.bfloat16)


def _wait(hvd: Any, handle: int | None) -> None:
    """Horovod's own wait holds the interpreter, and with it the watchdog."""
    # Waking from a sleep takes longer than a small all-reduce does.
    spin_until = time.monotonic() + _SPIN_SECONDS
    while not hvd.poll(handle):
        os.sched_yield() if time.monotonic() < spin_until else time.sleep(_POLL_SECONDS)
