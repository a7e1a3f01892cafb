"""Add up one split's metrics on each worker, and combine them into global ones."""

import copy
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from itw.data.batches import map_tensors
from itw.errors import DataError
from itw.messages import warn
from itw.strategies import partners
from itw.strategies.collectives import Collectives
from itw.strategies.partners import magnitude
from itw.strategies.subgroup import Subgroup


def is_torchmetric(metric: Any) -> bool:
    # Asked by its shape, because importing torchmetrics takes seconds that not every run needs.
    return hasattr(metric, "metric_state") and hasattr(metric, "compute")


class MetricAccumulator:
    """Plain values are averaged by weight. A torchmetric is computed from all workers' state."""

    def __init__(self, peers: Collectives, metrics: Mapping[str, Any]) -> None:
        self._peers, self._device = peers, peers.device()
        self.reset(metrics)

    def reset(self, metrics: Mapping[str, Any]) -> None:
        device = self._device
        self._functions = {n: metric for n, metric in metrics.items() if not is_torchmetric(metric)}
        self._metrics = {n: _fresh(m).to(device) for n, m in metrics.items() if is_torchmetric(m)}
        self._sums: dict[str, list[Any]] = {}
        self._inherited: list[Any] = []

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            if name in self._metrics or value is None:
                continue
            try:
                value = torch.as_tensor(value, dtype=torch.float64).detach() * weight
            except (TypeError, ValueError, RuntimeError):
                raise DataError(
                    f"The figure {name!r} is a {type(value).__name__}, not a number or a tensor. "
                    "Send other things to trainer.log."
                ) from None
            self._accumulate(self._sums, name, value, weight)

    def update(self, true: Any, pred: Any, weight: float) -> None:
        self._update_torchmetrics(true, pred)
        self.add({name: call(pred, true) for name, call in self._functions.items()}, weight)

    def _update_torchmetrics(self, true: Any, pred: Any) -> None:
        for metric in self._metrics.values():
            metric.update(pred, true)

    def gather_state(self) -> list[Any]:
        """The state of every data-parallel group. A collective."""
        mesh, own = self._peers.worker_mesh, self._own_state()
        if mesh.partners.size > 1:
            self._compare_with_partners(own)
        everyone = mesh.of_leaders(self._peers.allgather_obj([own, *self._inherited]))
        return [parts[0] for parts in everyone] + [p for parts in everyone for p in parts[1:]]

    def _compare_with_partners(self, own: dict[str, Any]) -> None:
        """Only the leader's figures count. They may rightly differ, as a duration does."""
        peers, totals = self._peers, {name: magnitude(v) for name, v in own["sums"].items()}
        totals |= {name: magnitude(state) for name, state in own["metrics"].items()}
        everyones = Subgroup(peers.job, peers.worker_mesh.partners).objects(list(totals))
        for name in everyones[0]:
            total = totals.get(name, 0.0)
            if name == "loss":
                partners.require_alike(peers, "The evaluation's summed loss", total)
            elif (
                problem := partners.unlike(peers, f"The sum of {name}", total)
            ) and peers.is_main_worker:
                warn(f"{problem} The first worker's is reported.")

    def _own_state(self) -> dict[str, Any]:
        metrics = {name: [_state(m) for m in inside(top)] for name, top in self._metrics.items()}
        return map_tensors({"sums": self._sums, "metrics": metrics}, lambda t: t.cpu().clone())

    def load_state(self, parts: list[Any]) -> None:
        """Continue from saved parts: each group its own, and the main worker the rest."""
        mesh = self._peers.worker_mesh
        if self._peers.is_main_worker:
            self._inherited = parts[mesh.data_size :]
        if mesh.data_rank < len(parts):
            own = parts[mesh.data_rank]
            self._sums = own["sums"]
            for name, top in self._metrics.items():
                for metric, state in zip(inside(top), own["metrics"].get(name, ()), strict=False):
                    self._assign(metric, state)

    def compute(self) -> dict[str, Any]:
        """The global values: floats, or lists for vectors. A collective."""
        return self._merge(self.gather_state())

    def _merge(self, parts: list[Any]) -> dict[str, Any]:
        sums: dict[str, list[Any]] = {}
        for part in parts:
            for name, (value, weight) in part["sums"].items():
                self._accumulate(sums, name, value, weight)
        results = {name: value / weight for name, (value, weight) in sums.items()}
        for name, own in self._metrics.items():
            states = [part["metrics"][name] for part in parts if name in part["metrics"]]
            if any(state for worker in states for state in worker):
                whole = _fresh(own)
                for metric, column in zip(inside(whole), zip(*states, strict=True), strict=True):
                    self._assign(metric, _merged(metric, [state for state in column if state]))
                results[name] = whole.compute()
        return dict(_plain(results))

    def _assign(self, metric: Any, state: dict[str, Any] | None) -> None:
        for key, value in map_tensors(state or {}, lambda t: t.to(self._device)).items():
            setattr(metric, key, value)
        metric._update_count = int(bool(state))

    @staticmethod
    def _accumulate(sums: dict[str, list[Any]], name: str, value: Tensor, weight: float) -> None:
        if name not in sums:
            sums[name] = [value, weight]
        elif sums[name][0].shape == value.shape:
            sums[name] = [sums[name][0].to(value.device) + value, sums[name][1] + weight]
        else:
            raise DataError(
                f"The figure {name!r} had shape {tuple(sums[name][0].shape)} and now has "
                f"{tuple(value.shape)}. Give it the same shape in every batch."
            )


class BatchMetrics(UserDict[str, Any]):
    """The metrics on one micro-batch, each computed only if it is read."""

    def __init__(self, metrics: Mapping[str, Any], true: Any, pred: Any) -> None:
        super().__init__()
        self.data = dict.fromkeys(metrics)
        self._unread, self._true, self._pred = dict(metrics), true, pred

    def __getitem__(self, name: str) -> Any:
        if (metric := self._unread.pop(name, None)) is not None:
            if is_torchmetric(metric):
                metric = _fresh(metric).to(getattr(self._pred, "device", "cpu"))
            self.data[name] = metric(self._pred, self._true)
        return self.data[name]

    def __repr__(self) -> str:
        return repr(dict(self))


def _fresh(metric: Any) -> Any:
    metric = copy.deepcopy(metric)
    for part in inside(metric):
        part.sync_on_compute = part.dist_sync_on_step = False
        part.reset()
        part._to_sync = False
    return metric


def inside(metric: Any) -> list[Any]:
    """A wrapper or a sum of metrics keeps its state in the ones that it holds."""
    return [module for module in metric.modules() if is_torchmetric(module)]


def _state(metric: Any) -> dict[str, Any] | None:
    return dict(metric.metric_state) if metric.update_called else None


def _merged(metric: Any, states: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, reduce in metric._reductions.items() if states else ():
        values = [state[key] for state in states]
        if isinstance(values[0], list):
            merged[key] = [item for value in values for item in value]
        elif len(values) == 1:
            merged[key] = values[0]
        else:
            merged[key] = reduce(torch.stack(values)) if reduce else torch.stack(values)
    return merged


def _plain(results: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for name, value in results.items():
        if isinstance(value, Mapping):
            yield from _plain(value, f"{prefix}{name}_")
        else:
            yield f"{prefix}{name}", map_tensors(value, lambda tensor: tensor.double().tolist())
