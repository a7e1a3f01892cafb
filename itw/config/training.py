"""The settings of a training run."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, WrapValidator

from itw.config.deepspeed_schedules import deepspeed_schedule
from itw.config.files import naming_file, read_mapping
from itw.config.settings import (
    Count,
    Lower,
    Names,
    Positive,
    Settings,
    Size,
    near_miss,
    numbers_from_text,
)
from itw.config.sizes import bytes_in
from itw.errors import ConfigurationError, unknown_name
from itw.messages import warn

Precision = Annotated[Literal["fp32", "bf16", "fp16"], Lower]
Later = WrapValidator(
    lambda value, check, at: value if at.field_name in at.data.get("own_keys", ()) else check(value)
)
"""Marks a setting that is newer than the first release, so a program may use its name already.

Declare it after `own_keys`, and read it with `setting`.
"""

AUTO = "auto"
LOSSES = ("cross_entropy", "nllloss", "mse", "l1", "bce", "bce_logits")
GAN_LOSSES = ("bce", "bce_logits", "hinge", "wgan_gp")
OPTIMIZERS = ("sgd", "adam", "adamw", "adadelta", "rmsprop", "lars", "muon")
SCHEDULES = ("constant", "cosine", "linear", "step", "plateau")
INCIDENTAL = (
    *("device", "num_workers_dataloader", "pin_gpu_memory", "channels_last", "compile", "own_keys"),
    *("bind_cores", "activation_checkpointing", "deterministic", "find_unused_parameters"),
    *("gather_model", "checkpoint_every_steps", "checkpoint_every_minutes", "keep_checkpoints"),
    *("log_checkpoints", "watch_model", "progress", "profile", "worker_timeout"),
    "time_limit_minutes",
)
"""The settings that change how a run goes, but not what it computes."""
LATER_INCIDENTAL = ("keep_best_checkpoints", "device_peak_tflops", "auto_batch_memory")
"""The same, unless a program has claimed the name for something that does."""

_SYNONYMS = {
    "optim_lr": "learning_rate base_lr",
    "optim_momentum": "momentum",
    "optim_weight_decay": "weight_decay wd",
    "optim_betas": "betas",
    "optimizer": "optim opt",
    "loss": "criterion loss_fn loss_function",
    "batch_size": "bs train_batch_size micro_batch_size per_device_train_batch_size",
    "global_batch_size": (
        "total_batch_size effective_batch_size gradient_accumulation_steps accumulate_grad_batches"
    ),
    "grad_clip_norm": (
        "grad_clip max_grad_norm clip_grad_norm clip_norm gradient_clipping gradient_clip_val"
    ),
    "lr_scheduler": "scheduler lr_schedule",
    "num_workers_dataloader": "num_workers dataloader_num_workers",
    "pin_gpu_memory": "pin_memory",
    "shuffle_train": "shuffle",
    "precision": "mixed_precision amp",
    "max_steps": "max_iters max_updates",
    "activation_checkpointing": "gradient_checkpointing",
}


def _one_of(what: str, name: Any, names: Collection[str]) -> str:
    if (lower := str(name).lower()) not in names:
        raise unknown_name(what, name, names)
    return lower


class Schedule(Settings):
    """A learning-rate schedule. Lengths count scheduler steps: updates, or epochs by setting."""

    name: Annotated[str, Lower, AfterValidator(lambda n: _one_of("lr_scheduler", n, SCHEDULES))]
    warmup_steps: Count = 0
    total_steps: Size | None = None
    final_factor: Annotated[float, Field(ge=0, le=1)] = 0.0
    step_size: Size | None = None
    gamma: Positive = 0.1
    patience: Count = 10


class ParameterGroup(Settings):
    """The parameters whose names match `pattern`, and what differs for them."""

    synonyms = {"lr": "optim_lr learning_rate", "weight_decay": "optim_weight_decay wd"}

    pattern: Names
    lr: Annotated[float, Field(ge=0)] | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None


class SpikeRule(Settings):
    """Which updates `skip_loss_spikes` leaves out."""

    deviations: Positive = 6.0
    window: Size = 50
    most_skips: Size = 5


def _spike_rule(given: Any) -> SpikeRule | None:
    if given is None or given is False:
        return None
    if not isinstance(given, bool | Mapping | SpikeRule):
        raise ConfigurationError(
            f"skip_loss_spikes is {given!r}. Give true, false, or a mapping with some of: "
            f"{', '.join(SpikeRule.model_fields)}."
        )
    rule = SpikeRule(None if given is True else given)
    if rule.window < 2 * rule.most_skips:
        raise ConfigurationError(
            f"The window of skip_loss_spikes ({rule.window}) must be at least twice its most_skips "
            f"({rule.most_skips}), or too few losses are left to compare with."
        )
    return rule


def _batch_size(given: Any, check: Callable[[Any], int]) -> Any:
    """A trainer puts a number in the place of `AUTO` before the user's code reads it."""
    return AUTO if str(given).strip().lower() == AUTO else check(given)


def _memory(given: Any) -> float:
    """A share of what there is, up to 1, or else bytes."""
    number = numbers_from_text(given)
    if isinstance(given, str) and re.fullmatch(r"\d+(\.\d+)? ?%", given):
        number = float(given.rstrip("%")) / 100
    is_share = type(number) in (int, float) and 0 < number <= 1
    return number if is_share else bytes_in(given, "auto_batch_memory")


def _loss(loss: Any) -> Any:
    if callable(loss) or has_target(loss):
        return loss
    return _one_of("loss", loss, {*LOSSES, *GAN_LOSSES})


def _optimizer(optimizer: Any) -> Any:
    if callable(optimizer) or has_target(optimizer):
        return optimizer
    # The usual ones are known without importing torch.
    others = () if str(optimizer).lower() in OPTIMIZERS else torch_optimizers()
    return _one_of("optimizer", optimizer, {*OPTIMIZERS, *others})


def _schedule(schedule: Any) -> Any:
    if schedule is None or callable(schedule) or has_target(schedule):
        return schedule
    if deepspeeds := deepspeed_schedule(schedule):
        return deepspeeds
    if isinstance(schedule, Mapping | Schedule):
        return Schedule(schedule)
    return Schedule(name=schedule).name


def has_target(value: Any) -> bool:
    """Whether it names what builds it. The path stays inert until `itw run` follows it."""
    return isinstance(value, Mapping) and "_target_" in value


def torch_optimizers() -> dict[str, type]:
    """Every optimizer class in `torch.optim`, by lower-case name."""
    from torch import optim

    return {
        name.lower(): value
        for name, value in vars(optim).items()
        if isinstance(value, type) and issubclass(value, optim.Optimizer) and name != "Optimizer"
    }


class OptimizerSettings(Settings):
    """How one network is optimized."""

    aliases = {"lr": "optim_lr"}
    synonyms = _SYNONYMS

    optimizer: Annotated[Any, AfterValidator(_optimizer)] = "adam"
    optim_lr: Annotated[float, Field(ge=0)] = 1e-3
    optim_momentum: Annotated[float, Field(ge=0)] = 0.9
    optim_weight_decay: Annotated[float, Field(ge=0)] = 0.0
    optim_betas: tuple[float, float] | None = None
    optim_options: Annotated[dict[str, Any], BeforeValidator(numbers_from_text)] = {}
    param_groups: list[ParameterGroup] = []
    no_decay: Names = ()
    freeze: Names = ()
    lr_scheduler: Annotated[Any, AfterValidator(_schedule)] = None

    @property
    def lr(self) -> float:
        """The learning rate, which is another name for `optim_lr`."""
        return self.optim_lr


class TrainingConfiguration(OptimizerSettings):
    """The settings of a training run: its batches, optimizer, precision, checkpoints and more.

    Build one from a mapping, from keywords or from both; a keyword wins. A trainer also takes a
    plain dict and builds this itself. The manual's Configuration page describes each setting.

    Settings are read and assigned as attributes, and are checked both when the object is built
    and on assignment. Names may be in any letter case, and quoted numbers are converted. A key
    that itw does not know is kept as your own, unless it looks like a slip for a known one. To keep
    such a key, list it in `own_keys` or declare it as a field of a subclass.

    Args:
        settings (Mapping | TrainingConfiguration | None): Values by name, or another
            configuration, of which only the settings that its user chose are taken.
        **more (Any): Further settings.

    Raises:
        ConfigurationError: A value has the wrong type or range, or a key is a misspelling or
            another library's word for a known one. The message names the key and the fix.

    Examples:
        >>> config = TrainingConfiguration({"optimizer": "AdamW"}, lr="3e-4", hidden_size=128)
        >>> config.optimizer, config.optim_lr, config.hidden_size
        ('adamw', 0.0003, 128)
    """

    __slots__ = ("_read",)  # Not a private attribute, which would count in `==`.
    model_config = ConfigDict(extra="allow")
    derived = ("batch_size", "global_batch_size")

    batch_size: Annotated[Size, WrapValidator(_batch_size)] = 32
    global_batch_size: Size | None = None
    shuffle_train: bool = True
    shuffle_validation: bool = False
    shuffle_test: bool = False
    drop_last: bool = False
    num_workers_dataloader: Count = 0
    pin_gpu_memory: bool = False
    steps_per_epoch: Size | Annotated[float, Field(gt=0, le=1)] | None = None
    evaluation_batches: Size | None = None

    loss: Annotated[Any, AfterValidator(_loss)] = "cross_entropy"
    lr_scheduler_interval: Annotated[Literal["update", "epoch"], Lower] = "update"
    grad_clip_norm: Positive | None = None
    max_steps: Count | None = None

    device: Annotated[str | None, BeforeValidator(lambda name: name and str(name).lower())] = None
    precision: Precision = "fp32"
    channels_last: bool = False
    compile: bool | dict[str, Any] = False
    bind_cores: bool = True
    activation_checkpointing: bool | Names = False
    sync_batchnorm: bool = False
    deterministic: bool = False
    find_unused_parameters: bool = False
    gather_model: bool = True

    checkpoint_every_steps: Size | None = None
    checkpoint_every_minutes: Positive | None = None
    keep_checkpoints: Size | None = None
    best_metric: str | None = "validation_loss"
    best_mode: Annotated[Literal["min", "max"], Lower] = "min"
    initial_weights: Annotated[str | None, BeforeValidator(lambda p: p and os.fspath(p))] = None
    log_checkpoints: bool = False
    watch_model: bool = False
    progress: bool = True
    profile: Annotated[str | None, BeforeValidator(lambda p: p and os.fspath(p))] = None

    on_nonfinite: Annotated[Literal["raise", "skip"], Lower] = "raise"
    worker_timeout: Positive | None = 600.0
    time_limit_minutes: Positive | None = None

    z_dim: Size = 100
    discriminator_steps: Size = 1
    gradient_penalty_weight: Annotated[float, Field(ge=0)] = 10.0
    optim_generator: OptimizerSettings | None = None
    optim_discriminator: OptimizerSettings | None = None

    fp16_allreduce: bool = False
    use_adasum: bool = False
    gradient_predivide_factor: Positive = 1.0

    own_keys: Names = ()

    reduce_precision: Annotated[Precision, Later] = "fp32"
    validation_every_steps: Annotated[Size | None, Later] = None
    bitwise: Annotated[bool, Later] = False
    keep_best_checkpoints: Annotated[Size, Later] = 1
    skip_loss_spikes: Annotated[SpikeRule | None, BeforeValidator(_spike_rule), Later] = None
    device_peak_tflops: Annotated[Positive | None, Later] = None
    auto_batch_memory: Annotated[Any, AfterValidator(_memory), Later] = 0.9

    def __init__(self, settings: Any = None, /, **more: Any) -> None:
        super().__init__(settings, **more)
        # A trainer makes a copy, but the user's code may read the original.
        object.__setattr__(self, "_read", getattr(settings, "_read", set()))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            getattr(self, "_read", set[str]()).add(name)
        return super().__getattr__(name)

    @classmethod
    def _known_as(cls, key: str) -> str:
        fields = cls.model_fields
        meant = key.lower() not in fields and near_miss(key, fields)
        if meant and Later in fields[meant].metadata:
            warn(f"{key} is kept as a key of your own. Did you mean {meant!r}?")
            return key
        return super()._known_as(key)

    def unread_keys(self) -> list[str]:
        """List the keys that itw does not know and that no code has read as attributes.

        Returns:
            Their names, without those in `own_keys`.
        """
        known = {*getattr(self, "_read", ()), *self.own_keys}
        return [key for key in self.model_extra or () if key not in known]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read the settings from a YAML or JSON file.

        Args:
            path: The file. A name that ends in `.json` or `.jsonc` is read as JSON, and any other
                as YAML.

        Returns:
            A configuration of this class, with defaults for what the file leaves out.

        Raises:
            ConfigurationError: The file cannot be read or parsed, or a setting in it is wrong.
                The message names the file.
        """
        settings = read_mapping(path)
        with naming_file(path):
            return cls(settings)

    def batch_sizes(self, workers: int) -> tuple[int, int]:
        """Work out both batch sizes for a number of workers.

        Without a `global_batch_size`, an update is one micro-batch on each worker. With only that
        one set, it is divided among the workers, rounding up. For `batch_size: auto`, that is the
        most that a run may pick.

        Args:
            workers: How many workers share each update.

        Returns:
            The samples in one forward pass on one worker, and the samples in one update. The
                first is never more than the second.

        Raises:
            ConfigurationError: `batch_size` is `auto`, and `global_batch_size` is not set.
        """
        is_auto = str(self.batch_size) == AUTO
        if not self.is_set("global_batch_size") or self.global_batch_size is None:
            if is_auto:
                raise ConfigurationError(
                    "batch_size: auto needs global_batch_size, or the result would depend on the "
                    "device's memory. Set the samples in one update."
                )
            return self.batch_size, self.batch_size * workers
        if self.is_set("batch_size") and not is_auto:
            return min(self.batch_size, self.global_batch_size), self.global_batch_size
        return -(-self.global_batch_size // workers), self.global_batch_size


def is_users_own(config: TrainingConfiguration, name: str) -> bool:
    """Whether the program has claimed a later setting's name, in `own_keys` or a subclass."""
    if Later not in TrainingConfiguration.model_fields[name].metadata:
        return False
    return name in config.own_keys or Later not in type(config).model_fields[name].metadata


def setting(config: TrainingConfiguration, name: str) -> Any:
    """Its value, or itw's default if the program has claimed the name."""
    default = TrainingConfiguration.model_fields[name].default
    return default if is_users_own(config, name) else getattr(config, name)
