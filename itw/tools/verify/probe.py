"""The callback through which `itw verify` watches a trial, on every worker."""

import functools
import gc
import math
import pickle
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from itw.callbacks.base import Callback
from itw.checkpoint.encoding import storable
from itw.checkpoint.inventory import Inventory
from itw.data.batches import tensors_in
from itw.strategies.shards import Shard, cut, shard_of
from itw.tools.trials import Trial
from itw.trainers.trainer import TorchTrainer

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Probe(Callback):
    """Each worker compares its own shard of each weight, so one that drifts alone is seen too."""

    def __init__(self) -> None:
        self._trial = Trial.current()
        self._plan = self._trial.plan
        self._updates: list[dict[str, Any]] = []
        self._data = 0.0
        self._draws = False

    def on_run_start(self, trainer: TorchTrainer) -> None:
        self._private = _private_generators(trainer) if self._plan["keeps_weights"] else []
        watchers = dict.fromkeys(("train_step", "compute_loss"), self._noting_draws)
        for name, watcher in (*watchers.items(), ("batch_weight", self._summing)):
            setattr(trainer, name, functools.partial(watcher, getattr(trainer, name)))
        self._record(trainer)

    def on_step_start(self, trainer: TorchTrainer) -> None:
        self._data = 0.0
        self._rates = _learning_rates(trainer)

    def on_step_end(self, trainer: TorchTrainer) -> None:
        self._record(trainer)
        if len(self._updates) > self._plan["updates"]:
            self.on_run_end(trainer)

    def on_run_end(self, trainer: TorchTrainer) -> None:
        config, layers = trainer.config, _layers(trainer, "/").items()
        norms = {n: m for n, m in layers if isinstance(m, _BatchNorm) and m.training}
        options = trainer.strategy.options.as_json()
        report = {
            "strategy": trainer.strategy.name,
            "workers": trainer.strategy.global_world_size(),
            "config": config.as_json()
            | {k: v for k, v in options.items() if v is True and hasattr(config, k)},
            "chosen": list(config.given()),
            "updates": self._updates,
            "draws": self._draws,
            "batchnorm": list(norms),
            "synchronised": config.sync_batchnorm
            or any(isinstance(m, nn.SyncBatchNorm) for m in norms.values()),
            "generators": [name for name, g, state in self._private if _state_of(g) != state],
        }
        trainer.strategy.barrier()
        self._trial.finish(report)

    def _record(self, trainer: TorchTrainer) -> None:
        for replica in trainer.strategy.runtime.replicas:
            replica.settle()
        names = _inventory(trainer).outermost()
        shards = {
            f"{prefix}/{name}": shard_of(parameter)
            for prefix, module in names.items()
            for name, parameter in module.named_parameters()
        }
        file = f"{len(self._updates)}.safetensors"
        if self._plan["keeps_weights"]:
            flat = {n: each.tensor.reshape(-1).to("cpu", copy=True) for n, each in shards.items()}
            save_file(storable(flat), self._trial.folder / file)
        reference = self._plan["reference"]
        gaps = _gaps(shards, Path(reference, file)) if reference else {}
        rates = self._rates if self._updates else []
        everyone = trainer.strategy.allgather_obj((gaps, rates, self._data))
        losses = {k: v for k, v in trainer.figures.items() if k.endswith("loss")}
        self._updates.append(
            {
                "gaps": {name: max(each[0][name] for each in everyone) for name in gaps},
                "rates": [each[1] for each in everyone],
                "data": sum(each[2] for each in trainer.strategy.worker_mesh.of_leaders(everyone)),
                "losses": losses if self._updates else {},
            }
        )

    def _summing(self, method: Callable[..., Any], batch: Any) -> Any:
        # A sum is the same however the update is cut and dealt out.
        for tensor in tensors_in(batch):
            values = tensor.detach() if tensor.is_complex() else tensor.detach().double()
            self._data += values.abs().to_dense().nan_to_num(0, 0, 0).sum().item()
        return method(batch)

    def _noting_draws(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = _global_state()
        result = method(*args, **kwargs)
        self._draws |= _global_state() != before
        return result


def _inventory(trainer: TorchTrainer) -> Inventory:
    return Inventory({k: v for k, v in vars(trainer).items() if k not in ("metrics", "logger")})


def _layers(trainer: TorchTrainer, separator: str) -> dict[str, nn.Module]:
    modules = _inventory(trainer).outermost().items()
    return {f"{n}{separator}{part}": layer for n, m in modules for part, layer in m.named_modules()}


def _learning_rates(trainer: TorchTrainer) -> list[float]:
    optimizers = _inventory(trainer).optimizers.values()
    return sorted({float(group["lr"]) for each in optimizers for group in each.param_groups})


def _gaps(shards: dict[str, Shard], file: Path) -> dict[str, float]:
    """The largest difference in each parameter; infinite if the two cannot be compared."""
    gaps = dict.fromkeys(shards, math.inf)
    if not file.exists():
        return gaps
    with safe_open(file, "pt") as stored:
        for name in shards.keys() & set(stored.keys()):
            shard, whole = shards[name], stored.get_tensor(name)
            if shard.tensor.dtype == torch.complex128:
                whole = whole.clone().view(-1).view(torch.complex128)
            if len(whole) == shard.shape.numel():
                own = shard.tensor.reshape(-1).cpu()
                gaps[name] = _largest(own, cut(shard, whole.view(shard.shape)).reshape(-1))
    return gaps


def _largest(own: Tensor, other: Tensor) -> float:
    if not own.is_complex():
        own, other = own.double(), other.double()
    gaps = (own - other).abs().masked_fill(own == other, 0).nan_to_num(math.inf, math.inf)
    return float(gaps.max()) if len(gaps) else 0.0


def _global_state() -> bytes:
    cuda = torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None
    return pickle.dumps(
        (torch.get_rng_state().numpy(), cuda, np.random.get_state(), random.getstate())
    )


def _private_generators(trainer: TorchTrainer) -> list[tuple[str, Any, bytes]]:
    """Every random generator in the process but those that itw seeds, with a name and its state."""
    seeded = torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"]
    found = {
        id(each): each
        for each in gc.get_referents(*gc.get_objects())
        if issubclass(type(each), _GENERATORS) and not issubclass(type(each), random.SystemRandom)
        if not any(each is known for known in (*seeded, *torch.cuda.default_generators))
    }
    holders = {"trainer": trainer, "dataset": trainer.train_dataloader.dataset}
    holders |= {"the script": sys.modules["__main__"]}
    holders |= {name.rstrip("."): layer for name, layer in _layers(trainer, ".").items()}
    names = {
        id(value): f"{attribute} of {holder}"
        for holder, owner in holders.items()
        for attribute, value in getattr(owner, "__dict__", {}).items()
    }
    return [
        (names.get(key, f"a {type(each).__module__}.{type(each).__name__}"), each, _state_of(each))
        for key, each in found.items()
    ]


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state).encode()
    is_numpy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state() if is_numpy else generator.getstate())
