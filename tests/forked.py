"""Runs tune's command line in a real process that is forked from one which has already imported it.

Those imports would otherwise be half the time of a short study.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_IMPORTED = (
    *("tuner._api.run", "tuner._cli.main", "tuner._cli.verify", "tuner._report.page", "tuner._report.spreadsheet"),
    *("tuner._report.dashboard", "tuner._study.phases", "optuna.storages._rdb.models", "alembic.context"),
)
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(list(_IMPORTED))


def _main(arguments, env, cwd, outputs):
    from tuner._cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["tune", *arguments]
    main()


def run_forked(arguments, env, cwd, timeout):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_main, args=(arguments, env, os.path.abspath(cwd or "."), outputs))
        process.start()
        try:
            process.join(timeout)
        finally:
            if process.is_alive():
                process.kill()
                process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))
