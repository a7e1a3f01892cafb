"""The `itw` command. A verb imports torch inside its function, so that `--help` stays quick."""

import sys
from traceback import walk_tb
from typing import Annotated

import typer

from itw import __version__
from itw.cli import (
    doctor,
    export,
    inspect,
    install,
    plan,
    report,
    run,
    scale,
    submit,
    sweep,
    verify,
)
from itw.cli.arguments import ProgramCommand
from itw.cluster.workers import is_first_to_say
from itw.errors import ItwError
from itw.tools.run.program import Program

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=ProgramCommand)(run.run)
app.command(cls=ProgramCommand)(verify.verify)
app.command(cls=ProgramCommand)(scale.scale)
app.command(cls=ProgramCommand)(plan.plan)
app.command(cls=ProgramCommand)(sweep.sweep)
app.command()(doctor.doctor)
app.command()(inspect.inspect)
app.command()(export.export)
app.command()(install.install)
app.command()(report.report)
app.command()(submit.submit)

_options = {"traceback": False}


@app.callback(invoke_without_command=True)
def _common(
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show the traceback of an error.")
    ] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train a PyTorch model on one process or a cluster."""
    _options["traceback"] = traceback
    if version:
        typer.echo(f"itw {__version__}")
        raise typer.Exit


def main() -> None:
    """Run the command. An expected error becomes one line and exit status 1."""
    try:
        app(prog_name="itw")
    except (ItwError, OSError) as error:
        if _options["traceback"] or not isinstance(error, ItwError) and _is_from_job(error):
            raise
        sys.exit(f"itw: error: {error}" if is_first_to_say(str(error)) else 1)


def _is_from_job(error: BaseException) -> bool:
    """Whether it came out of the user's job, where the traceback is the only clue."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return any(frame.f_code is Program.execute.__code__ for frame in frames)
