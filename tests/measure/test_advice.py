"""Each piece of the diagnosis's advice is followed, and its cause must then be gone."""

import re
import shlex
from dataclasses import replace

import pytest
import torch

from tests.helpers import needs_two_cpus, tune_json
from tests.machines import AMX, machine
from tests.measuring import program
from tuner._host.detect import detect
from tuner._host.isa import runs_natively
from tuner._measure.watch.findings import Seen, findings_about
from tuner._measure.watch.flags import Flags
from tuner._worker.facts import Limit, ModelSurvey, Wastes, Watched

# Each program has several faults, which `is_mended` takes out by the very edits that the findings name.
TRAINING = """
torch.autograd.set_detect_anomaly(not is_mended)
torch.set_num_threads(1 if is_mended else 4 * os.cpu_count())
table, kept = nn.Embedding(40_000, 32, sparse=is_mended), []
optimizer = (torch.optim.SparseAdam if is_mended else torch.optim.Adam)(list(table.parameters()))
def collate(rows):
    time.sleep(0.02)
    return torch.stack(rows)
rows = torch.randint(40_000, (4 * 170, 2))
for ids in torch.utils.data.DataLoader(rows, 4, collate_fn=collate, num_workers=2 * is_mended):
    optimizer.zero_grad()
    loss = (table(ids).sum() + torch.ones(1 << 20, requires_grad=True)).square()
    loss.sum().backward()
    optimizer.step()
    kept.append(loss.sum().item() if is_mended else loss.detach())
    time.sleep(0.06 * is_mended)
"""
INFERENCE = """
import json
class Texts(nn.Linear):
    def forward(self, input_ids, attention_mask):
        time.sleep(0.01)
        return super().forward(input_ids[..., None].to(self.weight.dtype))
def look_up():
    return list(map(json.loads, TABLE))
TABLE = [json.dumps([0.5] * 1000)] * 300
model, table = Texts(1, 4).eval().half(), look_up()
model = model.float() if is_mended else model
lengths = [n % 4 * 10 + 2 for n in range(240)]
lengths = sorted(lengths) if is_mended else lengths
with torch.set_grad_enabled(not is_mended):
    for start in range(0, 240, 4):
        own = torch.tensor(lengths[start : start + 4])
        mask = (torch.arange(own.max() if is_mended else 64) < own[:, None]).long()
        model(input_ids=mask, attention_mask=mask)
        table = table if is_mended else look_up()
"""
GENERATION = """
import argparse, transformers
parser = argparse.ArgumentParser()
parser.add_argument("--num-beams", type=int, default=1 if is_mended else 3)
config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, pad_token_id=0)
model = transformers.GPT2LMHeadModel(config).eval()
for _ in range(12):
    model.generate(torch.ones(1, 4).long(), max_new_tokens=4, num_beams=parser.parse_args().num_beams)
"""
IDLE_CORES = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=16)
torch.set_num_threads(1)
if is_mended:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
model, rows = nn.Linear(512, 512).eval(), torch.ones(parser.parse_args().batch_size, 512)
until = time.monotonic() + (6 if is_mended else 0.3)
with torch.no_grad():
    while time.monotonic() < until:
        model(rows)
"""
FAULTING = """
import ctypes
# Huge pages would hide most of the faults.
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)
torch.set_num_threads(1)
model, rows = nn.Linear(32, 4096).eval(), torch.ones(4096, 32)
with torch.no_grad():
    for _ in range(250):
        model(rows)
"""


def findings(code, is_mended):
    return " ".join(tune_json("diagnose", "--", *program(f"is_mended = {is_mended}{code}").command)["findings"])


def require_mended(code, causes):
    before, after = findings(code, False), findings(code, True)
    for cause, advice in causes.items():
        assert re.search(f"{cause}.*{advice}", before) and not re.search(cause, after), cause
    return before


def searched_by(said, command):
    """The space of the study that the advice describes."""
    words, option = re.search(r"end the command with (.*?), and give tune (--set \S+)\.", said).groups()
    found = tune_json("--steps", "--dry-run", *option.split(), "--", *command, *shlex.split(words))
    return found["space"], found["baseline"]


@pytest.mark.thorough
def test_the_faults_of_a_training_loop():
    causes = {
        "Anomaly detection is on": r"set_detect_anomaly",
        "updates the whole embedding table Embedding": "sparse=True",
        "so they wait for each other": "torch.set_num_threads",
        "memory grows": r"\.item\(\)",
        "waits for its DataLoader": "num_workers",
    }
    require_mended(TRAINING, causes)


@pytest.mark.thorough
def test_the_faults_of_an_inference_loop():
    causes = {
        "tokens are padding": "drop the fixed length.* and then sort the texts",
        "gradients on": r"torch\.no_grad",
        "goes to other Python": r"Start with look_up \(program\.py:10\), in loads",
    }
    if not runs_natively(detect().isa_levels, "fp16"):
        causes["computes in fp16"] = r"\.float\(\)"
    require_mended(INFERENCE, causes)


@pytest.mark.thorough
def test_beams_and_the_option_that_searches_them():
    said = require_mended(GENERATION, {"with 3 beams": "num_beams=1"})
    space, baseline = searched_by(said, program(GENERATION).command)
    assert (space["beams"], baseline["beams"]) == (["3", "1"], "3")


@pytest.mark.thorough
@needs_two_cpus
def test_idle_cores_a_short_job_and_the_batch_size():
    causes = {r"on 1 thread\(s\) of": r"set_num_threads\(1\) at program.py:7", "Starting takes": "more work"}
    space, baseline = searched_by(require_mended(IDLE_CORES, causes), program(IDLE_CORES).command)
    assert (space["batch_size"], baseline["batch_size"]) == ([16, 4, 8, 32], 16)


@pytest.mark.thorough
def test_page_faults_and_an_allocator_that_keeps_its_memory():
    tuned = f"GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 36}"
    before, after = (tune_json("diagnose", "--", "env", *own, *program(FAULTING).command) for own in ([], [tuned]))
    assert re.search("page faults.*glibc_tuned", " ".join(before["findings"]))
    assert "page faults" not in " ".join(after["findings"])


def test_a_thread_that_only_waits_is_neither_named_nor_counted():
    code = """import threading
model = nn.Linear(4, 4)
for _ in range(20):
    model(torch.ones(2, 4))
    threading.Event().wait(0.05)
"""
    found = tune_json("diagnose", "--", *program(code).command)
    assert found["shares"]["other"] > 0.8 and sum(found["functions"].values()) < 0.15
    assert not any("other Python" in each for each in found["findings"])


def test_the_arithmetic_and_the_weights_are_counted_as_they_are_known_to_be():
    from tuner._runtime.backends.support.calls import memory_id
    from tuner._worker.watch.limit import _Counter

    layers = torch.nn.Sequential(torch.nn.Conv1d(8, 8, 3, groups=4), torch.nn.Linear(10, 6, bias=False))
    with _Counter({memory_id(layers[1].weight)}) as counter:
        layers(torch.ones(5, 8, 12)).sum().backward()
    convolving, multiplying = 2 * (5 * 8 * 10) * (2 * 3), 2 * (5 * 8 * 6) * 10
    assert counter.operations == {torch.float32: 2 * convolving + 3 * multiplying} and counter.read == 2 * 4 * 60
    with _Counter(()) as unknown:
        torch.nn.LSTM(4, 4)(torch.ones(3, 2, 4))
    assert counter.is_whole and not unknown.is_whole


def seen_with(wastes):
    watched, survey = Watched(0, {"model": 1}, {}, 0, [], wastes), ModelSurvey(False, False, False, can_guard=False)
    shares = {"model": 1, "data": 0, "other": 0}
    return Seen(machine([[2]]), watched, survey, Flags({}, set()), None, shares, 2, None, False, 0, None)


@pytest.mark.quick
def test_texts_that_a_library_has_sorted_are_not_to_be_sorted_again():
    (finding,) = findings_about(seen_with(Wastes(tokens=100, padded=40, are_sorted=True)))
    assert "smaller batch_size" in finding.text and "sort" not in finding.text


@pytest.mark.quick
def test_the_kind_of_cpu_that_would_help_follows_from_the_limit_that_is_near():
    seen = seen_with(Wastes())

    def advice(operations, weight_bytes, **changes):
        limit = Limit("fp32", operations, 100, weight_bytes, 100)
        return " ".join(each.text for each in findings_about(replace(seen, limit=limit, **changes)))

    assert "Zen 4" in advice(80, 5) and "Zen 4" not in advice(80, 5, hardware=machine([[2]], flags=AMX))
    assert "faster memory" in advice(5, 80) and not advice(20, 20)
