"""ZeRO's memory and traffic by arithmetic, since DeepSpeed does not run on fake tensors."""

from typing import NamedTuple

from itw.strategies import holdings
from itw.strategies.core import StrategyCore
from itw.strategies.deepspeed.config import LARGEST_BUCKET, USUAL_BUCKET
from itw.strategies.planning.trace import Cluster, Traffic, ring
from itw.strategies.precision import HALF_TYPES, worth_halving


class Model(NamedTuple):
    """In bytes on one worker of the layout that was traced."""

    trained: float
    halved: float
    """The part of `trained` that an engine may hold in 16 bits."""
    state: float
    wire: float
    """A gradient's size as it travels, over its size in fp32."""

    @classmethod
    def of(cls, strategy: StrategyCore) -> "Model":
        replicas = strategy.runtime.replicas if strategy.runtime.half else []
        halved = holdings.total(p for each in replicas for p in worth_halving(each.module))
        state = holdings.total(holdings.held_by(strategy)["optimizer state"])
        wire = 0.5 if strategy.options.reduce_precision in HALF_TYPES else 1.0
        return cls(holdings.trained_bytes(strategy), halved, state, wire)


def extra_memory(stage: int, model: Model, cluster: Cluster, *, accumulates: bool) -> float:
    """Over the peak of DDP for stages 1 and 2, and of FSDP for stage 3."""
    workers, trained = cluster.workers, model.trained
    if stage == 3:  # Masters and gradients lie in flat buffers beside the shards.
        return 2 * trained + 2 * _bucket(trained * workers)
    # Half of the halved weights, and autocast's copies of them, are spared.
    gone = trained * (1 + accumulates) + model.state + model.halved
    own = (model.state + 2 * trained) / workers + _bucket(trained)
    whole_gradients = trained - model.halved / 2 if stage == 1 else _bucket(trained)
    return own + whole_gradients - gone


def traffic(stage: int, model: Model, cluster: Cluster, turns: int, traced: Traffic) -> Traffic:
    """Of an update of `turns` micro-batches on each worker."""
    if stage == 3:
        return traced
    # Both stages all-reduce their buckets, stage 2 in every backward pass.
    gradients = 2 * model.trained * model.wire * (turns if stage == 2 else 1)
    weights = model.trained - model.halved / 2
    return ring(gradients + weights, list(range(cluster.workers)), cluster)


def _bucket(trained: float) -> float:
    elements = trained / 4
    return 4 * min(elements, max(USUAL_BUCKET, elements / 100), LARGEST_BUCKET)
