"""Borrows the process's logging and environment, and gives them back."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

# Their notices repeat ours, and must not reach a caller who asked for none.
_TALKATIVE = ("optuna", "mlflow", "alembic")
# threadpoolctl and scikit-learn set these when they are imported. They are no part of the baseline that a shell has.
_SET_BY_IMPORTS = {"KMP_DUPLICATE_LIB_OK": "True", "KMP_INIT_AT_FORK": "FALSE"}


@contextlib.contextmanager
def logged_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("tuner"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


@contextlib.contextmanager
def libraries_quiet() -> Iterator[None]:
    # Optuna sets its own level when it is first imported.
    import optuna  # noqa: F401

    levels = {logger: logger.level for logger in map(logging.getLogger, _TALKATIVE)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


@contextlib.contextmanager
def environment_restored() -> Iterator[None]:
    """Libraries set variables as they are imported, and the next study would inherit them."""
    before = dict(os.environ)
    at_start = b"\0" + Path("/proc/self/environ").read_bytes()
    for name, value in _SET_BY_IMPORTS.items():
        if before.get(name) == value and f"\0{name}=".encode() not in at_start:
            del os.environ[name]
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
