"""What of a run goes into a checkpoint, and how it comes back."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from itw.checkpoint import restoring, variants
from itw.checkpoint.collecting import Collector, group_settings
from itw.checkpoint.inventory import Inventory, LooseParameter
from itw.checkpoint.json_rows import JsonRows
from itw.checkpoint.module_state import state_of
from itw.checkpoint.reading import Checkpoint
from itw.checkpoint.writing import Contents
from itw.data.indexed import IndexedSource
from itw.data.loader import ShardedLoader
from itw.errors import CheckpointError
from itw.loop.evaluated_weights import EvaluatedWeights
from itw.loop.guard import Guard
from itw.loop.metrics import MetricAccumulator
from itw.loop.models import Models
from itw.loop.state import TrainingState
from itw.optim.scaling import LossScale
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.shards import as_stored, shard_of


class Freezing(Protocol):
    """Knows what has been frozen, unfrozen or added to an optimizer since the run began."""

    first_settings: dict[str, list[Any]]

    def follow(self) -> None: ...
    def saved(self) -> dict[str, Any]: ...
    def resume(self, checkpoint: Checkpoint) -> None: ...
    def fitted_to(self, checkpoint: Checkpoint) -> contextlib.AbstractContextManager[None]: ...


@dataclass
class Snapshots:
    """Make it before anything is restored or trained: it notes how things stand."""

    strategy: TorchDistributedStrategy
    models: Models
    guard: Guard
    state: TrainingState
    metrics: MetricAccumulator
    inventory: Callable[[], Inventory]
    train_loader: Callable[[], ShardedLoader]
    about_run: Callable[[], dict[str, Any]]
    """What is saved of the run from outside the loop: its seed, settings and loggers."""
    evaluated: EvaluatedWeights
    freezing: Freezing

    def __post_init__(self) -> None:
        inventory = self.inventory()
        self._first_settings = {n: group_settings(o) for n, o in inventory.optimizers.items()}
        self.freezing.first_settings = self._first_settings
        self._not_finite = set(_non_finite_constants(inventory))
        self._gathered: dict[str, Any] = {}
        self._json_rows = {name: JsonRows(f"run/cursor/{name}") for name in ("rows", "timings")}
        self._history: dict[str, str] = {}

    def gather(self) -> None:
        """A collective: bring together what differs between workers, for `contents`."""
        self.models.sync_buffers()
        loader = self.train_loader()
        sizes, stream = loader.recipe.sizes, loader.source.state_dict()
        plan = {"batch": sizes.batch, "update": sizes.update, "by_samples": sizes.by_samples}
        if isinstance(loader.source, IndexedSource):
            plan["lists_every_order"] = loader.source.lists_every_order
        texts = {name: r.text(getattr(self.state, name)) for name, r in self._json_rows.items()}
        self._history = {name: text for name, text in texts.items() if text}
        emptied: dict[str, Any] = {name: [] for name in self._history}
        self._gathered = {
            "cursor": asdict(replace(self.state, **emptied)),
            "figures": self.metrics.gather_state(),
            "data": plan | {"samples": sample_count(loader), "updates": loader.length()},
            "streams": stream
            and self.strategy.worker_mesh.of_leaders(self.strategy.allgather_obj(stream)),
        }

    def contents(self, writers: int, notes: Any = None) -> Contents:
        """This worker's share of a checkpoint that the first `writers` workers write."""
        self.models.settle()
        loss_scale = self.guard.scaler and asdict(self.guard.scaler)
        run = self._gathered | self.about_run() | {"loss_scale": loss_scale, "notes": notes}
        if changes := self.freezing.saved():
            run["freezing"] = changes
        collector = Collector(self.inventory(), self.strategy.global_rank(), writers)
        contents = collector.collect(
            run, self._first_settings, self._not_finite, self.evaluated.saved()
        )
        stored = as_stored(self.strategy, contents.shards).items()
        contents.shards = {k: s for k, s in stored if s.start is None or s.tensor.numel()}
        contents.frozen = as_stored(self.strategy, contents.frozen)
        contents.history = self._history
        return contents

    def restore(self, checkpoint: Checkpoint, *, weights_only: bool, anew: bool = False) -> None:
        """Modules, optimizers and other objects. Nothing is changed unless everything fits.

        With `anew`, a new run starts from the weights, and so does its average.
        """
        inventory, tell = self.inventory(), self.strategy.runtime.tell
        modules, saved = dict(inventory.modules), checkpoint.manifest["modules"]
        if weights_only and saved.keys() & modules.keys():
            modules = {name: m for name, m in modules.items() if name in saved}
        for name in [n for n, m in modules.items() if isinstance(m, LooseParameter)]:
            if name not in saved:
                tell(f"The checkpoint has no parameter {name}, so that starts anew.")
                del modules[name]
        fitted = contextlib.nullcontext() if weights_only else self.freezing.fitted_to(checkpoint)
        with fitted, self.writing_weights():
            restoring.check_modules(checkpoint, modules, whole=not weights_only)
            if not weights_only:
                restoring.check_optimizers(checkpoint, inventory)
            restoring.restore_modules(checkpoint, modules)
            if weights_only:
                restoring.restore_variant(checkpoint, modules, variants.EVALUATED)
            else:
                restoring.restore_training_state(checkpoint, inventory, self._first_settings, tell)
                self.models.schedulers.take_note()
            self.evaluated.restore(None if anew else checkpoint, weights_only=weights_only)
            checkpoint.close()

    def unlike_the_lost(self, checkpoint: Checkpoint) -> list[str]:
        """A collective. Of the frozen weights that it has lost, those that differ here."""
        self.models.settle()
        return restoring.unlike_the_lost(self.strategy, checkpoint, self.inventory().modules)

    def restore_epoch(self, saved: dict[str, Any]) -> None:
        """What the epoch that was under way needs to go on: its data, metrics and loss scale."""
        loader, before = self.train_loader(), saved["data"]["samples"]
        if self.state.position and before != sample_count(loader):
            raise CheckpointError(
                f"The run stopped inside an epoch of {before} samples, but the training data now "
                f"has {sample_count(loader)}. Use the same data, or take only the weights with "
                "initial_weights."
            )
        if isinstance(loader.source, IndexedSource):
            loader.source.lists_every_order = saved["data"].get("lists_every_order", True)
        if saved["streams"]:
            loader.source.load_states(saved["streams"])
        self.metrics.load_state(saved["figures"])
        if self.guard.scaler and saved["loss_scale"]:
            self.guard.scaler = LossScale(**saved["loss_scale"])

    @contextlib.contextmanager
    def writing_weights(self) -> Iterator[None]:
        """Inside, the shards may be written to."""
        self.evaluated.refuse_while_shown("loaded into")
        self.models.settle()
        with contextlib.ExitStack() as stack:
            for module in self.models.trained:
                replica = self.strategy.runtime.replica_of(module)
                # Its `load_state_dict` writes to the module's own weights, and not to masters.
                if replica and state_of(module).computed():
                    stack.enter_context(replica.unrounded(module))
            yield
        for replica in self.strategy.runtime.replicas:
            replica.weights_changed()


def sample_count(loader: ShardedLoader) -> int | None:
    dataset = loader.dataset
    return len(dataset) if hasattr(dataset, "__len__") and not loader.source.is_stream else None


def _non_finite_constants(inventory: Inventory) -> Iterator[str]:
    """Such as an attention mask, which a save must not take for damage."""
    for module_name, module in inventory.modules.items():
        trained = {name for name, p in module.named_parameters() if p.requires_grad}
        state = state_of(module)
        for name, value in (state.omitted | state.shown).items():
            constant = isinstance(value, Tensor) and name not in trained
            if constant and not shard_of(value).tensor.isfinite().all():
                yield from (f"{module_name}/{name}", f"{module_name}/{name}'")
