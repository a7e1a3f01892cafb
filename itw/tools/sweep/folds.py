"""Cut the training set into the part that a fold trains on and the part that it is scored on."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, Subset
from torch.utils.data.distributed import DistributedSampler

from itw.data.batches import inputs_and_target
from itw.data.fingerprints import as_array, dataset_of, is_indexed, undisturbed
from itw.data.seeds import derive_seed, seeded
from itw.errors import ConfigurationError, DataError

TARGET = "target"
_TARGET_ATTRIBUTES = ("targets", "labels")
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


@dataclass
class Folds:
    count: int
    seed: int
    stratify_by: str | None = None
    group_by: str | None = None

    def split(self, given: Any, fold: int) -> tuple[Any, Any]:
        """The training and validation parts of a dataset or a `DataLoader`."""
        dataset = dataset_of(given)
        if not is_indexed(dataset) or (dataset is not given and not isinstance(given, DataLoader)):
            raise DataError(
                "Cross-validation needs a training set with a length and an index, or a DataLoader "
                f"of one, but execute() was given {given!r:.60}."
            )
        train, held_out = (Subset(dataset, part.tolist()) for part in self.indices(dataset)[fold])
        if hasattr(dataset, "set_epoch"):
            train.set_epoch = dataset.set_epoch  # type: ignore[attr-defined]
        if dataset is given:
            return train, held_out
        return _loader_like(given, train, trains=True), _loader_like(given, held_out, trains=False)

    def indices(self, dataset: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        from sklearn import model_selection

        classes = _labels(dataset, self.stratify_by) if self.stratify_by else None
        groups = _labels(dataset, self.group_by) if self.group_by else None
        units = len(dataset) if groups is None else groups.max() + 1
        if units < self.count:
            what = "samples" if groups is None else "groups"
            raise DataError(f"There are {units} {what}, too few for {self.count} folds.")
        if classes is not None and np.bincount(classes).max() < self.count:
            raise DataError(
                f"No value of {self.stratify_by!r} occurs {self.count} times, so the folds cannot "
                "be stratified by it. Name a field of classes, or of binned values."
            )
        name = f"{'Stratified' * (classes is not None)}{'Group' * (groups is not None)}KFold"
        seed = derive_seed(self.seed, "folds") % 2**32
        splitter = getattr(model_selection, name)(self.count, shuffle=True, random_state=seed)
        parts = list(splitter.split(np.empty(len(dataset)), classes, groups))
        if not all(len(held_out) for _, held_out in parts):
            raise DataError(f"These groups leave one of {self.count} folds empty. Use fewer folds.")
        return parts


def _labels(dataset: Any, field: str) -> np.ndarray:
    """A number from 0 for each sample, the same where the field is."""
    found = _column(dataset, field)
    if found is None:
        with undisturbed(dataset), seeded("folds"):
            found = [_field(dataset[at], field) for at in range(len(dataset))]
    rows = [repr(as_array(row).tolist()) for row in found]
    return np.unique(rows, return_inverse=True)[1]


def _column(dataset: Any, field: str) -> Any:
    """An attribute with a row for each sample, which spares reading them."""
    if isinstance(dataset, Subset):
        whole = _column(dataset.dataset, field)
        return None if whole is None else [whole[at] for at in dataset.indices]
    for name in (field, *_TARGET_ATTRIBUTES) if field == TARGET else (field,):
        column: Any = getattr(dataset, name, None)
        if hasattr(column, "__len__") and len(column) == len(dataset):
            return list(column)
    return None


def _field(sample: Any, field: str) -> Any:
    if isinstance(sample, Mapping) and field in sample:
        return sample[field]
    if isinstance(sample, list | tuple) and field in map(str, range(-len(sample), len(sample))):
        return sample[int(field)]
    if hasattr(sample, field) and not callable(getattr(sample, field)):
        return getattr(sample, field)
    if field == TARGET and (target := inputs_and_target(sample)[2]) is not None:
        return target
    names = vars(sample) if dataclasses.is_dataclass(sample) else sample
    has = f" Its samples have: {', '.join(map(str, names))}." if isinstance(names, Mapping) else ""
    raise ConfigurationError(
        f"The training set has no {field!r} to make folds by. Name an attribute of the dataset "
        f"that has a value for each sample, or a key or a position in a sample.{has}"
    )


def _loader_like(loader: DataLoader[Any], part: Subset[Any], trains: bool) -> DataLoader[Any]:
    sampler: Any = loader.sampler
    kinds = (SequentialSampler, RandomSampler, DistributedSampler)
    is_plain = type(sampler) in kinds and type(loader.batch_sampler) is BatchSampler
    if not is_plain or loader.batch_size is None or getattr(sampler, "replacement", False):
        raise DataError(
            "The training loader has a sampler of its own, whose indices would not fit a fold. "
            "Give execute() the dataset, and build the loader in create_dataloaders."
        )
    shuffles = getattr(sampler, "shuffle", isinstance(sampler, RandomSampler))
    return DataLoader(
        part,
        loader.batch_size,
        shuffle=trains and shuffles,
        drop_last=trains and loader.drop_last,
        **{name: getattr(loader, name) for name in _LOADER_OPTIONS},
    )
