"""What a strategy offers to the training loop, as `strategy.runtime`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from itw.config.training import TrainingConfiguration, is_users_own
from itw.errors import UnsupportedError
from itw.messages import notice
from itw.strategies import holdings, whole_weights
from itw.strategies.core import StrategyCore
from itw.strategies.engine_config import apply_engine_config
from itw.strategies.loop_state import LoopState
from itw.strategies.precision import HALF_TYPES
from itw.strategies.replica import Replica
from itw.strategies.trainable import Flags

# What DDP and ZeRO 2 say on a parameter's second gradient.
_SECOND_GRADIENT = re.compile("mark a variable ready only once|Gradient computed twice")
_REENTRANT = (
    "This engine reduces each gradient once in a backward pass, and re-entrant activation "
    "checkpointing makes one for each call of a block. Give checkpoint use_reentrant=False."
)
_HOROVOD_SETTINGS = ("fp16_allreduce", "use_adasum", "gradient_predivide_factor")


class Runtime(LoopState):
    """Holds a strategy's replicas, and agrees its settings with a trainer's."""

    replicas: list[Replica]

    def __init__(self, strategy: StrategyCore) -> None:
        super().__init__(strategy)
        self._strategy = strategy
        self.flags: dict[Replica, Flags] = {}
        """What is frozen in each model that a loop without a trainer has distributed."""
        self.engine_config: tuple[str, Mapping[str, Any]] = ("", {})
        """The name of the engine's own config file, and the trainer settings that it makes."""

    def replica_of(self, module: nn.Module) -> Replica | None:
        """Find the replica that holds some part of a module.

        Args:
            module: A model, or one of its layers.

        Returns:
            The replica, or None if the module is not distributed.
        """
        return next((replica for replica in self.replicas if replica.holds(module)), None)

    def release(self, replicas: Sequence[Replica]) -> None:
        """Give some replicas' modules back, whole unless the job is failing.

        Args:
            replicas: Some of `self.replicas`, the same on every worker.
        """
        try:
            for replica in replicas:
                replica.copies.compare()
        finally:
            for replica in list(replicas):
                self.replicas.remove(replica)
                if flags := self.flags.pop(replica, None):
                    flags.adopt()
                replica.release(gather=not self._strategy.job.watchdog.ending)

    def configure(self, config: TrainingConfiguration) -> None:
        """Take the trainer's settings that are also options of this strategy.

        Args:
            config: The trainer's settings. Only those that the user chose are taken.

        Raises:
            ConfigurationError: The strategy was made with another value for one of them.
        """
        shared = self._strategy.Options.model_fields.keys() & TrainingConfiguration.model_fields
        given = {k: v for k, v in config.given().items() if k in shared}
        self._strategy._take_options({k: given[k] for k in given if not is_users_own(config, k)})

    def complete(self, config: TrainingConfiguration) -> None:
        """Bring the engine's own settings into the trainer's, and refuse what cannot work.

        Args:
            config: The trainer's settings, which are changed in place.

        Raises:
            ConfigurationError: They contradict the engine's own config.
            UnsupportedError: The engine cannot honour one of them.
        """
        strategy = self._strategy
        apply_engine_config(config, *self.engine_config, strategy.worker_mesh.data_size)
        self.configure(config)
        self.half = HALF_TYPES.get(config.precision)
        for key, reason in strategy.refusals.items():
            if getattr(config, key):
                raise UnsupportedError(f"{key} cannot be used here: {reason}")
        for key in _HOROVOD_SETTINGS:
            unused = key not in strategy.Options.model_fields and strategy.is_main_worker
            if unused and getattr(config, key) != TrainingConfiguration.model_fields[key].default:
                notice(f"{key} is a Horovod setting, and does nothing under {strategy.name}.")

    def tell(self, text: str) -> None:
        """Give a notice that every worker has come to, once."""
        if self._strategy.is_main_worker:
            notice(text)

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that this strategy may be the cause of.

        Args:
            error: An error from the user's code or from torch.
        """
        notes = getattr(error, "__notes__", ())
        if _SECOND_GRADIENT.search(str(error)) and _REENTRANT not in notes:
            error.add_note(_REENTRANT)
        holdings.explain(error, self._strategy)
        if self._strategy.shards_parameters:
            whole_weights.explain(error)
