"""What the original leaves in the heap during an audit does not stay there."""

import subprocess
import sys

from tests.helpers import REPOSITORY

# A process of its own, since what a trim gives back depends on all that the heap has held before.
AUDITING = """
import re
from pathlib import Path

from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.audit import Audit

def kilobytes():
    return int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

audit = Audit(Tolerance(None, is_lossy=False), is_scheduled=True)
# Small objects between the large ones keep glibc from shrinking the heap by itself.
blocks = [b"1" * size for _ in range(2000) for size in (60_000, 1000)]
del blocks[::2]
before = kilobytes()
audit.note_times(0.1, 0.2, 0.2)
print(before - kilobytes())
"""


def test_a_long_audit_gives_back_what_the_original_has_freed():
    assert int(subprocess.check_output([sys.executable, "-c", AUDITING], cwd=REPOSITORY)) > 60_000
