"""Work on the tensors inside nested tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from itw.errors import DataError

_TARGET_NAMES = ("target", "targets", "label", "labels", "y")


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of `batch`, of the same types, with `change` applied to each tensor."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, PackedSequence):
        return batch.to(change(batch.data).device)  # Its batch sizes must stay on the CPU.
    if isinstance(batch, list | tuple):
        items = [map_tensors(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, item in batch.items():
            changed[key] = map_tensors(item, change)
        return changed
    if fields := _fields(batch):
        changed = copy.copy(batch)
        for name, item in fields.items():
            object.__setattr__(changed, name, map_tensors(item, change))
        return changed
    return batch


def leaves(batch: Any) -> Iterator[Any]:
    """Everything in `batch` that is not a container, in order."""
    if isinstance(batch, list | tuple):
        for item in batch:
            yield from leaves(item)
    elif isinstance(batch, Mapping):
        yield from leaves(list(batch.values()))
    elif fields := _fields(batch):
        yield from leaves(fields)
    else:
        yield batch


def tensors_in(batch: Any) -> list[Tensor]:
    """The tensors in `batch`, in order."""
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]


def to_device(batch: Any, device: torch.device, *, channels_last: bool = False) -> Any:
    if device.type == "cpu" and not channels_last:
        return batch
    if not isinstance(batch, Tensor | Mapping) and callable(getattr(batch, "to", None)):
        return batch.to(device)  # Such as a graph batch, which knows best how to move.

    def move(tensor: Tensor) -> Tensor:
        image = channels_last and tensor.ndim == 4 and tensor.is_floating_point()
        layout = torch.channels_last if image else torch.preserve_format
        if device.type == "cuda" and _is_pageable(tensor):
            # A copy from there would wait for the GPU. pin_memory() fails on expanded tensors.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(device, non_blocking=device.type == "cuda", memory_format=layout)

    return map_tensors(batch, move)


def collate(samples: list[Any]) -> Any:
    """torch's default collation, extended to dataclasses at any depth."""
    first = samples[0]
    if fields := _fields(first):
        batch = copy.copy(first)
        for name in fields:
            object.__setattr__(batch, name, collate([getattr(sample, name) for sample in samples]))
        return batch
    if isinstance(first, Mapping | list | tuple) and _holds_dataclass(first):
        if isinstance(first, Mapping):
            return {key: collate([sample[key] for sample in samples]) for key in first}
        columns = [collate(list(column)) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    return default_collate(samples)


def concatenate(batches: list[Any]) -> Any:
    """Join batches of one structure along the first dimension."""
    if len({len(tensors_in(batch)) for batch in batches}) > 1 or not tensors_in(batches[0]):
        return [item for batch in batches for item in batch]
    columns = zip(*map(tensors_in, batches), strict=True)

    def join(_: Tensor) -> Any:
        parts = [torch.atleast_1d(part) for part in next(columns)]
        if len({part.shape[1:] for part in parts}) > 1:
            return [row for part in parts for row in part]  # Rows of uneven length.
        return torch.cat(parts)

    return with_lists_joined(map_tensors(batches[0], join), batches)


def with_lists_joined(joined: Any, batches: list[Any]) -> Any:
    """`joined` has all the batches' tensors. Give it their lists too, such as of file names."""
    first = batches[0]
    if isinstance(first, list | tuple) and not tensors_in(first):
        return [item for batch in batches for item in batch]
    if isinstance(first, list | tuple) and len(set(map(len, batches))) == 1:
        items = [
            with_lists_joined(own, parts) for own, *parts in zip(joined, *batches, strict=True)
        ]
        return type(joined)(*items) if hasattr(joined, "_fields") else type(joined)(items)
    for key in first if isinstance(first, Mapping) else ():
        joined[key] = with_lists_joined(joined[key], [each[key] for each in batches if key in each])
    for name in _fields(first):
        parts = [getattr(each, name) for each in batches]
        object.__setattr__(joined, name, with_lists_joined(getattr(joined, name), parts))
    return joined


def inputs_and_target(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Split a batch into the model's positional and named arguments, and the target or None."""
    if isinstance(batch, list | tuple):
        if len(batch) == 1:
            return (batch[0],), {}, None
        return tuple(batch[:-1]), {}, batch[-1]
    named = dict(batch) if isinstance(batch, Mapping) else _fields(batch)
    if not named:  # An object such as a graph batch, which the model takes whole.
        found = (getattr(batch, name, None) for name in _TARGET_NAMES)
        return (batch,), {}, next((each for each in found if isinstance(each, Tensor)), None)
    target = named.pop(next((name for name in _TARGET_NAMES if name in named), ""), None)
    return (tuple(named.values()), {}, target) if len(named) == 1 else ((), named, target)


def require_target(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """As `inputs_and_target`, but a batch without a target is a `DataError`."""
    args, kwargs, target = inputs_and_target(batch)
    if target is None:
        raise DataError(
            f"This {type(batch).__name__} batch has no target. Yield (inputs, target), name a "
            f"field {' or '.join(map(repr, _TARGET_NAMES))}, or override compute_loss."
        )
    return args, kwargs, target


def fingerprint(batch: Any) -> str:
    """Equal for batches with equal contents, in any process."""
    digest = hashlib.blake2b()
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            values = leaf.detach().cpu().to_dense().contiguous().reshape(-1)
            digest.update(values.view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray):
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
        elif hasattr(leaf, "__dict__"):
            digest.update(fingerprint(tensors_in(vars(leaf))).encode())
    return digest.hexdigest()


def _is_pageable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_pinned()


def _fields(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {}
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _holds_dataclass(sample: Any) -> bool:
    if isinstance(sample, Mapping | list | tuple):
        items = sample.values() if isinstance(sample, Mapping) else sample
        return any(map(_holds_dataclass, items))
    return dataclasses.is_dataclass(sample)
