"""A loop of Accelerate's, with accumulation, a schedule and `save_state`."""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import DummyOptim, DummyScheduler, gather_object, set_seed
from common import (
    SAVED,
    STEPS,
    WORDS,
    let_accelerate_shard_cpus,
    make_llama,
    parse,
    write_log,
)
from safetensors.torch import load_file, save_model
from torch.utils.data import DataLoader

flags = parse("deepspeed", data_ranks=2)
plugin = None
if flags.deepspeed:
    let_accelerate_shard_cpus()
    warmup = dict.fromkeys(
        ["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
    )
    config = {
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-4}},
        "scheduler": {"type": "WarmupDecayLR", "params": warmup},
        "gradient_accumulation_steps": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }
    plugin = DeepSpeedPlugin(config, zero3_init_flag=False)
accelerator = Accelerator(
    cpu=plugin is None, gradient_accumulation_steps=2, deepspeed_plugin=plugin
)
model = make_llama()
loader = DataLoader(torch.randint(3, WORDS, (48, 9)), 4 // flags.data_ranks)
if flags.deepspeed:
    accelerator.state.deepspeed_plugin.deepspeed_config["gradient_clipping"] = 0.5
    optimizer = DummyOptim(model.parameters(), lr=0.01)
    scheduler = DummyScheduler(optimizer, 2 * STEPS, warmup_num_steps=2)
else:
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    total = STEPS * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total)
loader, model, optimizer, scheduler = accelerator.prepare(
    loader, model, optimizer, scheduler
)
step, log = 0, {}
if flags.resume:
    accelerator.load_state(str(flags.folder / "state"))
    step, loader = SAVED, accelerator.skip_first_batches(loader, 2 * SAVED)

for tokens in loader:
    with accelerator.accumulate(model):
        if flags.deepspeed:
            optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        log[f"loss {step}"] = accelerator.gather(loss.detach()).mean().item()
        rows = accelerator.reduce(torch.tensor(len(tokens)), "sum")
        log[f"rows {step}"] = rows.item()
        if step == SAVED:
            accelerator.save_state(str(flags.folder / "state"))
if not flags.deepspeed:
    accelerator.save_model(model, flags.folder / "final")
    if accelerator.is_main_process:
        state = accelerator.unwrap_model(model).state_dict()
        accelerator.save(state, flags.folder / "by_save", safe_serialization=True)
        save_model(accelerator.unwrap_model(model), flags.folder / "by_save_model")
        for name in ("final/model.safetensors", "by_save", "by_save_model"):
            saved = load_file(flags.folder / name).values()
            log[f"{name} {STEPS}"] = sum(x.square().sum().item() for x in saved)
with accelerator.split_between_processes(list(range(8))) as own:
    log[f"items {STEPS}"] = sum(gather_object(own))
set_seed(7, device_specific=True)
seeds = [torch.initial_seed()] * torch.distributed.get_world_size()
torch.distributed.all_gather_object(seeds, seeds[0])
log[f"seeds {STEPS}"] = sum(set(seeds))
write_log(flags.folder, log)
accelerator.end_training()
