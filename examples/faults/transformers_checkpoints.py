"""io-bound or cpu-bound: a Trainer callback saves the whole model every five steps."""

import os
import sys
import tempfile
import time
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

FIXED = "--fixed" in sys.argv
BATCH, LENGTH, VOCABULARY, WIDTH = 32, 512, 4096, 2048
SAVE_EVERY = 1000 if FIXED else 5
WARM_UP = 2


class SaveLatest(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step % SAVE_EVERY == 0:
            torch.save(kwargs["model"].state_dict(), os.path.join(args.output_dir, "latest.pt"))  # guilty


class TimeLimit(TrainerCallback):
    start = 0.0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step == WARM_UP:
            torch.cuda.synchronize()
            self.start = time.perf_counter()
        elif state.global_step > WARM_UP and time.perf_counter() - self.start > 5:
            torch.cuda.synchronize()
            samples = (state.global_step - WARM_UP) * BATCH
            print(f"{samples / (time.perf_counter() - self.start):.1f} samples/s")
            control.should_training_stop = True


config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    intermediate_size=3 * WIDTH,
    num_hidden_layers=3,
    num_attention_heads=16,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(VOCABULARY, (256, LENGTH))] * 100

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=BATCH,
        max_steps=100_000,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=texts, callbacks=[SaveLatest(), TimeLimit()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
