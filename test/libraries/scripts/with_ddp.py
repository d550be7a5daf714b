"""A plain loop under DistributedDataParallel, which saves on rank 0."""

import contextlib

import torch
import torch.distributed as dist
from common import SAVED, STEPS, parse, write_log
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

flags = parse("compile", rows=4)
dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 16), torch.randint(4, (48,)))
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
model = DistributedDataParallel(torch.compile(model) if flags.compile else model)
optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
sampler = DistributedSampler(data, dist.get_world_size(), dist.get_rank())
batches = iter(DataLoader(data, flags.rows, sampler=sampler))
file, log = flags.folder / "state.pt", {}
if flags.resume:
    state = torch.load(file)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])

for step in range(STEPS):
    x, labels = next(batches)
    if flags.resume and step < SAVED:
        continue
    for half, last in enumerate([False, True]):
        with contextlib.nullcontext() if last else model.no_sync():
            loss = nn.functional.cross_entropy(model(x[half::2]), labels[half::2])
            loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log |= {f"loss {step}": loss.item(), f"norm {step}": norm.item()}
    if step + 1 == SAVED and dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, file)
    dist.barrier()
if flags.compile:
    log["weight"] = model.module._orig_mod[0].weight.norm().item()
    log["keys"] = sum("_orig_mod" in key for key in model.state_dict())
write_log(flags.folder, log)
dist.destroy_process_group()
