"""`tune run`."""

from pathlib import Path

import click

from tuner._core.errors import InputError
from tuner._deploy import envfile
from tuner._deploy.run import run


@click.command(options_metavar="")
@click.argument("file", type=Path, metavar="FILE -- COMMAND...")
@click.pass_obj
def command(argv: tuple[str, ...], /, file: Path) -> int:
    """Run COMMAND under an exported env file: variables, instances, pinning and {placeholders}."""
    if not argv:
        raise InputError(f"give the command after --, as in: tune run {file} -- python serve.py")
    return run(envfile.read(file), argv, lambda text: click.echo(f"warning: {text}", err=True))
