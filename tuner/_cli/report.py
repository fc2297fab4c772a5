"""`tune report`."""

from pathlib import Path

import click

from tuner._cli import options
from tuner._core.errors import InputError, TuneError
from tuner._storage.files import study_folder, write_atomically


@click.command()
@options.stored_study
@options.named("storage")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="FILE.html or FILE.csv. Default: report.html in the study's folder.",
)
def command(study: str | None, storage: str, output: Path | None) -> None:
    """Write a study as one HTML page that opens offline, or as CSV with a row for each trial."""
    from tuner._measure.scenarios import scenario_of
    from tuner._storage.database import Database
    from tuner._storage.store import Store

    if output and output.suffix.lower() not in (".html", ".htm", ".csv"):
        raise InputError(f"{output} must end in .html or .csv.")
    store = Store.existing(database := Database(storage, create=False), study)
    output = output or study_folder(store.filed_as) / "report.html"
    if output.suffix.lower() == ".csv":
        from tuner._report.spreadsheet import render_csv

        write_atomically(output, render_csv(scenario_of(store.job()).objective, store.trials()))
    else:
        from tuner._deploy.study_files import env_file_of
        from tuner._report.page import render_page
        from tuner._report.unfinished import so_far

        if (result := store.result()) is None:
            store.job()
            raise TuneError(f"study {store.name} has no confirmed result yet.\n" + "\n".join(so_far(store)))
        flag = options.storage_flag(storage, database.shown)
        page = render_page(result, store.trials(), env_file_of(result), store.log_of, flag)
        # It quotes the logs of the trials that failed.
        write_atomically(output, page, private=True)
    click.echo(f"Wrote {output}.")
