"""One worker's copy, or shard, of a model and its optimizers: what an engine implements."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from itw.data.batches import tensors_in
from itw.errors import StrategyError, UnsupportedError
from itw.strategies.bare_step import step_bare
from itw.strategies.checks import ignores_loss
from itw.strategies.closures import with_global_loss
from itw.strategies.complex_weights import resolve_conjugates
from itw.strategies.copies import CopyChecksums
from itw.strategies.core import StrategyCore, StrategyOptions
from itw.strategies.modules import callable_parts, safe_to_hook
from itw.strategies.precision import HALF_TYPES, keep_running, worth_halving
from itw.strategies.pretrained import generate_in_step
from itw.strategies.rider import Rider
from itw.strategies.scripted import allow_hooks
from itw.strategies.shards import Shard, cut, join_shards, shard_of, stepped_by
from itw.strategies.sparse import SparseGradients, sparse_layers
from itw.strategies.whole_weights import guard_state_dict


class Replica:
    """One worker's copy, or shard, of a model and its optimizers.

    As it stands it serves one undistributed process. An engine overrides what it changes.

    Args:
        strategy: The strategy that made it.
        module: The user's model, which `start` changes in place and `release` gives back.
        optimizers: The optimizers that train it, if any.
        options: The strategy's options for this model.
    """

    shards_gradients = False
    has_dtensors = False
    """Whether the shards that its optimizers hold know that they are shards."""
    rider: Rider | None = None
    """For an engine that can carry a few numbers along with the gradients."""
    is_guest = False
    """Whether it is a frozen model that a trainer handed over only to have it sharded."""
    is_rebuilt = False
    """Whether it follows an earlier engine, and so gets the optimizers' state after its start."""

    def __init__(
        self,
        strategy: StrategyCore,
        module: nn.Module,
        optimizers: list[Optimizer],
        options: StrategyOptions,
    ) -> None:
        self.strategy, self.module, self.optimizers = strategy, module, optimizers
        self.runtime = strategy.runtime
        self.options: Any = options
        self.parts = callable_parts(module)
        self.names = [name for name, _ in module.named_parameters()]
        self.originals: list[Tensor] = list(module.parameters())
        self.parameters: list[Tensor] = list(self.originals)
        """What the module holds in place of each original."""
        self.trained = [at for at, each in enumerate(self.originals) if each.requires_grad]
        self._frozen = [at for at, each in enumerate(self.originals) if not each.requires_grad]
        halves = self.runtime.half and self._may_halve()
        self.halved = worth_halving(module) if halves else set[Tensor]()
        """The originals that the engine computes with in 16 bits, over an fp32 master."""
        self.reduce_dtype = HALF_TYPES.get(options.reduce_precision)
        """The 16-bit type in which gradients travel, if they do not in their own."""
        self._group_count = _count_groups(optimizers)
        self.copies = CopyChecksums(strategy, self.names)
        """For an engine that rebuilds the weights from a part of each worker's copy."""
        self.undo = contextlib.ExitStack()
        self.sparse = SparseGradients(strategy, module, optimizers, self.undo)
        self.shown_whole = self._armed = self._stepping = False

    def start(self) -> None:
        """Hand the module to the engine, with the main worker's weights."""
        allow_hooks(self.module, self.undo)
        if self.runtime.half and not self.is_guest:
            keep_running(self.module, self.halved, self.strategy.device(), self.undo)
        self._wrap()
        resolve_conjugates(self.originals, self.undo)
        if self.strategy.shards_parameters:
            guard_state_dict(self.module, self.undo)
            generate_in_step(self)
        for part in self.parts:
            self.undo.enter_context(part.register_forward_hook(self._forward_hook()))
        for optimizer in self.optimizers:
            self.undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._intercept_zero_grad(optimizer)
        if self.strategy.is_distributed:
            # On every optimizer, since one may be built after the model is distributed.
            self.undo.enter_context(register_optimizer_step_pre_hook(self._share_loss))

    def _may_halve(self) -> bool:
        """Whether the engine has a 16-bit path of its own, beyond autocast."""
        return False

    def _wrap(self) -> None:
        self.runtime.place(self.module)
        for optimizer in self.optimizers:
            if optimizer.state and not self.is_rebuilt:
                optimizer.load_state_dict(optimizer.state_dict())  # Moves it to the device.

    def _has_plain_passes(self) -> bool:
        """Whether the trainer runs each backward pass, and it gives dense gradients to all."""
        # The user's own step might change a gradient or the loss after the backward pass.
        is_users = self.runtime.arms_in_forward
        return not (is_users or self.options.find_unused_parameters or sparse_layers(self.module))

    def _new_rider(self) -> Rider | None:
        """One of the first trained parameter's type, if its numbers would arrive unharmed."""
        first = self.originals[self.trained[0]]
        is_exact = first.dtype in (torch.float32, torch.float64) and not self.reduce_dtype
        # Reading a GPU's numbers back would make the host wait for it.
        if is_exact and first.is_cpu and self.runtime.has_one_model and self._has_plain_passes():
            return Rider(first, self.strategy.global_world_size())
        return None

    def holds(self, module: nn.Module) -> bool:
        """Whether some of `module`'s parameters are this replica's."""
        inside = {part for part in module.modules() if part._parameters}
        return not inside.isdisjoint(self.module.modules())

    def open(self) -> None:
        """A micro-batch is about to use the module."""

    def arm(self, result: Any) -> Any:
        """A backward pass may start from `result`. Returns what to use in its place."""
        self.refuse_while_whole()
        self._armed = True
        return self._arm(result)

    def _arm(self, result: Any) -> Any:
        return result

    def check_reduced(self) -> None:
        """Raise if the backward pass left the workers' gradients apart."""

    def why_not_bitwise(self) -> str:
        """What keeps the gradients from being summed by an `OrderedSum`, with the fix."""
        if self.strategy.worker_mesh.sample.size > 1:
            return "workers_per_sample, since sums over a sample then depend on where it is cut."
        if self.shards_gradients:
            return (
                "sharding, under which the optimizer's rounding depends on where a shard begins. "
                "Use ddp, accelerate, horovod or zero_stage 0."
            )
        return "reduce_precision. Leave that at fp32." if self.reduce_dtype else ""

    def reduced_elsewhere(self) -> None:
        """The gradients are the same on all workers, although the engine has not averaged them."""

    def gradients(self) -> list[Tensor]:
        """The averaged gradients, or this worker's shards of them. They may be scaled in place."""
        found = []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    gradient = parameter.grad = gradient.coalesce()
                found.append(gradient._values() if gradient.is_sparse else gradient)
        return found

    def packed_gradients(self) -> list[Tensor]:
        """For an engine with a `rider`: the few flat buffers that hold them all, if some do."""
        return []

    def counted(self, gradients: list[Tensor]) -> list[Tensor]:
        """Of what `gradients` gave, the shards that no other worker counts in the norm."""
        return gradients

    def step(self) -> None:
        """Apply the gradients, then drop them."""
        self._stepping = True
        try:
            self._step()
        finally:
            self._stepping = False
        self.discard()

    def _step(self) -> None:
        for optimizer in self.optimizers:
            step_bare(optimizer, idle_hooks=(Replica._before_step, Replica._share_loss))

    def take_gradients(self, take: Callable[[int, Shard], None]) -> None:
        """Show `take` each parameter's number and gradient, then drop those without a step."""
        for at, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                take(at, shard_of(parameter.grad, like=parameter))
        self.discard()

    def discard(self) -> None:
        """Drop the gradients."""
        self._armed = False
        self.sparse.forget_rows()
        # No Python runs for each parameter, here or anywhere in a default update.
        deque(map(setattr, self.parameters, repeat("grad"), repeat(None)), maxlen=0)

    def settle(self) -> None:
        """Put gathered parameters away, so that the shards are the only copy of the weights."""
        self.refuse_while_whole()

    def weights_changed(self) -> None:
        """The shards were written to from outside."""

    def handles_changed(self) -> None:
        """What the optimizers hold was written to, outside a step of the engine."""
        self.weights_changed()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Let gradients pass through the module without reaching its parameters."""
        thawed = [each for each in self.parameters if each.requires_grad]

        def require_grad(wanted: bool) -> None:
            self.settle()
            for parameter in thawed:
                parameter.requires_grad_(wanted)

        require_grad(False)
        try:
            yield
        finally:
            require_grad(True)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the module from running while it holds whole copies in place of its shards."""

        def refuse(*_: Any) -> None:
            self.refuse_while_whole()

        self.settle()
        self.shown_whole = True
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "shown_whole", False)
            undo.callback(self.weights_changed)
            for part in self.module.modules():
                undo.enter_context(part.register_forward_pre_hook(refuse, prepend=True))
            yield

    def unrounded(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Inside, whole weights that the module holds in 16 bits are their fp32 masters."""
        return contextlib.nullcontext()

    def release(self, *, gather: bool) -> None:
        """Give the user's module back. Sharded weights are whole again only with `gather`."""
        shards = dict(enumerate(map(shard_of, self.parameters)))
        self.undo.close()  # First, so that the engine's buffers make room.
        for at, original in enumerate(self.originals):
            original.grad, shard = None, shards.pop(at)
            if gather and shard.start is not None:
                original.data = join_shards(self.strategy, shard)
                self._replace_shard(at, cut(shard, original.data))

    def _replace_shard(self, at: int, part: Tensor) -> None:
        """Free a shard that the optimizer still holds, in favour of this view of the whole."""

    def bears_frozen(self) -> bool:
        """Whether the engine can go on when some of the parameters that it trains are frozen."""
        return True

    def fits(self) -> bool:
        """Whether the engine can train just the parameters that require a gradient now."""
        wanted = {at for at, each in enumerate(self.parameters) if each.requires_grad}
        if self.bears_frozen() or not wanted:
            return wanted.issubset(self.trained)
        return wanted == set(self.trained)

    def succeed(self, at: int, earlier: Tensor) -> None:
        """The engine was rebuilt, and the user's code may still hold the `earlier` one's shard."""

    def has_new_groups(self) -> bool:
        """Whether the optimizers' groups are not those that the engine was started with."""
        return _count_groups(self.optimizers) != self._group_count

    def refuse_late_changes(self) -> None:
        """Raise if parameters were unfrozen or groups added that the engine does not know of."""
        if self.has_new_groups() and not self._accepts_new_groups():
            raise UnsupportedError(
                "An optimizer's parameter groups changed where the engine cannot follow. "
                + self._when_to_change()
            )
        frozen = map(self.parameters.__getitem__, self._frozen if type(self) is not Replica else ())
        for at in compress(self._frozen, map(attrgetter("requires_grad"), frozen)):
            raise UnsupportedError(
                f"{self.names[at]} was unfrozen where the engine cannot follow, so its "
                f"gradient is not averaged. {self._when_to_change()}"
            )

    def _when_to_change(self) -> str:
        if self.runtime.in_trainer:
            return "Do that between updates: in set_epoch, or in a callback."
        return "Between updates, make the change and then call strategy.distributed() again."

    def _accepts_new_groups(self) -> bool:
        # A trainer has frozen what no optimizer held, and its schedulers must learn of the group.
        return not self.runtime.in_trainer and stepped_by(*self.optimizers) <= set(self.parameters)

    def refuse_while_whole(self) -> None:
        """Raise inside `whole_weights`, where a sharded model cannot run."""
        if self.shown_whole:
            raise UnsupportedError(
                "A sharded model cannot run, train or use checkpoints inside whole_weights(). "
                "Do that after the block."
            )

    def _forward_hook(self) -> Callable[..., Any]:
        # A closure rather than a method, so that a deep copy of the module leaves the engine out.
        def after_forward(module: nn.Module, args: Any, output: Any) -> Any:
            mine = self.runtime.arms_in_forward and any(module is part for part in self.parts)
            may_train = mine and torch.is_grad_enabled()
            if may_train and any(tensor.requires_grad for tensor in tensors_in(output)):
                self.runtime.weigh_leaves(output)
                return self.arm(output if type(self) is Replica else safe_to_hook(output))
            return None

        return after_forward

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._stepping:
            return
        self.refuse_while_whole()
        self.check_reduced()
        self.refuse_late_changes()
        unreduced = not self._armed and type(self) is not Replica
        if unreduced and any(parameter.grad is not None for parameter in self.parameters):
            raise StrategyError(
                "These gradients were not averaged over the workers, because the loss did not come "
                "from calling the model itself. Call strategy.backward(loss), not loss.backward()."
            )
        self.runtime.on_manual_step(self)
        self._step_by_hand(args[1] if len(args) > 1 else kwargs.get("closure"))

    def _share_loss(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure) or ignores_loss(optimizer):
            return None
        if stepped_by(optimizer).isdisjoint(self.parameters):
            return None
        closure = with_global_loss(self.strategy, closure)
        if len(args) > 1:
            return (args[0], closure, *args[2:]), kwargs
        return args, kwargs | {"closure": closure}

    def _step_by_hand(self, closure: Any) -> None:
        """The user called `optimizer.step()`, which runs next."""

    def _intercept_zero_grad(self, owner: Any) -> None:
        users_call = owner.zero_grad

        def zero_grad(*args: Any, **kwargs: Any) -> None:
            self.runtime.on_manual_zero_grad()
            self._zeroed_by_hand()
            self.sparse.forget_rows()
            users_call(*args, **kwargs)

        owner.zero_grad = zero_grad
        self.undo.callback(vars(owner).pop, "zero_grad", None)

    def _zeroed_by_hand(self) -> None:
        """The user called `zero_grad()`, which runs next."""


def _count_groups(optimizers: list[Optimizer]) -> int:
    return sum(len(optimizer.param_groups) for optimizer in optimizers)


def unused_parameters_error(names: list[str], rank: int) -> UnsupportedError:
    """The error for parameters that a worker's loss leaves out."""
    shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return UnsupportedError(
        f"On worker {rank} the loss does not depend on {shown}. Set find_unused_parameters: true, "
        "or freeze what is never used."
    )
