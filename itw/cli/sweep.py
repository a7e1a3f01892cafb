"""`itw sweep`: search a job's hyperparameters, or cross-validate it."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from itw.cli.arguments import Strategy, Target, program_of
from itw.errors import ConfigurationError, LaunchError


def sweep(
    ctx: typer.Context,
    target: Target,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SWEEP] [key=value]... [-- SCRIPT ARGUMENTS]",
            help="A sweep file in W&B's form, and settings to change in every trial.",
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option("--workers", "-n", min=1, help="The workers of one trial.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, help="Trials, or folds, at once.")] = 1,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The search's folder. One that exists goes on.")
    ] = Path("sweep"),
    strategy: Strategy = None,
    run_cap: Annotated[
        int | None, typer.Option(min=1, help="Trials in all, in place of the file's run_cap.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the trials and the folds.")] = 0,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the trials that have failed again.")
    ] = False,
    folds: Annotated[
        int | None, typer.Option(min=2, help="Score by cross-validation of the training set.")
    ] = None,
    stratify: Annotated[
        bool, typer.Option("--stratify", help="Give each fold the same shares of the targets.")
    ] = False,
    stratify_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The same, for another field.")
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Keep samples that share it in one fold.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="The score, without a sweep file; else validation_loss.")
    ] = None,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Use Slurm. Each option below implies it.")
    ] = False,
    nodes: Annotated[int | None, typer.Option(help="The nodes of one trial.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(help="One worker runs on each GPU.")] = None,
    time: Annotated[str | None, typer.Option(help="Each job's time limit.")] = None,
    partition: Annotated[str | None, typer.Option(help="The partition to run in.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to charge.")] = None,
    name: Annotated[str | None, typer.Option(help="The start of the jobs' names.")] = None,
    min_nodes: Annotated[int | None, typer.Option(help="As for `itw submit`.")] = None,
    max_restarts: Annotated[int | None, typer.Option(help="As for `itw submit`.")] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(help="Any other option, as in --sbatch=--mem=32G.")
    ] = None,
    site: Annotated[Path | None, typer.Option(help="The site file.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print a trial's Slurm script, and run nothing.")
    ] = False,
) -> None:
    """Search a job's hyperparameters, or cross-validate it."""
    settings = list(words or [])
    has_file = settings and ("=" not in settings[0] or Path(settings[0]).is_file())
    config: Any = settings.pop(0) if has_file else {"metric": metric} if metric and folds else None
    if has_file and metric:
        raise ConfigurationError(f"--metric is for use without a sweep file. Put it in {config}.")
    program = program_of(ctx, target, settings)
    given: dict[str, Any] = {"nodes": nodes, "gpus_per_node": gpus_per_node, "time": time}
    given |= {"partition": partition, "account": account, "name": name, "sbatch": sbatch or None}
    given |= {"min_nodes": min_nodes, "max_restarts": max_restarts, "site": site}
    options = {key: value for key, value in given.items() if value is not None}

    from itw.tools.sweep import api
    from itw.tools.sweep.progress import say
    from itw.tools.sweep.records import shown
    from itw.tools.sweep.results import BEST, PAGE, TABLE
    from itw.tools.sweep.runs import Run
    from itw.tools.sweep.slurm import runner_for

    if dry_run:
        first = Run.of(output.resolve(), 0, 0 if folds else None)
        typer.echo(runner_for(options, workers, parallel).script(first), nl=False)
        return
    result = api.sweep(
        program.path,
        config,
        output=output,
        workers=workers,
        parallel=parallel,
        strategy=strategy,
        overrides=program.overrides,
        arguments=program.arguments,
        run_cap=run_cap,
        seed=seed,
        folds=folds,
        stratify=stratify_by or stratify,
        group_by=group_by,
        retry_failed=retry_failed,
        slurm=options or slurm,
    )
    say(f"\nWrote {output / TABLE} and {output / PAGE}.")
    if result.best_parameters is not None:
        spread = f" ± {result.best_spread:.2g} over {folds} folds" if folds else ""
        say(f"The best is trial {result.best_trial}, with {result.best_score:.5g}{spread}.")
        for key, value in result.best_parameters.items():
            say(f"  {key}: {shown(value)}")
        say(f"Train it with: itw run {shlex.quote(str(output / BEST))}")
    if result.stopped:
        say(f"Stopped early ({result.stopped}). The same command continues the search.")
    elif result.best_trial is None:
        raise LaunchError(
            f"No trial is complete. {output / TABLE} has the causes. Once they are mended, add "
            "--retry-failed."
        )
