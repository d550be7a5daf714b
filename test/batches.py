"""Padded and packed batches, and the models that must take them as structure."""

import torch

import models

FAMILIES = (
    *("llama", "qwen3", "mistral", "gemma2", "gemma3"),
    *("gpt_oss", "deepseek_v3", "bert"),
)
KINDS = ("whole", "padded", "packed")


def build(name, **settings):
    """With weights so large that it shows which keys a query has seen."""
    own = {"gemma2": {"attn_logit_softcapping": 2.0}, "deepseek_v3": {"v_head_dim": 6}}
    settings = own.get(name, {}) | settings
    return models.build(name, use_cache=False, initializer_range=0.2, **settings)


def draw(kind, seed, length=11, words=models.VOCABULARY):
    """Padded rows are padded on the right, on the left, with a hole, not at all and
    throughout. Of packed documents, some have one token."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, words, (5, length), generator=generator)
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    places = torch.arange(length)
    if kind == "padded":
        right, left = torch.randint(1, length, (2,), generator=generator)
        rows = [places < right, places >= left, places != 1, places >= 0, places < 0]
        is_real = torch.stack(rows)
        batch["attention_mask"] = is_real.long()
        # The last of left padding still has to predict a token.
        batch["labels"][~is_real] = -100
        batch["labels"][3, : length // 3] = -100
    elif kind == "packed":
        starts = torch.rand(tokens.shape, generator=generator) < 0.2
        starts[0, :3] = True
        batch["position_ids"] = places - (starts * places).cummax(1).values
    return batch


def count_targets(name, batch):
    return int((batch["labels"][:, name != "bert" :] != -100).sum())
