"""Direct preference optimization: a policy learns beside a frozen copy of itself.

torchrun --standalone --nproc-per-node 2 dpo.py [--pp 2]

The preferred answer to a prompt counts on from its last token, and the other is random.
"""

import argparse
import copy
import os
from typing import Any

import torch
import transformers
from torch.nn.functional import logsigmoid

import dsx

parser = argparse.ArgumentParser(description="Train a tiny model by DPO with dsx.")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--pp", type=int, default=1, help="ranks in a pipeline")
args = parser.parse_args()

VOCABULARY, PROMPT, ANSWER, PAIRS, MICRO_BATCHES, BETA = 32, 4, 6, 24, 2, 0.1


def draw_pairs(step: int) -> torch.Tensor:
    """Tokens, by pair and then by preferred or not."""
    sampler = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (PAIRS, 2, PROMPT + ANSWER), generator=sampler)
    tokens[:, 1, :PROMPT] = tokens[:, 0, :PROMPT]
    counted = tokens[:, 0, PROMPT - 1, None] + torch.arange(1, ANSWER + 1)
    tokens[:, 0, PROMPT:] = counted % VOCABULARY
    return tokens


def score(output: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The log-probability of each row's answer."""
    logits = output.logits[:, PROMPT - 1 : -1]
    return logits.log_softmax(-1).gather(-1, tokens[:, PROMPT:, None]).sum((1, 2))


def dpo_loss(output: Any, target: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    tokens, reference_scores = target
    gains = (score(output, tokens) - reference_scores).view(-1, 2)
    return -logsigmoid(BETA * (gains[:, 0] - gains[:, 1])).mean()


hf: Any = transformers
config = hf.LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
)
torch.manual_seed(0)
policy = hf.LlamaForCausalLM(config)
# Copied before the compile, while the weights are whole.
reference = copy.deepcopy(policy).requires_grad_(False).eval()
for model in (policy, reference):
    dsx.compile(model, zero=3, pp=args.pp)
optimizer = dsx.optim.AdamW(policy.parameters(), lr=5e-3, max_grad_norm=1.0)
index, count = dsx.data_shard(policy)

for step in range(1, args.steps + 1):
    micro_batches = []
    for pairs in draw_pairs(step)[index::count].chunk(MICRO_BATCHES):
        tokens = pairs.flatten(0, 1)
        with torch.no_grad():
            reference_scores = score(reference(input_ids=tokens), tokens)
        micro_batches.append(({"input_ids": tokens}, (tokens, reference_scores)))
    loss = dsx.forward_backward(policy, micro_batches, dpo_loss)
    optimizer.step()
    optimizer.zero_grad()
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
