"""Fine-tunes a causal language model on a text file, with ZeRO-3.

torchrun --standalone --nproc-per-node 2 finetune.py [--model NAME] [--text FILE]
"""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
from tqdm import tqdm

import dsx
from corpus import load_model, read_text

parser = argparse.ArgumentParser(description="Fine-tune a language model with dsx.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="name or folder")
parser.add_argument("--text", type=Path, help="default: Python's own help topics")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--rows", type=int, default=2, help="sequences for each rank")
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--precision", choices=("bf16", "fp16"), help="default: fp32")
parser.add_argument("--gpu", action="store_true", help="one for each rank")
parser.add_argument("--dump-dir", type=Path, default=Path("dsx-ir"))
args = parser.parse_args()
if min(args.steps, args.rows, args.length - 1) < 1:
    parser.error("--steps and --rows must be at least 1, and --length at least 2")
if args.gpu and not torch.cuda.is_available():
    parser.error("--gpu: PyTorch sees no GPU")
device = torch.device("cpu")
if args.gpu:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", local_rank % torch.cuda.device_count())

torch.manual_seed(0)
text = read_text(args.text)
model, tokenizer, rate = load_model(
    args.model, args.model == parser.get_default("model")
)
tokens = torch.tensor(tokenizer.encode(text), device=device)
if len(tokens) < args.length:
    sys.exit(f"The text has {len(tokens)} tokens, fewer than --length {args.length}.")
windows = tokens.unfold(0, args.length, 1)

model = dsx.compile(
    model.to(device).train(), zero=3, precision=args.precision, dump_dir=args.dump_dir
)
optimizer = dsx.optim.AdamW(model.parameters(), lr=rate, max_grad_norm=1.0)
rank, ranks = dsx.data_shard(model)
sampler = torch.Generator().manual_seed(rank)

losses = []
progress = tqdm(range(args.steps), disable=rank != 0, unit="step")
for _ in progress:
    start = time.perf_counter()
    batch = windows[torch.randint(len(windows), (args.rows,), generator=sampler)]
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    speed = ranks * batch.numel() / (time.perf_counter() - start)
    progress.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:.0f} tokens/s")

with dsx.gathered(model):
    if rank == 0:
        few = max(1, args.steps // 8)
        first, last = sum(losses[:few]) / few, sum(losses[-few:]) / few
        print(f"\nMean loss: {first:.3f} over the first {few} steps, {last:.3f} last")
        prompt = windows[:1, :8]
        sample = model.eval().generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=60,
            do_sample=True,
            pad_token_id=0,
        )
        print(f"\nSample:\n{tokenizer.decode(sample[0].tolist())}\n")
        print(f"Partitioned IR: {next(args.dump_dir.resolve().glob('*overlap.mlir'))}")
