"""`itw plan`: estimate a job's memory and traffic under each strategy, before it is queued."""

import math
from typing import Annotated, Any

import typer

from itw.cli.arguments import Strategy, Target, Words, program_of
from itw.cli.tables import table
from itw.errors import ConfigurationError
from itw.units import size

_USUAL_NODE, _MOST_WORKERS = 8, 1 << 16
_METHOD = """\
"traced": the update ran on fake tensors, as the first worker of a fake process group.
"estimate": arithmetic on a traced row. The largest batch_size is an estimate in every row, and
leaves {spare:.0%} of the device free. Memory is one worker's tensors. Sent is by one worker in one
update; between nodes is the least that must leave one node."""


def plan(
    ctx: typer.Context,
    target: Target,
    workers: Annotated[
        int, typer.Option("--workers", "-n", min=1, max=_MOST_WORKERS, help="In the whole job.")
    ],
    device_memory: Annotated[str, typer.Option(help="Each worker's, such as 80GB.")],
    words: Words = None,
    gpus_per_node: Annotated[
        int | None,
        typer.Option(
            "--gpus-per-node", "--workers-per-node", min=1, help="By default, 8 or all the workers."
        ),
    ] = None,
    strategy: Strategy = None,
) -> None:
    """Estimate each strategy's memory and traffic without building the model, and pick one."""
    from itw.config.sizes import bytes_in

    memory = bytes_in(device_memory, "--device-memory")
    program = program_of(ctx, target, words, strategy)
    per_node = min(workers, gpus_per_node or _USUAL_NODE)
    if workers % per_node:
        raise ConfigurationError(
            f"{workers} workers do not fill nodes of {per_node}. Set --gpus-per-node."
        )

    from itw.strategies.planning.trace import Cluster
    from itw.tools.plan.planning import make_plan
    from itw.tools.plan.rows import USABLE
    from itw.tools.trials import require_own_launch

    require_own_launch("plan")
    found = make_plan(program, Cluster(workers, per_node), memory)
    title = f"{workers} worker(s) with {size(memory)} each, {per_node} to a node:"
    notes = dict.fromkeys(note for row in found.rows for note in row.notes)
    failures = [f"{layout} could not be traced. {why}" for layout, why in found.failures.items()]
    best, method = found.recommended(), _METHOD.format(spare=1 - USABLE)
    typer.echo("\n\n".join([title, _table(found.rows), method, *notes, *failures, _choice(best)]))
    raise typer.Exit(bool(failures) or best is None)


def _table(rows: list[Any]) -> str:
    head = ("strategy", "batch_size", "memory", "fits", "largest", "sent", "between nodes", "from")
    cells = [
        (
            row.layout,
            row.batch_size,
            size(row.peak),
            "yes" if row.batch_size <= row.largest else "no",
            "any" if math.isinf(row.largest) else f"{row.largest:,}" if row.largest else "none",
            *map(size, row.traffic),
            "traced" if row.is_traced else "estimate",
        )
        for row in rows
    ]
    return table([head, *cells])


def _choice(best: Any) -> str:
    if best is None:
        return (
            "Nothing fits. Try more workers, activation_checkpointing=true or precision=bf16, or "
            "freeze a part of the model."
        )
    return (
        f"Pick strategy: {best.layout}, with batch_size: {best.batch_size} and global_batch_size: "
        f"{best.global_batch_size}. It needs {size(best.peak)}, and sends least of those that fit."
    )
