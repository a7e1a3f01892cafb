"""ZeRO 3: the weights are sharded too, and each module's are gathered while it runs."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from itw.errors import UnsupportedError
from itw.strategies._compat import edit_count
from itw.strategies.deepspeed import _compat
from itw.strategies.deepspeed.reuse import index_reuse
from itw.strategies.deepspeed.stage0 import Stage0
from itw.strategies.deepspeed.stages1and2 import Stages1And2
from itw.strategies.deepspeed.weight_edits import DataEditCounter
from itw.strategies.derivatives import DerivativePasses
from itw.strategies.forwards import hooks_that_keep_repeats
from itw.strategies.hidden_outputs import put_back, show_hidden
from itw.strategies.shards import mark_shard, rebind, shard_of, unmark_shard

_IN_STEP = (
    "Under ZeRO 3 every worker must run the same modules, as often as the others and in the "
    "same order. Name the module that chooses among them in zero_optimization.leaf_module, and "
    "call `generate` on every worker. Training must also use the same parameters on each, "
    "which find_unused_parameters does not change: that needs zero_stage 0 or ddp."
)


class ShardedWeights(Stage0):
    """ZeRO 3 without an optimizer, for a frozen model. `Stage3` adds the training."""

    shards_gradients = True

    def _wrap(self) -> None:
        super()._wrap()
        self._gatherer = getattr(self.zero, "parameter_offload", self.zero)
        self._mark_weights()
        own, persistent = set(self.originals), self._gatherer.persistent_parameters
        persistent[:] = [each for each in persistent if each in own]  # Not a `stand_in`.
        for optimizer in () if self.trained else self.optimizers:
            rebind(optimizer, {})  # A frozen weight is empty here, and its state must be too.
        self._announce_gathers()
        passes = self._derivatives = DerivativePasses()
        _compat.before_call(self._gatherer, "pre_sub_module_backward_function", passes.note)
        _compat.hold_weights_while(self._gatherer, lambda: passes.holds_weights)
        index_reuse(self._gatherer.get_param_coordinator())
        _compat.allow_transforms(self.module, self._gatherer, passes.hold)
        for owner, restore in self._after_deepspeeds_hooks:
            self.undo.enter_context(owner.register_forward_pre_hook(restore, with_kwargs=True))
        for owner in filter(_may_hide_outputs, self.module.modules()):
            self.undo.enter_context(owner.register_forward_hook(put_back))
        _compat.gather_when_read(self.module, lambda: self.runtime.in_micro_batch)
        edits = DataEditCounter(self._gatherer.fast_sharding_for_leaf_module)
        edits.start(self.originals, self.undo)
        self._versions = list(map(edit_count, self.originals))
        # DeepSpeed's hooks are on the container, which is never called.
        for part in self.parts if self.parts != [self.module] else ():
            self.undo.enter_context(part.register_forward_pre_hook(self._enter, prepend=True))
            self.undo.enter_context(part.register_forward_hook(self._leave))

    def _mark_weights(self) -> None:
        for parameter, shape in zip(self.originals, self._shapes, strict=True):
            if shard_of(parameter).start is None:
                start, count = self._span(parameter, shape.numel())
                mark_shard(parameter, parameter, shape, start, _first_elements(count))
                self.undo.callback(unmark_shard, parameter)

    def _announce_gathers(self) -> None:
        self.require_lockstep(_IN_STEP)
        gatherer, modules = self._gatherer, dict(self.module.named_modules())

        def before_each_module(method: str, verb: str) -> None:
            announce = {m: self.announcer(f"{verb} {n or 'the model'}") for n, m in modules.items()}
            _compat.before_call(gatherer, method, lambda module: announce[module]())

        before_each_module("pre_sub_module_forward_function", "run")
        before_each_module("pre_sub_module_backward_function", "run the backward pass of")
        begin = self.announcer("begin a forward pass")
        _compat.before_call(gatherer.get_param_coordinator(), "reset_step", begin)
        for name, parameter in zip(self.names, self.originals, strict=True):
            # For a parameter that is read outside its own module's forward pass.
            _compat.before_call(parameter, "all_gather", self.announcer(f"gather {name}"))

    def _place(self, config: dict[str, Any]) -> None:
        import deepspeed

        offload = "cpu" if self._config.offload_parameters else None
        _compat.forget_secondary_group()
        self.undo.callback(_compat.forget_secondary_group)
        if nn.functional.linear.__module__ != _compat.__name__:  # Replaced for the whole process.
            self.undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        # One parameter at a time, so that the device never holds the whole model.
        deepspeed.zero.Init(
            module=self.module, config_dict_or_path=config, remote_device=offload, dtype=torch.float
        )
        _compat.round_linear_as_torch_does()
        for owner in self.module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(self.strategy.device()))
        self.strategy.broadcast_in_place(self.module.buffers())
        self._after_deepspeeds_hooks = []
        for owner in self.module.modules():
            if _may_hide_outputs(owner):
                self.undo.enter_context(owner.register_forward_hook(show_hidden))
            if isinstance(owner, torch.jit.ScriptModule):
                _compat.gather_script_at_once(owner)
            elif len(inspect.signature(type(owner).forward).parameters) > 2:
                hide, restore = hooks_that_keep_repeats()
                self.undo.enter_context(owner.register_forward_pre_hook(hide, with_kwargs=True))
                self._after_deepspeeds_hooks.append((owner, restore))

    def _span(self, parameter: Any, elements: int) -> tuple[int, int]:
        each = parameter.ds_tensor.numel()
        start = min(each * self.strategy.global_rank(), elements)
        return start, min(each, elements - start)

    def _heed_edits(self) -> None:
        for name, parameter, was in zip(self.names, self.originals, self._versions, strict=True):
            if edit_count(parameter) != was:
                raise UnsupportedError(
                    f"{name} was changed in place, which has no effect under ZeRO 3: the module "
                    "holds only a passing copy. Change it inside `strategy.whole_weights(model)`, "
                    "or use zero_stage 2 or the fsdp strategy."
                )

    def weights_changed(self) -> None:
        super().weights_changed()
        for parameter in self.originals:
            # With `zero_hpz_partition_size`, the next gather would read this older copy.
            parameter.ds_secondary_tensor = None  # type: ignore[attr-defined]

    def _enter(self, module: nn.Module, args: Any) -> None:
        if module is self.parts[0]:
            self._gatherer.get_param_coordinator().reset_step()
        _compat.begin_forward(self.engine, args)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        _compat.end_forward(self.engine)

    def _let_go(self) -> None:
        """Free the weights that were held for a derivative in the loss."""
        if self._derivatives.holds_weights:
            self._derivatives.holds_weights = False
            self._gatherer.release_backward_leftovers()
            self._gatherer.partition_all_parameters()

    def settle(self) -> None:
        super().settle()
        self._heed_edits()
        self._let_go()
        self._gatherer.partition_all_parameters()


class Stage3(ShardedWeights, Stages1And2):
    """Sharded weights, gradients and optimizer state."""

    _in_step = _IN_STEP
    _gradients: _compat.LateGradients | None = None

    def _wrap(self) -> None:
        super()._wrap()
        self._about_to_empty = self.announcer("reduce a second gradient of one parameter")
        for parameter in map(self.originals.__getitem__, self.trained):
            self.undo.enter_context(parameter.register_hook(partial(self._make_room, parameter)))
        for parameter in _compat.take_over_leaf_gradients(self.zero):
            reduce = self.zero.reduce_ready_partitions_and_remove_grads
            self.undo.enter_context(parameter.register_post_accumulate_grad_hook(reduce))
        if self.runtime.in_trainer:  # Its guard has the norm already.
            _compat.skip_gradient_norm(self.zero)
        if not (self._config.offload_optimizer or self.engine.gradient_clipping()):
            self._gradients = _compat.LateGradients(self.zero)

    def _gradient_of(self, at: int) -> Tensor:
        if self._gradients is None:
            return super()._gradient_of(at)
        parameter: Any = self.originals[at]
        return self._gradients[parameter.ds_id][: self._slices[at][0].numel()]

    def _run_engine(self, *, apply: bool) -> None:
        super()._run_engine(apply=apply)
        if self._gradients:
            self._gradients.clear()

    def _may_halve(self) -> bool:
        # DeepSpeed keeps offloaded weights in one type.
        return not self._config.offload_parameters

    def _place(self, config: dict[str, Any]) -> None:
        super()._place(config)
        for parameter in self.halved:
            partition: Tensor = parameter.ds_tensor  # type: ignore[attr-defined]
            self._unrounded[parameter] = partition.data.cpu()
            for each in (partition, parameter):
                each.data = each.data.to(self.runtime.half)
            parameter.ds_secondary_tensor = None  # type: ignore[attr-defined]

    def _restore_master(self, handle: Tensor, unrounded: Tensor) -> None:
        handle.detach().copy_(unrounded[: handle.numel()])

    def _keep_gradients_exact(self) -> None:
        _compat.widen_oversized_gradients(self.zero, self.reduce_dtype or torch.float)

    def _announce_reductions(self) -> None:
        reduce = {
            parameter: self.announcer(f"reduce the gradient of {name}")
            for name, parameter in zip(self.names, self.originals, strict=True)
        }
        into_bucket = "reduce_independent_p_g_buckets_and_remove_grads"
        _compat.before_call(self.zero, into_bucket, lambda parameter, *_: reduce[parameter]())

    def _make_room(self, parameter: Tensor, gradient: Tensor) -> None:
        """Re-entrant activation checkpointing makes a gradient for each call of a block."""
        if parameter.grad is not None and self._in_backward:
            self._about_to_empty()
            _compat.empty_buckets(self.zero)

    def _buffers(self) -> list[tuple[Tensor, Tensor]]:
        flats = self.zero.fp32_partitioned_groups_flat, self.zero.fp16_partitioned_groups_flat
        return list(zip(*flats, strict=True))

    def _locate(self, parameter: Any, elements: int) -> tuple[Tensor, int, int, int]:
        group, offset, _ = self.zero.grad_position[self.zero.get_param_id(parameter)]
        return self._buffers()[group][0], offset, *self._span(parameter, elements)

    def _before_engine_step(self) -> None:
        self._heed_edits()
        self._let_go()

    def _fingerprint(self) -> None:
        """An edit is refused, so none needs to be found."""

    def _spread_weights(self) -> None:
        """No worker has more than its own part."""

    def unrounded(self, module: nn.Module) -> Any:
        return contextlib.nullcontext()  # The module gets whole copies anyway.

    def release(self, *, gather: bool) -> None:
        Stage0.release(self, gather=gather)


def _may_hide_outputs(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    is_torchs = getattr(type(module).forward, "__module__", "").startswith("torch.nn.")
    return isinstance(module, nn.Sequential | nn.Identity) or not is_torchs


def _first_elements(count: int) -> Callable[[Any], Tensor]:
    return lambda parameter: parameter.ds_tensor.detach()[:count]
