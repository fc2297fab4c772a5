"""Keeps a trial from signalling a program that it did not start, as a script that restarts a server would."""

import ctypes
import os
import struct

_CREATE_RULESET, _RESTRICT_SELF = 444, 446
_SIGNALS = 2


def confine_signals() -> None:
    """For this thread and all that it starts, through Landlock. Before Linux 6.12 it does nothing.

    Holding `kill` instead would break shell scripts, whose own SIGCHLD interrupts a held call.
    """
    libc, rules = ctypes.CDLL(None), struct.pack("QQQ", 0, 0, _SIGNALS)
    if (ruleset := libc.syscall(_CREATE_RULESET, rules, ctypes.c_size_t(len(rules)), 0)) >= 0:
        libc.syscall(_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
