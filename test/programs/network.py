"""Builds the model of a case, its batches and its loss."""

import types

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
    ("loss", ("mean", "mean", "smoothed", "shifted", "sum", "pooled", "squares")),
    ("loss_inside", (True, True, False)),
    ("extra_term", (None, None, None, "balance", "hidden", "second_head")),
    ("outputs", ("few", "all")),
    ("input_gradient", NO_YES),
)
BLOCK_SETTINGS = (
    ("wiring", ("residual", "normed", "normed", "plain", "masked", "from_stem")),
    ("frozen", (None,) * 5 + ("all", "first", "others")),
    ("use", ("once",) * 9 + ("never", "twice", "again_last", "no_grad", "tied")),
    ("checkpointed", (False,) * 5 + (True,)),
    ("copies", (1, 1, 1, 2)),
)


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

    def forward(self, x, mask, memory, stem):
        y = x if self.norm is None else self.norm(x)
        if self.checkpointed:
            y = checkpoint(self.layer, y, mask, memory, use_reentrant=False)
        else:
            y = self.layer(y, mask, memory)
        y, balance = y if isinstance(y, tuple) else (y, None)
        if self.wiring == "masked":
            y = y * mask[..., None]
        if self.wiring == "from_stem":
            y = y + stem / 2
        return y if self.wiring == "plain" else x + y / 2, balance


class Network(nn.Module):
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
                    y, _ = block(x, mask, memory, stem)
                x = x * y.sigmoid()
                continue
            for _ in range({"never": 0, "twice": 2}.get(block.use, 1)):
                x, balance = block(x, mask, memory, stem)
                balances += [] if balance is None else [balance]
        y = self.norm(x)
        if own.loss == "pooled":
            y = (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        outputs = {"logits": self.head(y)}
        if own.extra_term == "balance":
            outputs["extra"] = sum(balances, y.mean())
        elif own.extra_term:
            outputs["extra"] = x if own.extra_term == "hidden" else self.second_head(x)
        if own.outputs == "all":
            outputs |= {"stem": stem, "last": y[:, -1], "lengths": mask.sum(1)}
        if labels is not None:
            outputs["loss"] = compute_loss(own.loss, outputs, labels)
        return outputs


def _tie_first_weight(source, follower):
    for name, weight in list(source.named_parameters())[:1]:
        path, _, attribute = name.rpartition(".")
        setattr(follower.get_submodule(path), attribute, weight)


def compute_loss(kind, outputs, labels):
    logits = outputs["logits"]
    if kind == "shifted":
        logits, labels = logits[:, :-1], labels[:, 1:]
    if kind == "squares":
        loss = F.mse_loss(logits.tanh(), labels)
    else:
        loss = F.cross_entropy(
            logits.flatten(0, -2),
            labels.flatten(),
            reduction="sum" if kind == "sum" else "mean",
            label_smoothing=0.1 if kind == "smoothed" else 0,
        )
    return loss + outputs["extra"].square().mean() / 4 if "extra" in outputs else loss


def weigh(own, labels):
    """A micro-batch's targets if the loss is a mean cross-entropy, or else its rows."""
    if own.extra_term or own.loss in ("sum", "squares"):
        return len(labels)
    return int((labels[:, 1:] if own.loss == "shifted" else labels).ne(IGNORED).sum())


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
    # Only a share of no targets keeps the NaN of their mean out of the loss.
    if not has_targets and not weigh(own, torch.full((2, 2), IGNORED)):
        labels.fill_(IGNORED)
    source = draw_words(rows, source_length)
    return {"inputs": inputs, "mask": mask, "source": source}, labels
