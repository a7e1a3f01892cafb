"""Merge a user's DeepSpeed JSON with the strategy's options, refusing conflicts."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from itw.config.files import naming_file, read_mapping
from itw.config.settings import Settings, Size, near_miss, numbers_from_text
from itw.errors import ConfigurationError, UnsupportedError
from itw.strategies.core import ShardSize, StrategyOptions
from itw.strategies.deepspeed import _compat, keys, sections
from itw.strategies.engine_config import EngineSettings, is_auto

_ZERO = "zero_optimization"
SECONDARY_SHARDS = "zero_hpz_partition_size"
# Each option's section in the JSON, and the stage that it needs.
OFFLOADS = {
    "offload_optimizer": ("offload_optimizer", 1),
    "offload_parameters": ("offload_param", 3),
}
# DeepSpeed's own default reserves 2 GB for each bucket, however small the model.
USUAL_BUCKET, LARGEST_BUCKET = 5_000_000, 50_000_000


class DeepSpeedOptions(StrategyOptions):
    """The options of `DeepSpeedStrategy`."""

    aliases = {"config_params": "config"}
    synonyms = {"zero_stage": "stage zero", "offload_optimizer": "offload cpu_offload"}

    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    offload_optimizer: bool = False
    offload_parameters: bool = False
    config: dict[str, Any] | Path | None = None
    shard_size: ShardSize = None


class _SharedKeys(Settings):
    train_batch_size: Size | None = None
    train_micro_batch_size_per_gpu: Size | None = None
    gradient_accumulation_steps: Size | None = None
    gradient_clipping: Annotated[float, Field(ge=0)] | None = None


class JsonOutline:
    """What must be known of the JSON before DeepSpeed is loaded: the stage and the settings."""

    def __init__(self, options: DeepSpeedOptions) -> None:
        self._options, given = options, options.config
        self.source = f"The DeepSpeed config{f' {given}' if isinstance(given, Path) else ''}"
        users = read_mapping(given) if isinstance(given, Path) else given or {}
        written = numbers_from_text(users)
        self._rest = _without_auto(written)
        self.inert: list[str] = []
        """The keys that were given and have no effect."""
        for key, fix in keys.REFUSED.items():
            if _is_on(key, self._rest.pop(key, None)):
                raise UnsupportedError(f"{self.source} has a {key!r} section. Remove it. {fix}")
        deciding = (_ZERO, *keys.AS_TRAINER_SETTING, *keys.SECTIONS, *keys.PRECISIONS)
        for key in self._rest.keys() - {*deciding}:
            # DeepSpeed would pass over it in silence.
            if meant := near_miss(str(key), (*deciding, *keys.REFUSED)):
                raise ConfigurationError(f"{self.source} has {key!r}. Did you mean {meant!r}?")
        self.imposed = EngineSettings()
        self._take_trainer_settings(self.imposed)
        if (travels_as := self._rest.pop(keys.REDUCE_TYPE, None)) is not None:
            # An option too, so that it holds without a trainer.
            options.derive(reduce_precision=self._agree("reduce_precision", travels_as))
            self.imposed.fallbacks["reduce_precision"] = options.reduce_precision
        if is_auto(written.get("gradient_clipping")):
            self.imposed.left_open["gradient_clipping"] = "grad_clip_norm"
        readers = sections.read_optimizer, sections.read_scheduler
        for key, read in zip(keys.SECTIONS, readers, strict=True):
            if self._rest.pop(key, None):
                with naming_file(self.source):
                    self.inert += read(written[key], self.imposed)
        if isinstance(self._rest.get(_ZERO), bool):  # Its oldest form.
            self._rest[_ZERO] = {"stage": int(self._rest[_ZERO])}
        self._zero = self._section(_ZERO)
        if "leaf_module" in self._zero:  # A module's name may look like a number.
            self._zero["leaf_module"] = users[_ZERO]["leaf_module"]
        self.stage = self._agree("zero_stage", self._zero.get("stage"))
        for name, (_, needed) in OFFLOADS.items():
            if getattr(options, name) and self.stage < needed:
                raise ConfigurationError(f"{name} needs zero_stage {needed}, not {self.stage}.")
        if options.shard_size and self.stage < 3:
            raise ConfigurationError(f"shard_size needs fsdp, or zero_stage 3, not {self.stage}.")
        if options.shard_size and self._zero.get(SECONDARY_SHARDS, 1) not in (
            1,
            options.shard_size,
        ):
            raise ConfigurationError(
                f"{self.source} sets {SECONDARY_SHARDS}, which shard_size sets too. Remove one."
            )

    def _take_trainer_settings(self, settings: EngineSettings) -> None:
        given = {key: self._rest.pop(key) for key in keys.AS_TRAINER_SETTING if key in self._rest}
        with naming_file(self.source):
            checked = _SharedKeys(given).given()
        settings |= {keys.AS_TRAINER_SETTING[key]: value or None for key, value in checked.items()}
        for key, precision in keys.PRECISIONS.items():
            section = self._section(key)
            enabled = str(section.pop("enabled", None)).lower() == "true"
            if enabled and settings.setdefault("precision", precision) != precision:
                raise ConfigurationError(f"{self.source} enables both bf16 and fp16.")
            if precision == "fp16":
                with naming_file(self.source):
                    settings.loss_scale = sections.take_loss_scaling(section)
            self.inert += [f"{key}.{name}" for name in section]

    def _section(self, key: str) -> dict[str, Any]:
        section = self._rest.pop(key, None) or {}
        if not isinstance(section, dict):
            raise ConfigurationError(f"{self.source}: {key} must be a mapping, not {section!r}.")
        return section

    def _agree(self, name: str, in_file: Any) -> Any:
        options = self._options
        if in_file is None:
            return getattr(options, name)
        with naming_file(self.source):
            in_file = getattr(DeepSpeedOptions({name: in_file}), name)
        if options.is_set(name) and getattr(options, name) != in_file:
            raise ConfigurationError(
                f"{self.source} means {name}={in_file}, but the strategy or the trainer has "
                f"{name}={getattr(options, name)}. Set it in one place."
            )
        return in_file


class EngineConfig(JsonOutline):
    """The options and the whole JSON as one, read by DeepSpeed's parser. This loads DeepSpeed."""

    def __init__(self, options: DeepSpeedOptions) -> None:
        super().__init__(options)
        self.unknown = [key for key in self._rest if key not in keys.PASSED | keys.INERT]
        for key, value in self._rest.items():
            self._parse(key, value)
        if str(self._rest.get("gradient_allreduce_op")).lower() == "sum":
            raise UnsupportedError(
                f"{self.source} sets gradient_allreduce_op to sum, which would multiply the "
                "gradient by the number of workers. Remove it."
            )
        self.inert += [key for key in self._rest if key in keys.INERT]
        self._passed_zero = self._read_zero()
        self.offload_optimizer = self._offload("offload_optimizer")
        self.offload_parameters = self._offload("offload_parameters")

    def for_engine(self, elements: int, workers: int, clip: float) -> dict[str, Any]:
        """The config for `deepspeed.initialize`, for a model of so many `elements`."""
        bucket = min(elements + 1024, max(USUAL_BUCKET, elements // 100), LARGEST_BUCKET)
        zero = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket + bucket % 2}
        if self.stage == 3 and elements > bucket:
            # Its defaults keep up to a billion elements gathered, which saves most models nothing.
            zero |= {"prefetch_bucket_size": bucket, "max_live_parameters": 10 * bucket}
            zero["max_reuse_distance"] = 0
        if self.stage in (1, 2) and not (clip or self.offload_optimizer):
            zero["compute_grad_norm"] = False
        return {
            # DeepSpeed's throughput timer makes the host wait for the GPU twice in each update.
            "timers": {"throughput": {"enabled": False}},
            **{key: value for key, value in self._rest.items() if key in keys.PASSED},
            _ZERO: zero | self._passed_zero,
            # itw weighs each micro-batch itself, so DeepSpeed must divide by nothing.
            "train_batch_size": workers,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": clip,  # Left out, it would be 1.0.
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _parse(self, key: str, value: Any) -> Any:
        """One section at a time, since DeepSpeed's errors do not say which they are about."""
        try:
            return _compat.parse_config(key, value)
        except ValidationError as error:
            found = {".".join(map(str, (key, *each["loc"]))): each for each in error.errors()}
            extra = [name for name, each in found.items() if each["type"] == "extra_forbidden"]
            if key in keys.INERT and len(extra) == len(found):
                self.unknown += extra  # Written for another release, in a section that is not used.
                return None
            problems = "; ".join(
                f"{name}: {'DeepSpeed has no such key' if name in extra else each['msg']}"
                for name, each in found.items()
            )
            raise ConfigurationError(f"{self.source}: {problems}.") from None
        except Exception as error:  # The rest of its parser asserts, or fails by accident.
            raise ConfigurationError(f"{self.source}: {key}: {error}") from None

    def _read_zero(self) -> dict[str, Any]:
        for section in self._zero.values():
            if isinstance(section, dict) and "device" in section:
                section["device"] = str(section["device"]).lower()
        parsed = self._parse(_ZERO, self._zero | {"stage": self.stage})
        passed: dict[str, Any] = {}
        for name, value, default in _given(parsed):
            if name in keys.ZERO_PASSED:
                section, _, key = name.rpartition(".")
                (passed.setdefault(section, {}) if section else passed)[key] = value
            elif value != default:
                stage, reason = keys.ZERO_REFUSED.get(name, (0, "itw is not tested with it"))
                if name not in keys.ZERO_INERT and self.stage >= stage:
                    raise UnsupportedError(
                        f"{self.source} sets {_ZERO}.{name}, but {reason}. Remove it."
                    )
                self.inert.append(f"{_ZERO}.{name}")
        return passed

    def _offload(self, name: str) -> bool:
        key, needed = OFFLOADS[name]
        section = self._passed_zero.pop(key, {})
        device = section.get("device")
        if device == "nvme" and self.stage == 3:
            raise UnsupportedError(f"{self.source} sends {_ZERO}.{key} to nvme. {keys.NO_NVME}")
        if device == "nvme" and self.stage >= needed:
            self.inert.append(f"{_ZERO}.{key}.device nvme (ZeRO {self.stage} offloads to the CPU)")
        if not self._agree(name, device and device != "none"):
            return False
        if self.stage < needed:
            self.inert.append(f"{_ZERO}.{key}")
            return False
        self._passed_zero[key] = section | {"device": "cpu"}
        return True


def _given(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted name, value and default of each option that a parsed section was given."""
    for key, field in type(section).model_fields.items():
        # The parser deletes an old spelling once it has set the new one.
        if key in section.model_fields_set and (value := vars(section).get(key)) is not None:
            if isinstance(value, BaseModel) and key not in keys.ZERO_REFUSED:
                yield from _given(value, f"{key}.")
            else:
                yield prefix + key, value, field.default


def _without_auto(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the "auto" values that configs written for Hugging Face's trainer leave to it."""
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not is_auto(value)
    }


def _is_on(key: str, section: Any) -> bool:
    """Whether a section asks for its feature, and is not just there with the feature off."""
    if not isinstance(section, dict):
        return section not in (None, 0, 1) or section is True
    if key in ("amp", "torch_autocast", "fp8"):
        return str(section.get("enabled", False)).lower() != "false"
    if key == "tensor_parallel":
        return section.get("autotp_size", 0) not in (0, 1) or "tp" in section
    return bool(section)
