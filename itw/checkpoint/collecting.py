"""Decide what this worker writes to a checkpoint. No worker needs to hear from another for it."""

import copy
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from itw.checkpoint import pretrained
from itw.checkpoint.encoding import encode
from itw.checkpoint.inventory import Inventory
from itw.checkpoint.module_state import state_of
from itw.checkpoint.variants import Variant
from itw.checkpoint.writing import Contents
from itw.optim.lbfgs import history_of
from itw.strategies.owners.traits import inner_states
from itw.strategies.shards import Shard, follows_parameter, keepers_of, original_of, shard_of

# How an optimizer computes, which may differ from one machine to the next.
_IMPLEMENTATION = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")

# A shared file is one whose damage reaches every checkpoint, so it must save something.
_WORTH_SHARING_BYTES, _WORTH_SHARING_PART = 1 << 16, 0.05


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each parameter group's settings, without those that depend on the machine.

    They are copies, since an optimizer may keep state there and change it in place.
    """
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key not in _IMPLEMENTATION}
        for group in optimizer.param_groups
    ]


class Collector:
    """A shard is written by its holder. Whole trained tensors are shared out by size."""

    def __init__(self, inventory: Inventory, rank: int, writers: int) -> None:
        self._inventory, self._rank = inventory, rank
        self._optimized = inventory.optimized()
        self._contents = Contents()
        self._loose: dict[str, Tensor] = {}
        self._writer: dict[str, int] = {}
        loads = [0] * writers
        for groups in self._optimized.values():
            for name, handle in (item for group in groups for item in group.items()):
                self._writer[name] = loads.index(min(loads))
                loads[self._writer[name]] += shard_of(handle).shape.numel()

    def collect(
        self,
        run: Mapping[str, Any],
        first_settings: Mapping[str, Any],
        unchecked: Container[str],
        variants: Mapping[str, Variant],
    ) -> Contents:
        """`unchecked` names the tensors that were not finite to begin with, such as masks."""
        inventory, contents = self._inventory, self._contents
        modules = self._modules()
        optimizers = {name: self._optimizer(name) for name in inventory.optimizers}
        contents.must_be_finite = {key for key in contents.must_be_finite if key not in unchecked}
        contents.tree = {"optimizers": optimizers}
        others = {name: self._variant(name, variant) for name, variant in variants.items()}
        if self._rank == 0:
            contents.tree |= {"run": self._encode(run, "run"), **modules, **others}
            if layouts := pretrained.describe(inventory.modules):
                contents.tree["pretrained"] = layouts
            contents.tree["objects"] = {
                name: {"class": type(each).__name__, "state": self._encode(each.state_dict(), name)}
                for name, each in inventory.others.items()
            }
            for name, optimizer in inventory.optimizers.items():
                contents.tree["optimizers"][name] |= {
                    "class": type(optimizer).__name__,
                    "parameters": [list(group) for group in self._optimized[name]],
                    "groups": self._encode(group_settings(optimizer), f"{name}/groups"),
                    "first_groups": self._encode(first_settings.get(name), f"{name}/first_groups"),
                }
                if isinstance(optimizer, LBFGS):
                    history = self._encode(history_of(optimizer), f"{name}/history")
                    contents.tree["optimizers"][name]["history"] = history
        contents.shards |= {key: Shard(value, value.shape) for key, value in self._loose.items()}
        return contents

    def _modules(self) -> dict[str, Any]:
        keys = self._inventory.parameter_names()
        tensors: dict[str, Shard] = {}
        frozen: set[str] = set()

        def entry(value: Any, path: str, own: Container[Tensor]) -> Any:
            if not isinstance(value, Tensor):
                return self._encode(value, path) if self._rank == 0 else None
            # Tied tensors share a key, and a copy must not take its original's.
            key = keys.setdefault(original_of(value), path if value in own else f"{path}'")
            tensors[key] = shard_of(value)
            if value in own and self._may_stay(key, value, tensors[key]):
                frozen.add(key)
            return {"$tensor": key}

        tree: dict[str, Any] = {"modules": {}, "omitted": {}}
        for name, module in self._inventory.modules.items():
            shown, omitted, own = state_of(module)
            for part, values in (("omitted", omitted), ("modules", shown)):
                tree[part][name] = {k: entry(v, f"{name}/{k}", own) for k, v in values.items()}
        total = sum(map(_whole_bytes, tensors.values()))
        least = max(_WORTH_SHARING_BYTES, _WORTH_SHARING_PART * total)
        shares = sum(_whole_bytes(tensors[key]) for key in frozen) >= least
        for key, shard in tensors.items():
            if not (shares and key in frozen):
                self._add(key, shard, self._writer.get(key, 0))
            elif shard.start is not None or self._rank == 0:
                self._contents.frozen[key] = shard
                self._contents.must_be_finite.add(key)
        return tree

    def _may_stay(self, key: str, value: Tensor, shard: Shard) -> bool:
        """Only a guess at what will not change: the contents decide, at each save."""
        plain = type(shard.tensor) is Tensor and not (value.is_sparse or value.is_quantized)
        if not plain or not shard.shape.numel():
            return False
        if isinstance(value, nn.Parameter):
            return not (value.requires_grad and key in self._writer)
        return _whole_bytes(shard) >= _WORTH_SHARING_BYTES  # Small buffers are mostly statistics.

    def _optimizer(self, name: str) -> dict[str, Any]:
        optimizer, groups = self._inventory.optimizers[name], self._optimized[name]
        inner = {
            str(at): self._state(each, groups, f"{name}/inner/{at}")
            for at, each in enumerate(inner_states(optimizer))
        }
        return self._state(optimizer, groups, name) | ({"inner": inner} if inner else {})

    def _state(
        self, optimizer: Optimizer, groups: list[dict[str, Tensor]], name: str
    ) -> dict[str, Any]:
        tree = {}
        for group in () if isinstance(optimizer, LBFGS) else groups:
            for parameter, handle in group.items():
                place, writer, entries = shard_of(handle), self._writer[parameter], {}
                holds_first = place.start == 0 and place.tensor.numel() > 0 and not place.is_copy
                holds_first &= place.columns is None or place.columns.start == 0
                leads = holds_first or (place.start is None and writer == self._rank)
                like: Tensor | None = handle
                shape = handle.shape
                if keeper := keepers_of(optimizer).get(handle):
                    if not keeper.saves:
                        continue
                    like, shape, leads, writer = None, place.shape, True, self._rank
                for key, value in optimizer.state.get(handle, {}).items():
                    path = f"{name}/{parameter}/{key}"
                    if follows_parameter(key, value, shape) and not value.is_sparse:
                        self._add(path, shard_of(value, like=like), writer)
                        entries[key] = {"$elementwise": path}
                    elif leads:
                        dense = value.to_dense() if isinstance(value, Tensor) else value
                        entries[key] = self._encode(dense, path)
                if leads and entries:
                    tree[parameter] = entries
        shared = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
        if shared and self._rank == 0:
            return {"state": tree, "shared": self._encode(shared, f"{name}/shared")}
        return {"state": tree}

    def _variant(self, name: str, variant: Variant) -> dict[str, Any]:
        for key, shard in variant.shards.items():
            self._add(f"{key}@{name}", shard, self._writer.get(key, 0))
        tensors = {key: {"$tensor": f"{key}@{name}"} for key in variant.shards}
        return variant.facts | {"tensors": tensors}

    def _add(self, key: str, shard: Shard, writer: int) -> None:
        if writer == self._rank if shard.start is None else shard.tensor.numel():
            self._contents.shards[key] = shard
            self._contents.must_be_finite.add(key)

    def _encode(self, value: Any, path: str) -> Any:
        return encode(value, path, self._loose)


def _whole_bytes(shard: Shard) -> int:
    return shard.shape.numel() * shard.tensor.element_size()
