"""transformers' Trainer.  Usage: [torchrun ...] trainer.py MODEL SCRATCH_DIR OUT_DIR"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, TrainingArguments

import overspill
from overspill.transformers import Trainer

name, scratch, out = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer(topics["specialnames"]).input_ids
rows = [
    {"input_ids": ids[i : i + 64], "labels": ids[i : i + 64]} for i in range(0, len(ids) - 64, 64)
]

trainer = Trainer(
    model=overspill.from_pretrained(name, dtype=torch.float32),
    args=TrainingArguments(
        out,
        max_steps=8,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=rows,
    processing_class=tokenizer,
    offload={"optimizer": "nvme", "nvme_dirs": [scratch]},
)
trainer.train()
trainer.save_model()
