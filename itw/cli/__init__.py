"""The `itw` command. A verb imports torch inside its function, so that `--help` stays quick."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from itw import __version__
from itw.cli import install, report, submit
from itw.errors import ItwError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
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
    try:
        app(prog_name="itw")
    except (ItwError, OSError) as error:
        if _options["traceback"]:
            raise
        sys.exit(f"itw: error: {error}")
