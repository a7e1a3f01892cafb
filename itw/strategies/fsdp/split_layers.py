"""Run layers of which each worker has a piece, as in Megatron-LM.

The pieces are plain tensors that FSDP shards like any other weight. So all shards are on one device
mesh, which optimizers need, and FSDP gathers only this worker's piece.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from itw.strategies import _compat
from itw.strategies.collectives import Collectives
from itw.strategies.forwards import replace_forward
from itw.strategies.fsdp.plan_trial import try_at_first_call
from itw.strategies.fsdp.tensor_plan import Plan, Split
from itw.strategies.partners import DrawWatch
from itw.strategies.subgroup import Subgroup, part_sizes

_DRAWS = (
    "Random numbers are drawn between a colwise layer and a rowwise one, as by dropout on "
    "attention weights. They are not those that one process draws, and every worker's piece gets "
    "the same ones. To match one process, set that dropout to 0, or use colwise_gather_output."
)


class SplitLayers:
    """Gives the layers of a plan their forward passes, until `undo` is closed."""

    def __init__(self, peers: Collectives, plan: Plan, undo: contextlib.ExitStack) -> None:
        self.group = Subgroup(peers.job, peers.worker_mesh.tensor)
        self.cuts = plan.cuts()
        self._plan, self._draws = plan, DrawWatch(peers, _DRAWS)
        self._keeps_whole = False
        for split in plan.splits:
            replace_forward(split.layer, self._forward_for(split), undo)
            # A hook keeps a TransformerEncoderLayer from reading the weights directly.
            undo.enter_context(split.layer.register_forward_pre_hook(_do_nothing))
        counts = {(owner, name): vars(owner)[name] for owner, name in plan.head_counts}
        self._set_heads = partial(_set_heads, counts)
        self._set_heads(self.group.size)
        undo.callback(self._set_heads, 1)

    def try_regions(self, device: torch.device, undo: contextlib.ExitStack) -> None:
        """Call it once FSDP has its hooks on the blocks, which must run first."""
        try_at_first_call(self._plan.regions, self._whole_outputs, self.group, device, undo)

    def span(self, length: int) -> range:
        """Where this worker's piece of so many rows or columns lies."""
        sizes, at = part_sizes(length, self.group.size), self.group.index
        return range(sum(sizes[:at]), sum(sizes[: at + 1]))

    @contextlib.contextmanager
    def _whole_outputs(self) -> Iterator[None]:
        """Inside, nothing between the layers is split, which is exact for any model."""
        self._keeps_whole = True
        self._set_heads(1)
        try:
            yield
        finally:
            self._keeps_whole = False
            self._set_heads(self.group.size)

    def _forward_for(self, split: Split) -> Any:
        method: Callable[[Any, Tensor], Tensor]
        if isinstance(split.layer, nn.Embedding):
            method = self._columns_of_table if split.is_colwise else self._rows_of_table
        else:
            method = partial(self._colwise, split.gathers) if split.is_colwise else self._rowwise
        # `input` is what torch calls it, for a caller that names it.
        return torch.compiler.disable(lambda layer, input: method(layer, input))

    def _colwise(self, gathers: bool, layer: Any, inputs: Tensor) -> Tensor:
        if layer.in_features != inputs.shape[-1] == len(self.span(layer.in_features)):
            inputs = self._joined(inputs, layer.in_features)
        output = functional.linear(_Whole.apply(inputs, self.group), layer.weight, layer.bias)
        if gathers or self._keeps_whole:
            return self._joined(output, layer.out_features)
        self._draws.begin()
        return output

    def _rowwise(self, layer: Any, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] == layer.in_features:
            own = self.span(layer.in_features)
            inputs = _Whole.apply(inputs, self.group)[..., own.start : own.stop]
        else:
            self._draws.check()
        output = self.group.sum(functional.linear(inputs, layer.weight))
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    def _rows_of_table(self, layer: Any, ids: Tensor) -> Tensor:
        own = self.span(layer.num_embeddings)
        # An id that nobody has stays as it is, for torch to refuse.
        elsewhere = (
            ((ids < own.start) | (ids >= own.stop)) & (ids >= 0) & (ids < layer.num_embeddings)
        )
        padding = layer.padding_idx - own.start if layer.padding_idx in own else None
        rows = functional.embedding(
            (ids - own.start).masked_fill(elsewhere, 0), layer.weight, padding
        )
        return self.group.sum(rows.masked_fill(elsewhere.unsqueeze(-1), 0))

    def _columns_of_table(self, layer: Any, ids: Tensor) -> Tensor:
        columns = functional.embedding(ids, layer.weight, layer.padding_idx)
        return self._joined(columns, layer.embedding_dim)

    def _joined(self, piece: Tensor, length: int) -> Tensor:
        return self.group.join(piece, -1, part_sizes(length, self.group.size))


class _Whole(torch.autograd.Function):
    """Marks a tensor that all workers have, on its way into a split layer.

    Training needs nothing here, since the weights' gradients are averaged in the end. But the
    result of `autograd.grad` is used at once.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Subgroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if _compat.accumulates_gradients():
            return gradient, None
        return ctx.group.sum(gradient) / ctx.group.size, None


def _set_heads(counts: dict[tuple[nn.Module, str], int], workers: int) -> None:
    for (owner, name), count in counts.items():
        vars(owner)[name] = count // workers


def _do_nothing(*_: Any) -> None:
    return None
