"""Builds the model of a case, its batches and its loss."""

import types

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.checkpoint import checkpoint

from programs.layers import LAYERS, NO_YES

LONGEST = 40
IGNORED = -100
# As in layers.py, the first value of each is the plainest.
MODEL_SETTINGS = (
    ("width", (8, 5, 6, 12, 17, 32)),
    ("words", (8, 3, 11, 37, 64)),
    ("stem", ("tokens", "tokens", "positions", "padding_index", "features")),
    ("frozen_stem", (False, False, False, True)),
    ("head", ("linear", "bias", "tied")),
    (
        "loss",
        (
            "mean",
            "mean",
            "smoothed",
            "shifted",
            "sum",
            "pooled",
            "squares",
            "by_hand",
            "by_rows",
        ),
    ),
    ("loss_inside", (True, True, False)),
    (
        "extra_term",
        (None, None, None, "balance", "hidden", "second_head", "total", "decay"),
    ),
    ("outputs", ("few", "all")),
    ("input_gradient", NO_YES),
    # Where the forward finds a number that the loop changes at each step.
    ("schedule", (None, None, None, "attribute", "class", "module", "array")),
    ("side_effects", (False, False, True)),
)
BLOCK_SETTINGS = (
    ("wiring", ("residual", "normed", "normed", "plain", "masked", "from_stem")),
    ("frozen", (None,) * 5 + ("all", "first", "others")),
    ("use", ("once",) * 9 + ("never", "twice", "again_last", "no_grad", "tied")),
    ("checkpointed", (False,) * 5 + (True,)),
    ("copies", (1, 1, 1, 2)),
    ("dropout", (0,) * 5 + (0.3,)),
)
CONFIG = types.ModuleType("config")


def fill(table, settings):
    """The settings, with the plainest value for each that they leave out."""
    return {name: settings.get(name, values[0]) for name, values in table}


def writes_buffers(block):
    return block.get("over") in ("batch", "running")


class Block(nn.Module):
    def __init__(self, width, settings):
        super().__init__()
        vars(self).update(fill(BLOCK_SETTINGS, settings))
        # Eager PyTorch would write them a second time in the backward.
        self.checkpointed &= not writes_buffers(settings)
        kind = LAYERS[settings["kind"]]
        self.norm = nn.LayerNorm(width, 0.1) if self.wiring == "normed" else None
        self.layer = kind(width, **fill(kind.SETTINGS, settings))
        chosen = {"all": slice(None), "first": slice(1), "others": slice(1, None)}
        for weight in list(self.layer.parameters())[chosen.get(self.frozen, slice(0))]:
            weight.requires_grad_(False)

    def forward(self, x, mask, memory, stem, drop):
        y = x if self.norm is None else self.norm(x)
        if self.checkpointed:
            y = checkpoint(self.layer, y, mask, memory, use_reentrant=False)
        else:
            y = self.layer(y, mask, memory)
        y, balance = y if isinstance(y, tuple) else (y, None)
        if self.dropout and self.training:
            y = drop(y.sigmoid(), self.dropout)
        if self.wiring == "masked":
            y = y * mask[..., None]
        if self.wiring == "from_stem":
            y = y + stem / 2
        return y if self.wiring == "plain" else x + y / 2, balance


class Network(nn.Module):
    temperature = 1.0

    def __init__(self, settings, blocks):
        super().__init__()
        self.settings = own = types.SimpleNamespace(**fill(MODEL_SETTINGS, settings))
        padding = 1 if own.stem == "padding_index" else None
        self.embed = nn.Embedding(own.words, own.width, padding)
        if own.stem == "features":
            self.project = nn.Linear(3, own.width)
        elif own.stem == "positions":
            self.positions = nn.Parameter(torch.randn(LONGEST, own.width) / 2)
        self.requires_grad_(not own.frozen_stem)
        self.blocks = nn.ModuleList()
        # For each of the case's blocks, the position of its first copy.
        self.firsts, self.skipped = [], None
        for block in blocks:
            self.firsts.append(len(self.blocks))
            tied = block.get("use") == "tied"
            copies = [Block(own.width, block) for _ in range(block.get("copies", 1))]
            if tied:
                copies.append(Block(own.width, block))
                _tie_first_weight(copies[0].layer, copies[-1].layer)
            self.blocks.extend(copies)
        # Always trained, so that some gradient is.
        self.norm = nn.LayerNorm(own.width, 0.1)
        self.head = nn.Linear(own.width, own.words, own.head == "bias")
        if own.head == "tied":
            self.head.weight = self.embed.weight
        if own.extra_term == "second_head":
            self.second_head = nn.Linear(own.width, 2)

        # What dropout has kept. The oracle is given the compiled model's.
        self.masks, self.given_masks = [], None
        self.temperatures, self.notes = np.ones(1), []

    def drop(self, x, rate):
        """`x` has no zeros."""
        if self.given_masks is not None:
            return x * next(self.given_masks) / (1 - rate)
        y = F.dropout(x, rate)
        self.masks.append(y != 0)
        return y

    def set_temperature(self, value):
        place = self.settings.schedule
        if place == "array":
            self.temperatures[0] = value
        elif place:
            owner = {"attribute": self, "class": Network, "module": CONFIG}[place]
            owner.temperature = value

    def get_temperature(self):
        if self.settings.schedule == "array":
            return self.temperatures[0]
        return (CONFIG if self.settings.schedule == "module" else self).temperature

    def forward(self, inputs, mask, source, labels=None):
        own = self.settings
        x = self.project(inputs) if own.stem == "features" else self.embed(inputs)
        if own.stem == "positions":
            x = x + self.positions[: x.shape[1]]
        stem, memory, balances = x, self.embed(source), []
        blocks = [block for at, block in enumerate(self.blocks) if at != self.skipped]
        for block in blocks + [block for block in blocks if block.use == "again_last"]:
            if block.use == "no_grad":
                with torch.no_grad():
                    y, _ = block(x, mask, memory, stem, self.drop)
                x = x * y.sigmoid()
                continue
            for _ in range({"never": 0, "twice": 2}.get(block.use, 1)):
                x, balance = block(x, mask, memory, stem, self.drop)
                balances += [] if balance is None else [balance]
        y = self.norm(x) / self.get_temperature() if own.schedule else self.norm(x)
        if own.side_effects:
            self.notes.append((y.shape[1], y.detach().mean(1)))
        if own.loss == "pooled":
            y = (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        outputs = {"logits": self.head(y)}
        if own.extra_term == "balance":
            outputs["extra"] = sum(balances, y.mean())
        elif own.extra_term == "decay":
            outputs["extra"] = self.norm.weight * 1
        elif own.extra_term:
            outputs["extra"] = (
                self.second_head(x) if own.extra_term == "second_head" else x
            )
        if own.outputs == "all":
            outputs |= {"stem": stem, "last": y[:, -1], "lengths": mask.sum(1)}
        if labels is not None:
            outputs["loss"] = compute_loss(own, outputs, labels)
        return outputs


def _tie_first_weight(source, follower):
    for name, weight in list(source.named_parameters())[:1]:
        path, _, attribute = name.rpartition(".")
        setattr(follower.get_submodule(path), attribute, weight)


def list_terms(own, outputs, labels):
    """Each term of the loss, with what it counts by in one large batch. That is None
    for a sum."""
    logits, kind, rows = outputs["logits"], own.loss, len(labels)
    if kind == "shifted":
        logits, labels = logits[:, :-1], labels[:, 1:]
    if kind == "squares":
        yield F.mse_loss(logits.tanh(), labels), labels.numel()
    else:
        reduction = {"sum": "sum", "by_hand": "none", "by_rows": "none"}.get(
            kind, "mean"
        )
        loss = F.cross_entropy(
            logits.flatten(0, -2),
            labels.flatten(),
            reduction=reduction,
            label_smoothing=0.1 if kind == "smoothed" else 0,
        )
        targets = labels.ne(IGNORED).sum()
        if kind == "by_hand":
            yield loss.sum() / targets.clamp(min=1), targets
        elif kind == "by_rows":
            yield loss.sum() / len(labels), rows
        else:
            yield loss, None if kind == "sum" else targets
    if own.extra_term in ("total", "decay"):
        yield (
            outputs["extra"].square().sum() / 50,
            None if own.extra_term == "total" else rows,
        )
    elif own.extra_term:
        extra = outputs["extra"]
        yield extra.square().mean() / 4, extra.numel() if extra.dim() else rows


def compute_loss(own, outputs, labels):
    (loss, _), *others = list_terms(own, outputs, labels)
    for term, _ in others:
        loss += term
    return loss


def make_batch(own, seed, rows, length, source_length, has_targets=True):
    """The model's inputs and the labels. Rows are padded at their ends."""
    generator = torch.Generator().manual_seed(seed)

    def draw_words(*shape):
        return torch.randint(own.words, shape, generator=generator)

    lengths = torch.randint(1, length + 1, (rows, 1), generator=generator)
    lengths[0] = length
    mask = torch.arange(length) < lengths
    inputs = draw_words(rows, length)
    if own.stem == "features":
        inputs = torch.randn(rows, length, 3, generator=generator)
        inputs.requires_grad_(own.input_gradient)
    labels = draw_words(rows, length).masked_fill(~mask, IGNORED)
    if own.loss == "pooled":
        labels = draw_words(rows)
    elif own.loss == "squares":
        labels = torch.rand(rows, length, own.words, generator=generator)
    # Only a weight of no targets keeps the NaN of their mean out of the loss.
    if not has_targets and own.loss != "squares":
        labels.fill_(IGNORED)
    source = draw_words(rows, source_length)
    return {"inputs": inputs, "mask": mask, "source": source}, labels
