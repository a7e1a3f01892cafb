"""`itw inspect`: what a checkpoint holds, and whether it is whole."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from itw.cli.tables import size, table
from itw.errors import DamagedCheckpointError

if TYPE_CHECKING:
    from itw.checkpoint.reading import Checkpoint

CheckpointPath = Annotated[
    Path,
    typer.Argument(
        metavar="CHECKPOINT",
        help="A checkpoint; a run or location, for its newest; or that plus /best or /NAME.",
    ),
]


def inspect(
    path: CheckpointPath,
    details: Annotated[
        bool, typer.Option("--details", help="Also list each weight and each setting.")
    ] = False,
) -> None:
    """Show what a checkpoint holds, and check that it is whole."""
    from itw.checkpoint import folders
    from itw.checkpoint.reading import Checkpoint

    checkpoint = Checkpoint(folders.resolve(path))
    typer.echo(_printable(table(_summary(checkpoint) + (_details(checkpoint) if details else []))))
    problems = []
    for name in checkpoint.files:
        try:
            checkpoint.verify([name])
        except DamagedCheckpointError as error:
            problems.append(str(error))
    if problems:
        raise DamagedCheckpointError(
            f"The checkpoint is not whole. {' '.join(problems)} Restore it, or use an earlier one."
        )
    stored = sum((checkpoint.path / name).stat().st_size for name in checkpoint.files)
    typer.echo(f"\nWhole: {len(checkpoint.files)} tensor file(s), {size(stored)}, checksums match.")


def _summary(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    manifest, run = checkpoint.manifest, _run(checkpoint)
    cursor, record, data = run["cursor"], run["record"], run["data"]
    strategy, workers = dict(record["strategy"]), record["workers"]
    engine = f"{strategy.pop('name')} {json.dumps(strategy) if strategy else ''}".strip()
    rows = [
        ("Checkpoint", str(checkpoint.path)),
        ("Format", f"{manifest['format']}, written by itw {manifest['itw']}"),
        ("Position", f"update {cursor['step']}: {cursor['epoch']} epoch(s), then {cursor['done']}"),
        ("Trained with", f"{engine} on {workers['world_size']} worker(s), {workers['device']}"),
        ("Batches", f"global_batch_size {data['update']}, batch_size {data['batch']}"),
        ("Seed", str(run["seed"])),
    ]
    for name, entries in manifest["modules"].items():
        keys = set(_tensor_keys(entries).values())
        if keys:
            values = sum(checkpoint.shape(key).numel() for key in keys)
            types = ", ".join(sorted({checkpoint.tensors[key]["dtype"] for key in keys}))
            rows.append(("Module", f"{name}: {len(keys)} tensors, {values:,} values, {types}"))
    for name, entry in manifest["optimizers"].items():
        count = sum(map(len, entry["parameters"]))
        rows.append(("Optimizer", f"{name}: {entry['class']} over {count} parameters"))
    rows += [("State", f"{name}: {each['class']}") for name, each in manifest["objects"].items()]
    if cursor["rows"]:
        figures = {k: v for k, v in cursor["rows"][-1].items() if isinstance(v, float)}
        rows.append(("Last epoch", "  ".join(f"{k} {v:.4g}" for k, v in figures.items())))
    if cursor["best"] is not None:
        rows.append(("Best so far", f"{record['config']['best_metric']} {cursor['best']:.4g}"))
    return rows


def _details(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    rows = [
        ("Weight", f"{module}/{name} {list(checkpoint.shape(key))}")
        for module, entries in checkpoint.manifest["modules"].items()
        for name, key in _tensor_keys(entries).items()
    ]
    config = _run(checkpoint)["record"]["config"]
    return rows + [("Setting", f"{key}: {json.dumps(value)}") for key, value in config.items()]


def _run(checkpoint: Checkpoint) -> Any:
    from itw.checkpoint.encoding import decode

    # Without its tensors, so that a checkpoint whose files are damaged can still be described.
    return decode(checkpoint.manifest["run"], lambda key: _blank(checkpoint, key))


def _blank(checkpoint: Checkpoint, key: str) -> Any:
    import torch

    return torch.zeros(checkpoint.shape(key), dtype=checkpoint.dtype(key))


def _tensor_keys(entries: dict[str, Any]) -> dict[str, str]:
    return {n: e["$tensor"] for n, e in entries.items() if isinstance(e, dict) and "$tensor" in e}


def _printable(text: str) -> str:
    """Names come from the file, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)
