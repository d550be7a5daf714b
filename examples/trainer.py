"""Trains a small language model with Hugging Face's Trainer, under ZeRO-3.

torchrun --standalone --nproc-per-node 2 trainer.py [--lora] [--resume]
"""

import argparse
from typing import Any

import torch
import transformers

import dsx.hf
from corpus import read_text

parser = argparse.ArgumentParser(description="Train with dsx.hf.Trainer.")
parser.add_argument("--output", default="trained", help="a folder")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--rows", type=int, default=4, help="in a rank's micro-batch")
parser.add_argument("--lora", action="store_true", help="train adapters, with peft")
parser.add_argument("--resume", action="store_true", help="from the last checkpoint")
args = parser.parse_args()

windows = torch.tensor(list(read_text(None).encode())).unfold(0, 64, 64)
samples = [{"input_ids": window, "labels": window} for window in windows]
hf: Any = transformers
config = hf.LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
torch.manual_seed(0)
model = hf.LlamaForCausalLM(config)
if args.lora:
    import peft

    adapters = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    model = peft.get_peft_model(model, adapters)

trainer = dsx.hf.Trainer(
    model=model,
    args=dsx.hf.TrainingArguments(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.rows,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=10,
        save_steps=20,
        save_total_limit=2,
    ),
    train_dataset=samples[32:],
    eval_dataset=samples[:32],
    dsx={"zero": 3},
)
trainer.train(resume_from_checkpoint=args.resume)
trainer.evaluate()
trainer.save_model()
