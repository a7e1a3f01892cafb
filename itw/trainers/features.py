"""Settings that change how modules compute. Each is undone when the run ends."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from itw.cluster.job import environment
from itw.config.training import TrainingConfiguration, setting
from itw.errors import ConfigurationError, UnsupportedError
from itw.loop.buffers import Buffers
from itw.strategies import offloaded_init
from itw.strategies.base import TorchDistributedStrategy
from itw.strategies.compiled_graphs import kept_whole
from itw.strategies.forwards import forward_of, replace_forward
from itw.strategies.modules import callable_parts, find_blocks
from itw.strategies.precision import HALF_TYPES
from itw.strategies.pretrained import write_caches_once
from itw.trainers.batchnorm import synchronised_forward


def apply_features(
    module: nn.Module,
    config: TrainingConfiguration,
    strategy: TorchDistributedStrategy,
    undo: contextlib.ExitStack,
    *,
    is_part: bool = False,
) -> None:
    """With `is_part`, the module joins a model in which the config's patterns have matched."""
    master_weights(module, config.precision, undo)
    if config.channels_last and strategy.keeps_memory_format:
        _channels_last(module, undo)
    for layer in module.modules() if strategy.is_distributed else ():
        asked = config.sync_batchnorm or isinstance(layer, nn.SyncBatchNorm)
        if (asked or strategy.worker_mesh.sample.size > 1) and isinstance(layer, _BatchNorm):
            _synchronise(layer, strategy, asked, undo)
    if patterns := config.activation_checkpointing:
        blocks = find_blocks(module, None if patterns is True else patterns, strict=not is_part)
        if not (blocks or is_part):
            raise ConfigurationError(
                "activation_checkpointing found no ModuleList or Sequential of blocks. Give it the "
                "names or classes of the modules to recompute."
            )
        for block in blocks:
            replace_forward(block, _recomputing(forward_of(block), strategy.device()), undo)
            if any(isinstance(part, nn.RNNBase) and part.dropout for part in block.modules()):
                undo.enter_context(block.register_forward_pre_hook(_restart_cudnn_dropout))
        write_caches_once(module, blocks, undo)
    if setting(config, "bitwise"):
        # One worker's graph is not cut, and a cut changes what is fused, and so the rounding.
        undo.enter_context(kept_whole())
    if config.compile:
        options = {} if config.compile is True else config.compile
        for part in callable_parts(module):
            replace_forward(part, torch.compile(forward_of(part), **options), undo)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        with environment({"CUBLAS_WORKSPACE_CONFIG": workspace}):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        torch.backends.cudnn.benchmark = before[1]


def master_weights(
    module: nn.Module,
    precision: str,
    undo: contextlib.ExitStack,
    is_trained: Callable[[torch.Tensor], bool] = lambda parameter: parameter.requires_grad,
) -> None:
    """Small updates vanish in 16 bits, so what changes in training is kept in fp32 meanwhile."""
    trained = [(name, each) for name, each in module.named_parameters() if is_trained(each)]
    for name, tensor in [*trained, *module.named_buffers()]:
        if tensor.dtype in HALF_TYPES.values() and precision != "fp32":
            undo.callback(_convert, tensor, dtype=tensor.dtype)
            _convert(tensor, dtype=torch.float32)
        elif tensor.dtype in HALF_TYPES.values() and tensor.requires_grad:
            raise UnsupportedError(
                f"{name} is {tensor.dtype}, but precision is fp32. Set precision to bf16 or fp16, "
                "which keeps fp32 master weights, or call model.float()."
            )


def _channels_last(module: nn.Module, undo: contextlib.ExitStack) -> None:
    for parameter in module.parameters():
        if parameter.ndim == 4 and parameter.is_contiguous():
            undo.callback(_convert, parameter, memory_format=torch.contiguous_format)
            _convert(parameter, memory_format=torch.channels_last)


def _convert(tensor: torch.Tensor, **to: Any) -> None:
    if tensor.numel():
        offloaded_init.convert(tensor, **to)


class _AnyBatchNorm(_BatchNorm):
    _check_input_dim = nn.SyncBatchNorm._check_input_dim


def _synchronise(
    layer: _BatchNorm, strategy: Any, over_data: bool, undo: contextlib.ExitStack
) -> None:
    if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        raise UnsupportedError(
            f"{'sync_batchnorm' if over_data else 'workers_per_sample'} would replace "
            f"{type(layer).__name__}'s own forward. Make it a module that holds a plain BatchNorm."
        )

    if type(layer) is nn.SyncBatchNorm:
        # DDP refuses that class on a CPU, whatever its forward is.
        undo.callback(setattr, layer, "__class__", nn.SyncBatchNorm)
        layer.__class__ = _AnyBatchNorm  # type: ignore[assignment]

    @torch.compiler.disable
    def forward(layer: _BatchNorm, inputs: torch.Tensor) -> torch.Tensor:
        return synchronised_forward(layer, strategy if over_data else None, inputs)

    replace_forward(layer, forward, undo)


def _recomputing(forward: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    # checkpoint replays a GPU's random numbers only if a positional argument is a tensor on it.
    on_device = torch.empty(0, device=device)

    def recomputing_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(block, *args, **kwargs)
        options: dict[str, Any] = {"use_reentrant": False}
        if not torch.compiler.is_compiling():
            options["context_fn"] = partial(_contexts, block)
        return checkpoint(lambda _, *a: forward(block, *a, **kwargs), on_device, *args, **options)

    return recomputing_forward


def _restart_cudnn_dropout(block: nn.Module, args: Any) -> None:
    """cuDNN's dropout state cannot be saved, so derive it anew here, as the recomputation will."""
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    return contextlib.nullcontext(), _BuffersKept([block])


class _BuffersKept(Buffers):
    """Around a recomputation, which must not count its batch in running statistics again."""

    def __enter__(self) -> None:
        self.remember()

    def __exit__(self, *error: object) -> None:
        self.restore()
