"""The ways to lay a job out over its workers that a plan compares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from itw.errors import ConfigurationError
from itw.strategies.modules import find_blocks
from itw.strategies.planning.trace import Cluster

MESH_OPTIONS = ("shard_size", "tensor_parallel", "tensor_plan", "workers_per_sample")
_STYLES = ("colwise", "rowwise")
_HEADS = ("num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class Layout:
    """Its fields are the strategy's options of the same names."""

    name: str
    zero_stage: int = 0
    shard_size: int | str = 0
    tensor_parallel: int = 1
    """0 for as many as the model and a node allow."""
    workers_per_sample: int = 1

    def traced_as(self) -> "Layout":
        """The layout that runs on fake tensors. If that is another, the rest is arithmetic."""
        if self.zero_stage:
            return Layout("fsdp" if self.zero_stage == 3 else "ddp")
        return replace(self, workers_per_sample=1)

    def groups(self, cluster: Cluster) -> int:
        """How many of the workers get different data."""
        return cluster.workers // (max(self.tensor_parallel, 1) * self.workers_per_sample)

    def shards(self, cluster: Cluster) -> int:
        """Over how many workers FSDP shards what tensor parallelism leaves to each."""
        if self.shard_size == "node":
            return max(cluster.per_node // self.tensor_parallel, 1)
        return int(self.shard_size) or cluster.workers // self.tensor_parallel

    def __str__(self) -> str:
        plain = vars(Layout(self.name))
        options = [
            f"{key}: {value or 'N'}" for key, value in vars(self).items() if value != plain[key]
        ]
        return f"{{name: {self.name}, {', '.join(options)}}}" if options else self.name


def layouts_for(asked: Mapping[str, Any], cluster: Cluster) -> list[Layout]:
    """The usual ones, and the job's own. `asked` is its strategy, as a mapping."""
    if cluster.workers == 1:
        return [Layout("ddp")]
    found = [Layout("ddp"), Layout("fsdp")]
    if cluster.workers > cluster.per_node > 1:
        found.append(Layout("fsdp", shard_size="node"))
    own = {key: _count(key, asked[key]) for key in MESH_OPTIONS[:2] if asked.get(key)}
    if own.get("tensor_parallel", 1) == 1:
        found.append(Layout("fsdp", tensor_parallel=0))
    found.append(Layout("fsdp", **own))
    if (split := _count("workers_per_sample", asked.get("workers_per_sample") or 1)) > 1:
        found += [Layout("ddp", workers_per_sample=split)]
        found += [Layout("fsdp", **own, workers_per_sample=split)]
    for layout in (each for each in found if each.tensor_parallel):
        spans = layout.tensor_parallel * math.lcm(layout.workers_per_sample, layout.shards(cluster))
        if not spans or cluster.workers % spans:
            raise ConfigurationError(
                f"{cluster.workers} workers cannot be divided as {layout} asks. Change --workers."
            )
    return list(dict.fromkeys(found + [Layout("deepspeed", stage) for stage in (1, 2, 3)]))


def split_layers(module: nn.Module, plan: Mapping[str, str] | None) -> dict[nn.Module, str]:
    """Each layer that is split, with its style: by the job's plan, or else by the model's own."""
    if plan:
        if wrong := [style for style in plan.values() if style not in _STYLES]:
            raise ConfigurationError(f"tensor_plan has {wrong[0]!r}. Use {' or '.join(_STYLES)}.")
        return {layer: how for name, how in plan.items() for layer in find_blocks(module, [name])}
    return {
        layer: style
        for owner in module.modules()
        for pattern, style in (getattr(owner, "_tp_plan", None) or {}).items()
        if style in _STYLES
        for layer in find_blocks(owner, [pattern], strict=False)
        if isinstance(layer, nn.Linear)
    }


def widest_split(module: nn.Module, layers: Mapping[nn.Module, str], cluster: Cluster) -> int:
    """The most workers of a node that can each have whole heads, and equal parts of the layers."""
    configs = (getattr(part, "config", None) for part in module.modules())
    heads = {getattr(config, name, None) or 0 for config in configs for name in _HEADS}
    sides = {layer.weight.shape[style == "rowwise"] for layer, style in layers.items()}  # type: ignore[index]
    return math.gcd(cluster.per_node, cluster.workers, *heads, *sides) if layers else 1


def _count(name: str, given: Any) -> Any:
    text = str(given).strip().lower()
    if name == "shard_size" and text == "node":
        return text
    if not text.isdecimal() or not int(text):
        raise ConfigurationError(f"The strategy's {name} is {given!r}. Give a number of workers.")
    return int(text)
