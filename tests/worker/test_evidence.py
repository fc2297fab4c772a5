"""What a process says that it runs with is what it does run with."""

import platform
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, environment

WITH_A_GAP_IN_THE_HEAP = """
import ctypes
from concurrent.futures import ThreadPoolExecutor
from tuner._worker.evidence import _maps_large_blocks

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
*freed, kept = [libc.malloc(100_000) for _ in range(2000)]
for block in freed:
    libc.free(ctypes.c_void_p(block))
print(_maps_large_blocks(), ThreadPoolExecutor().submit(_maps_large_blocks).result())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("tunables", "maps"), [("", "True"), ("glibc.malloc.mmap_max=0", "False")])
def test_a_gap_in_the_heap_does_not_pass_for_a_tuned_allocator(tunables, maps):
    command, env = [sys.executable, "-c", WITH_A_GAP_IN_THE_HEAP], environment({"GLIBC_TUNABLES": tunables})
    assert subprocess.check_output(command, env=env, cwd=REPOSITORY, text=True).split() == [maps, maps]
