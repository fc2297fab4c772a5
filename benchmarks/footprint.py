"""What the fast path costs real models in production: its memory and a later start, beside its gain.

It needs the [bench] extra. SITE is the folder that holds another revision's sitecustomize.py, to compare with.

python -m benchmarks.footprint [SITE]
"""

import statistics
import sys

import torch

from benchmarks.calling import MODELS
from benchmarks.tables import store, this_machine
from benchmarks.turns import deployed, each_turn

STARTS, ROUNDS = 3, 9


def measured(name, ways):
    """For each way: the seconds of a warm call, what a start adds to the first one, and the last turn's answer."""
    contenders = {way: (sys.executable, ["benchmarks.calling", name], own) for way, own in ways.items()}
    # This fills the caches.
    each_turn(contenders, 0)
    runs = [each_turn(contenders, ROUNDS) for _ in range(STARTS)]
    calls = {way: statistics.median(each for seconds, _ in runs for each in seconds[way][1:]) for way in ways}
    starts = {way: statistics.median(seconds[way][0] for seconds, _ in runs) - calls[way] for way in ways}
    return calls, starts, runs[-1][1]


if __name__ == "__main__":
    rows = []
    for name in MODELS:
        ways = {"stock": {}, "tune": deployed(backend="openvino", skip_padding=str("MiniLM" in name))}
        ways |= {site: ways["tune"] | {"TUNE_HOOK": site, "PYTHONPATH": site} for site in sys.argv[1:]}
        calls, starts, told = measured(name, ways)
        for way in list(ways)[1:]:
            torch.testing.assert_close(told[way]["answer"], told["stock"]["answer"], rtol=1e-3, atol=1e-3)
            sizes = told[way]["weights"], *(told[way][part] - told["stock"][part] for part in ("memory", "peak"))
            gain = f"{calls['stock'] / calls[way]:.2f}x"
            row = [name.rpartition("/")[2], gain, *(f"{size} MB" for size in sizes), f"{starts[way]:.1f} s"]
            print(way, row, flush=True)
            if way == "tune":
                rows.append(row)
    header = ["Model", "Gain", "Weights", "More memory", "More at the peak", "A later start"]
    store("footprint", this_machine("torch", "transformers", "openvino"), header, rows)
