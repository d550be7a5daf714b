"""Loads a model, calls it once, and logs the most memory that a rank has needed."""

from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from common import parse, write_log
from transformers import LlamaConfig, LlamaForCausalLM


def read_status(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


flags = parse("drawn", model="")
dist.init_process_group("gloo")
# From here on, the peak of the resident set is counted anew.
Path("/proc/self/clear_refs").write_text("5")
before = read_status("VmRSS")
if flags.drawn:
    with deepspeed.zero.Init():
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(flags.model))
else:
    model = LlamaForCausalLM.from_pretrained(flags.model)
log = {"loading": read_status("VmHWM") - before}
model = torch.nn.parallel.DistributedDataParallel(model)
tokens = torch.arange(8)[None]
with torch.no_grad():
    loss = model(tokens, labels=tokens, use_cache=False).loss
log["forward"] = read_status("VmHWM") - before
most = torch.tensor(list(log.values()))
dist.all_reduce(most, dist.ReduceOp.MAX)
write_log(flags.folder, dict(zip(log, most.tolist(), strict=True), loss=loss.item()))
