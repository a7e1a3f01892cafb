"""Bring the trainer's loaders, however they were made, under the run's seed and batch sizes."""

from collections.abc import Mapping
from typing import Any

from itw.config.training import AUTO, TrainingConfiguration
from itw.data.loader import ShardedLoader
from itw.data.plan import Sizes
from itw.errors import DataError
from itw.messages import warn
from itw.trainers.agreement import compare_loaders
from itw.trainers.base import TrainerBase


class OpenSize(int):
    """`batch_size: auto` while the loaders are made. Those that are given it are resized later."""


def carry_over_sizes(config: TrainingConfiguration, workers: int, saved: Any) -> None:
    """Settle both batch sizes. A resumed run keeps its own, unless the config sets them."""
    batch, update = config.batch_sizes(workers)
    if str(config.batch_size) == AUTO:
        usual = (
            saved["batch"] if saved else TrainingConfiguration.model_fields["batch_size"].default
        )
        config.derive(batch_size=OpenSize(min(batch, usual)))
        return
    if saved:
        batch = config.batch_size if config.is_set("batch_size") else saved["batch"]
        update = update if config.is_set("global_batch_size") else saved["update"]
    config.derive(batch_size=min(batch, update), global_batch_size=update)


def adopt_for_training(trainer: TrainerBase, seed: int, given: Any, saved: Any) -> ShardedLoader:
    config, workers = trainer.config, trainer.strategy.worker_mesh.data_size
    loader = _adopt(trainer, seed, given, "train")
    recipe = loader.recipe
    is_ours = recipe.batch_sampler is not None or isinstance(config.batch_size, OpenSize)
    batch = config.batch_size if is_ours else recipe.sizes.batch
    update = (
        config.global_batch_size if saved or config.is_set("global_batch_size") else batch * workers
    )
    assert update is not None
    by_samples = config.is_set("global_batch_size") and not config.is_set("batch_size")
    recipe.sizes = Sizes(
        min(batch, update),
        update,
        recipe.sizes.drop_last or config.drop_last,
        saved["by_samples"] if saved else by_samples,
    )
    recipe.steps = config.steps_per_epoch
    config.derive(batch_size=recipe.sizes.batch, global_batch_size=update)
    compare_loaders(trainer.strategy, loader)
    if loader.length() == 0:
        raise DataError(
            f"The training data is too small for one update of {update} samples. Add data, lower "
            "global_batch_size, or turn drop_last off."
        )
    busy = recipe.sizes.micro_batches
    if busy < workers and recipe.batch_sampler is None and trainer.strategy.is_main_worker:
        warn(
            f"An update of {update} samples is {busy} micro-batches of {recipe.sizes.batch}, which "
            f"leaves {workers - busy} of {workers} workers idle. Set a smaller batch_size."
        )
    return loader


def adopt_for_evaluation(trainer: TrainerBase, seed: int, given: Any, split: str) -> Any:
    """A loader, a dict of them, or None."""
    if isinstance(given, Mapping):
        return {
            name: adopt_for_evaluation(trainer, seed, each, split) for name, each in given.items()
        } or None
    if given is None:
        return None
    loader = _adopt(trainer, seed, given, split)
    batch = loader.recipe.sizes.batch
    loader.recipe.sizes = Sizes(batch, batch * trainer.strategy.worker_mesh.data_size)
    if not hasattr(loader.dataset, "__len__"):
        loader.recipe.most_batches = trainer.config.evaluation_batches
    compare_loaders(trainer.strategy, loader)
    return loader


def resize(trainer: TrainerBase, batch: int) -> None:
    """Give the training loader this micro-batch, and each other one that has an `OpenSize`."""
    for name, loader in by_name(trainer).items():
        if name == "train":
            loader.recipe.sizes.batch = batch
        elif isinstance(loader.batch_size, OpenSize):
            loader.recipe.sizes = Sizes(batch, batch * trainer.strategy.worker_mesh.data_size)


def by_name(trainer: TrainerBase, *splits: str) -> dict[str, ShardedLoader]:
    """The loaders of these splits, or of all, by the prefixes of their columns in the history."""
    found = {}
    for split in splits or ("train", "validation", "test"):
        given = getattr(trainer, f"{split}_dataloader")
        for name, loader in given.items() if isinstance(given, Mapping) else [("", given)]:
            if isinstance(loader, ShardedLoader):
                found[f"{split}_{name}" if name != "" else split] = loader
    return found


def _adopt(trainer: TrainerBase, seed: int, given: Any, split: str) -> ShardedLoader:
    loader = trainer.strategy.create_dataloader(given, batch_size=trainer.config.batch_size)
    loader.recipe.seed, loader.recipe.split = seed, split
    return loader
