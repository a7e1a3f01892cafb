"""Replicas stay alike: compare a checksum of every tensor that all workers hold whole."""

import hashlib

import torch
from torch import Tensor

from itw.checkpoint.inventory import Inventory
from itw.errors import WorkerMismatchError
from itw.loop.hooks import Hook
from itw.loop.models import Models
from itw.loop.state import TrainingState
from itw.messages import warn
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.copies import processors_round_alike
from itw.strategies.shards import shard_of

_EARLY, _INTERVAL = (1, 2, 10), 500
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CAUSES = (
    "Likely causes: code that writes to it on some workers only, or from each worker's own batch "
    "(as an Embedding's max_norm does); a learning rate that differs; or faulty hardware."
)


class ReplicaCheck(Hook):
    """Looks after the first updates, then at intervals, and whenever the weights are used."""

    def __init__(
        self,
        strategy: TorchDistributedStrategy,
        models: Models,
        inventory: Inventory,
        state: TrainingState,
    ) -> None:
        self._strategy, self._models, self._inventory = strategy, models, inventory
        self._state, self._updates, self._last_alike, self._warned = state, 0, 0, False
        self._rounds_alike = processors_round_alike(strategy)

    def on_run_start(self) -> None:
        self._last_alike = self._state.step

    def on_step_end(self, samples: int) -> None:
        self._updates += 1
        if self._updates in _EARLY or self._updates % _INTERVAL == 0:
            self.on_weights_needed()

    def on_weights_needed(self) -> None:
        self._models.settle()
        trained, untrained = self._replicated()
        sums = _checksums(trained | untrained)
        digest = int.from_bytes(hashlib.blake2b(repr(sums).encode(), digest_size=6).digest())
        most, least = self._strategy._reduced(torch.tensor([digest, -digest]), "max").tolist()
        if most != -least:
            self._look_closer(trained, sums)
        self._last_alike = self._state.step

    def _replicated(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Buffers are left out: the main worker's are sent to all."""
        trained: dict[str, Tensor] = {}
        untrained: dict[str, Tensor] = {}
        for root, module in self._inventory.outermost().items():
            whole = {n: p for n, p in module.named_parameters(root) if shard_of(p).start is None}
            (trained if module in self._models.trained else untrained).update(whole)
        names = {parameter: name for name, parameter in trained.items()}
        for optimizer in self._inventory.optimizers.values():
            if isinstance(optimizer, torch.optim.LBFGS):
                continue  # Only the main worker has its history.
            for parameter in filter(optimizer.state.__contains__, names):
                state = optimizer.state[parameter].items()
                trained |= {f"{names[parameter]}'s {k}": v for k, v in state if torch.is_tensor(v)}
        return trained, untrained

    def _look_closer(self, trained: dict[str, Tensor], sums: dict[str, int]) -> None:
        strategy, step = self._strategy, self._state.step
        main = strategy.broadcast_obj(sums)
        everyone = strategy.allgather_obj([n for n in main | sums if main.get(n) != sums.get(n)])
        for name in dict.fromkeys(name for names in everyone for name in names):
            ranks = ", ".join(str(rank) for rank, names in enumerate(everyone) if name in names)
            when = f"between updates {self._last_alike} and {step}"
            when = when if step > self._last_alike else f"after update {step}"
            problem = f"{name} on worker {ranks} came to differ from worker 0's {when}."
            if not any(strategy.allgather_obj(name in trained)):
                self._warn(f"{problem} No optimizer trains it, and worker 0's is the one saved.")
            elif name in main and self._repaired(trained.get(name)):
                self._warn(f"{problem} Their processors round differently, so all take worker 0's.")
            else:
                raise WorkerMismatchError(f"{problem} Nothing has been saved since. {_CAUSES}")

    def _repaired(self, tensor: Tensor | None) -> bool:
        """Take the main worker's values, if unlike hardware can explain the difference."""
        if self._rounds_alike or not all(self._strategy.allgather_obj(tensor is not None)):
            return False
        assert tensor is not None
        main = tensor.detach().clone()
        self._strategy.broadcast_in_place([main])
        close = (tensor.detach() - main).abs().max() <= 1e-4 * main.abs().max()
        if repairable := all(self._strategy.allgather_obj(bool(close))):
            tensor.detach().copy_(main)
        return repairable

    def _warn(self, text: str) -> None:
        if self._strategy.is_main_worker and not self._warned:
            self._warned = True
            warn(text)


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """The sum of each tensor's bits, read back with one transfer for each device."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        values = tensor.detach().to_dense()
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        bits = values.view(_INTEGERS[values.element_size()])
        # Summing in the elements' own type is several times faster, and may wrap around.
        total = bits.sum(dtype=torch.promote_types(bits.dtype, torch.int32))
        by_device.setdefault(bits.device, {})[name] = total
    found: dict[str, int] = {}
    for sums in by_device.values():
        found |= zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
    return {name: found[name] for name in tensors}
