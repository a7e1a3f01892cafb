"""`batch_size: auto`: rehearse updates of growing micro-batches, and keep the largest that fits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from itw.callbacks.ema import EMA
from itw.cluster import memory
from itw.config.training import AUTO, setting
from itw.data.first_batch import first_batch
from itw.errors import ConfigurationError, UnsupportedError
from itw.loop.snapshots import sample_count
from itw.strategies import holdings
from itw.trainers import loaders
from itw.trainers.base import TrainerBase
from itw.trainers.fitting import Fitting
from itw.trainers.parts import RunParts
from itw.trainers.rehearsal import rehearse
from itw.trainers.stalls import watched
from itw.trainers.undoing import undone
from itw.units import size


def prepare(trainer: TrainerBase) -> None:
    """Before the engine's config is applied: refuse what would fix the size in another way."""
    config, (source, imposed) = trainer.config, trainer.strategy.runtime.engine_config
    was_picked = config.batch_size == trainer._picked_batch_size  # By this trainer's last run.
    if not (was_picked or str(config.batch_size) == AUTO or is_open(trainer)):
        return
    config.derive(batch_size=AUTO)
    if imposed.get("accumulation"):
        raise ConfigurationError(
            f"batch_size is auto, but {source} fixes gradient_accumulation_steps. Remove that."
        )
    if setting(config, "bitwise"):
        raise UnsupportedError(
            "bitwise cannot go with batch_size: auto, since the bits depend on the micro-batches. "
            "Run once without bitwise, and set the size that it picks."
        )


def is_open(trainer: TrainerBase) -> bool:
    return isinstance(trainer.config.batch_size, loaders.OpenSize)


def settle(trainer: TrainerBase, parts: RunParts, saved: Any, *, trains: bool) -> None:
    """A collective. Replace the size that the loaders were made with, in them and in the config."""
    config, picked = trainer.config, int(trainer.config.batch_size)
    if trains and trainer.train_dataloader:
        with watched(trainer), undone(trainer, parts.snapshots):
            picked = _search(trainer, parts, saved and saved["batch"])
        if config.compile:
            torch.compiler.reset()  # Or the run would use kernels that are made for any size.
    loaders.resize(trainer, picked)
    config.derive(batch_size=picked)
    trainer._picked_batch_size = picked


def even_sizes(share: int) -> list[int]:
    """The smallest micro-batch that cuts a worker's share into each number of passes, ascending.

    Any size in between takes as many passes as the one below it, and leaves some of them idle.
    """
    few = range(1, math.isqrt(share) + 2)
    return sorted({-(-share // -(-share // n)) for n in few} | {-(-share // n) for n in few})


def largest_that_fits(
    sizes: Sequence[int], load_at: Callable[[int], float], spared_by_last: float = 0.0
) -> int | None:
    """`load_at` tries a size, and gives its memory as a share of the limit.

    No trial is more than twice the last that fitted, and none is made that a line through the last
    two puts past the limit. The last size needs `spared_by_last` less than that line says.
    """
    fitted: list[tuple[int, float]] = []
    left = list(sizes)
    while left:
        near = [each for each in left if fitted and each <= 2 * fitted[-1][0]] or left[:1]
        # Halve the range once a size is known not to fit.
        trial = near[-1] if left[-1] == sizes[-1] else near[len(near) // 2]
        if (load := load_at(trial)) > 1:
            left = [each for each in left if each < trial]
            continue
        fitted.append((trial, load))
        left = [each for each in left if each > trial]
        if len(fitted) > 2:  # The first trial has an engine's set-up in it.
            slope = (load - fitted[-2][1]) / (trial - fitted[-2][0])
            room = {each: 1 + spared_by_last * (each == sizes[-1]) for each in left}
            left = [each for each in left if load + slope * (each - trial) <= room[each]]
    return fitted[-1][0] if fitted else None


def _search(trainer: TrainerBase, parts: RunParts, saved: int | None) -> int:
    strategy, config, loader = trainer.strategy, trainer.config, trainer.train_dataloader
    device, modules = strategy.device(), parts.updater.models.modules
    fitting = Fitting(device)
    for tensors in holdings.held_by(strategy, modules).values():
        fitting.add(tensors)
    trained = holdings.trained_bytes(strategy)
    averages = any(isinstance(callback, EMA) for callback in trainer.callbacks)
    to_come = holdings.state_to_come(strategy) + trained * averages
    limit = setting(config, "auto_batch_memory")
    strategy.barrier()  # The neighbours have made their copies of the weights.
    if limit <= 1:
        limit *= fitting.held() + memory.free_bytes(device, strategy.local_world_size())
    fitting.limit = limit - to_come
    share = -(-loader.recipe.sizes.update // strategy.worker_mesh.data_size)
    tried: dict[int, tuple[float, float, float, int]] = {}

    def load_at(count: int) -> float:
        loader.recipe.sizes.batch = count
        batch, turns = first_batch(loader), 1 if count >= share else 2
        try:
            need = to_come + fitting.need(lambda: rehearse(trainer, parts, batch, count, turns))
        except Exception as error:
            error.add_note(f"batch_size: auto was trying a micro-batch of {count}.")
            raise
        own = need / limit, need, limit, strategy.global_rank()
        tried[count] = max(strategy.allgather_obj(own))
        return tried[count][0]

    sizes = _sizes_to_try(trainer, parts, share, saved)
    spared = max(strategy.allgather_obj(trained / limit))  # One pass accumulates no gradient.
    picked = largest_that_fits(sizes, load_at, spared * (sizes[-1] == share))
    _, need, limit, rank = tried[picked or sizes[0]]
    found = f"needs {size(need)} of the {size(limit)} that worker {rank} may use"
    if picked is None:
        raise ConfigurationError(
            f"batch_size: auto found no size that fits: a micro-batch of {sizes[0]} {found} "
            f"(auto_batch_memory).\n{holdings.remedies(strategy, config, activations_first=False)}"
        )
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    strategy.runtime.tell(f"batch_size: auto picked {picked}, which {found}.")
    return picked


def _sizes_to_try(
    trainer: TrainerBase, parts: RunParts, share: int, saved: int | None
) -> list[int]:
    loader = trainer.train_dataloader
    if loader.recipe.batch_sampler is not None:
        raise ConfigurationError(
            "batch_size is auto, but a batch_sampler decides the micro-batches. Leave one out."
        )
    sizes = even_sizes(share)
    if loader.source.is_stream:  # One that shards itself needs whole rounds of micro-batches.
        sizes = [each for each in sizes if share % each == 0]
    # A resumed run never grows, so that it cuts its updates as it did before wherever it can.
    most = min(share, saved or share, sample_count(loader) or share)
    sizes = [each for each in sizes if each < most] + [most]
    layers = (part for module in parts.updater.models.modules for part in module.modules())
    needs_two = any(isinstance(layer, _BatchNorm) for layer in layers)
    return sizes[1:] if needs_two and len(sizes) > 1 else sizes
