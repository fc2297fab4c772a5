"""`tune export`."""

import contextlib
from pathlib import Path

import click

from tuner._cli import options
from tuner._cli.console import notice
from tuner._core.errors import TuneError
from tuner._deploy.command_file import write_command
from tuner._deploy.deployment import deployment_of
from tuner._deploy.formats import FORMATS
from tuner._deploy.hook_archive import write_archive
from tuner._deploy.model_export import write_models
from tuner._storage.files import write_atomically


@click.command()
@options.stored_study
@options.named("storage")
@click.option("--format", "format_name", type=options.OneOf(FORMATS), default="env", help="Default: env.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Default: stdout.")
def command(study: str | None, storage: str, format_name: str, output: Path | None) -> None:
    """Print a study's recommendation."""
    from tuner._storage.database import Database
    from tuner._storage.store import Store

    result = Store.existing(Database(storage, create=False), study).finished_result()
    text = FORMATS[format_name](result)
    if result.plan.hooked and format_name in ("env", "json"):
        # One that an earlier version wrote is renewed.
        write_archive(result.filed_as)
    write_models(result)
    if format_name == "env":
        # Without it, tune verify only needs the command after --.
        with contextlib.suppress(TuneError):
            write_command(result)
    for warning in deployment_of(result).warnings() if format_name == "env" else ():
        notice(f"warning: {warning}")
    if output:
        write_atomically(output, text, executable=format_name in ("sh", "slurm"))
    else:
        click.echo(text.encode(errors="surrogateescape"), nl=False)
