"""A script in the style of nanoGPT, under DDP and with one line of dsx in its place."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import dsx
from launch import launch

WORDS, WIDTH, LENGTH, ACCUMULATED = 48, 32, 12, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        # Adam would amplify the rounding in the gradient of the keys' bias, which is 0.
        self.attend = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        parts = self.attend(self.norms[0](x)).split(WIDTH, dim=2)
        heads = (each.unflatten(2, (4, -1)).transpose(1, 2) for each in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = (
            nn.Embedding(WORDS, WIDTH),
            nn.Embedding(LENGTH, WIDTH),
        )
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.words.weight = self.head.weight

    def forward(self, tokens, targets):
        x = self.words(tokens) + self.places(torch.arange(tokens.size(1)))
        logits = self.head(self.blocks(x))
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _train(wrap, path):
    torch.manual_seed(1337 + dist.get_rank())
    raw = Model()
    groups = [
        {"params": [p for p in raw.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in raw.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    model = wrap(raw)

    def draw():
        tokens = torch.randint(WORDS, (4, LENGTH + 1))
        return tokens[:, :-1], tokens[:, 1:]

    for step in range(9):
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * (1 + math.cos(step / 4)) / 2
        if step % 4 == 0 and dist.get_rank() == 0:
            model.eval()
            with torch.no_grad():
                losses = [model(*draw())[1].item() for _ in range(3)]
            model.train()
            state = {"model": raw.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"losses": losses, "scale": scaler.get_scale()}, path)
        for number in range(ACCUMULATED):
            model.require_backward_grad_sync = number == ACCUMULATED - 1
            loss = model(*draw())[1] / ACCUMULATED
            # One rank overflows once.
            overflows = (step, dist.get_rank()) == (5, 1)
            scaler.scale(loss * 3e38 if overflows else loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
    dist.barrier()


def _train_both(folder):
    dist.init_process_group("gloo")
    _train(nn.parallel.DistributedDataParallel, folder / "ddp.pt")
    _train(lambda model: dsx.compile(model, zero=3), folder / "dsx.pt")


def test_its_checkpoint_equals_that_of_ddp(tmp_path):
    launch(2, _train_both, tmp_path)
    found, wanted = (torch.load(tmp_path / name) for name in ("dsx.pt", "ddp.pt"))
    groups = [each["optimizer"].pop("param_groups") for each in (found, wanted)]
    assert groups[0] == groups[1]
    assert wanted["optimizer"]["state"][0]["step"] == 7
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=2e-5)
