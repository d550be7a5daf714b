"""Group relative policy optimization: the model generates, and learns from rewards.

torchrun --standalone --nproc-per-node 2 grpo.py

An answer is rewarded for ending after as many tokens as its prompt says, so ranks stop
generating at different lengths.
"""

import argparse
from typing import Any

import torch
import transformers

import dsx

parser = argparse.ArgumentParser(description="Train a tiny model by GRPO with dsx.")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()

VOCABULARY, START, END, GROUP, LONGEST = 8, 0, 1, 16, 24
WANTED_LENGTHS = (2, 3, 5, 7)


def roll_out(model: Any, wanted: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A group of answers after their prompt, and which of their tokens count."""
    prompts = torch.tensor([[START, wanted]]).repeat(GROUP, 1)
    tokens = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        max_new_tokens=LONGEST,
    )
    # A finished row is filled up with END.
    return tokens, (tokens[:, 1:-1] == END).cumsum(1) == 0


def policy_loss(output: Any, target: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """With one update for each roll-out, the ratio that GRPO clips is 1."""
    answers, weights = target
    chosen = output.logits[:, 1:-1].log_softmax(-1).gather(-1, answers[..., None])
    return -(chosen[..., 0] * weights).sum(1).mean()


hf: Any = transformers
config = hf.LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    bos_token_id=START,
    eos_token_id=END,
    pad_token_id=END,
)
torch.manual_seed(0)
model = dsx.compile(hf.LlamaForCausalLM(config), zero=3)
optimizer = dsx.optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)
index, count = dsx.data_shard(model)
if count > len(WANTED_LENGTHS):
    parser.error(f"{len(WANTED_LENGTHS)} prompts cannot feed {count} ranks")

for step in range(1, args.steps + 1):
    micro_batches, misses = [], []
    # The weights are whole in here, so no rank waits for another between tokens.
    with dsx.gathered(model):
        for wanted in WANTED_LENGTHS[index::count]:
            # The answers then do not depend on the number of ranks.
            torch.manual_seed(step * VOCABULARY + wanted)
            tokens, counted = roll_out(model.eval(), wanted)
            lengths = counted.sum(1, keepdim=True)
            rewards = -(lengths - wanted).abs().float()
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            target = tokens[:, 2:], counted * advantages / LONGEST
            micro_batches.append(({"input_ids": tokens}, target))
            misses.append(-rewards.mean().item())
    dsx.forward_backward(model.train(), micro_batches, policy_loss)
    optimizer.step()
    optimizer.zero_grad()
    if index == 0:
        miss = sum(misses) / len(misses)
        print(f"step {step}: tokens off the wanted length {miss:.2f}", flush=True)
