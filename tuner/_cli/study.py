"""`tune`: the options of a study. The work is imported late, so that --help is quick."""

from typing import Any

import click

from tuner._cli import options
from tuner._cli.main import COMMANDS

_EPILOG = "\b\nOther commands (tune COMMAND --help):\n" + "\n".join(
    f"  {name:<10} {text}" for name, text in COMMANDS.items()
)


@click.command(epilog=_EPILOG, options_metavar="[OPTIONS] [-- COMMAND...]")
@options.work
@click.option(
    "--trials", type=click.IntRange(min=1), metavar="N", default=50, help="Distinct settings in all. Default: 50."
)
@click.option("--timeout", type=options.DURATION, help="Limit for the whole study, confirmation included.")
@click.option("--max-p99", type=options.LATENCY, help="A p99 step latency that the winner must meet.")
@click.option("--max-memory", type=options.SIZE, help="Memory, over all instances, that the winner must meet.")
@click.option("--study", metavar="NAME", help="Default: a name from the workload. Repeating a command resumes it.")
@options.storage
@click.option("--scheduler", metavar="ADDRESS", help="Spread the trials over this Dask scheduler's workers.")
@click.option("--mlflow", metavar="URI", help="Also log the study to MLflow.")
@click.option("--seed", type=int, metavar="N", default=0, help="Seeds the choice of trials.")
@click.option("--dry-run", is_flag=True, help="Show the space, what was left out and a time estimate.")
@options.sysroot
@click.version_option(package_name="tune")
@click.pass_obj
def command(argv: tuple[str, ...], /, **given: Any) -> None:
    """Find the fastest way to run PyTorch on these CPUs, and confirm the gain.

    \b
    tune --target train --trials 50
    tune --steps -- python train.py --epochs 90
    tune --metric 'images/s: (\\S+)' --maximize -- ./benchmark
    """
    from tuner._cli.tuning import tune

    tune(given, argv)
