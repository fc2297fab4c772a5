"""`tune`: the options of a study. The work is imported late, so that --help is quick."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import Any

import click

from tuner._api.options import StudyOptions
from tuner._cli import options
from tuner._cli.main import COMMANDS
from tuner._core.errors import DISTRIBUTION, InputError
from tuner._runtime.base.imports import hidden

_EPILOG = "\b\nOther commands (tune COMMAND --help):\n" + "\n".join(
    f"  {name:<10} {text}" for name, text in COMMANDS.items()
)


@click.command(cls=options.GroupedCommand, epilog=_EPILOG, options_metavar="[OPTIONS] [-- COMMAND...]")
@options.of(StudyOptions)
@click.option("--dry-run", is_flag=True, help="Show the space, what was left out and a time estimate.")
@options.sysroot
@options.verbose
@options.as_json
@click.version_option(package_name=DISTRIBUTION)
@click.pass_obj
def command(argv: tuple[str, ...], /, dry_run: bool, sysroot: Path | None, as_json: bool, **given: Any) -> None:
    """Find the fastest way to run PyTorch on these CPUs, and confirm the gain.

    \b
    tune --target train --trials 50
    tune --steps -- python train.py --epochs 90
    tune --serve 'http://127.0.0.1:{port}/' --max-p99 200ms -- uvicorn app:app --port '{port}'
    tune --metric 'images/s: (\\S+)' --maximize -- ./benchmark
    """
    from tuner._api.run import run, set_up
    from tuner._cli.console import show, show_json
    from tuner._cli.dry_run import show_space
    from tuner._cli.progress import ProgressView
    from tuner._report import summary

    if sysroot and not dry_run:
        raise InputError("--sysroot needs --dry-run: trials run only on the real machine.")
    chosen = StudyOptions(argv, **given)
    with contextlib.closing(ProgressView()) as view:
        if dry_run:
            with set_up(chosen, view, sysroot) as setup:
                show_space(setup.job, setup.space, chosen.trials, chosen.timeout, as_json=as_json)
            return
        # optuna-dashboard would spend seconds importing it for a chart that a study does not draw.
        with hidden("sklearn"):
            finished = run(chosen, view, sys.argv[1:])
    if as_json:
        show_json(summary.as_json(finished.result, finished.trials, finished.env_file))
    else:
        verbose = logging.getLogger("tuner").isEnabledFor(logging.DEBUG)
        storage = options.storage_flag(chosen.storage, finished.storage)
        show(summary.screen(finished.result, finished.trials, finished.env_file, storage, verbose=verbose))
