"""One layout's row of a plan. This runs in a process of its own, which it leaves changed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from itw import units
from itw.callbacks.ema import EMA
from itw.config.training import AUTO, TrainingConfiguration, setting
from itw.data.first_batch import first_batch
from itw.errors import DataError
from itw.strategies import holdings
from itw.strategies.engine_config import apply_engine_config
from itw.strategies.planning import fakes, zero
from itw.strategies.planning.layouts import Layout
from itw.strategies.planning.strategy import NothingToSplit, PlannedStrategy
from itw.strategies.planning.trace import Trace, Traffic
from itw.strategies.stand_in import StandIn
from itw.tools.plan.curves import Tracer, rows_in
from itw.trainers.auto_batch import even_sizes
from itw.trainers.parts import RunParts

USABLE = 0.9
"""The share of a device that tensors may fill. The rest is for its context and fragmentation."""


@dataclass
class Row:
    layout: Layout
    is_traced: bool
    batch_size: int
    global_batch_size: int
    peak: float
    largest: float
    """The largest `batch_size` that fits: 0 if none does, and infinite if any does."""
    traffic: Traffic
    """Of one update."""
    fitting: "Row | None" = None
    """This row if it fits, or else that of the largest size that does."""
    notes: list[str] = field(default_factory=list)


def rows_of(
    layouts: Sequence[Layout],
    trainer: Any,
    build: Callable[[], RunParts],
    weights: fakes.Fakes,
    device_memory: int,
) -> list[Row]:
    """The `layouts` are all traced as the same one."""
    strategy: PlannedStrategy = trainer.strategy
    config, cluster, traced = trainer.config, strategy.cluster, layouts[0].traced_as()
    apply_engine_config(config, *strategy.engine_config, cluster.workers)
    asked, notes = config.model_copy(), _left_out(config, strategy)
    if not str(config.device or strategy.device_asked).startswith("cpu"):
        fakes.use_gpu_kernels()
    first_size = min(asked.batch_sizes(cluster.workers)[0], 8 if _is_auto(asked) else math.inf)
    config.derive(compile=False, initial_weights=None, watch_model=False, progress=False)
    config.batch_size = first_size
    if setting(config, "bitwise"):
        config.bitwise = False
    strategy.lay_out(traced)
    try:
        parts = build()
    except NothingToSplit:
        return []
    if not (loader := trainer.train_dataloader):
        raise DataError("The job has no training data, so there is nothing to plan.")
    if loader.recipe.batch_sampler is not None:
        asked.batch_size = rows_in(first_batch(loader)) or first_size
    elif loader.batch_size != first_size and not _is_auto(asked):  # The job's own DataLoader.
        asked.batch_size = loader.batch_size
    if not traced.tensor_parallel:
        layouts = [strategy.layout or traced]
    size = first_size if _is_auto(asked) else asked.batch_sizes(layouts[0].groups(cluster))[0]
    tracer = Tracer(trainer, parts, Trace(weights, cluster), int(size))
    sizing = _Sizing(tracer, strategy, asked, USABLE * device_memory, _untraced(trainer))
    rows = [sizing.row(layout) for layout in layouts]
    originals = (each for replica in strategy.runtime.replicas for each in replica.originals)
    if config.gather_model and (whole := holdings.total(originals)) > sizing.limit:
        notes.append(
            f"The whole weights take {units.size(whole)}, so set gather_model: false. Otherwise a "
            "sharded run gathers them on each worker when it ends."
        )
    if weights.selects_all:
        notes.append("A mask depends on the weights. It is taken to select every element.")
    return [replace(row, notes=notes) for row in rows]


@dataclass
class _Sizing:
    tracer: Tracer
    strategy: PlannedStrategy
    asked: TrainingConfiguration
    limit: float
    untraced: float

    @cached_property
    def _model(self) -> zero.Model:
        return zero.Model.of(self.strategy)

    def row(self, layout: Layout) -> Row:
        groups = layout.groups(self.strategy.cluster)
        size, update = self.asked.batch_sizes(groups)
        share = -(-update // groups)
        largest = self._largest(layout, accumulates=size < share)
        if largest < size == share:  # A smaller size would have to accumulate.
            largest = min(self._largest(layout, accumulates=True), share - 1)
        even = max((each for each in even_sizes(share) if each <= largest), default=0)
        if _is_auto(self.asked):
            size = even or 1
        row = self._at(layout, size, update, largest)
        if even:
            row.fitting = self._at(layout, size if size <= largest else even, update, largest)
        return row

    def _at(self, layout: Layout, size: int, update: int, largest: float) -> Row:
        cluster, part = self.strategy.cluster, size / layout.workers_per_sample
        turns = -(-update // (size * layout.groups(cluster)))
        curve = self.tracer.curve(min(turns, 2))
        peak, traffic = curve.peak(part) + self._extra(layout, turns > 1), curve.traffic(part)
        if turns > 2 and self.strategy.shards_parameters:  # It gathers for each micro-batch.
            further = traffic.plus(self.tracer.curve(1).traffic(part), -1)
            traffic = traffic.plus(further, turns - 2)
        if layout.zero_stage:
            traffic = zero.traffic(layout.zero_stage, self._model, cluster, turns, traffic)
        return Row(layout, layout == layout.traced_as(), size, update, peak, largest, traffic)

    def _largest(self, layout: Layout, *, accumulates: bool) -> float:
        room = self.limit - self._extra(layout, accumulates)
        size = self.tracer.curve(1 + accumulates).largest(room) * layout.workers_per_sample
        return math.floor(size) if math.isfinite(size) else size

    def _extra(self, layout: Layout, accumulates: bool) -> float:
        if not (stage := layout.zero_stage):
            return self.untraced
        model, cluster = self._model, self.strategy.cluster
        return self.untraced + zero.extra_memory(stage, model, cluster, accumulates=accumulates)


def _is_auto(config: TrainingConfiguration) -> bool:
    return str(config.batch_size) == AUTO


def _untraced(trainer: Any) -> float:
    """An average of the weights, and the history of L-BFGS, which no rehearsal makes."""
    strategy = trainer.strategy
    optimizers = (each for replica in strategy.runtime.replicas for each in replica.optimizers)
    history = holdings.state_to_come(strategy) if StandIn in map(type, optimizers) else 0
    averages = any(isinstance(callback, EMA) for callback in trainer.callbacks)
    return history + averages * holdings.trained_bytes(strategy)


def _left_out(config: TrainingConfiguration, strategy: PlannedStrategy) -> list[str]:
    offloads = any("offload" in key and value for key, value in strategy.asked.items())
    notes = {
        "The figures are without compile, which often needs less memory.": config.compile,
        "The figures are without offloading, which needs less of the device.": offloads,
        "The figures are without bitwise, which needs more memory and cannot go with sharding.": (
            setting(config, "bitwise")
        ),
    }
    return [note for note, applies in notes.items() if applies]
