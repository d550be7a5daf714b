"""transformers' Trainer, with a loss of the script's own."""

import torch
from common import (
    draw_text,
    let_accelerate_shard_cpus,
    list_arguments,
    make_llama,
    make_tokenizer,
    parse_for_trainer,
    train,
)
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments


class Smoothing(Trainer):
    def compute_loss(
        self, model, inputs, return_outputs=False, num_items_in_batch=None
    ):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(
            outputs.logits[:, :-1].flatten(0, 1),
            labels[:, 1:].flatten(),
            reduction="sum",
            label_smoothing=0.1,
        )
        loss = loss * self.accelerator.num_processes / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


flags = parse_for_trainer("fsdp", deepspeed="")
let_accelerate_shard_cpus()
tokenizer = make_tokenizer()
sharding = {"fsdp": flags.fsdp or None, "deepspeed": flags.deepspeed or None}
if any(sharding.values()):
    sharding |= {"use_cpu": False, "optim": "adamw_torch", "learning_rate": 0.01}
    sharding["adam_epsilon"] = 1e-4
trainer = Smoothing(
    make_llama(),
    TrainingArguments(**list_arguments(flags) | sharding),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(draw_text(seed)) for seed in range(64)],
)
train(trainer, flags)
