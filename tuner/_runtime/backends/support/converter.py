"""The process that converts models.

Exporters patch torch, print, and pin threads, and none of that may reach the program. The converter's parent only
waits for the program to end or to let go of it. It then ends the converter and removes the drafts that it was told of,
so that neither outlives a program that is killed.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tuner._runtime.backends.interface import gist
from tuner._runtime.base.linux import die_with_parent

JOB = "job.pt"


def main(lifeline: int) -> None:
    """The program writes the paths of its drafts to `lifeline`, and holds that open until it writes null."""
    # Exporters leave reports of their failures in the working folder.
    os.chdir(scratch := tempfile.mkdtemp())
    if not (converter := os.fork()):
        die_with_parent()
        _serve()
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.close(0)
    os.close(1)
    with os.fdopen(lifeline) as lines:
        drafts = list(itertools.takewhile(bool, map(json.loads, lines)))
    os.kill(converter, signal.SIGKILL)
    os.waitpid(converter, 0)
    for folder in (scratch, *drafts):
        shutil.rmtree(folder, ignore_errors=True)


def _serve() -> None:
    """It reads folders, and answers each with null or with what went wrong."""
    import torch

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        problem = None
        try:
            folder = Path(json.loads(line))
            # The program has just written it, in a folder that only its user can reach.
            function, job = torch.load(folder / JOB, weights_only=False, mmap=True)
            function(job, folder)
        except Exception as error:
            problem = f"{type(error).__name__}: {gist(error)}"
        print(json.dumps(problem), file=replies, flush=True)
