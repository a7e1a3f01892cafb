"""Take plain weights out of a checkpoint, on one process and with no engine."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from itw.checkpoint import folders
from itw.checkpoint.encoding import decode
from itw.checkpoint.reading import Checkpoint
from itw.errors import CheckpointError


def load_weights(path: str | os.PathLike[str], module: str = "model") -> dict[str, Any]:
    """The state dict of one of the trainer's modules.

    `path` is a checkpoint; or a run or location, for its newest; or that plus `/best` or `/NAME`.
    """
    checkpoint = Checkpoint(folders.resolve(path))
    checkpoint.verify()
    modules = checkpoint.manifest["modules"]
    if module not in modules:
        raise CheckpointError(
            f"{checkpoint.path} has no module {module!r}. Choose from: {', '.join(modules)}."
        )
    read = functools.cache(checkpoint.read)  # So that tied weights stay one tensor.
    return {key: decode(entry, read) for key, entry in modules[module].items()}


def export_weights(path: str | os.PathLike[str], output: Path, module: str = "model") -> int:
    """Write a module's state dict as one safetensors file, and return how many tensors it has."""
    weights, seen = load_weights(path, module), set()
    for key, value in weights.items():
        if not isinstance(value, Tensor):
            raise CheckpointError(
                f"{key} is not a tensor, so safetensors cannot hold it. Use itw.load_weights."
            )
        # The format has no ties, and a strict load needs every key.
        weights[key] = value.clone() if id(value) in seen else value
        seen.add(id(value))
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = output.with_name(f".{output.name}.tmp")
    save_file(weights, scratch, metadata={"format": "pt"})
    scratch.chmod(output.parent.stat().st_mode & 0o644)
    scratch.replace(output)
    return len(weights)
