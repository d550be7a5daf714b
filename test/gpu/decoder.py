"""A Llama-like language model in plain PyTorch, for machines without transformers."""

import torch
from torch import nn
from torch.nn import functional

import dsx


def _rotate(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, width, heads, experts):
        super().__init__()
        self.head_width = width // heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // 2, bias=False) for _ in "kv")
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in "gu")
        self.down = nn.Linear(3 * width, width, bias=False)
        self.experts = dsx.nn.MoE(width, width, experts) if experts else None

    def forward(self, x, angles, seen=None):
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            _rotate(query, angles),
            _rotate(key, angles),
            value,
            seen,
            is_causal=seen is None,
            enable_gqa=True,
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        if self.experts is not None:
            x = x + self.experts(normed)[0]
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """Returns its loss. Equal on every call and every rank."""

    def __init__(self, words=61, width=32, heads=4, layers=2, experts=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.embedding = nn.Embedding(words, width)
            self.blocks = nn.ModuleList(
                Block(width, heads, experts) for _ in range(layers)
            )
            self.norm = nn.RMSNorm(width)
            self.head = nn.Linear(width, words, bias=False)
        self.register_buffer("rates", torch.logspace(0, -4, width // heads // 2))

    def forward(self, input_ids, labels, attention_mask=None, documents=None):
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        angles, seen = positions[:, None] * self.rates, None
        if attention_mask is not None:
            seen = attention_mask[:, None, None, :]
        if documents is not None:
            seen = documents[:, None, :, None] == documents[:, None, None, :]
        if seen is not None:
            seen = seen & (positions <= positions[:, None])
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, angles, seen)
        logits = self.head(self.norm(x)).float()
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make_batch(rows, length, seed, words=61, kind="whole"):
    """Padded rows are half full on average, and a packed one has about 8 documents."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(words, (rows, length + 1), generator=generator)
    batch = {"input_ids": tokens[:, :-1].clone(), "labels": tokens[:, 1:].clone()}
    if kind == "padded":
        lengths = torch.randint(1, length + 1, (rows, 1), generator=generator)
        batch["attention_mask"] = torch.arange(length) < lengths
        batch["labels"][~batch["attention_mask"]] = -100
    elif kind == "packed":
        starts = torch.rand(rows, length, generator=generator) < min(8 / length, 0.3)
        batch["documents"] = starts.cumsum(1)
    return batch
