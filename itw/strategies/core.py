"""A strategy's options and identity: the part of it that replicas and the runtime use."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator

from itw.cluster.job import Job, join
from itw.cluster.mesh import Mesh
from itw.config.settings import Positive, Settings
from itw.config.training import Precision
from itw.errors import ConfigurationError
from itw.strategies.collectives import Collectives
from itw.strategies.loop_state import LoopState


def _number_or_node(value: Any) -> Any:
    if (text := str(value).strip().lower()) not in ("node", "none") and not (
        text.isdigit() and int(text)
    ):
        raise ValueError("Input should be a number of workers, or node")
    return text if isinstance(value, str) else value


ShardSize = Annotated[int | Literal["node"] | None, BeforeValidator(_number_or_node)]

LAYOUT_OPTIONS = {
    "shard_size": "fsdp, and deepspeed with zero_stage 3",
    "tensor_parallel": "fsdp",
    "tensor_plan": "fsdp",
    "workers_per_sample": "ddp, accelerate and fsdp",
}
"""The options that lay a model out over the workers, and the strategies that take each."""


class StrategyOptions(Settings):
    """The options that every strategy takes.

    A trainer fills in those that are also settings of its config.

    Attributes:
        device: Where to compute, such as `"cpu"` or `"cuda"`. By default, a GPU if there is one.
        worker_timeout: Seconds without progress after which the job ends with an error. None
            waits for ever.
        find_unused_parameters: Whether a loss may leave some trainable parameters out.
        reduce_precision: The type in which gradients travel: `"fp32"`, `"bf16"` or `"fp16"`.
        backend: The process group's backend. It follows the device, and is only checked.
    """

    device: str | None = None
    worker_timeout: Positive | None = 600.0
    find_unused_parameters: bool = False
    reduce_precision: Precision = "fp32"
    backend: Literal["nccl", "gloo"] | None = None

    @classmethod
    def _known_as(cls, key: str) -> str:
        if key.lower() in LAYOUT_OPTIONS and key.lower() not in cls.model_fields:
            raise ConfigurationError(
                f"This strategy has no {key}. These have it: {LAYOUT_OPTIONS[key.lower()]}."
            )
        return super()._known_as(key)


class StrategyCore(Collectives):
    """A strategy without its models. `TorchDistributedStrategy` adds the rest."""

    name: ClassVar[str]
    """What `get_strategy` knows this strategy by."""
    Options: ClassVar[type[StrategyOptions]] = StrategyOptions
    """The class that checks this strategy's options."""
    shards_parameters = False
    """Whether no worker holds the whole model, so that even a forward pass needs them all."""
    keeps_memory_format = True
    """Whether parameters may be channels-last. Engines that flatten them say no."""
    needs_optimizer = False
    """Whether the engine must see the optimizer when the model is wrapped."""
    refusals: Mapping[str, str] = {}
    """Trainer settings that this engine cannot honour, each with the reason."""
    _mesh_options: ClassVar[tuple[str, ...]] = ()
    """Those of its options that shape the mesh."""

    runtime: LoopState

    def __init__(self, backend: str | None = None, **options: Any) -> None:
        self._chosen = self.Options(options, **({"backend": backend} if backend else {}))
        self.options: Any = self._chosen
        """The options in force, with those that a trainer filled in."""
        self._job: Job | None = None
        self._worker_mesh: Mesh | None = None
        self._device: torch.device | None = None

    @property
    def job(self) -> Job:
        """This worker's place among the others. The first use waits until all have started."""
        if self._job is None:
            self._job = join(self.options.device)
        return self._job

    @property
    def worker_mesh(self) -> Mesh:
        """Which workers share data, shards, layers and samples.

        Its `data_rank` and `data_size` take the place of the rank and the world size wherever data
        is dealt out.
        """
        if self._worker_mesh is None:
            hosts = [member.host for member in self.job.members]
            self._worker_mesh = Mesh(self.job.rank, hosts, **self._mesh_sizes())
        return self._worker_mesh

    def _mesh_sizes(self) -> dict[str, Any]:
        return {name: value for name, value in self.options if name in self._mesh_options}

    def device(self) -> torch.device:
        """Return the device that this worker computes on."""
        if self._device is None:
            self._device = self.job.device(self.options.device)
        return self._device

    def _take_options(self, settings: Mapping[str, Any]) -> None:
        """Add a trainer's settings to the options that the strategy was made with."""
        for key, value in settings.items():
            if self._chosen.is_set(key) and getattr(self._chosen, key) != value:
                raise ConfigurationError(
                    f"{key} is {value!r} in the config but {getattr(self._chosen, key)!r} in the "
                    "strategy. Set it in one place."
                )
        self.options, self._device = self.Options(self._chosen, **settings), None
