"""One contender of `features`: it makes steps of one model whenever it is its turn."""

import random
import sys

import torch

from benchmarks.turns import take_turns

# A turn has this many samples, so that it is long enough to time.
TEXTS_A_TURN, IMAGES_A_TURN = 32, 128
# A model's first audit comes by this call. A study counts it as part of the start.
WARM_STEPS = 8


def training(way, name, rows):
    import transformers

    from benchmarks.corpus import texts

    tokenizer = transformers.AutoTokenizer.from_pretrained(f"intfloat/{name}")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(f"intfloat/{name}").train()
    optimizer, draw = torch.optim.SGD(model.parameters(), 1e-3), random.Random(7)
    if way == "apply":
        import tuner

        tuner.apply(model, optimizer=optimizer)

    def step():
        batch = tokenizer(list(texts(rows, draw)), padding="max_length", truncation=True, max_length=128)
        loss = model(**batch.convert_to_tensors("pt"), labels=torch.arange(rows) % 2).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, TEXTS_A_TURN // rows


def inference(way, name, rows):
    import torchvision

    model, images = torchvision.models.get_model(name).eval(), torch.randn(rows, 3, 224, 224)
    torch.set_grad_enabled(False)
    if way == "apply":
        import tuner

        tuner.apply(model, images)
    elif way == "openvino":
        from tuner._runtime.backends.openvino import load

        converted = load().convert_model(model, example_input=images, input=list(images.shape))
        compiled = load().compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

        def model(batch):
            return compiled(batch.numpy())[0]

    return lambda: float(model(images)[-1].max()), IMAGES_A_TURN // rows


if __name__ == "__main__":
    way, name, rows = sys.argv[1:]
    torch.manual_seed(0)
    step, count = (training if name.startswith("e5") else inference)(way, name, int(rows))
    for _ in range(WARM_STEPS + 1):
        step()
    take_turns(lambda: [step() for _ in range(count)])
