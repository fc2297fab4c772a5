"""One way to generate with one model, for `benchmarks.generation`. The peers are driven as their makers advise."""

import subprocess
import sys
import tempfile

import torch
import transformers

from benchmarks.turns import take_turns

TOKENS = 32
PROMPTS = (
    "The night train to the coast was late again, so the two sisters waited in the station cafe and argued about maps.",
    "Explain to a new colleague why bread needs time to rise, and what happens when the kitchen is too cold for it.",
    "Translate to German: The museum is closed on Mondays, but the garden behind it stays open until the sun sets.",
)
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def spoken(name, text):
    from scipy.signal import resample_poly

    wave = subprocess.check_output(["espeak-ng", "--stdout", "-s", "140", text])
    samples = resample_poly(torch.frombuffer(bytearray(wave[44:]), dtype=torch.int16) / 32768, 320, 441)
    return transformers.AutoFeatureExtractor.from_pretrained(name)(samples, sampling_rate=16000, return_tensors="pt")


def by_generate(way, name, kind):
    if way == "openvino":
        import optimum.intel

        cls = getattr(optimum.intel, f"OVModelFor{kind}")
        model = cls.from_pretrained(name, export=True, load_in_8bit=False, ov_config=EXACT)
    else:
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
        model = model.float() if way == "stock" else model
    if kind == "SpeechSeq2Seq":
        options = {"language": "en", "task": "transcribe", "max_new_tokens": 2 * TOKENS}
    else:
        options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}

    def generate(inputs):
        tokens = model.generate(**inputs, **options, do_sample=False, num_beams=1)[0]
        return (tokens[-TOKENS:] if kind == "CausalLM" else tokens).tolist()

    return generate


def by_ctranslate2(name, kind, tokenizer):
    import ctranslate2

    cls = {"CausalLM": ctranslate2.Generator, "Seq2SeqLM": ctranslate2.Translator}.get(kind, ctranslate2.models.Whisper)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        model = cls(folder, compute_type="float32", intra_threads=torch.get_num_threads())

    def generate(inputs):
        if kind == "SpeechSeq2Seq":
            start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
            features = ctranslate2.StorageView.from_array(inputs["input_features"].contiguous().numpy())
            return model.generate(features, [tokenizer.convert_tokens_to_ids(start)], beam_size=1)[0].sequences_ids[0]
        words = [tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])]
        if kind == "CausalLM":
            lengths = {"max_length": TOKENS, "min_length": TOKENS}
            return model.generate_batch(words, include_prompt_in_result=False, **lengths)[0].sequences_ids[0]
        lengths = {"max_decoding_length": TOKENS, "min_decoding_length": TOKENS}
        return tokenizer.convert_tokens_to_ids(model.translate_batch(words, beam_size=1, **lengths)[0].hypotheses[0])

    return generate


if __name__ == "__main__":
    way, name, kind = sys.argv[1:]
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [spoken(name, x) if kind == "SpeechSeq2Seq" else tokenizer(x, return_tensors="pt") for x in PROMPTS]
    generate = by_ctranslate2(name, kind, tokenizer) if way == "ctranslate2" else by_generate(way, name, kind)
    take_turns(lambda: [tokenizer.decode(generate(each), skip_special_tokens=True).strip() for each in prompts])
