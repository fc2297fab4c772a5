"""Fine-tunes DistilBERT with Hugging Face's Trainer, to tell questions from statements."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

NAME = "distilbert/distilbert-base-uncased"
set_seed(0)
with open("train.txt") as file:
    lines = [line.strip() for line in file if len(line) > 50][:256]
texts = [f"why {line}?" if index % 2 else line for index, line in enumerate(lines)]
encoded = AutoTokenizer.from_pretrained(NAME)(texts, padding="max_length", truncation=True, max_length=48)
rows = [
    {"labels": index % 2, **{name: torch.tensor(values[index]) for name, values in encoded.items()}}
    for index in range(len(texts))
]
model = AutoModelForSequenceClassification.from_pretrained(NAME)
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=16,
    num_train_epochs=1,
    learning_rate=2e-5,
    logging_steps=4,
    save_total_limit=1,
    save_only_model=True,
    report_to=[],
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=rows).train()
