"""Trains GPT-2 with dropout, and prints a checksum that no layout changes.

python same_bits.py
torchrun --standalone --nproc-per-node 3 same_bits.py --zero 3
torchrun --standalone --nproc-per-node 4 same_bits.py --zero 1 --pp 2
"""

import argparse
import hashlib
import os
from typing import Any

import torch
import transformers

import dsx
from corpus import read_text

parser = argparse.ArgumentParser(description="Train to the same bits in any layout.")
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

windows = torch.tensor(list(read_text(None).encode())).unfold(0, 64, 64)
hf: Any = transformers
config = hf.GPT2Config(
    vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
)
torch.manual_seed(0)
model = hf.GPT2LMHeadModel(config)
model = dsx.compile(model, reproducible=True, zero=args.zero, pp=args.pp)
optimizer = dsx.optim.AdamW(model.parameters(), lr=2e-3, max_grad_norm=1.0)

# A step is 8 micro-batches of 2 rows, however many ranks share them out.
sampler = dsx.data.Sampler(windows, model, batch_size=2, micro_batches=8)
loader = dsx.data.Loader(windows, sampler)
for _, rows in zip(range(args.steps), loader, strict=False):
    dsx.forward_backward(model, [{"input_ids": x, "labels": x} for x in rows])
    optimizer.step()
    optimizer.zero_grad()

checksum = hashlib.sha256()
weights = dict(dsx.iter_weights(model))
for name in sorted(weights):
    checksum.update(weights[name].numpy().tobytes())
if os.environ.get("RANK", "0") == "0":
    print(f"Checksum of the weights: {checksum.hexdigest()[:16]}")
