"""An ordinary Trainer script. It trains into the folder given, and resumes if it can."""

import gc
import os
import sys

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

start, folder, steps = sys.argv[1:]
os.makedirs(folder, exist_ok=True)  # Trainer makes it on rank 0, which rank 1 may outrun.
arguments = transformers.TrainingArguments(
    folder,
    max_steps=int(steps),
    save_steps=2,
    per_device_train_batch_size=2,
    lr_scheduler_type="constant",
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
)
model = transformers.AutoModelForCausalLM.from_pretrained(start)
examples = [{"input_ids": row, "labels": row} for row in torch.arange(128).reshape(16, 8)]
trainer = transformers.Trainer(model, arguments, train_dataset=examples)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
# The trainer would keep gloo's threads alive, and they can abort a Python that is shutting down.
del trainer, model
gc.collect()
torch.distributed.destroy_process_group()
