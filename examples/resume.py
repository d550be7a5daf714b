"""Trains a small language model, and carries on from its checkpoint if there is one.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 resume.py

Kill a rank, or stop the job and start it with another number of ranks. The losses
are those of an unbroken run.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import dsx
from corpus import read_text

parser = argparse.ArgumentParser(description="Train with dsx, and survive restarts.")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--every", type=int, default=10, help="steps between saves")
args = parser.parse_args()
if min(args.steps, args.every) < 1:
    parser.error("--steps and --every must be at least 1")

ROWS, LENGTH = 12, 64
windows = torch.tensor(list(read_text(None).encode())).unfold(0, LENGTH, 1)
hf: Any = transformers
config = hf.LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
torch.manual_seed(0)
model = dsx.compile(hf.LlamaForCausalLM(config), zero=3)
optimizer = dsx.optim.AdamW(model.parameters(), lr=2e-3, max_grad_norm=1.0)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
index, count = dsx.data_shard(model)
if count > ROWS:
    parser.error(f"a batch of {ROWS} rows cannot feed {count} ranks")

done = 0
if args.checkpoint.exists():
    extra = dsx.load(args.checkpoint, model, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    done = extra["step"]
    if index == 0:
        print(f"Resuming after step {done} on {count} ranks", flush=True)

for step in range(done + 1, args.steps + 1):
    # A step's batch depends on its number alone, and not on the number of ranks.
    sampler = torch.Generator().manual_seed(step)
    rows = windows[torch.randint(len(windows), (ROWS,), generator=sampler)]
    own = rows[index::count]
    loss = dsx.forward_backward(model, [{"input_ids": own, "labels": own}])
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if index == 0:
        print(f"step {step}: loss {loss.item():.5f}", flush=True)
    if step % args.every == 0 or step == args.steps:
        extra = {"step": step, "scheduler": scheduler.state_dict()}
        dsx.save(args.checkpoint, model, optimizer, extra, wait=step == args.steps)
