"""One way to classify or to embed a file of texts, for `benchmarks.texts`."""

import json
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.turns import take_turns

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32
IN_FP32 = {"INFERENCE_PRECISION_HINT": "f32"}


def classifying(way):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
    if way == "openvino":
        from optimum.intel import OVModelForSequenceClassification

        model = OVModelForSequenceClassification.from_pretrained(CLASSIFIER, export=True, ov_config=IN_FP32)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)

    def classify(texts):
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        inputs = (tokenizer(batch, padding=True, truncation=True, return_tensors="pt") for batch in batches)
        return torch.cat([model(**each).logits for each in inputs])

    return model, classify


def embedding(way):
    from sentence_transformers import SentenceTransformer

    own = {"backend": "openvino", "model_kwargs": {"export": True, "ov_config": IN_FP32}} if way == "openvino" else {}
    model = SentenceTransformer(EMBEDDER, **own)
    return model, lambda texts: model.encode(texts, convert_to_tensor=True)


def judge_int8(model, run, texts):
    """Makes the int8 model as screening does, from the calls that these texts give."""
    from tuner._runtime.backends.support.calls import Call
    from tuner._runtime.base.tolerance import Tolerance
    from tuner._runtime.fast_path.context import Context
    from tuner._runtime.fast_path.model_guard import guard_model
    from tuner._runtime.options import ModelOptions

    calls = []

    def record(_, args, kwargs):
        """The answers are not needed yet, so the model is given only two tokens of each text."""
        calls.append(Call(args, kwargs).copied())
        return tuple(calls[-1].copied(lambda tensor: tensor[:, :2]))

    with model.register_forward_pre_hook(record, with_kwargs=True):
        run(texts)
    context = Context(ModelOptions("int8", "openvino", skip_padding=True), Tolerance(None, True), trains=False)
    context.judges = True
    guard_model(model, context, calibration=calls)
    run(texts[:BATCH])
    print(context.agreement.describe(), file=sys.stderr)


if __name__ == "__main__":
    way, job, file, first, last = sys.argv[1:]
    torch.set_grad_enabled(False)
    texts = [json.loads(line)["text"] for line in Path(file).read_text().splitlines()][int(first) : int(last)]
    model, run = {"classify": classifying, "embed": embedding}[job](way)
    if way == "judge":
        judge_int8(model, run, texts)
    else:
        take_turns(lambda: run(texts).tolist())
