"""What every command has in common."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        envvar="KEYHATCH_CONFIG",
        metavar="FILE",
        help="The settings file. By default keyhatch.yaml, if there is one.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def new_app(summary: str | None = None) -> typer.Typer:
    """A command or a group. Tracebacks stay plain, because Rich's can show local variables."""
    return typer.Typer(
        help=summary,
        no_args_is_help=summary is not None,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
