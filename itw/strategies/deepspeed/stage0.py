"""A replica on a DeepSpeed engine, without ZeRO. The sharding stages build on it.

ZeRO hands its optimizer flat buffers. A relay takes that place and passes each parameter's slice on
to the user's optimizer, which so keeps its groups, its scheduler and per-parameter state.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from itw.cluster.mesh import workers_per_copy
from itw.errors import StrategyError, UnsupportedError
from itw.strategies.checks import ignores_loss
from itw.strategies.deepspeed import _compat
from itw.strategies.deepspeed.config import SECONDARY_SHARDS, EngineConfig
from itw.strategies.deepspeed.other_types import OTHER_TYPES, averaged_apart, stand_in
from itw.strategies.hooked_replica import HookedReplica
from itw.strategies.modules import changes_recorded
from itw.strategies.optimizer_calls import intercept
from itw.strategies.replica import Replica

_SET_WHILE_RUNNING = ("ds_", "applied_pre_backward", "_external_params", "_z3_")


class _Relay(Optimizer):
    def __init__(self, groups: list[list[Tensor]], on_step: Callable[[list[Tensor]], None]) -> None:
        super().__init__([{"params": group} for group in groups], {"lr": 0.0})
        self._on_step = on_step

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self._on_step([buffer for group in self.param_groups for buffer in group["params"]])


class Stage0(HookedReplica):
    """DeepSpeed's all-reduce."""

    def __init__(self, config: EngineConfig, *args: Any) -> None:
        self._config = config
        super().__init__(*args)
        self._shapes = [parameter.shape for parameter in self.originals]
        self._pending = self._applying = False
        self._used: set[int] = set()

    def _wrap(self) -> None:
        import deepspeed

        config = self._engine_config()
        # A flat buffer holds one type, and the 16-bit one comes last: see `_on_relay`.
        trained = [self.originals[at] for at in self.trained]
        given = [each for each in trained if not self._is_beside_engine(each)]
        groups = [[p for p in given if (p in self.halved) == half] for half in (False, True)]
        for at in self.trained:  # Before ZeRO's own hooks, which take the gradient away.
            self.watch(at, self.originals[at])
        self.undo.callback(_clean_modules, self.module)
        with (
            changes_recorded(self.module, self.undo),
            self._contiguous(),
            contextlib.ExitStack() as start,
        ):
            if trained and not given:
                groups = [[start.enter_context(stand_in(self.module, self.strategy.device()))]]
            self._place(config)
            relay = _Relay(list(filter(None, groups)), self._on_relay) if trained else None
            built = deepspeed.initialize(model=self.module, optimizer=relay, config=config)
        self.engine, self.zero = built[0], built[0].optimizer
        self.undo.callback(self.engine.destroy)
        _compat.take_over_backward(self.engine)
        if not self._config.stage and (others := [p for p in trained if p.dtype in OTHER_TYPES]):
            _compat.around_all_reduce(self.engine, partial(averaged_apart, self.strategy, others))
        for optimizer in self.optimizers:
            if not ignores_loss(optimizer):
                intercept(optimizer, "step", partial(self._step_once, optimizer), self.undo)

    def _step_once(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The engine's step calls the optimizer's, which may count a call without gradients."""
        if self._stepping:
            return step(*args, **kwargs)
        return self._before_step(optimizer, (optimizer, *args), kwargs)

    def _is_beside_engine(self, parameter: Tensor) -> bool:
        return bool(self._config.stage) and parameter.dtype in OTHER_TYPES

    def _engine_config(self) -> dict[str, Any]:
        clip = 0.0 if self.runtime.in_trainer else self._config.imposed.get("grad_clip_norm")
        elements = sum(parameter.numel() for parameter in self.originals)
        config = self._config.for_engine(elements, self.strategy.global_world_size(), clip or 0.0)
        if size := self.options.shard_size:
            hosts = [member.host for member in self.strategy.job.members]
            config["zero_optimization"][SECONDARY_SHARDS] = workers_per_copy(size, hosts)
        if self.reduce_dtype:
            config["communication_data_type"] = self.options.reduce_precision
        if self.halved:
            # With `bf16.enabled` DeepSpeed would round every weight. ZeRO takes the 16-bit path for
            # the groups that come in 16 bits, and the trainer scales the loss.
            config["fp16"] = {"enabled": False, "loss_scale": 1}
            config["zero_optimization"]["contiguous_gradients"] = True
        return config

    def _place(self, config: dict[str, Any]) -> None:
        super()._wrap()

    @contextlib.contextmanager
    def _contiguous(self) -> Iterator[None]:
        """DeepSpeed's first broadcast fails on channels-last weights. ZeRO then flattens them."""
        strided = {p: p.stride() for p in self.originals if not p.is_contiguous()}
        for parameter in strided:
            parameter.data = parameter.data.contiguous()
        yield
        for parameter, stride in strided.items() if self.strategy.keeps_memory_format else ():
            data = parameter.data
            parameter.data = data.new_empty_strided(data.shape, stride).copy_(data)

    def _arm(self, result: Any) -> Any:
        return super()._arm(result) if self.trained else result

    def begin_backward(self) -> None:
        self.engine.set_gradient_accumulation_boundary(self.runtime.syncs)
        _compat.begin_backward(self.engine)

    def end_backward(self) -> None:
        used = self.reached_anywhere(self.with_gradients())
        self._epilogue()
        for at in set(self.trained) - used:
            self.parameters[at].grad = None

    def reduced_elsewhere(self) -> None:
        self.engine.set_gradient_accumulation_boundary(True)

    def _epilogue(self) -> None:
        self._prepare_buckets()
        _compat.end_backward(self.engine)
        self._pending = True

    def _prepare_buckets(self) -> None:
        # ZeRO does this at a pass's first gradient, and fails to finish a pass that had none.
        if self._config.stage in (1, 2):
            self.zero.setup_buckets()

    def _step(self) -> None:
        self._run_engine(apply=True)

    def _step_by_hand(self, closure: Any) -> None:
        if closure is not None:
            raise UnsupportedError(
                "DeepSpeed cannot step with a closure. Call it first, and then optimizer.step()."
            )
        if len(self.optimizers) > 1:
            raise StrategyError(
                "DeepSpeed steps all of a model's optimizers at once. Give each optimizer its own "
                "module and distributed() call, or let the trainer step."
            )
        self.step()  # The user's own call then finds no gradients, and does nothing.

    def _run_engine(self, *, apply: bool) -> None:
        if self._pending:
            self._pending, self._applying = False, apply
            if not self.engine.is_gradient_accumulation_boundary():
                self.engine.set_gradient_accumulation_boundary(True)
                self._prepare_buckets()
                self.engine.allreduce_gradients()
            self.engine.step()
            self._used = set()

    def _on_relay(self, buffers: list[Tensor]) -> None:
        if self._applying:
            super()._step()


class Untrained(Replica):
    """A wholly frozen model under ZeRO 1-2, which start no engine without something to train."""

    shards_gradients = True


def _clean_modules(root: nn.Module) -> None:
    for attributes in map(vars, root.modules()):
        for name in [name for name in attributes if name.startswith(_SET_WHILE_RUNNING)]:
            del attributes[name]
