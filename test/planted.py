"""A model in which a NaN or an infinity can be planted, by data alone.

So one graph serves all faults, and the fault's line, rank and row are known.
"""

import inspect
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import dsx

WIDTH, HEADS, WORDS, LAYERS = 16, 4, 32, 2
ROWS, LENGTH, MICRO_BATCHES = 3, 8, 3
# Each layer has these places, at each of which a number of the batch can spoil a token.
FORWARD = ("in log", "in exp", "in a quotient")
BACKWARD = ("in a root", "in a dropped branch")
PLACES = FORWARD + BACKWARD
_SPOILING = {"in log": -1.0, "in exp": 200.0}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(5)
        )
        self.up = nn.Linear(WIDTH, WIDTH)
        self.experts = dsx.nn.MoE(WIDTH, 8, 4, 2)

    def attend(self, x):
        shape = *x.shape[:2], HEADS, -1
        q = self.query(x).view(shape).transpose(1, 2)  # query
        k = self.key(x).view(shape).transpose(1, 2)  # key
        v = self.value(x).view(shape).transpose(1, 2)  # value
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))  # out

    def forward(self, x, knobs):
        """`knobs` is [rows, tokens, places], and all ones if nothing is planted."""
        one, two, three, four, five = knobs[..., None].unbind(2)
        y = self.norm(x)  # norm
        y = y + (one * (1 + y.square())).log()  # in log
        x = x + self.attend(y)
        y = self.second_norm(x)  # second_norm
        # Neither of these two is a fault.
        y = torch.where(y > 0, y, y.detach().neg().sqrt())
        y = y + y.masked_fill(y > 9, -torch.inf).exp() / 9
        z = self.up(y)  # up
        z = (z.tanh() + two).exp()  # in exp
        z = z / three  # in a quotient
        z = (z * four).sqrt()  # in a root
        z = torch.where(five > 0, z / five, z)  # in a dropped branch
        x = x + self.down(z)  # down
        return x + self.experts(y)[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(5, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, features, knobs, labels):
        x = self.project(features)  # project
        for number, layer in enumerate(self.layers):
            x = layer(x, knobs[:, :, number])
        logits = self.head(x)  # head
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def find_line(comment):
    for kind in (Layer, Model):
        lines, first = inspect.getsourcelines(kind)
        for number, line in enumerate(lines, first):
            if line.endswith(f"# {comment}\n"):
                return number
    raise KeyError(comment)


def make_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "features": torch.randn(ROWS, LENGTH, 5, generator=generator),
        "knobs": torch.ones(ROWS, LENGTH, LAYERS, len(PLACES)),
        "labels": torch.randint(WORDS, (ROWS, LENGTH), generator=generator),
    }


class Fault(NamedTuple):
    kind: str  # "input", "activation", "backward" or "weight"
    # The comment on its line, and the path of its module.
    place: str
    module: str
    value: float
    data_rank: int
    micro_batch: int
    row: int
    token: int
    # Of a weight: its name, and the element's place as a part of its size.
    weight: str = ""
    share: float = 0.0

    def plant(self, batches):
        batch, place = batches[self.micro_batch], (self.row, self.token)
        if self.kind == "input":
            batch["features"][place][self.token % 5] = self.value
        elif self.kind != "weight":
            layer, knob = int(self.module.split(".")[1]), PLACES.index(self.place)
            batch["knobs"][place][layer, knob] = _SPOILING.get(self.place, 0.0)


def draw_fault(seed, model, data_ranks):
    draw = random.Random(seed)
    kind = ("input", "activation", "backward", "weight")[seed % 4]
    value = draw.choice((torch.nan, torch.inf, -torch.inf))
    where = [draw.randrange(n) for n in (data_ranks, MICRO_BATCHES, ROWS, LENGTH)]
    if kind == "input":
        return Fault(kind, "project", "project", value, *where)
    if kind != "weight":
        place = draw.choice(BACKWARD if kind == "backward" else FORWARD)
        return Fault(kind, place, f"layers.{draw.randrange(LAYERS)}", value, *where)
    name = draw.choice([n for n, _ in model.named_parameters() if "experts" not in n])
    module = name.rpartition(".")[0]
    return Fault(
        kind, module.split(".")[-1], module, value, *where, name, draw.random()
    )
