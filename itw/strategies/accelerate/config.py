"""Read an Accelerate config: which strategy it selects, its options, and the trainer's settings."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from itw.config.files import naming_file, read_mapping
from itw.config.settings import Settings, Size, near_miss
from itw.errors import ConfigurationError, UnsupportedError, unknown_name
from itw.strategies.engine_config import is_auto

ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM")
"""`accelerate launch` selects one with a variable, as in ACCELERATE_USE_FSDP."""
_DATA_PARALLEL = "itw splits layers and samples by its own tensor_parallel and workers_per_sample."
_TYPES = ("no", "deepspeed", "fsdp", "multi_cpu", "multi_gpu")
_REFUSED_TYPES = {
    "megatron_lm": _DATA_PARALLEL,
    **dict.fromkeys(("xla", "tpu"), "itw trains on CPUs and GPUs only."),
}
_SHARDINGS = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_POLICIES = ("transformer_based_wrap", "size_based_wrap", "no_wrap")
_OTHER_PARALLELISMS = {"tp_size": "tensor", "cp_size": "context", "sp_size": "sequence"}

# For each section, the keys that have no effect, by the reason.
_LAUNCH = "the launcher decides which workers there are"
_SAVES = "itw writes its own checkpoints"
_BUILDS = "give the trainer a function that builds a model too large for one worker"
_SCHEDULES = "itw's FSDP chooses these itself"
_UNUSED = "itw does not use that feature"
_INERT = {
    "": {
        _LAUNCH: (
            "compute_environment num_processes num_machines machine_rank gpu_ids main_process_ip "
            "main_process_port rdzv_backend same_network main_training_function mpirun_config "
            "enable_cpu_affinity command_file commands tpu_name tpu_zone tpu_use_cluster "
            "tpu_use_sudo tpu_vm tpu_env"
        ),
        _UNUSED: "debug downcast_bf16 ipex_config fp8_config megatron_lm_config",
        "distributed_type does not select it": "deepspeed_config fsdp_config",
    },
    "dynamo_config": {_UNUSED: "use_regional_compilation"},
    "parallelism_config": {
        _LAUNCH: "dp_shard_size",
        _UNUSED: (
            "cp_backend cp_comm_strategy sp_backend sp_seq_length sp_seq_length_is_variable "
            "sp_attn_implementation"
        ),
    },
    "deepspeed_config": {
        _LAUNCH: (
            "deepspeed_multinode_launcher deepspeed_hostfile deepspeed_exclusion_filter "
            "deepspeed_inclusion_filter"
        ),
        _SAVES: "zero3_save_16bit_model",
        _BUILDS: "zero3_init_flag",
        _UNUSED: "seq_parallel_communication_data_type",
    },
    "fsdp_config": {
        _SAVES: "state_dict_type",
        _BUILDS: "cpu_ram_efficient_loading",
        _SCHEDULES: (
            "backward_prefetch backward_prefetch_policy forward_prefetch limit_all_gathers "
            "use_orig_params sync_module_states min_num_params"
        ),
        _UNUSED: "activation_checkpointing_offload ignored_modules offload_params",
    },
}
_PREFIXES = {"fsdp_config": "fsdp_", "dynamo_config": "dynamo_"}
_PREFIXES["parallelism_config"] = "parallelism_config_"


def _listed(names: Any) -> Any:
    names = names.split(",") if isinstance(names, str) else names
    return (
        tuple(filter(None, map(str.strip, map(str, names)))) if isinstance(names, list) else names
    )


class _Kinds(Settings):
    """Checks one value at a time."""

    flag: bool = False
    size: Size = 1
    stage: Annotated[int, Field(ge=0, le=3)] = 2
    norm: Annotated[float, Field(ge=0)] = 0
    text: str = ""
    names: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()


class _Section:
    """Hands out a section's values, checked, and keeps those that nobody has asked for."""

    def __init__(self, name: str, given: Any) -> None:
        if not isinstance(given, Mapping | None):
            raise ConfigurationError(f"{name} must be a mapping, not {given!r}.")
        self.name, self.left, self._written = name, {}, {}
        for written, value in (given or {}).items():
            key = str(written).lower().removeprefix(_PREFIXES.get(name, ""))
            self.left[key], self._written[key] = value, written
        self.asked: list[str] = []

    def path(self, key: str) -> str:
        return f"{self.name}.{self._written.get(key, key)}".lstrip(".")

    def take(self, key: str, kind: str | None = None) -> Any:
        self.asked.append(key)
        value = self.left.pop(key, None)
        if value is None or is_auto(value) or str(value).lower() == "none":
            return None
        try:
            return getattr(_Kinds({kind: value}), kind) if kind else value
        except ConfigurationError as error:
            raise ConfigurationError(self.path(key) + str(error).removeprefix(str(kind))) from None

    def choose(self, key: str, names: Iterable[str]) -> str | None:
        word = _word(self.take(key))
        if word is not None and word not in names:
            raise unknown_name(self.path(key), word, names)
        return word


def _word(value: Any) -> str | None:
    """YAML reads a bare `no` as false."""
    return None if value is None else "no" if value is False else str(value).strip().lower()


class AccelerateConfig:
    """The file that `accelerate config` wrote, or what `accelerate launch` passed on of it."""

    def __init__(self, file: Path | None) -> None:
        self.source = f"The Accelerate config{f' {file}' if file else ''}"
        self.engine = "accelerate"
        """The name of the strategy that it selects."""
        self.options: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        """For the trainer, as in `EngineSettings`."""
        self.offloads: dict[str, str] = {}
        """The device for each of ZeRO's offload sections."""
        self.leaf_classes: tuple[str, ...] = ()
        self.notes: list[str] = []
        self.unknown: list[str] = []
        self.file = file
        self._sections = [top := _Section("", read_mapping(file) if file else _from_launcher())]
        with naming_file(self.source):
            self._read(top)
        self._account_for_the_rest()

    def _open(self, name: str) -> _Section:
        self._sections.append(_Section(name, self._sections[0].take(name)))
        return self._sections[-1]

    def _read(self, top: _Section) -> None:
        kind = _word(top.take("distributed_type"))
        if not kind and (top.left.get("deepspeed_config") or top.left.get("fsdp_config")):
            raise ConfigurationError("distributed_type is missing. Set it to DEEPSPEED or FSDP.")
        kind = kind or "no"
        if kind in _REFUSED_TYPES:
            raise UnsupportedError(f"distributed_type is {kind.upper()}. {_REFUSED_TYPES[kind]}")
        if kind not in _TYPES and not kind.startswith("multi_"):
            raise unknown_name("distributed_type", kind, _TYPES)
        oldest_form = "fp16" if top.take("fp16", "flag") else "no"
        precision = _word(top.take("mixed_precision")) or oldest_form
        if precision not in ("no", "bf16", "fp16"):
            raise UnsupportedError(f"mixed_precision is {precision}. Use no, bf16 or fp16.")
        if precision != "no":
            self.settings["precision"] = precision
        if top.take("use_cpu", "flag"):
            self.settings["device"] = "cpu"
        self._read_accumulation(top)
        self._read_dynamo(self._open("dynamo_config"), _word(top.take("dynamo_backend")))
        self._read_parallelism(self._open("parallelism_config"))
        if kind == "deepspeed":
            self._read_deepspeed(self._open("deepspeed_config"))
        elif kind == "fsdp":
            self._read_fsdp(self._open("fsdp_config"))

    def _read_accumulation(self, section: _Section) -> None:
        # `accelerate config` writes 1 for anyone who has no wish.
        if (steps := section.take("gradient_accumulation_steps", "size") or 1) > 1:
            self.settings["accumulation"] = steps

    def _read_dynamo(self, section: _Section, oldest_form: str | None) -> None:
        backend = _word(section.take("backend")) or oldest_form or "no"
        options = {"backend": backend, "mode": section.take("mode", "text") or "default"}
        if section.take("use_fullgraph", "flag"):
            options["fullgraph"] = True
        if (dynamic := section.take("use_dynamic", "flag")) is not None:
            options["dynamic"] = dynamic
        if backend != "no":
            self.settings["compile"] = options

    def _read_parallelism(self, section: _Section) -> None:
        for key, what in _OTHER_PARALLELISMS.items():
            if (size := section.take(key, "size") or 1) > 1:
                raise UnsupportedError(
                    f"{section.path(key)} is {size}, which asks for {what} parallelism. "
                    f"{_DATA_PARALLEL} Set it to 1."
                )
        if (section.take("dp_replicate_size", "size") or 1) > 1:
            self._shards_fully(section.path("dp_replicate_size"))

    def _shards_fully(self, key: str) -> None:
        self.notes.append(
            f"{key} asks for hybrid sharding, but itw shards over all workers. That changes the "
            "speed, and not the result. To shard within nodes, give the strategy shard_size: node."
        )

    def _read_deepspeed(self, section: _Section) -> None:
        self.engine = "deepspeed"
        self._read_accumulation(section)
        if (norm := section.take("gradient_clipping", "norm")) is not None:
            self.settings["grad_clip_norm"] = norm or None
        if (stage := section.take("zero_stage", "stage")) is not None:
            self.options["zero_stage"] = stage
        for key in ("offload_optimizer", "offload_param"):
            if device := section.choose(f"{key}_device", ("none", "cpu", "nvme")):
                self.offloads[key] = device
            section.take(f"{key}_nvme_path")
        self.leaf_classes = section.take("deepspeed_moe_layer_cls_names", "names") or ()
        if written := section.take("deepspeed_config_file", "text"):
            # Accelerate looks in the working directory only.
            path = Path(written).expanduser()
            beside = self.file.parent / path if self.file else path
            self.options["config"] = beside if beside.exists() and not path.exists() else path

    def _read_fsdp(self, section: _Section) -> None:
        section.choose("version", ("1", "2"))
        sharding = self._sharding(section)
        policy = section.choose("auto_wrap_policy", _POLICIES)
        classes = section.take("transformer_layer_cls_to_wrap", "names")
        classes = section.take("transformer_cls_names_to_wrap", "names") or classes
        classes = classes if policy in (None, "transformer_based_wrap") else None
        if section.take("activation_checkpointing", "flag"):
            self.settings["activation_checkpointing"] = classes or True
        if sharding == "no_shard":
            return
        self.engine = "fsdp"
        if sharding in ("shard_grad_op", "hybrid_shard_zero2"):
            self.options["reshard_after_forward"] = False
        if section.take("offload_params", "flag"):
            self.options["offload_parameters"] = True
        if classes or policy == "no_wrap":
            self.options["blocks"] = classes or ()
        elif policy == "size_based_wrap":
            self.notes.append(
                f"{section.path('auto_wrap_policy')} wraps by size, so itw chooses the blocks by "
                "its own sizes. To choose them yourself, give the strategy `blocks`."
            )

    def _sharding(self, section: _Section) -> str:
        """Either key may have either version's values, and the launcher fills in the other."""
        meanings = {name: name for name in _SHARDINGS}
        meanings |= {str(number): name for number, name in enumerate(_SHARDINGS, 1)}
        meanings |= {"true": "full_shard", "false": "shard_grad_op", "no": "shard_grad_op"}
        for key, word in [
            (key, section.choose(key, meanings))
            for key in ("sharding_strategy", "reshard_after_forward")
        ]:
            if (sharding := meanings[word or "true"]).startswith("hybrid"):
                self._shards_fully(section.path(key))
            if sharding != "full_shard":
                return sharding
        return "full_shard"

    def _account_for_the_rest(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for section in self._sections:
            inert = {k: why for why, keys in _INERT[section.name].items() for k in keys.split()}
            for key, value in section.left.items():
                if key not in inert and self.file:
                    meant = near_miss(key, [*section.asked, *inert])
                    meant = meant and _PREFIXES.get(section.name, "") + meant
                    self.unknown.append(section.path(key) + f" (is it {meant}?)" * bool(meant))
                elif key in inert and value and _word(value) not in ("no", "false", "none"):
                    by_reason.setdefault(inert[key], []).append(section.path(key))
        if by_reason:
            reasons = "; ".join(f"{', '.join(keys)} ({why})" for why, keys in by_reason.items())
            self.notes.append(f"these will have no effect: {reasons}.")


def launched_engine() -> str | None:
    """The engine that `accelerate launch` was told to use, unless that is plain DDP."""
    uses = {name: os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ENGINES}
    return next((name for name, value in uses.items() if value in ("true", "1", "yes")), None)


def _from_launcher() -> dict[str, Any]:
    """`accelerate launch` passes each key on as a variable, such as ACCELERATE_MIXED_PRECISION."""

    def under(prefix: str) -> dict[str, Any]:
        variables = os.environ.items()
        return {
            k.removeprefix(prefix).lower(): v for k, v in variables if k.startswith(prefix) and v
        }

    top, deepspeed, fsdp = under("ACCELERATE_"), under("ACCELERATE_DEEPSPEED_"), under("FSDP_")
    deepspeed |= {
        f"deepspeed_{k}": deepspeed.get(k) for k in ("config_file", "moe_layer_cls_names")
    }
    deepspeed["gradient_clipping"] = top.get("gradient_clipping")
    deepspeed["zero3_init_flag"] = deepspeed.get("zero3_init")
    fsdp["transformer_layer_cls_to_wrap"] = fsdp.get("transformer_cls_to_wrap")
    return top | {
        "distributed_type": launched_engine(),
        "dynamo_config": under("ACCELERATE_DYNAMO_"),
        "parallelism_config": under("PARALLELISM_CONFIG_"),
        **{"DEEPSPEED": {"deepspeed_config": deepspeed}, "FSDP": {"fsdp_config": fsdp}}.get(
            launched_engine() or "", {}
        ),
    }
