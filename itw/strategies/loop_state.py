"""What the training loop tells a strategy's replicas about the micro-batch in hand."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from itw.data.batches import tensors_in
from itw.strategies.collectives import Collectives
from itw.strategies.gradients import LeafHooks, without_nan


class LoopState:
    """The part of `strategy.runtime` that replicas read."""

    def __init__(self, peers: Collectives) -> None:
        self._peers = peers
        self._leaf_hooks = LeafHooks()
        self.replicas: list[Any] = []
        self.micro_batches = 0
        """Rises whenever one begins or ends."""
        self.hand_back()

    def hand_back(self) -> None:
        """Behave as for a hand-written loop. A trainer changes these while it runs."""
        self.in_trainer = False
        self.half: torch.dtype | None = None
        """The 16-bit type that the trainer's autocast computes in, if any."""
        self.in_micro_batch = False
        """Whether the user's step is running, which every worker does at the same time."""
        self.syncs = True
        """Whether the next backward pass averages the gradients over the workers."""
        self.arms_in_forward = True
        """Needed where the user may call `loss.backward()` rather than `backward(loss)`."""
        self.has_one_model = False
        """Whether every backward pass will reach the model that is about to be distributed."""
        self.before_wrap: Callable[[nn.Module, list[Optimizer]], None] = lambda *_: None
        self.on_manual_step: Callable[[Any], None] = lambda replica: None
        """Called with the replica whose optimizer the user's code is about to step."""
        self.on_manual_zero_grad: Callable[[], None] = lambda: None
        self.inspect_gradient: Callable[[Tensor], None] | None = None
        """Shown each of this worker's own gradients, before any averaging."""
        self.weigh()

    def place(self, module: nn.Module) -> None:
        """Move a module to this worker's device, and give it the main worker's values.

        Args:
            module: It is changed in place. Every worker must pass its own copy.
        """
        module.to(self._peers.device())
        self._peers.broadcast_in_place([*module.parameters(), *module.buffers()])

    def weigh(self, scale: float = 1.0, *, filler: bool = False) -> None:
        """Set what `backward` multiplies the current micro-batch's loss by.

        Args:
            scale: The micro-batch's share of the update's samples, times the number of
                data-parallel groups.
            filler: Whether the micro-batch only keeps this worker's collectives matched.
        """
        self.scale, self._peers.is_filler = scale, filler
        self.micro_batches += 1
        self._leaf_hooks.close()

    def weigh_leaves(self, output: Any) -> None:
        """Give a plain `loss.backward()` the micro-batch's weight too, parameter by parameter.

        Args:
            output: What the model returned, through whose graph the parameters are found.
        """
        if (scale := self.scale) != 1:
            weighted = (lambda gradient: gradient * scale) if scale else torch.zeros_like
            self._leaf_hooks.add([*tensors_in(output), *self._originals()], weighted)

    def leaves_hooked(self, loss: Tensor) -> contextlib.ExitStack:
        """Enter this around a backward pass, to silence a filler or call `inspect_gradient`."""
        self._leaf_hooks.close()
        if hook := self.inspect_gradient if self.scale else without_nan:
            self._leaf_hooks.add([loss, *self._originals()], hook)
        return self._leaf_hooks

    def _originals(self) -> list[Tensor]:
        # Re-entrant activation checkpointing hides these from the graph.
        return [parameter for replica in self.replicas for parameter in replica.originals]
