"""Padding and oneDNN's kernels in training, and streams, through each interface and on small and large batches.

It needs the [bench] extra.

python -m benchmarks.features
"""

import sys

import torch

from benchmarks.tables import store, this_machine
from benchmarks.turns import deployed, in_turns

ROUNDS = 6
PADDING, PACKED = {"skip_padding": "true"}, {"backend": "packed"}
STREAMS = {"backend": "openvino", "streams": "2"}
CASES = [
    *(("e5-small-v2", rows, settings) for settings in (PADDING, PACKED) for rows in (4, 32)),
    *((name, rows, STREAMS) for name, rows in (("mobilenet_v3_large", 32), ("resnet18", 4), ("resnet18", 64))),
]

if __name__ == "__main__":
    table = []
    for name, rows, settings in CASES:
        hooked = deployed(**settings)
        applied = {variable: text for variable, text in hooked.items() if variable not in ("TUNE_HOOK", "PYTHONPATH")}
        ways = {"stock": {}, "hook": hooked, "apply": applied} | ({"openvino": {}} if settings is STREAMS else {})
        arguments = {way: ["benchmarks.stepping", way, name, str(rows)] for way in ways}
        seconds, answers = in_turns({way: (sys.executable, arguments[way], own) for way, own in ways.items()}, ROUNDS)
        for way in ways:
            torch.testing.assert_close(answers[way], answers["stock"], rtol=1e-3, atol=1e-3)
        gains = [f"{seconds['stock'] / seconds[way]:.2f}x" for way in list(ways)[1:]]
        if "openvino" not in ways:
            gains.append("")
        named = ", ".join(f"`{setting}={value}`" for setting, value in settings.items())
        table.append([f"{name}, {'inference' if settings is STREAMS else 'training'}", str(rows), named, *gains])
        print(table[-1], flush=True)
    header = ["Model", "Batch", "Settings", "The hook", "`tuner.apply`", "OpenVINO by hand"]
    store("features", this_machine("torch", "transformers", "openvino"), header, table)
