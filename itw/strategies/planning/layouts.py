"""The ways to lay a job out over its workers that a plan compares."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from itw.cluster.mesh import Mesh, divisors
from itw.errors import ConfigurationError
from itw.strategies.core import LAYOUT_OPTIONS
from itw.strategies.fsdp import tensor_plan
from itw.strategies.fsdp.strategy import FSDPOptions
from itw.strategies.planning.trace import Cluster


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

    def mesh(self, cluster: Cluster) -> Mesh:
        """The first worker's. Raises a `ConfigurationError` if the groups do not divide them."""
        hosts = [str(rank // cluster.per_node) for rank in range(cluster.workers)]
        sizes: Any = self.tensor_parallel, self.workers_per_sample, self.shard_size or None
        return Mesh(0, hosts, *sizes)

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
    if cluster.workers > cluster.per_node > 1 and not cluster.workers % cluster.per_node:
        found.append(Layout("fsdp", shard_size="node"))
    options = FSDPOptions({key: value for key, value in asked.items() if key in LAYOUT_OPTIONS})
    own = Layout("fsdp", 0, options.shard_size or 0, options.tensor_parallel)
    if own.tensor_parallel == 1:
        found.append(Layout("fsdp", tensor_parallel=0))
    found.append(own)
    if (split := options.workers_per_sample) > 1:
        found += [Layout("ddp", workers_per_sample=split), replace(own, workers_per_sample=split)]
    for layout in (each for each in found if each.tensor_parallel):
        layout.mesh(cluster)
    return list(dict.fromkeys(found + [Layout("deepspeed", stage) for stage in (1, 2, 3)]))


def widest_split(module: nn.Module, patterns: Mapping[str, str] | None, cluster: Cluster) -> int:
    """The most workers of a node over which the job's plan, or the model's own, can split it."""
    for width in reversed(divisors(math.gcd(cluster.per_node, cluster.workers))):
        with contextlib.suppress(ConfigurationError):
            return width if tensor_plan.read(module, patterns, width).splits else 1
    return 1
