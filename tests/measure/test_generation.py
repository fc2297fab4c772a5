"""Text generation, and factories with a call of their own, on tiny models of transformers' real classes."""

import os
import sys

import pytest

from tests.browser import check_report
from tests.helpers import tune, tune_json, write
from tests.measuring import applied, measure
from tuner._core.failures import Cause
from tuner._measure.job import Job
from tuner._measure.scenarios.model import with_workload
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance

pytestmark = pytest.mark.thorough

DECODER = "transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2))"
ENCODER_DECODER = (
    "transformers.T5ForConditionalGeneration(transformers.T5Config("
    "vocab_size=99, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0))"
)
OWN_LOOP = """
class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 16), nn.Linear(16, 9)
    def forward(self, tokens):
        return self.head(self.embed(tokens).cumsum(1)) - 100

def write(model, tokens):
    for _ in range(4):
        tokens = torch.cat([tokens, model(tokens)[:, -1].argmax(-1, keepdim=True)], 1)
    return tokens
"""


def factory(workload, code="", mode="generate", target="generate"):
    imports = "import os, torch, transformers" if "transformers" in workload else "import os, torch"
    write(
        "f.py",
        f"{imports}\nfrom torch import nn\nfrom tuner import Workload\n{code}\ndef build():\n    return {workload}",
    )
    return with_workload(Job(mode, sys.executable, os.getcwd(), target, new_tokens=4), "f.py:build")


@pytest.mark.parametrize("model", [DECODER, ENCODER_DECODER], ids=["decoder", "encoder-decoder"])
def test_tokens_are_counted_and_packed_fp32_gives_the_same_text(model):
    measured = measure(
        factory(f"Workload({model}, {{'input_ids': torch.tensor([[5, 6, 7], [8, 9, 3]])}})"), "backend=packed"
    )
    sample = measured.sample
    assert applied(measured)["backend"] == "packed" and sample.same_text and sample.error < 1e-3
    assert sample.unit == "token" and sample.first_token > 0
    assert sample.throughput * sample.p50 == pytest.approx(2 * 4, rel=0.5)


@pytest.mark.parametrize(("shift", "same_text"), [(0.001, True), (0.004, False), (3.0, None)])
def test_the_gate_follows_the_references_tokens(shift, same_text):
    """The two best tokens nearly tie at the third step, so a small error changes the text but stays small."""
    import torch

    from tuner._runtime.backends.support.calls import Call
    from tuner._worker.gate.generation import GenerationGate, LogitsTap

    class Counting(torch.nn.Module):
        shift = 0.0

        def forward(self, tokens):
            logits = torch.tensor([[1.0, 0.998 + self.shift if tokens.shape[1] == 3 else 0.0, -5.0]]) - 100
            return logits.roll(int(tokens.sum()), 1)

    def generate(tokens):
        for _ in range(5):
            tokens = torch.cat([tokens, model(tokens).argmax(-1, keepdim=True)], 1)
        return tokens

    model = Counting()
    gate = GenerationGate(LogitsTap(model), generate, [Call.of(torch.zeros(1, 1, dtype=torch.long))])
    model.shift = shift
    if same_text is None:
        with pytest.raises(WrongAnswer, match=r"logits.* moved"):
            gate.judge(lambda: Tolerance(None, is_lossy=True))
    else:
        error, is_same = gate.judge(lambda: Tolerance(None, is_lossy=True))
        assert 0 < error < 0.001 and is_same == same_text


def test_a_study_gives_tokens_a_second_and_holds_the_first_token_to_its_limit():
    factory("Workload(Tiny(), torch.tensor([[1, 2]]), call=write)", OWN_LOOP)
    result = tune_json("--target", "generate", "--workload", "f.py:build", "--trials", 1, "--max-first-token", "1us")
    check_report()
    assert result["throughput"]["unit"] == "tokens/s" and result["latency"]["baseline"]["first_token"] > 1e-6
    assert "a first token after" in str(result["warnings"])


def test_a_factory_names_its_own_call_and_unit():
    workload = "Workload(Tiny(), torch.tensor([[1, 2]]), call=write, unit='page', count=lambda inputs, outputs: 1000)"
    measured = measure(factory(workload, OWN_LOOP, "workload", "infer"), "backend=packed")
    assert applied(measured)["backend"] == "packed" and measured.sample.unit == "page"
    assert measured.sample.throughput * measured.sample.p50 == pytest.approx(1000, rel=0.5)


def test_a_call_that_never_calls_the_model_is_refused():
    job = factory("Workload(Tiny(), torch.tensor([[1]]), call=lambda model, x: x)", OWN_LOOP)
    assert measure(job).failure.cause is Cause.INPUT


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "generate"], "needs --workload hf:NAME"),
        (["--target", "infer", "--new-tokens", 8], "needs --target generate"),
        (["--target", "generate", "--workload", "hf:a/b", "--prompts", "none.txt"], "none.txt: cannot be read"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    assert message in tune(*arguments, code=2).stderr


def test_openvino_is_seen_to_write_the_same_text():
    measured = measure(factory(f"Workload({DECODER}, {{'input_ids': torch.tensor([[5, 6, 7]])}})"), "backend=openvino")
    assert applied(measured)["backend"] == "openvino" and measured.sample.same_text
