"""A model under `fully_shard`, with a unit for each block and one for the rest."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from itw.data.batches import tensors_in
from itw.errors import StrategyError, UnsupportedError
from itw.strategies._compat import backward_pass_id, outside_transforms
from itw.strategies.derivatives import DerivativePasses
from itw.strategies.fsdp import _compat
from itw.strategies.fsdp._compat import initialize_root, local_elements, shard_unit, storage_id
from itw.strategies.fsdp.block_hooks import around_fsdps_hooks
from itw.strategies.fsdp.gradient_hooks import GradientHooks
from itw.strategies.fsdp.layout import Layout
from itw.strategies.fsdp.local_steps import step_own_parts
from itw.strategies.fsdp.weight_edits import Gathered, keep_edits, pin_parameters
from itw.strategies.hooked_replica import HookedReplica
from itw.strategies.modules import Holder, changes_recorded, find_blocks, owning_their_parameters
from itw.strategies.owners.stepping import shard_optimizer
from itw.strategies.owners.whole_view import WholeView
from itw.strategies.scripted import inside_scripts
from itw.strategies.shards import keepers_of, original_of, shard_of, stepped_by

# Below these, a block's own collectives cost more than its parameters' memory.
_SMALLEST_BLOCK, _SMALLEST_MODEL = 1 << 16, 1 << 20
_IN_STEP = (
    "Under FSDP every worker must run the model and each of its blocks as often as the others, and "
    "in the same order. Leave a module whose use depends on the batch out of the strategy's "
    "`blocks` (`blocks: []` leaves all out), call `generate` on every worker, or use the ddp "
    "strategy."
)
_forerunners = WeakIdKeyDictionary()
"""For a shard, those of earlier engines that are still held. They share its memory."""


class FSDPReplica(HookedReplica):
    """This worker's shard of each parameter, gathered unit by unit for a pass."""

    shards_gradients = has_dtensors = True
    _is_open = False

    def _may_halve(self) -> bool:
        return True

    def start(self) -> None:
        self.layout = Layout(self.strategy, self.module, self.options.tensor_plan, self.undo)
        self.plan, self.has_dtensors = self.layout.plan, not self.layout.cuts
        self.copies.split = [at for at, p in enumerate(self.originals) if p in self.layout.cuts]
        super().start()

    def _wrap(self) -> None:
        blocks = self._blocks()
        index = {original: at for at, original in enumerate(self.originals)}
        self._places = {
            index[parameter]: (owner, name)
            for owner in self.module.modules()
            for name, parameter in owner._parameters.items()
            if parameter is not None
        }
        self._unwatched = set(self.trained)
        self._gathered: dict[int, Gathered] = {}
        self._hooks = {at: GradientHooks(self.originals[at]) for at in self.trained}
        self._earlier: set[int] = set()
        self._derivatives = DerivativePasses()
        self._unreplicated: set[int] = set()
        """The parameters whose gradients still differ between the copies of a shard."""
        self._starts: dict[int, int] = {}
        self._holder = Holder(self.module)
        self._units: list[Any] = [*blocks, self._holder]
        self._members: dict[nn.Module, tuple[int, ...]] = {}
        with changes_recorded(self.module, self.undo):
            for unit in self._units:
                self._members[unit] = tuple(index[p] for p in unit.parameters() if p in index)
                self._shard(unit, self._members[unit])
            initialize_root(self._holder)
            halved = {self.parameters[index[each]]: self.runtime.half for each in self.halved}
            for unit in self._units:
                _compat.set_dtypes(unit, halved, self.reduce_dtype)
            self._gather_once()
            for block, following in pairwise(reversed(blocks)):
                block.register_forward_pre_hook(_hook(prefetch, following))
            for owner in self.module.modules():
                if owner._parameters or owner in blocks:
                    pin_parameters(owner)
                vars(owner)["zero_grad"] = MethodType(self._zero_grad, owner)
            for part in self.parts:
                part.register_forward_pre_hook(self._opening_hook(), prepend=True)
            self.module.register_forward_hook(_hook(self._close))
        self.layout.finish(self.parameters, self.undo)
        self.strategy.broadcast_in_place(self.module.buffers())
        self._storages = list(map(storage_id, self.parameters))
        self._steps_shards: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()
        self.undo.enter_context(register_optimizer_step_pre_hook(self._before_any_step))
        handles = dict(zip(self.originals, self.parameters, strict=True))
        for optimizer in self.optimizers:
            shard_optimizer(self, optimizer, handles)
        step_own_parts(self.undo, has_complex=any(each.is_complex() for each in self.originals))
        self.require_lockstep(_IN_STEP)
        names = {module: f"the block {name}" for name, module in self.module.named_modules()}
        for unit in self._units:
            self._announce(unit, names.get(unit, "the model"))
            _compat.allow_derivatives(unit, self._derivatives)

    def _announce(self, unit: nn.Module, name: str) -> None:
        about_to_gather = self.announcer(f"gather {name}")

        def gather() -> None:
            about_to_gather()
            self.copies.replaced(self._members[unit])

        _compat.before_collectives(unit, gather, self.announcer(f"reduce the gradient of {name}"))

    def _before_any_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Also for an optimizer that `distributed` was not given."""
        if WholeView.open_views:  # One optimizer's step calls another's.
            return
        if optimizer not in self._steps_shards:
            stepped = stepped_by(optimizer)
            if not set(map(original_of, stepped - set(self.parameters))).isdisjoint(self.originals):
                raise StrategyError(
                    "This optimizer was built before FSDP replaced the parameters, so it trains "
                    "nothing. Pass it to strategy.distributed(), or build it afterwards."
                )
            self._steps_shards[optimizer] = not stepped.isdisjoint(self.parameters)
            is_new = optimizer not in self.optimizers and not keepers_of(optimizer)
            if self._steps_shards[optimizer] and is_new:
                shard_optimizer(self, optimizer, {})
        if self._steps_shards[optimizer]:
            if self._unreplicated:
                raise StrategyError(
                    "These gradients were not averaged over the workers, because the last backward "
                    "pass ran inside no_sync(). Leave an update's last micro-batch outside it."
                )
            self.settle()
            self.copies.before_step()

    def _blocks(self) -> list[nn.Module]:
        patterns = None if self.is_guest else self.options.blocks
        blocks = find_blocks(self.module, patterns)
        if patterns is None:
            large = _size(self.module) >= _SMALLEST_MODEL
            blocks = [block for block in blocks if large and _size(block) >= _SMALLEST_BLOCK]
        # Tied weights must sit in one shard group, and inner blocks be sharded before outer ones.
        chosen = set(owning_their_parameters(self.module, blocks)) - inside_scripts(self.module)
        return [module for module in reversed(list(self.module.modules())) if module in chosen]

    def _shard(self, unit: Any, members: tuple[int, ...]) -> None:
        layout, shapes = self.layout, {at: self.originals[at].shape for at in members}
        for original in map(self.originals.__getitem__, members):
            original.data = layout.own_piece(original)
        reshard = self.options.reshard_after_forward and unit is not self._holder
        with nullcontext() if unit is self._holder else around_fsdps_hooks(unit):
            offload = self.options.offload_parameters
            shard_unit(unit, layout.device_mesh, reshard, self.undo, offload=offload)
        unit.register_forward_pre_hook(_hook(self._watch_gathered, unit))
        if unit is not self._holder:
            unit.register_forward_hook(_hook(self._keep_edits, members), prepend=True)
        for at in members:
            original, (owner, name) = self.originals[at], self._places[at]
            self.parameters[at] = owner._parameters[name]  # type: ignore[assignment]
            self._starts[at] = layout.mark(self.parameters[at], original, shapes[at])
            original.data = original.data.new_empty(0)

    def _gather_once(self) -> None:
        """Made by a first pass under `inference_mode`, the whole copies could never train."""
        for unit in self._units:
            unit.unshard()
            unit.reshard()

    def _opening_hook(self) -> Callable[..., None]:
        return lambda module, args: self.open() if module in self.parts else None

    def _close(self) -> None:
        # No backward pass will put the shards back, and a user's loop expects their gradients.
        if not (torch.is_grad_enabled() or self.runtime.in_trainer):
            self.settle()

    def _zero_grad(self, owner: nn.Module, *args: Any, **kwargs: Any) -> None:
        """After a forward pass the module holds gathered copies, but shards have gradients."""
        own = set(owner.parameters())
        if owner in self.parts:
            self._zeroed_by_hand()
        hidden = [self.parameters[at] for at, g in self._gathered.items() if g.whole in own]
        type(owner).zero_grad(owner, *args, **kwargs)
        nn.ParameterList(hidden).zero_grad(*args, **kwargs)

    def _zeroed_by_hand(self) -> None:
        for unit in self._units if self._unreplicated else ():
            _compat.drop_unreplicated(unit)
        self._unreplicated = set()

    def discard(self) -> None:
        super().discard()
        self._zeroed_by_hand()

    def _watch_gathered(self, unit: Any) -> None:
        # Gradients arrive at the gathered parameters, which exist only from their first use.
        for at in self._members[unit]:
            if (gathered := self._gathered.get(at)) is None:
                gathered = Gathered(*self._places[at], self.parameters[at], self._starts[at])
                self._gathered[at] = gathered
            if not gathered.is_in_memory:  # torch 2.8 does not gather for a second recomputation.
                unit.unshard()
            # Activation checkpointing may have made an assignment again, in the backward pass.
            gathered.return_to_buffer(with_values=False)
            gathered.share_freezing()
            if backward_pass_id() == -1:
                gathered.note_if_offloaded()
            if at in self._unwatched and gathered.whole.requires_grad:
                self._unwatched.remove(at)
                self.watch(at, gathered.whole)
                self.layout.weigh_gradient(self.originals[at], gathered.whole)
                gathered.whole.register_post_accumulate_grad_hook(_compat.late_gradient_hook(unit))
            if gathered.whole.requires_grad and at in self._hooks:
                self._hooks[at].carry_over(self.parameters[at], gathered.whole)

    def _keep_edits(self, *units: tuple[int, ...]) -> None:
        for members in filter(None, units):
            if (first := self._gathered.get(members[0])) and first.is_in_memory:
                copies = [self._gathered[at] for at in members]
                keep_edits(copies)
                self.copies.note(members, (c.whole for c in copies), (c.bits for c in copies))

    def open(self) -> None:
        if not self._is_open:
            self._is_open = bool(self.trained)  # Or no `end_backward` would say otherwise.
            self._holder(lambda: None)

    def _arm(self, result: Any) -> Any:
        self._is_open = True
        self._keep_edits(*self._members.values())
        self._holder(lambda: tensors_in(result))
        return super()._arm(result)

    def begin_backward(self) -> None:
        self._earlier = self.with_gradients() | self._unreplicated
        if self.layout.mesh.replicate.size > 1:  # Once an update, since it crosses the nodes.
            self._holder.set_requires_all_reduce(self.runtime.syncs)  # type: ignore[operator]
        self._derivatives.note()

    def end_backward(self) -> None:
        if self._derivatives.holds_weights:
            if self._derivatives.is_running() and not self._reached:
                return
            self._drop_gathered()
        self._is_open = False
        reached = self.reached_anywhere(self._earlier)
        for at in set(self.trained) - reached:
            self.parameters[at].grad = None
        if self.layout.has_copies and self._reached:
            self._unreplicated = set() if self.runtime.syncs else reached
            if self.runtime.syncs:
                self.layout.average_unsplit(zip(self.originals, self.parameters, strict=True))

    def _replace_shard(self, at: int, part: Tensor) -> None:
        self._gathered.pop(at, None)
        _compat.replace_local(self.parameters[at], part)

    def succeed(self, at: int, earlier: Tensor) -> None:
        shard = self.parameters[at]
        _compat.share_gradient_hooks(earlier, shard)
        _forerunners[shard] = forerunners = _forerunners.pop(earlier, WeakIdKeyDictionary())
        forerunners[earlier] = None
        for each in forerunners:
            _compat.replace_local(each, local_elements(shard))

    def gradients(self) -> list[Tensor]:
        return [local_elements(p.grad) for p in self.parameters if p.grad is not None]

    def counted(self, gradients: list[Tensor]) -> list[Tensor]:
        shards = (shard_of(p) for p in self.parameters if p.grad is not None)
        return [each for each, shard in zip(gradients, shards, strict=True) if not shard.is_copy]

    def _drop_gathered(self) -> None:
        self._derivatives.holds_weights = False
        for unit in self._units:
            _compat.drop_gathered(unit)

    def settle(self) -> None:
        super().settle()
        self._is_open = False
        self._keep_edits(*self._members.values())
        self._drop_gathered()
        for name, parameter, was in zip(self.names, self.parameters, self._storages, strict=True):
            if storage_id(parameter) != was:
                raise UnsupportedError(
                    f"The .data of {name} was replaced, which has no effect on a shard under FSDP. "
                    "Change it in place, as in `weight.data.copy_(new)`."
                )


def _hook(method: Callable[..., None], *args: Any) -> Callable[..., None]:
    """A function rather than a method, so that a deep copy of the module leaves the engine out."""

    def hook(*_: Any) -> None:
        with outside_transforms():
            method(*args)

    return torch.compiler.disable(hook)


def prefetch(block: nn.Module, *_: Any) -> None:
    """Gather the next block while this one computes. FSDP does so itself in the backward pass."""
    if backward_pass_id() == -1:
        _compat.start_gather(block)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
