"""What a worker keeps in its device's memory, and what to say when that has run out."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from itw.cluster import memory
from itw.config.training import TrainingConfiguration
from itw.data.batches import tensors_in
from itw.data.seeds import seeded
from itw.strategies.core import StrategyCore
from itw.strategies.dispatch import local_part
from itw.strategies.owners import trial
from itw.strategies.owners.traits import family_of
from itw.strategies.replica import Replica
from itw.strategies.shards import shard_of, stepped_by
from itw.strategies.stand_in import as_given
from itw.units import size

_NOTE_BEGINS = "When its memory ran out"
_ADAMS_COPIES = 2.0


def held_by(strategy: StrategyCore, modules: Iterable[nn.Module] = ()) -> dict[str, list[Tensor]]:
    """This worker's parts of its replicas and of any further modules, by kind."""
    replicas: list[Replica] = strategy.runtime.replicas
    inside = {part for replica in replicas for part in replica.module.modules()}
    others = {part for module in modules for part in module.modules()} - inside
    weights = [p for replica in replicas for p in replica.parameters]
    weights += [p for part in others for p in part.parameters(recurse=False)]
    stepped = [p for optimizer in _optimizers(replicas) for p in stepped_by(optimizer)]
    buffers = [b for part in inside | others for b in part.buffers(recurse=False)]
    held = {
        "weights": [shard_of(p).tensor for p in set(weights)] + buffers,
        "gradients": [p.grad for p in {*weights, *stepped} if p.is_leaf and p.grad is not None],
        "optimizer state": [t for each in _optimizers(replicas) for t in _state_of(each)],
    }
    return {kind: _on(strategy.device(), tensors) for kind, tensors in held.items()}


def total(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def trained_bytes(strategy: StrategyCore) -> int:
    """Of this worker's parts of the weights that get a gradient."""
    trained = (p for each in strategy.runtime.replicas for p in each.parameters if p.requires_grad)
    return total(_on(strategy.device(), [shard_of(p).tensor for p in trained]))


def state_to_come(strategy: StrategyCore) -> int:
    """The bytes that the optimizers will allocate in their first step."""
    expected = 0.0
    for replica in strategy.runtime.replicas:
        for optimizer in map(as_given, replica.optimizers):
            handles = [shard_of(p).tensor for p in stepped_by(optimizer) if p.requires_grad]
            whole = total(_on(strategy.device(), handles)) * _state_per_weight(optimizer)
            expected += max(whole - total(_state_of(optimizer)), 0)
    return int(expected)


def explain(
    error: BaseException,
    strategy: StrategyCore,
    config: TrainingConfiguration | None = None,
    modules: Iterable[nn.Module] = (),
) -> None:
    """Add to an out-of-memory error what was held, and what would help."""
    notes = getattr(error, "__notes__", ())
    if memory.is_out_of_memory(error) and not any(n.startswith(_NOTE_BEGINS) for n in notes):
        with contextlib.suppress(Exception):  # Nothing may hide the error itself.
            error.add_note(f"{_NOTE_BEGINS}, {account(strategy, config, modules)}")


def account(
    strategy: StrategyCore, config: TrainingConfiguration | None, modules: Iterable[nn.Module]
) -> str:
    """What this worker holds, and the settings that would lower it, for the larger part first."""
    device = strategy.device()
    held = {kind: total(tensors) for kind, tensors in held_by(strategy, modules).items()}
    rest = max(memory.used_bytes(device) - sum(held.values()), 0)
    other = "activations and the engine's buffers"
    other = other if device.type == "cuda" else "activations, data and the program itself"
    parts = ", ".join(f"{size(count)} of {kind}" for kind, count in held.items())
    advice = remedies(strategy, config, activations_first=rest > sum(held.values()))
    return f"worker {strategy.global_rank()} held {parts}, and {size(rest)} of {other}.\n{advice}"


def remedies(
    strategy: StrategyCore, config: TrainingConfiguration | None, *, activations_first: bool
) -> str:
    """Only those that the job does not use yet."""
    groups = [("activations", _for_activations(config)), ("the model", _for_the_model(strategy))]
    lines = [
        f"To need less for {what}: {'; '.join(found)}."
        for what, each in (groups if activations_first else groups[::-1])
        if (found := list(each))
    ]
    return "\n".join([*lines, "`itw plan` estimates each strategy's memory before a job runs."])


def _for_activations(config: TrainingConfiguration | None) -> Iterator[str]:
    if config is None:
        yield "use smaller batches, and accumulate them under strategy.no_sync()"
        return
    if isinstance(config.batch_size, int) and config.batch_size > 1:
        keep = f", with global_batch_size: {config.global_batch_size} to keep the updates"
        keep = "" if config.is_set("global_batch_size") or not config.global_batch_size else keep
        yield f"set batch_size below {config.batch_size} or to auto{keep}"
    if not config.activation_checkpointing:
        yield "set activation_checkpointing: true"
    if config.precision == "fp32":
        yield "set precision: bf16"


def _for_the_model(strategy: StrategyCore) -> Iterator[str]:
    options, on_gpu = strategy.options, strategy.device().type == "cuda"
    if not strategy.shards_parameters:
        yield "shard it over several workers, with the strategy fsdp or DeepSpeed's zero_stage 3"
    else:
        yield "shard it over more workers"
        if not strategy.runtime.replicas:
            yield "give the trainer a function that builds it, so that it is never whole"
        if not getattr(options, "reshard_after_forward", True):
            yield "set reshard_after_forward: true"
    offloads: dict[str, Any] = {
        "offload_optimizer": strategy.needs_optimizer,
        "offload_parameters": strategy.shards_parameters,
    }
    for name, applies in offloads.items():
        if on_gpu and applies and not getattr(options, name, True):
            yield f"set the strategy's {name}: true"
    yield "train fewer parameters, with freeze"


def _optimizers(replicas: Sequence[Replica]) -> list[Optimizer]:
    return [as_given(optimizer) for replica in replicas for optimizer in replica.optimizers]


def _state_of(optimizer: Optimizer) -> list[Tensor]:
    return tensors_in([list(each.state.values()) for each in family_of(optimizer)])


def _on(device: torch.device, tensors: Iterable[Tensor]) -> list[Tensor]:
    dense = (t._values() if t.is_sparse else local_part(t) for t in tensors)
    return [tensor for tensor in dense if tensor.device.type == device.type]


def _state_per_weight(optimizer: Optimizer) -> float:
    """Found by a step of a copy with small tensors, since a true step could not be taken back."""
    if isinstance(optimizer, LBFGS):
        return 2 * optimizer.defaults["history_size"] + 4
    small: dict[Tensor, Tensor] = {}
    for handle in stepped_by(optimizer):
        like, shape, *_ = shard_of(handle)
        shape = trial.shortened(torch.empty(shape, device="meta")).shape
        weight = small[handle] = nn.Parameter(like.new_ones(shape), handle.requires_grad)
        weight.grad = torch.ones_like(weight) if handle.requires_grad else None
    try:
        with seeded("state"), warnings.catch_warnings(action="ignore"):
            twin = trial._twin(optimizer, small, set())
            getattr(twin, "train", lambda: None)()
            twin.step()
    except Exception:  # It may need a closure, or sparse gradients.
        return _ADAMS_COPIES
    state = total(tensor for tensor in _state_of(twin) if tensor.ndim)
    return state / max(total(each for each in small.values() if each.requires_grad), 1)
