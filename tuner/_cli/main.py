"""The entry point. A command's module is imported only when it is called, which keeps `tune run` quick."""

import importlib
import os
import shlex
import signal
import sys
from typing import NoReturn

import click

from tuner._core.errors import InputError, TuneError, from_os_error, require_linux, unknown
from tuner._core.secrets import masked_command

COMMANDS = {
    "diagnose": "Where a program's time goes, and what there is to gain",
    "hardware": "What was detected, with advice",
    "plan": "The launch that settings lead to",
    "export": "Print a study's recommendation, as an env file, a launcher or a manifest",
    "run": "Run a command under an exported env file",
    "verify": "Check that an env file still applies and still pays",
    "compare": "Measure named settings side by side",
    "sweep": "Measure one setting across its range",
    "report": "Write a study as HTML or CSV",
    "dashboard": "Review the studies in optuna-dashboard",
}
_TAKE_A_COMMAND = ("study", "diagnose", "run", "verify", "compare", "sweep")
_INTERRUPTED = 130


def _dispatch(arguments: list[str]) -> int:
    require_linux()
    name, program = "study", "tune"
    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        if name not in COMMANDS:
            raise InputError(f"{unknown('command', name, COMMANDS)}\nA command to tune goes after --.")
        program = f"tune {name}"
    # What follows -- is the user's, and must never be read as our options.
    split = arguments.index("--") if "--" in arguments else len(arguments)
    own, theirs = arguments[:split], tuple(arguments[split + 1 :])
    if theirs and name not in _TAKE_A_COMMAND:
        raise InputError(f"{program} takes no command after --.")
    command: click.Command = importlib.import_module(f"tuner._cli.{name}").command
    own = ["--help"] if name == "study" and not arguments else own
    try:
        code = command.main(own, program, standalone_mode=False, obj=theirs, help_option_names=["-h", "--help"])
    except click.UsageError:
        if name in _TAKE_A_COMMAND and not theirs:
            _refuse_stray_words(command, own)
        raise
    return int(code or 0)


def _refuse_stray_words(command: click.Command, own: list[str]) -> None:
    lenient = {"resilient_parsing": True, "ignore_unknown_options": True, "allow_extra_args": True}
    with command.make_context(None, list(own), **lenient) as context:  # type: ignore[arg-type]
        if context.args and not context.args[0].startswith("-"):
            raise InputError(
                f"put -- before the command to run, as in: ... -- {shlex.join(masked_command(context.args))}"
            )


def _fail(message: str, code: int) -> NoReturn:
    click.echo("error: " + message.replace("\n", "\n  "), err=True)
    sys.exit(code)


def main() -> NoReturn:
    # Python has None for a stream that the caller closed.
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    if sys.argv[1:2] != ["run"]:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Under nohup it stays ignored.
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except TuneError as error:
        _fail(str(error), error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), InputError.exit_code)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted. Finished trials are kept, and the same command resumes a study.", err=True)
        code = _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 1
    except OSError as error:
        _fail(str(from_os_error(error)), 1)
    sys.exit(code)
