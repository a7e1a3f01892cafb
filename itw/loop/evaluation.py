"""A pass over a dataset without training: each sample once, the same result on every worker."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from itw.data.batches import map_tensors
from itw.data.loader import ShardedLoader
from itw.data.seeds import generators_kept
from itw.errors import DataError
from itw.loop.derivatives import GradientsOnDemand
from itw.loop.evaluated_weights import EvaluatedWeights
from itw.loop.hooks import Hook
from itw.loop.metrics import MetricAccumulator
from itw.loop.micro_batches import MicroBatchRunner, split_result
from itw.loop.models import Models
from itw.loop.predictions import Round, Rounds
from itw.loop.requests import Requests
from itw.loop.state import TrainingState, was_evaluated
from itw.strategies.collectives import Collectives
from itw.strategies.partners import magnitude, require_alike

# How often a long evaluation looks for a signal.
_ROUNDS_BETWEEN_CHECKS = 16


class EvaluatedTrainer(Protocol):
    """The trainer's attributes that an evaluation reads and sets."""

    metrics: dict[str, Any]
    split: str
    evaluation_figures: dict[str, Any]


@dataclass
class Evaluator:
    """A pass with a `name` is part of the run: it has hooks, and its columns in the history."""

    trainer: EvaluatedTrainer
    peers: Collectives
    models: Models
    runner: MicroBatchRunner
    state: TrainingState
    requests: Requests
    hooks: Hook
    weights: EvaluatedWeights
    accumulator: type[MetricAccumulator] = MetricAccumulator
    columns: dict[str, Any] = field(default_factory=dict)
    """What this epoch's passes have found so far."""
    _unended: tuple[str, MetricAccumulator] | None = None
    """The pass whose start hook has been called, but not its end hook."""

    def __post_init__(self) -> None:
        self._gradients = GradientsOnDemand(self.runner)

    def run(
        self, loader: ShardedLoader, step: Callable[[Any, int], Any], name: str = ""
    ) -> dict[str, Any]:
        """Call `step` on this worker's micro-batches, and return the global metrics."""
        results: dict[str, Any] = {}
        step = self._gradients.for_pass(step, name)
        with contextlib.closing(self._pass(loader, name, results)) as batches:
            for batch, index in batches:
                step(batch, index)
        return results

    def as_loop(self, loader: ShardedLoader, name: str) -> Iterator[Any]:
        """`run` for users who loop over the loader themselves."""
        with contextlib.closing(self._pass(loader, name, {})) as batches:
            yield from (batch for batch, _ in batches)

    def outputs(self, loader: ShardedLoader, compute: Callable[[Any], Any]) -> list[Any]:
        """What `compute` gives for this worker's micro-batches, on the CPU, with their places."""
        return [item for own in self.rounds(loader, compute) for item in own]

    def rounds(self, loader: ShardedLoader, compute: Callable[[Any], Any]) -> Rounds:
        """The same, one micro-batch at a time. Every worker yields equally often."""
        found: Round = []

        def keep(batch: Any, index: int) -> None:
            output, step = compute(batch), self.runner.current
            if step and not step.micro.filler:
                kept = map_tensors(output, lambda tensor: tensor.detach().to("cpu", copy=True))
                if self.peers.worker_mesh.partners.size > 1:
                    require_alike(self.peers, "The size of the output", magnitude(kept))
                if self.peers.worker_mesh.leads:
                    found.append((step.micro.position, kept))

        step = self._gradients.for_pass(keep, "")
        with contextlib.closing(self._pass(loader, "", {})) as batches:
            for batch, index in batches:
                step(batch, index)
                yield [found.pop()] if found else []

    def take_result(self, split: str, result: Any) -> None:
        """Take an overridden epoch's own return value, if its steps went unrecorded."""
        loss, values = split_result(result)
        if loss is not None and not was_evaluated(self.columns, split):
            metrics = MetricAccumulator(self.peers, {})
            metrics.add({"loss": loss, **values}, 1.0)
            self._add_columns(split, metrics.compute())

    def end_pass(self) -> None:
        """Give a pass that a signal or a `break` cut short its end hook, which may undo things."""
        if self._unended:
            (split, metrics), self._unended = self._unended, None
            with self._evaluation_mode(split):
                self.trainer.evaluation_figures = metrics.compute()
                self.hooks.on_evaluation_end()

    def _pass(
        self, loader: ShardedLoader, name: str, results: dict[str, Any]
    ) -> Generator[tuple[Any, int], None, None]:
        requests, split, hooks = self.requests, loader.recipe.split, self.hooks if name else Hook()
        metrics = self.accumulator(self.peers, self.trainer.metrics)
        if name:
            self.end_pass()
        self.hooks.on_weights_needed()
        with self._evaluation_mode(split):
            hooks.on_evaluation_start()
            self._unended = (split, metrics) if name else self._unended
            for index, share in enumerate(loader.shares(None)):
                hooks.on_evaluation_step_start()
                for micro in () if name and requests.take("skip") else share.micro_batches:
                    step = self.runner.weigh(micro)
                    with self.runner.running(step, 1.0, split, micro.position) as batch:
                        yield batch, index
                    step.values = {"loss": step.loss} | step.values
                    step.count_in(metrics)
                if not name:
                    continue
                self.state.evaluated[split] = self.state.evaluated.get(split, 0) + 1
                hooks.on_evaluation_step_end()
                if requests.take("end_epoch"):
                    break
                if index % _ROUNDS_BETWEEN_CHECKS == 0:
                    requests.exchange()
                    if requests.interrupted:
                        return
            results |= metrics.compute()
            self.trainer.evaluation_figures = results
            self._unended = None if name else self._unended
            hooks.on_evaluation_end()
        if name:
            self._add_columns(name, results)

    def _add_columns(self, name: str, results: dict[str, Any]) -> None:
        self.columns |= {f"{name}_{key}": value for key, value in results.items()}

    @contextlib.contextmanager
    def _evaluation_mode(self, split: str) -> Iterator[None]:
        modules = self.models.modules
        modes = [(part, part.training) for module in modules for part in module.modules()]
        self.models.sync_buffers()
        outer, self.trainer.split = self.trainer.split, split
        runtime = self.runner.strategy.runtime
        # A step may turn gradients on, but no pass that trains will follow.
        arms, runtime.arms_in_forward = runtime.arms_in_forward, False
        try:
            for module in modules:
                module.eval()
            with self.weights.shown(), torch.no_grad(), generators_kept():
                yield
        finally:
            self.trainer.split, runtime.arms_in_forward = outer, arms
            for part, training in modes:
                part.training = training
        self.models.settle()


def mean_by_id(everyone: list[list[tuple[int, Any]]]) -> dict[Any, torch.Tensor]:
    sums: dict[Any, list[Any]] = {}
    for _, (ids, values) in sorted((item for own in everyone for item in own), key=lambda i: i[0]):
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if len(ids) != len(values):
            raise DataError(
                f"collect got {len(ids)} ids for {len(values)} rows. Give one id a row."
            )
        values = values if values.is_complex() else values.float()
        for key, value in zip(ids, values, strict=True):
            total = sums.setdefault(key, [0.0, 0])
            total[:] = total[0] + value, total[1] + 1
    return {key: total / count for key, (total, count) in sums.items()}
