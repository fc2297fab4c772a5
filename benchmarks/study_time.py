"""How long a study of 50 trials takes with empty caches, and what it finds, for each checkout of tune.

python -m benchmarks.study_time [--only train|infer|script] [--keep FOLDER] CHECKOUT...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "examples" / "train_script.py"
STUDIES = {
    "train": ["--target", "train", "--workload", "resnet18"],
    "infer": ["--target", "infer", "--workload", "resnet18"],
    "script": ["--steps", "--", sys.executable, str(SCRIPT), "--epochs", "90"],
}


def timed(checkout: Path, study: str, folder: Path) -> tuple[float, dict]:
    caches = {"XDG_CACHE_HOME": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    # Unlike PYTHONPATH, this does not reach the trials.
    start = f"import runpy, sys; sys.path.insert(0, {str(checkout)!r}); runpy.run_module('tuner', run_name='__main__')"
    command = [sys.executable, "-c", start, "--json", "--trials", "50", *STUDIES[study]]
    began = time.monotonic()
    with (folder / "log.txt").open("w") as log:
        output = subprocess.check_output(command, cwd=folder, env=os.environ | caches, stderr=log)
    (folder / "result.json").write_bytes(output)
    return time.monotonic() - began, json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument("--only", action="append", choices=STUDIES)
    parser.add_argument("--keep", type=Path, help="keep each study and its log in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for study in arguments.only or STUDIES:
            for checkout in map(Path.resolve, arguments.checkouts):
                folder = (arguments.keep or Path(scratch)).resolve() / f"{study}-{checkout.name}"
                folder.mkdir(parents=True)
                seconds, result = timed(checkout, study, folder)
                print(
                    f"{study} at {checkout.name}: {seconds:.0f} s, {result['speedup']}, {result['settings']}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
