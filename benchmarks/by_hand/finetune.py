"""Fine-tunes DistilBERT with LoRA as an expert would: no fixed length, and batches of texts of like length.

finetune.py TEXTS OUT
"""

import json
import sys
from pathlib import Path

import peft
import transformers

NAME = "distilbert/distilbert-base-uncased"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
texts = [json.loads(line)["text"] for line in Path(sys.argv[1]).read_text().splitlines()]
rows = [{**tokenizer(text, truncation=True, max_length=128), "label": int("the" in text.split())} for text in texts]
held_out = len(rows) // 5
adapter = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, lora_dropout=0.05, target_modules=["q_lin", "v_lin"])
arguments = transformers.TrainingArguments(
    sys.argv[2],
    train_sampling_strategy="group_by_length",
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    num_train_epochs=1,
    eval_strategy="epoch",
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
trainer = transformers.Trainer(
    peft.get_peft_model(transformers.AutoModelForSequenceClassification.from_pretrained(NAME), adapter),
    arguments,
    train_dataset=rows[held_out:],
    eval_dataset=rows[:held_out],
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()
