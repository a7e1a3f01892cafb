"""`itw scale`: measure how a job speeds up with more workers, under each strategy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from itw.cli.arguments import Counts, Target, Words, counts, names, program_of
from itw.cli.tables import size, table
from itw.errors import ConfigurationError, unknown_name

_MODES = ("strong", "weak")
_WHERE_KNOWN = {
    "tokens_per_second": ("tokens/s", "{:,.0f}"),
    "mfu": ("MFU", "{:.1%}"),
    "kwh_per_million_samples": ("kWh/M samples", "{:.3g}"),
}
_METHOD = (
    "Efficiency is throughput over that of one process times the workers. Data is the measured\n"
    "wait for batches. Compute is the rest of a one-process update of one worker's share.\n"
    "Communication is an estimate: all the time beyond those two, so it also holds waiting for\n"
    "slower workers and the engine's own work. Memory is the largest peak of any worker."
)


def scale(
    ctx: typer.Context,
    target: Target,
    words: Words = None,
    workers: Counts = "1,2",
    strategies: Annotated[
        str, typer.Option("--strategies", "--strategy", help="Names or presets, with commas.")
    ] = "ddp",
    scaling: Annotated[str, typer.Option(help="strong, weak, or both.")] = "strong,weak",
    updates: Annotated[int, typer.Option(min=2, help="Updates to time in each run.")] = 30,
    warmup: Annotated[int, typer.Option(min=0, help="Updates to take before those.")] = 5,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the CSV and the plot.")
    ] = Path("scaling"),
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit each run as a job.")] = False,
    gpus_per_node: Annotated[int, typer.Option(min=0, help="Slurm: a full node's GPUs.")] = 0,
    workers_per_node: Annotated[int, typer.Option(min=1, help="Slurm: without GPUs.")] = 1,
    time: Annotated[str, typer.Option(help="Slurm: each job's time limit.")] = "15",
    sbatch: Annotated[
        list[str] | None, typer.Option(help="Slurm: as in --sbatch=--partition=gpu. Repeatable.")
    ] = None,
    site: Annotated[Path | None, typer.Option(help="Slurm: the site file.")] = None,
) -> None:
    """Measure a job's strong and weak scaling, and say which strategy to pick."""
    from itw.tools.scale.results import PARTS, choice
    from itw.tools.scale.slurm import Queue
    from itw.tools.scale.study import Study
    from itw.tools.trials import require_own_launch

    require_own_launch("scale")
    program, chosen = program_of(ctx, target, words), names(strategies)
    several = [count for count in counts(workers) if count > 1]
    modes = list(_MODES) if scaling.lower() == "both" else names(scaling.lower())
    for mode in set(modes or [scaling]) - set(_MODES):
        raise unknown_name("scaling", mode, _MODES)
    if not (several and chosen):
        raise ConfigurationError("Give a strategy and a count above 1, as in --workers 1,2,4.")
    if not slurm and (gpus_per_node or workers_per_node > 1 or sbatch or site):
        raise ConfigurationError("Options for nodes, sbatch and the site file need --slurm.")
    queue = Queue(gpus_per_node, workers_per_node, time, sbatch or [], site) if slurm else None
    study = Study(program, output, several, queue, {"updates": updates, "warmup": warmup})
    frame = study.run(modes, chosen)
    wrote = f"Wrote {output / 'scaling.csv'} and {output / 'scaling.png'}."
    rows = _table(frame.to_dict("records"), PARTS)
    typer.echo("\n\n".join([rows, _METHOD, *study.failures, wrote, choice(frame)]))
    raise typer.Exit(bool(study.failures))


def _table(records: list[Any], parts: Sequence[str]) -> str:
    head = ("scaling", "strategy", "workers", "batch", "samples/s", "efficiency", "memory", *parts)
    known = {key: column for key, column in _WHERE_KNOWN.items() if key in records[0]}
    rows = [
        (
            *(each[key] for key in ("scaling", "strategy", "workers", "global_batch_size")),
            f"{each['samples_per_second']:,.0f} ±{each['relative_error']:.0%}",
            f"{each['efficiency']:.0%}",
            size(each["peak_memory_bytes"]),
            *(f"{each[f'{part}_seconds'] / each['update_seconds']:.0%}" for part in parts),
            *(
                "" if math.isnan(each[k]) else form.format(each[k])
                for k, (_, form) in known.items()
            ),
        )
        for each in records
    ]
    return table([(*head, *(title for title, _ in known.values())), *rows])
