"""One of TRL's trainers, on texts of many lengths."""

import contextlib
import os
import sys

import peft
import trl
from common import (
    draw_text,
    list_arguments,
    make_llama,
    make_tokenizer,
    parse_for_trainer,
    train,
)
from datasets import Dataset

flags = parse_for_trainer(
    "packing", "padding_free", "lora", "triton", "mixture", kind="sft"
)
arguments = list_arguments(flags)
seeds = range(8 * flags.steps * flags.accumulation)
shared = {"processing_class": make_tokenizer()}
if flags.lora:
    shared["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM")
start = str(flags.folder / "start")
experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
policy = (
    make_llama(0, "MixtralForCausalLM", **experts) if flags.mixture else make_llama()
)
policy.save_pretrained(own := f"{start}{os.getpid()}")
# That of the rank which comes first serves all.
with contextlib.suppress(OSError):
    os.rename(own, start)

if flags.kind == "sft":
    config = trl.SFTConfig(
        **arguments,
        packing=flags.packing,
        padding_free=flags.padding_free,
        max_length=32 if flags.packing else None,
        pad_to_multiple_of=None,
    )
    data = Dataset.from_list([{"text": draw_text(seed)} for seed in seeds])
    trainer = trl.SFTTrainer(start, config, train_dataset=data, **shared)
    keys = "entropy", "mean_token_accuracy", "num_tokens"
elif flags.kind == "dpo":
    parts = "prompt", "chosen", "rejected"
    rows = [{part: " " + draw_text(f"{part}{n}") for part in parts} for n in seeds]
    config, data = trl.DPOConfig(**arguments), Dataset.from_list(rows)
    trainer = trl.DPOTrainer(start, args=config, train_dataset=data, **shared)
    keys = "entropy", "logits/chosen", "logps/rejected", "rewards/margins"
elif flags.kind == "kto":
    parts = "prompt", "completion"
    rows = [{part: " " + draw_text(f"{part}{n}") for part in parts} for n in seeds]
    data = Dataset.from_list([r | {"label": n % 2 == 0} for n, r in enumerate(rows)])
    config = trl.KTOConfig(**arguments)
    trainer = trl.KTOTrainer(start, args=config, train_dataset=data, **shared)
    keys = "entropy", "kl"
else:
    config = trl.GRPOConfig(
        **arguments,
        num_generations=2,
        max_completion_length=6,
        beta=0.1,
        temperature=0.7,
    )
    judge = make_llama(1, "LlamaForSequenceClassification", num_labels=1)
    trainer = trl.GRPOTrainer(
        start,
        judge,
        config,
        Dataset.from_list([{"prompt": draw_text(seed)} for seed in seeds]),
        reward_processing_classes=make_tokenizer(),
        **shared,
    )
    keys = "entropy", "reward", "kl"

if flags.triton:
    # The branch that a GPU takes around the kernel, which itself stays the CPU's.
    sys.modules["trl.trainer.utils"]._use_triton = lambda device: True
train(trainer, flags, *keys)
