"""ZeRO 1 and 2: whole weights on every worker, over sharded optimizer state and fp32 masters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from itw.strategies._compat import edit_count
from itw.strategies.compiled_graphs import cut_at_buckets
from itw.strategies.copies import bits_of
from itw.strategies.deepspeed import _compat
from itw.strategies.deepspeed.gradient_guard import StandIns
from itw.strategies.deepspeed.other_types import OtherTypes
from itw.strategies.deepspeed.stage0 import Stage0
from itw.strategies.owners.stepping import shard_optimizer
from itw.strategies.precision import merge_edits
from itw.strategies.shards import Shard, fill, join_all, mark_shard, shard_of, unmark_shard

_LAYOUT = ("device", "dtype", "shape")


class Stages1And2(Stage0):
    """Sharded optimizer state, and at stage 2 sharded gradients.

    Where the optimizer's masters are not the weights themselves, being offloaded or wider, the
    masters are what a parameter's shard means.
    """

    shards_gradients = True
    _take: Callable[[int, Shard], None] | None = None
    _in_step = (
        "Under ZeRO 1-2 every worker must use the same parameters in the same order, which "
        "find_unused_parameters does not change. Use zero_stage 0, or the ddp strategy."
    )

    def _wrap(self) -> None:
        self._unrounded: dict[Tensor, Tensor] = {}
        self._slices: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._mastered: dict[Tensor, Tensor] = {}
        self._shown: set[Tensor] = set()
        self._others = OtherTypes(self.strategy, self.undo)
        for original in self.originals:  # The optimizer's `zero_grad` will not reach these.
            original.grad = None
        super()._wrap()
        if self.halved:
            self._keep_gradients_exact()
        self._copied = [pair for pair in self._buffers() if not _share(*pair)]
        self._homes = {self.originals[at]: self.originals[at].data for at in self.trained}
        for at in self.trained:
            original, shape = self.originals[at], self._shapes[at]
            if self._is_beside_engine(original):
                announce = self.announcer(f"reduce the gradient of {self.names[at]}")
                own = self._others.adopt(original, shape, announce)
                self._slices[at] = own, own, 0
                continue
            buffer, offset, start, count = self._locate(original, shape.numel())
            handle = nn.Parameter(buffer.data[offset : offset + count])
            mark_shard(handle, original, shape, start)
            self._slices[at] = handle, buffer, offset
            if original in self.halved:  # DeepSpeed has made its master from the rounded weights.
                self._restore_master(handle, self._unrounded.pop(original))
            if any(buffer is master for master, _ in self._copied):
                self._mastered[original] = handle
                self._mark(original)
                self.undo.callback(unmark_shard, original)
        self._mark_weights()
        handles = {self.originals[at]: held[0] for at, held in self._slices.items()}
        for optimizer in self.optimizers:
            shard_optimizer(self, optimizer, handles)
        self._bits = [bits_of(home) for home in self._homes.values()]
        self._in_step_with: Any = None
        self._announce()
        # Without either, ZeRO reduces only after the backward pass.
        if self._config.stage == 2 or (self._config.stage == 1 and self.zero.overlap_comm):
            cut_at_buckets(self, self.zero.reduce_bucket_size * (2 if self.halved else 4))
        self._intercept_zero_grad(self.module)
        self._stand_ins = StandIns()
        self.undo.callback(self._stand_ins.remove, checked=False)

    def _mark_weights(self) -> None:
        """They are whole."""

    def _may_halve(self) -> bool:
        return True

    def _place(self, config: dict[str, Any]) -> None:
        super()._place(config)
        for parameter in self.halved:
            self._unrounded[parameter] = parameter.data.cpu()
            parameter.data = parameter.data.to(self.runtime.half)

    def _restore_master(self, handle: Tensor, unrounded: Tensor) -> None:
        fill(shard_of(handle), unrounded)

    def _keep_gradients_exact(self) -> None:
        _compat.sum_gradients_in_fp32(self.zero, self.reduce_dtype or torch.float)

    def _mark(self, original: Tensor) -> None:
        master, shape, start, *_ = shard_of(self._mastered[original])
        assert start is not None
        mark_shard(original, original, shape, start, lambda _: master)

    def _announce(self) -> None:
        """ZeRO fills its buckets with whatever gradient comes next."""
        self.require_lockstep(self._in_step)
        self._announce_reductions()
        finish, step = map(self.announcer, ("finish the backward pass", "step the optimizer"))
        _compat.before_call(self.zero, "independent_gradient_partition_epilogue", finish)
        _compat.before_call(self.engine, "step", step)

    def _announce_reductions(self) -> None:
        zero, about_to = self.zero, self.strategy.job.lockstep.about_to
        actions = {
            zero.get_param_id(self.originals[at]): self.labelled(
                f"reduce the gradient of {self.names[at]}"
            )
            for at in self.trained
            if not self._is_beside_engine(self.originals[at])
        }

        def announce(*_: Any) -> None:
            held = [at for bucket in zero.ipg_buckets.values() for _, _, at in bucket.params]
            if held:
                about_to("\n".join(map(actions.__getitem__, held)))

        _compat.before_call(zero, "reduce_ipg_grads", announce)

    def _buffers(self) -> list[tuple[Tensor, Tensor]]:
        """Each flat buffer that the optimizer works on, with the weights that it is copied to."""
        rank, zero = self.strategy.global_rank(), self.zero
        weights = [partitions[rank] for partitions in zero.parallel_partitioned_bit16_groups]
        return list(zip(zero.single_partition_of_fp32_groups, weights, strict=True))

    def _locate(self, parameter: Any, elements: int) -> tuple[Tensor, int, int, int]:
        """This worker's slice: its buffer, its offset there and in the parameter, its length."""
        # By address, since some of ZeRO's options reorder and pad the flat buffer.
        buffer, weights = self._buffers()[-(parameter in self.halved)]
        begin = parameter.storage_offset() - weights.storage_offset()
        offset, end = max(begin, 0), min(begin + elements, weights.numel())
        if end <= offset:
            return buffer, 0, elements, 0
        return buffer, offset, offset - begin, end - offset

    def _accepts_new_groups(self) -> bool:
        return False  # The optimizer works on slices, which a new group would not hold.

    def begin_backward(self) -> None:
        self._stand_ins.remove(checked=True)
        super().begin_backward()

    def end_backward(self) -> None:
        self._used |= self.reached_anywhere(set())
        self._epilogue()
        if self.runtime.syncs:
            self._stand_ins.place(
                each for at in self._used for each in (self.originals[at], self._slices[at][0])
            )

    def _run_engine(self, *, apply: bool) -> None:
        self._stand_ins.remove(checked=apply)
        if self._pending:
            self._before_engine_step()
            self.copies.before_step()
            super()._run_engine(apply=apply)
            self._others.gradients.clear()
            self._in_step_with = self._fingerprint()

    def _before_engine_step(self) -> None:
        self._heed_edits()
        self.copies.note(tuple(self.trained), self._homes, self._bits)
        self.copies.replaced(tuple(self.trained))

    def _heed_edits(self) -> None:
        """The step works on the flat buffers, and would undo a change that did not reach them."""
        for parameter, home in self._homes.items():
            if parameter.data_ptr() != home.data_ptr() and parameter not in self._shown:
                parameter.data = home.copy_(parameter.data)
        if self._in_step_with is None or self._in_step_with != self._fingerprint():
            for master, weights in self._copied:
                merge_edits(master.detach(), weights.detach())

    def _fingerprint(self) -> Any:
        """Tells that the weights are unchanged, where comparing would copy them off the device."""
        if not self._config.offload_optimizer:
            return None
        sums = [int(bits_of(weights).sum(dtype=torch.int32)) for _, weights in self._copied]
        return sums, sum(map(edit_count, self._homes))

    def gradients(self) -> list[Tensor]:
        return [*self._engines_gradients(), *self._others.gradients.values()]

    def _engines_gradients(self) -> list[Tensor]:
        if not self._pending:
            return []
        if self._config.offload_optimizer:
            _compat.wait_for_offload(self.zero)
            return [master.grad for master, _ in self._buffers() if master.grad is not None]
        return [part for parts in self.zero.averaged_gradients.values() for part in parts or ()]

    def _on_relay(self, buffers: list[Tensor]) -> None:
        """DeepSpeed steps one buffer at a time, but an optimizer may count its calls."""
        if not self._applying:
            return
        for at, (handle, buffer, _) in self._slices.items():
            if at in self._used and handle.numel() and any(buffer is given for given in buffers):
                if self._take:
                    self._take(at, shard_of(self._gradient_of(at), like=handle))
                else:
                    handle.grad = self._gradient_of(at)
        last = self._buffers()[-1][0]
        if not self._take and any(last is given for given in buffers):
            self._others.give_gradients()
            super()._on_relay(buffers)
            self._others.spread()
            for handle, _, _ in self._slices.values():
                handle.grad = None
            for master, weights in self._copied:
                if master is not last:  # DeepSpeed has copied these already, before their step.
                    weights.detach().copy_(master.detach())

    def take_gradients(self, take: Callable[[int, Shard], None]) -> None:
        self._take = take  # Only in its step does ZeRO lay them out as the weights are.
        try:
            for at, (handle, _, _) in self._slices.items():
                if handle in self._others.gradients:
                    take(at, shard_of(self._others.gradients[handle], like=handle))
            self.step()
        finally:
            self._take = None

    def _gradient_of(self, at: int) -> Tensor:
        handle, buffer, offset = self._slices[at]
        assert buffer.grad is not None
        return buffer.grad[offset : offset + handle.numel()]

    def discard(self) -> None:
        self._run_engine(apply=False)  # Only a step clears ZeRO's gradient buffers.
        super().discard()

    def _zeroed_by_hand(self) -> None:
        self._run_engine(apply=False)

    def settle(self) -> None:
        super().settle()
        self._heed_edits()

    def weights_changed(self) -> None:
        for master, weights in self._copied:
            weights.detach().copy_(master.detach())
        self._spread_weights()

    def handles_changed(self) -> None:
        self._others.spread()
        self.weights_changed()
        if not self._copied and self._config.stage < 3:
            _compat.gather_weights(self.zero)

    def _spread_weights(self) -> None:
        if self._copied:
            _compat.gather_weights(self.zero)

    @contextlib.contextmanager
    def unrounded(self, module: nn.Module) -> Iterator[None]:
        wanted = [p for p in module.parameters() if p in self._mastered and p not in self._shown]
        self._heed_edits()
        with contextlib.ExitStack() as undo:
            joined = join_all(self.strategy, list(map(shard_of, wanted)))
            for parameter, whole in zip(wanted, joined, strict=True):
                parameter.data = whole
                unmark_shard(parameter)
                self._shown.add(parameter)
                undo.callback(self._take_back, parameter)
            yield

    def _take_back(self, parameter: Tensor) -> None:
        self._shown.remove(parameter)
        self._mark(parameter)
        fill(shard_of(parameter), parameter.data)
        parameter.data = self._homes[parameter].copy_(parameter.data)

    def release(self, *, gather: bool) -> None:
        self._heed_edits()
        super().release(gather=gather)
        for parameter, home in self._homes.items():
            if parameter.data_ptr() == home.data_ptr():  # In the flat buffer that all share.
                dtype = torch.promote_types(parameter.dtype, torch.float)
                parameter.data = parameter.data.to(dtype, copy=True)


def _share(master: Tensor, weights: Tensor) -> bool:
    """Let one copy serve both, unless the optimizer's is wider or offloaded from a GPU."""
    if possible := all(getattr(master, k) == getattr(weights, k) for k in _LAYOUT):
        master.data = weights.data
    return possible
