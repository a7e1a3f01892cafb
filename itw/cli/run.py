"""`itw run`: train from a config file or a script, on local workers or the launcher's."""

import sys
from typing import Annotated

import typer

from itw.cli.arguments import Strategy, Target, Words, program_of
from itw.messages import notice
from itw.tools.run.launch import plan_launch, supervise


def run(
    ctx: typer.Context,
    target: Target,
    words: Words = None,
    workers: Annotated[
        int | None,
        typer.Option("--workers", "-n", min=1, help="Local workers. Default: one per GPU, or 1."),
    ] = None,
    strategy: Strategy = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the latest run. Or write resume=PATH.")
    ] = False,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="How often to resume after a worker fails.")
    ] = 0,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Print the resulting settings; run nothing.")
    ] = False,
) -> None:
    """Train from a config file or a script."""
    program = program_of(ctx, target, ["resume=auto"] * resume + (words or []), strategy)
    if print_config:
        from itw.tools.run.writing import as_yaml

        typer.echo(as_yaml(program.resolved()), nl=False)
        return
    count = plan_launch(program, workers, max_restarts)
    if not count:
        try:
            program.execute()
        except (EOFError, BrokenPipeError):
            # typer would take these for a closed terminal, and hide them.
            sys.excepthook(*sys.exc_info())
            raise typer.Exit(1) from None
        return
    outcome = supervise(program, count, max_restarts, ctx.find_root().params["traceback"])
    if outcome.code and outcome.signalled:
        notice("Stopped without saving.")
    elif outcome.code and not outcome.explained:
        notice(f"error: {outcome.describe()}.")
    raise typer.Exit(outcome.code)
