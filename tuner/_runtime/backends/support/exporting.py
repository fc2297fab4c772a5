"""Converts pieces for the runtimes outside torch, in a process of its own.

Exporters patch torch, print, and pin threads, and none of that may reach the program.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, TypeVar

import torch
from torch.package.importer import sys_importer

from tuner._runtime.backends.interface import Refusal, Source, first_line
from tuner._runtime.backends.support import cache
from tuner._runtime.backends.support.piece_export import convert_piece
from tuner._runtime.backends.support.process import PREPARING

T = TypeVar("T")
# Given the exported program, the shapes with -1 for a free dimension, the calibration batches and a folder to fill.
Convert = Callable[[Any, list[list[int]], list[Any], Path], None]

_PACKAGE_ROOT = str(Path(__file__).parents[4])
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as converter; converter.serve()"
_JOB = "job.pt"
# Started for the first piece that is not in the cache, and kept for the other pieces of the model's call.
_converters: list[subprocess.Popen[str]] = []


def converted(source: Source, convert: Convert, load: Callable[[Path], T], versions: Any) -> T:
    """The piece's code and weights are all that the result depends on, so they are its key in the cache."""
    job = _job_of(source)
    dtypes = [tensor.dtype for tensor in source.example]
    name = cache.key(source.piece.code, {**job, "code": None, "example": None}, convert.__module__, dtypes, versions)
    return cache.cached(name, lambda folder: convert_into(source, convert, folder), load)


def convert_into(source: Source, convert: Convert, folder: Path) -> None:
    in_converter(convert_piece, {**_job_of(source), "convert": convert}, folder)


def _job_of(source: Source) -> dict[str, Any]:
    code = source.piece.graph.python_code("self")
    return {
        "code": torch.fx.graph_module._format_import_block(code.globals, sys_importer) + code.src,
        "constants": source.piece.state_dict(),
        "shapes": source.shapes,
        "calibration": (source.calibration or [source.example]) if source.dtype == "int8" else [],
        "example": source.example,
    }


def in_converter(function: Callable[[dict[str, Any], Path], None], job: dict[str, Any], folder: Path) -> None:
    """Has the converter call the function with a copy of the job. Raises `Refusal`."""
    torch.save((function, job), folder / _JOB)
    _ask_converter(folder)
    (folder / _JOB).unlink()


def end_converter() -> None:
    """Unless another thread is using it."""
    if _converters and PREPARING.acquire(blocking=False):
        try:
            while _converters:
                with _converters.pop() as converter:
                    converter.kill()
        finally:
            PREPARING.release()


def _ask_converter(folder: Path) -> None:
    if not _converters:
        # Without tune's variables it gets no hook.
        env = {name: text for name, text in os.environ.items() if not name.startswith("TUNE_")}
        command = [sys.executable, "-c", _START, _PACKAGE_ROOT, *map(os.path.abspath, sys.path)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        _converters.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, env=env, text=True))
    converter = _converters[0]
    assert converter.stdin and converter.stdout
    print(json.dumps(os.path.abspath(folder)), file=converter.stdin, flush=True)
    reply = ""
    try:
        reply = converter.stdout.readline()
    finally:
        # A late answer would be taken for that to the next piece.
        if not reply:
            end_converter()
    if problem := json.loads(reply) if reply else "the converter ended without an answer":
        raise Refusal(f"the backend cannot convert it: {problem}")


def serve() -> None:
    """The converter's side. It reads folders, and answers each with null or with what went wrong."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        problem = None
        try:
            # Exporters leave reports of their failures in the working folder.
            with tempfile.TemporaryDirectory() as scratch:
                os.chdir(scratch)
                folder = Path(json.loads(line))
                # The program has just written it, in a folder that only its user can reach.
                function, job = torch.load(folder / _JOB, weights_only=False)
                function(job, folder)
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
        print(json.dumps(problem), file=replies, flush=True)
