"""Attention under masks that are drawn at random, and written in the usual ways."""

import random

import torch
from torch import nn
from torch.nn import functional


class Masked(nn.Linear):
    """The seed decides the structure, and each batch its values."""

    def __init__(self, seed):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            super().__init__(8, 64)
            self.sinks = nn.Parameter(torch.randn(4))
        choose = random.Random(seed).choice
        self.left = choose([None, None, 0, 2, 5, 500])
        self.right = choose([None, 0, 0, 0, 3])
        self.padding = choose(["", "keys", "keys", "queries", "both"])
        self.by_documents, self.by_positions = choose([0, 1]), choose([0, 0, 1])
        self.value_width = choose([8, 8, 4])
        self.form = choose(["sdpa", "sdpa", "added", "written", "softcap", "sinks"])

    def extra_repr(self):
        return str({k: v for k, v in vars(self).items() if not k.startswith("_")})

    def find_seen(self, real, documents, positions):
        if not self.by_positions:
            positions = torch.arange(real.shape[1], device=real.device)[None]
        queries, keys = positions[:, None, :, None], positions[:, None, None, :]
        seen = queries >= 0
        if self.left is not None:
            seen = seen & ~(queries - keys > self.left)
        if self.right is not None:
            seen = seen & (keys <= queries + self.right)
        if self.by_documents:
            seen = seen & (documents[:, None, :, None] == documents[:, None, None, :])
        if self.padding in ("keys", "both"):
            seen = seen & real[:, None, None, :]
        if self.padding in ("queries", "both"):
            seen = seen & real[:, None, :, None]
        return seen

    def attend(self, query, key, value, seen):
        if self.form in ("sdpa", "added"):
            if self.form == "added":
                seen = torch.where(seen, 0.0, -torch.inf).to(query.dtype)
            return functional.scaled_dot_product_attention(
                query, key, value, seen, enable_gqa=True
            )
        key, value = (
            each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
            for each in (key, value)
        )
        scores = query @ key.transpose(2, 3) / 3
        if self.form == "softcap":
            scores = torch.tanh(scores / 1.5) * 1.5
        scores = scores + torch.where(seen, 0.0, torch.finfo(torch.float32).min)
        if self.form != "sinks":
            return scores.softmax(-1) @ value
        sinks = self.sinks.view(1, 4, 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value

    def forward(self, x, real, documents, positions):
        heads = super().forward(x).unflatten(-1, (8, 8)).transpose(1, 2)
        query, key, value = heads.split([4, 2, 2], 1)
        seen = self.find_seen(real, documents, positions)
        output = self.attend(query, key, value[..., : self.value_width], seen)
        return (output.transpose(1, 2).sum(-1) * x[..., :4]).square().mean()


def draw_batch(seed, length):
    """An even seed gives what a collator would. An odd one has holes, documents that
    come back, and positions that repeat and go backwards."""
    generator = torch.Generator().manual_seed(seed)
    shape, places = (3, length), torch.arange(length)
    x = torch.randn(*shape, 8, generator=generator)
    if seed % 2:
        real, documents, positions = (
            torch.randint(most, shape, generator=generator) for most in (3, 2, length)
        )
        real, documents = real > 0, documents * 2**40 - 7
    else:
        ends = torch.randint(length + 1, (2,), generator=generator)
        real = torch.stack([places < ends[0], places >= ends[1], places < 0])
        starts = torch.rand(shape, generator=generator) < 4 / length
        documents = starts.cumsum(1)
        positions = places - (starts * places).cummax(1).values
    return {"x": x, "real": real, "documents": documents, "positions": positions}
