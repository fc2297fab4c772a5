"""Detects objects as an expert would, with ultralytics' own export to OpenVINO, in fp32.

detect.py PHOTOS OUT.jsonl. Its first run only exports the model.
"""

import json
import sys
from pathlib import Path

# OpenVINO reports to its makers unless this is missing.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402
import ultralytics  # noqa: E402

EXPORTED = Path("yolo11n_rand_openvino_model")


class ExactCore(openvino.Core):
    """ultralytics leaves the precision to OpenVINO, which takes bf16 where the CPU has it."""

    def __init__(self):
        super().__init__()
        self.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})


if EXPORTED.exists():
    openvino.Core = ExactCore
    results = ultralytics.YOLO(EXPORTED, task="detect").predict(sys.argv[1], stream=True, verbose=False, max_det=20)
    lines = (json.dumps({"path": each.path, "boxes": each.boxes.data.tolist()}) for each in results)
    Path(sys.argv[2]).write_text("\n".join(lines))
else:
    ultralytics.YOLO("yolo11n_rand.pt").export(format="openvino")
