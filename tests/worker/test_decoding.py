"""transformers' `generate` with OpenVINO behind it, held against the same model without."""

import copy
import gc
import inspect
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.worker.support import fast, observed
from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.base.agreement import REQUIRED, WORDS
from tuner._runtime.fast_path.decoding import engine, models, runtime, stock
from tuner._runtime.options import INT8_MODELS

transformers = pytest.importorskip("transformers")
TOKENS = torch.tensor([[5, 17, 33, 9, 41, 8], [0, 0, 0, 12, 7, 60]])
PADDED = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
ONE = {"input_ids": TOKENS[:1], "attention_mask": torch.ones(1, 6, dtype=torch.long)}
WHISPER = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
LENGTH = {"max_new_tokens": 8, "min_new_tokens": 8}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=97, num_hidden_layers=2, initializer_range=0.2, pad_token_id=0, max_position_embeddings=64, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2}
    config = transformers.T5Config(vocab_size=97, decoder_start_token_id=0, initializer_factor=2.0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def both(model, **options):
    plain = copy.deepcopy(model)
    return plain, fast(model, backend="openvino", **options)


def written(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, **LENGTH | options)


def test_every_way_of_choosing_tokens_gives_what_it_gives_without():
    class Streamer(list):
        put, end = list.append, list.reverse

    plain, context = both(model := llama())
    ways = [
        {},
        {"do_sample": True, "top_k": 20},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "logits_processor": [lambda tokens, scores: scores.flip(-1)]},
        {"stopping_criteria": [lambda tokens, scores: torch.full((len(tokens),), tokens.shape[1] > 9)]},
    ]
    for inputs in (ONE, PADDED):
        for way in ways:
            uses = context.uses
            assert written(model, inputs, **way).equal(written(plain, inputs, **way))
            assert context.uses >= uses + 4
    ours, theirs = Streamer(), Streamer()
    written(model, ONE, streamer=ours), written(plain, ONE, streamer=theirs)
    assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]
    assert not context.refusals and len(context.prepared) == 1
    assert observed(context, lambda: written(model, ONE)).backend == "openvino"


def test_the_cache_is_an_ordinary_one_that_the_program_may_keep_cut_and_write_to():
    plain, context = both(model := llama())
    texts = []
    for each in (model, plain):
        first = written(each, PADDED, return_dict_in_generate=True)
        name, cache = next((name, value) for name, value in first.items() if hasattr(value, "layers"))
        kept = [layer.keys.clone() for layer in cache.layers]
        cache.layers[0].values.mul_(-3)
        mask = torch.nn.functional.pad(PADDED["attention_mask"], (0, 8), value=1)
        second = written(each, {"input_ids": first.sequences, "attention_mask": mask}, **{name: cache})
        texts.append((kept, second))
    torch.testing.assert_close(texts[0], texts[1], rtol=1e-3, atol=1e-4)
    assert context.uses == 16 and not context.refusals


def test_an_encoder_decoder_with_padding_and_beams():
    plain, context = both(model := t5())
    right = {"input_ids": TOKENS.flip(1), "attention_mask": (TOKENS.flip(1) > 0).long()}
    for inputs, way in ((ONE, {}), (right, {}), (right, {"num_beams": 2})):
        uses = context.uses
        got, want = (
            written(each, inputs, output_logits=True, return_dict_in_generate=True, **way) for each in (model, plain)
        )
        torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)
        assert got.sequences.equal(want.sequences) and context.uses == uses + 9
    assert not context.refusals


def test_whisper_with_the_mask_that_a_pipeline_gives_it():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=97, d_model=32, num_mel_bins=8, max_source_positions=15, init_std=0.3, **sizes, **tokens
    )
    config.begin_suppress_tokens = None
    plain, context = both(model := transformers.WhisperForConditionalGeneration(config).eval())
    for rows in (1, 2):
        inputs = {"input_features": torch.randn(rows, 8, 30), "attention_mask": torch.ones(rows, 30, dtype=torch.int32)}
        assert written(model, inputs).equal(written(plain, inputs))
    assert context.uses >= 18 and not context.refusals


def test_weights_of_16_bits_stay_so_and_write_the_text_of_fp32():
    model = llama().bfloat16()
    wide = copy.deepcopy(model).float()
    context = fast(model, backend="openvino", widens=True)
    got, want = (written(each, ONE, output_logits=True, return_dict_in_generate=True) for each in (model, wide))
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)
    assert context.uses == 8 and not context.refusals and model.dtype is torch.bfloat16
    assert observed(context, lambda: written(model, ONE)).dtype == "fp32"
    assert context.tolerance_in_effect.limit > context.tolerance.limit


@pytest.mark.parametrize("change", ["weight", "attribute", "hook", "method", "class"])
def test_a_change_between_two_tokens_takes_effect_at_once_and_once_a_call(change, monkeypatch):
    calls = []

    def noted(module, outputs):
        calls.append(module)
        return -outputs

    def changing(model):
        layer, forward = model.model.layers[0], type(model.model.norm).forward
        changes = {
            "weight": lambda: layer.mlp.down_proj.weight.data.numpy().__imul__(-1),
            "attribute": lambda: setattr(layer.self_attn, "scaling", 3.0),
            "hook": lambda: layer.mlp.register_forward_hook(lambda module, _, outputs: noted(module, outputs)),
            "method": lambda: setattr(layer.mlp, "forward", lambda states: noted(layer.mlp, states)),
            "class": lambda: monkeypatch.setattr(
                type(model.model.norm), "forward", lambda module, states: noted(module, forward(module, states))
            ),
        }

        def process(tokens, scores):
            if tokens.shape[1] == 9:
                changes[change]()
            return scores

        outputs = written(model, ONE, logits_processor=[process], output_logits=True, return_dict_in_generate=True)
        monkeypatch.undo()
        count = len(calls)
        calls.clear()
        return outputs.logits, count

    plain, context = both(model := llama())
    torch.testing.assert_close(changing(model), changing(plain), rtol=1e-3, atol=1e-3)
    assert context.uses == (8 if change in ("weight", "attribute") else 4) and not context.wrong_answer


def test_what_torch_refuses_is_refused_and_other_requests_run_the_original():
    plain, context = both(model := llama())
    written(model, ONE)
    with pytest.raises(IndexError):
        written(model, {**ONE, "input_ids": TOKENS[:1] + 80})
    options = {"output_hidden_states": True, "return_dict_in_generate": True}
    got, want = (written(each, ONE, **options).hidden_states for each in (model, plain))
    torch.testing.assert_close(got, want)
    assert context.uses == 8 and not context.wrong_answer
    assert written(model, ONE).equal(written(plain, ONE)) and context.uses == 16 and len(context.prepared) == 1


def test_the_model_is_checked_once_a_text_unless_the_programs_code_runs_between_its_tokens(monkeypatch):
    checks, changed = [], stock.Stock.changed
    monkeypatch.setattr(stock.Stock, "changed", lambda *given: checks.append(1) or changed(*given))
    plain, _ = both(model := llama())

    def checks_in(**way):
        written(model, ONE, **way), checks.clear(), written(model, ONE, **way)
        return len(checks)

    assert checks_in() <= 2 and checks_in(num_beams=2, repetition_penalty=1.2) <= 2
    assert checks_in(prefix_allowed_tokens_fn=lambda *_: list(range(97))) == 8
    own = model._update_model_kwargs_for_generation
    monkeypatch.setattr(type(model), own.__name__, lambda _, *args, **more: own(*args, **more))
    assert checks_in() == 8
    monkeypatch.undo()
    for each in (model, plain):
        each.model.layers[0].mlp.down_proj.weight.data.neg_()
    assert written(model, ONE).equal(written(plain, ONE))


def test_beams_are_reordered_within_openvino_and_the_cache_comes_back_as_it_would(monkeypatch):
    plain, context = both(model := t5())
    written(model, PADDED, num_beams=3)
    loads, require = [], runtime.Text._require_shapes
    monkeypatch.setattr(runtime.Text, "_require_shapes", staticmethod(lambda *a: (loads.append(a[0]), require(*a))))
    got, want = (written(each, PADDED, num_beams=3, return_dict_in_generate=True) for each in (model, plain))
    ours, theirs = (next(x for x in each.values() if hasattr(x, "is_updated")) for each in (got, want))
    torch.testing.assert_close(tensors_in(ours), tensors_in(theirs), rtol=1e-3, atol=1e-3)
    assert got.sequences.equal(want.sequences) and not any(loads) and not context.refusals
    assert vars(ours).keys() == vars(theirs).keys()


def test_an_adapter_is_served_and_so_is_a_change_of_its_scale():
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    plain = copy.deepcopy(model := peft.get_peft_model(llama(), adapter).eval())
    context, texts = fast(model.get_base_model(), backend="openvino"), []
    for scale in (2.0, -9.0):
        for layer in (layer for each in (model, plain) for layer in each.modules() if hasattr(layer, "lora_A")):
            layer.scaling["default"] = scale
        texts.append(written(plain, PADDED))
        assert written(model, PADDED).equal(texts[-1])
    assert context.uses == 16 and not context.refusals and not texts[0].equal(texts[1])


def test_a_sliding_window_is_served_until_the_text_fills_it():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=97, num_hidden_layers=2, initializer_range=0.2, sliding_window=16, pad_token_id=0, **sizes
    )
    plain, context = both(model := transformers.MistralForCausalLM(config).eval())
    assert written(model, PADDED).equal(written(plain, PADDED)) and context.uses == 8 and not context.refusals
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "output_logits": True, "return_dict_in_generate": True}
    got, want = (written(each, PADDED, **options).logits for each in (model, plain))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    assert context.uses == 8 + 10 and context.refusals == ["its text has filled the sliding window"]


def test_a_wrong_runtime_is_caught_before_its_answer_is_used(monkeypatch):
    infer = runtime._infer
    monkeypatch.setattr(runtime, "_infer", lambda *given: [each.roll(1, -1) for each in infer(*given)])
    plain, context = both(model := llama())
    assert written(model, ONE).equal(written(plain, ONE))
    assert "moved" in context.wrong_answer and not context.uses


@pytest.mark.parametrize(("error", "is_wrong"), [(1e-4, False), (1e-2, True)])
def test_a_logit_near_zero_is_held_to_the_size_of_the_others(error, is_wrong, monkeypatch):
    def with_an_error(*given):
        logits, added = infer(*given)
        logits[..., 5] += error
        return logits, added

    infer, model = runtime._infer, llama()
    monkeypatch.setattr(runtime, "_infer", with_an_error)
    model.lm_head.weight.data[5] = 0
    _, context = both(model)
    written(model, ONE)
    assert bool(context.wrong_answer) == is_wrong


def test_threads_write_their_own_texts_and_a_dropped_model_is_freed():
    plain, context = both(model := llama())
    prompts = [{"input_ids": TOKENS[:1, :length]} for length in (3, 4, 5, 6)]
    written(model, prompts[0])
    texts = {}

    def write(model, index):
        texts[index] = written(model, prompts[index], max_new_tokens=30)

    threads = [threading.Thread(target=write, args=(model, index)) for index in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert all(texts[index].equal(written(plain, prompts[index], max_new_tokens=30)) for index in range(4))
    assert context.uses > 32 and not context.refusals
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


CACHE_CHANGES = {
    "data": lambda cache: cache.layers[0].values.data.mul_(-3),
    "new data": lambda cache: setattr(cache.layers[0].values, "data", cache.layers[0].values * -3),
    "numpy": lambda cache: cache.layers[0].values.numpy().fill(1),
    "a flat view": lambda cache: cache.layers[0].values.view(-1).zero_(),
    "its own update": lambda cache: setattr(
        cache, "update", lambda k, *a, **kw: type(cache).update(cache, -k, *a, **kw)
    ),
}


@torch.no_grad()
def test_a_loop_of_the_programs_own_may_do_anything_to_its_cache_or_to_attention(monkeypatch):
    name = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"

    def step(model, cache, length=1):
        return model(input_ids=TOKENS[:1, :length], **{name: cache}).logits

    def after(change, model):
        cache = transformers.DynamicCache()
        step(model, cache, 6)
        snapshot = copy.copy(cache)
        snapshot.layers = list(map(copy.copy, cache.layers))
        step(model, cache)
        change(cache)
        logits = step(model, cache), step(model, snapshot)
        monkeypatch.undo()
        return logits

    def patched(owner, attribute):
        own = getattr(owner, attribute)
        return lambda _: monkeypatch.setattr(owner, attribute, lambda *a, **kw: -own(*a, **kw))

    plain, context = both(model := llama())
    for change in (*CACHE_CHANGES.values(), patched(torch.nn.functional, "scaled_dot_product_attention")):
        torch.testing.assert_close(after(change, model), after(change, plain), rtol=1e-3, atol=1e-3)
    assert context.uses >= 20 and not context.wrong_answer


def test_a_long_text_grows_its_cache_in_place(monkeypatch):
    monkeypatch.setattr(engine, "_LONG_TEXT", 8)
    plain, context = both(model := llama())
    got, want = (written(each, PADDED, max_new_tokens=30, return_dict_in_generate=True) for each in (model, plain))
    assert got.sequences.equal(want.sequences)
    assert context.uses > 8 and not context.refusals


def steps_of(model, prompts):
    """The calls with which the model writes its first two tokens after each prompt."""
    calls = []
    with model.register_forward_pre_hook(lambda _, *call: calls.append(Call(*call).copied().kwargs), with_kwargs=True):
        for prompt in prompts:
            model.generate(**ONE | {"input_ids": prompt}, max_new_tokens=2, min_new_tokens=2)
    return calls


def judged_by_words(model, plain):
    prompts = torch.randint(3, 97, (8, 1, 6), generator=torch.Generator().manual_seed(0))
    context = fast(model, calibration=steps_of(plain, prompts), tolerance=None, backend="openvino", dtype="int8")
    context.judges = True
    written(model, ONE)
    return context


@pytest.mark.parametrize("make", [llama, t5])
def test_int8_is_judged_by_its_words_and_only_that_model_is_deployed(make, tmp_path, monkeypatch):
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "study/int8"))
    # Random weights give many near ties.
    monkeypatch.setitem(REQUIRED, WORDS, 0.8)
    plain = make()
    context = judged_by_words(model := copy.deepcopy(plain), plain)
    agreement = context.agreement
    assert not context.refusals and agreement.task == WORDS and agreement.inputs >= 64
    assert "tokens of fp32's text" in agreement.describe() and agreement.bound < agreement.value
    assert observed(context, lambda: written(model, ONE)).int8_share > 0.2

    shutil.move(tmp_path / "study", tmp_path / "production")
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "production/int8"))
    deployed = fast(same := copy.deepcopy(plain), tolerance=None, backend="openvino", dtype="int8")
    assert written(same, ONE).equal(written(model, ONE)) and deployed.agreement == agreement

    retrained = copy.deepcopy(plain)
    retrained.lm_head.weight.data[3] += 0.01
    want, refused = written(retrained, ONE), fast(retrained, tolerance=None, backend="openvino", dtype="int8")
    assert written(retrained, ONE).equal(want) and "no int8 model that was judged" in refused.refusals[0]


def with_an_outlier(layer):
    """One input of the layer is always zero, and its weights are so large that int8 leaves nothing of the others."""
    model = llama()
    with torch.no_grad():
        model.model.norm.weight[0] = 0
        model.lm_head.weight[:, 0] = 300 * (layer == "last")
        for each in model.model.layers if layer == "all" else ():
            each.input_layernorm.weight[0] = each.post_attention_layernorm.weight[0] = 0
            for linear in (each.self_attn.v_proj, each.mlp.up_proj, each.mlp.gate_proj):
                linear.weight[:, 0] = 300
    return model


def test_a_layer_that_changes_the_words_stays_in_floating_point(tmp_path, monkeypatch):
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "a/int8"))
    monkeypatch.setitem(REQUIRED, WORDS, 0.8)
    plain = with_an_outlier("last")
    context = judged_by_words(model := copy.deepcopy(plain), plain)
    assert not context.refusals and 0 < observed(context, lambda: written(model, ONE)).int8_share < 1


def test_int8_that_writes_other_words_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "a/int8"))
    monkeypatch.setattr(models, "LEFT", (0,))
    plain = with_an_outlier("all")
    context = judged_by_words(model := copy.deepcopy(plain), plain)
    assert "int8 gave the same next token for" in context.wrong_answer and not list(tmp_path.glob("a/**/*.xml"))
    assert written(model, ONE).equal(written(plain, ONE))


def test_the_programs_garbage_is_not_taken_for_the_models_code():
    class Garbage:
        def __init__(self):
            self.itself = self

        def __del__(self):
            if len(left) < 100_000 and not context.uses:
                left.append(Garbage() and None)

    plain, context = both(model := llama())
    left, thresholds = [], gc.get_threshold()
    Garbage()
    gc.set_threshold(50, 10**6, 10**6)
    try:
        assert written(model, ONE).equal(written(plain, ONE))
    finally:
        gc.set_threshold(*thresholds)
    assert left and context.uses == 8 and not context.refusals


def test_steps_of_one_text_are_too_few_to_judge_by_however_many_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv(INT8_MODELS, str(tmp_path / "a/int8"))
    plain = llama()
    steps = steps_of(plain, [ONE["input_ids"]] * 8)
    context = fast(model := copy.deepcopy(plain), calibration=steps, tolerance=None, backend="openvino", dtype="int8")
    context.judges = True
    written(model, ONE)
    assert context.agreement is None and context.tolerance_in_effect == context.tolerance


def test_threads_that_take_turns_share_one_text(monkeypatch):
    made, make = [], runtime.Text.__init__
    monkeypatch.setattr(runtime.Text, "__init__", lambda *given: made.append(make(*given)))
    _, context = both(model := llama())
    for _ in range(6):
        with ThreadPoolExecutor(1) as own:
            own.submit(written, model, ONE).result()
    assert context.uses and len(made) == 1


def test_it_needs_nothing_that_python_3_9_lacks(monkeypatch):
    monkeypatch.delattr("sys.stdlib_module_names", raising=False)
    plain, context = both(model := llama())
    assert written(model, ONE).equal(written(plain, ONE)) and context.uses and not context.refusals
