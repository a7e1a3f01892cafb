"""Put back whatever the user's step changes while it is rehearsed."""

import contextlib
import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from itw.data.batches import fingerprint
from itw.loop.snapshots import Snapshots
from itw.strategies.shards import shard_of
from itw.trainers.base import TrainerBase
from itw.trainers.rehearsal import replaced

Undo = Callable[[], Any]


@contextlib.contextmanager
def undone(trainer: TrainerBase, snapshots: Snapshots) -> Iterator[None]:
    """A collective. No optimizer steps inside, and afterwards all is as it was.

    That covers weights, buffers, whatever has a `state_dict`, and the plain attributes of the
    trainer and its modules. A worker's part of the weights waits in the CPU's memory meanwhile.
    """
    inventory, runtime = trainer._inventory(), trainer.strategy.runtime
    layers = list(dict.fromkeys(p for top in inventory.modules.values() for p in top.modules()))
    snapshots.models.settle()
    parameters = dict.fromkeys(p for layer in layers for p in layer.parameters(recurse=False))
    weights = [_values(partial(_own_part, parameter)) for parameter in parameters]
    rest = [undo for owner in (trainer, *layers) for undo in _entries(vars(owner))]
    rest += [undo for layer in layers for undo in _entries(layer._buffers)]
    rest += map(_state, inventory.others.values())

    def no_step(closure: Any = None, *_: Any, **__: Any) -> Any:
        runtime.on_manual_step(None)
        return closure() if callable(closure) else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # From a scheduler.
        for optimizer in inventory.optimizers.values():
            stack.enter_context(replaced(optimizer, step=no_step))
            for group in optimizer.param_groups:
                rest += _entries({key: group[key] for key in group if key != "params"}, group)
        yield
    with snapshots.writing_weights():
        for undo in weights:
            undo()
    for undo in rest:
        undo()


def _own_part(parameter: Tensor) -> Tensor:
    return shard_of(parameter).tensor


def _values(find: Callable[[], Tensor]) -> Undo:
    kept = find().detach().to("cpu", copy=True)

    def undo() -> None:
        tensor = find()
        if tensor.shape != kept.shape or tensor.is_sparse:
            tensor.data = kept.to(tensor.device)
        elif not torch.equal(tensor.cpu(), kept):
            tensor.data.copy_(kept)

    return undo


def _entries(table: dict[str, Any], home: dict[str, Any] | None = None) -> Iterator[Undo]:
    """For each entry that is plain data. The private lists and dicts are torch's or an engine's."""
    for name, value in table.items():
        if isinstance(value, torch.nn.Parameter):
            continue
        if isinstance(value, Tensor):
            if value.layout in (torch.strided, torch.sparse_coo) and not value.is_meta:
                yield _values(partial(lambda tensor: tensor, value))
        elif isinstance(value, torch.Generator):
            yield partial(value.set_state, value.get_state())
        elif isinstance(value, list | deque | dict) and not name.startswith("_"):
            yield partial(_refill, value, copy.copy(value))
        elif not isinstance(value, int | float | str | tuple | None):
            continue
        yield partial((table if home is None else home).__setitem__, name, value)


def _refill(container: Any, kept: Any) -> None:
    container.clear()
    container.update(kept) if isinstance(container, dict) else container.extend(kept)


def _state(owner: Any) -> Undo:
    kept = copy.deepcopy(owner.state_dict())
    return lambda: (
        fingerprint(owner.state_dict()) != fingerprint(kept) and (owner.load_state_dict(kept))
    )
