"""`itw export`: a checkpoint's weights as one file that needs no itw to load."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from itw.cli.inspect import CheckpointPath
from itw.errors import ConfigurationError


def export(
    path: CheckpointPath,
    output: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="A .safetensors, .pt or .pth file to write.")
    ],
    module: Annotated[str, typer.Option(help="Which of the trainer's modules.")] = "model",
    force: Annotated[bool, typer.Option("--force", help="Replace OUTPUT if it exists.")] = False,
) -> None:
    """Write a checkpoint's weights as safetensors or as a plain state dict."""
    suffix = output.suffix.lower()
    if suffix not in (".safetensors", ".pt", ".pth") or output.is_dir():
        raise ConfigurationError(f"{output} must be a file ending in .safetensors, .pt or .pth.")
    if output.exists() and not force:
        raise ConfigurationError(f"{output} exists. Choose another name, or add --force.")
    from itw.checkpoint import folders
    from itw.checkpoint.export import export_weights

    source = folders.resolve(path)
    if output.resolve().parent == source.resolve():
        raise ConfigurationError(f"{output} is inside the checkpoint. Write it somewhere else.")
    write = export_weights if suffix == ".safetensors" else _export_state_dict
    typer.echo(f"Wrote {write(source, output, module)} tensors of {source} to {output}.")


def _export_state_dict(source: Path, output: Path, module: str) -> int:
    import torch

    from itw.checkpoint.export import load_weights

    weights = load_weights(source, module)
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = output.with_name(f".{output.name}.tmp")
    try:
        with scratch.open("wb") as file:
            torch.save(weights, file)
        scratch.replace(output)
    finally:
        scratch.unlink(missing_ok=True)
    return len(weights)
