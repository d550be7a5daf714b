"""`torch.compile` at each place where a script may have it, one case after another."""

import copy
from functools import partial

import lightning
import torch
from accelerate import Accelerator
from common import (
    WORDS,
    list_arguments,
    make_llama,
    parse_for_trainer,
    write_log,
)
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

flags = parse_for_trainer()
flags.steps = 2
TOKENS = torch.randint(3, WORDS, (16, 9), generator=torch.Generator().manual_seed(0))
ROWS = 4 // flags.data_ranks
log, kept = {}, []


def note(name, state):
    log[f"{name} weights"] = sum(x.square().sum().item() for x in state.values())
    log[f"{name} keys"] = sum(map(len, state))


def compile_blocks(model):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = torch.compile(layer)
    return model


def compile_in_place(model):
    for module in model.modules():
        module.compile()
    return model


def with_accelerate(name, before=lambda x: x, after=lambda x: x):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, folder = before(make_llama()), flags.folder / name
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    loader = DataLoader(TOKENS, ROWS)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    kept.append(model := after(model))
    for number, tokens in enumerate(loader):
        with accelerator.accumulate(model):
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        log[f"{name} {number}"] = accelerator.gather(loss.detach()).mean().item()
        if number == 1:
            accelerator.save_state(str(folder / "state"))
            accelerator.wait_for_everyone()
    accelerator.load_state(str(folder / "state"))
    plain = accelerator.unwrap_model(model, keep_torch_compile=False)
    made = plain.generate(TOKENS[:2], max_new_tokens=3, do_sample=False)
    log[f"{name} generated"] = made.sum().item()
    log[f"{name} copy"] = copy.deepcopy(plain).lm_head.weight.norm().item()
    note(f"{name} state", accelerator.get_state_dict(model))
    accelerator.save_model(model, folder / "model")
    accelerator.unwrap_model(model).save_pretrained(
        folder / "pretrained", is_main_process=accelerator.is_main_process
    )
    accelerator.wait_for_everyone()
    for part in ("model", "pretrained"):
        note(f"{name} {part}", load_file(folder / part / "model.safetensors"))


def with_trainer(name, before=lambda x: x, **own):
    folder = flags.folder / name
    own |= {"output_dir": folder, "save_steps": 1, "remove_unused_columns": False}
    trainer = Trainer(
        before(make_llama()),
        TrainingArguments(**list_arguments(flags) | own),
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
    )
    kept.append(trainer.model)
    log[f"{name} loss"] = trainer.train().training_loss
    trainer.save_model(folder / "final")
    trainer.accelerator.wait_for_everyone()
    note(name, load_file(folder / "final/model.safetensors"))


def around_ddp(name):
    Accelerator(cpu=True)
    kept.append(model := torch.compile(DistributedDataParallel(make_llama())))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    with model.no_sync():
        model(input_ids=TOKENS[:2], labels=TOKENS[:2]).loss.backward()
    model(input_ids=TOKENS[2:4], labels=TOKENS[2:4]).loss.backward()
    optimizer.step()
    note(name, model.state_dict())


class Module(lightning.LightningModule):
    def __init__(self, wrap=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Embedding(WORDS, 16), nn.Linear(16, 64), nn.Linear(64, 4)
        self.body = wrap(nn.Sequential(*layers))

    def forward(self, tokens):
        return self.body(tokens).square().mean()

    def training_step(self, tokens, number):
        return self(tokens)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


SETTINGS = {"accelerator": "cpu", "devices": flags.data_ranks, "strategy": "ddp"}


def with_lightning(name, model):
    kept.append(model)
    trainer = lightning.Trainer(
        **SETTINGS, default_root_dir=flags.folder, max_epochs=2, logger=False
    )
    trainer.fit(model, DataLoader(TOKENS, 4 * ROWS))
    trainer.save_checkpoint(file := flags.folder / f"{name}.ckpt")
    note(name, torch.load(file)["state_dict"])


def with_fabric(name):
    fabric = lightning.Fabric(**SETTINGS)
    fabric.launch()
    model = torch.compile(Module())
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    kept.append(model)
    for number, tokens in enumerate(TOKENS.chunk(2)):
        with fabric.no_backward_sync(model, enabled=number == 0):
            fabric.backward(model(tokens))
    optimizer.step()
    fabric.save(file := flags.folder / f"{name}.ckpt", {"model": model})
    note(name, torch.load(file)["model"])


CASES = {
    "before": lambda name: with_accelerate(name, before=torch.compile),
    "after": lambda name: with_accelerate(name, after=torch.compile),
    "blocks": lambda name: with_accelerate(name, before=compile_blocks),
    "trainer_blocks": lambda name: with_trainer(name, compile_blocks),
    "off": lambda name: with_accelerate(name, partial(torch.compile, disable=True)),
    "in_place": lambda name: with_accelerate(name, after=compile_in_place),
    "trainer": lambda name: with_trainer(name, torch.compile),
    "ddp": around_ddp,
    "lightning": lambda name: with_lightning(name, torch.compile(Module())),
    "child": lambda name: with_lightning(name, Module(torch.compile)),
    "fabric": with_fabric,
    "argument": lambda name: with_trainer(name, torch_compile=True),
}
for name, case in CASES.items():
    case(name)
write_log(flags.folder, log)
