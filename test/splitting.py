"""Training under sp, tp and ep beside the oracle, for the tests of all three."""

import contextlib

import torch

import dsx
import models
from eager import (
    assert_gradients_match,
    backward_on_both,
    clipped_step_on_both,
    compile_beside_eager,
    forward_backward_on_both,
)

MAX_NORM = 0.5


def build(name, heads=None, groups=None, **settings):
    """With `heads`, a model of that many, of which `groups` have keys."""
    if heads and name == "gpt2":
        settings |= {"n_head": heads, "n_embd": 4 * heads}
    elif heads:
        settings |= {"num_attention_heads": heads, "hidden_size": 4 * heads}
    if heads and name not in ("gpt2", "bert", "vit"):
        settings["num_key_value_heads"] = groups or heads
    return models.build(name, **settings)


def make_batch(name, step, rank):
    """First 13 tokens, of which the first 8 and the last 4 are no targets, so that
    under either cut some rank has none. Then other shapes, down to fewer tokens
    than ranks."""
    shape = [(2, 13), (3 + rank, 6 + rank), (1 + rank, 2)][step % 3]
    batch = models.batch(name, *shape, seed=10 * step + rank, padded=step % 3 > 0)
    if name != "vit":
        batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
    if name != "vit" and step % 3 == 0:
        batch["labels"][:, :8] = batch["labels"][:, 9:] = -100
    return batch


def train(name, options, settings=None):
    """Two steps of the plain loop and one of micro-batches, with either optimizer."""
    model, oracle = compile_beside_eager(build(name, **(settings or {})), **options)
    reference = torch.optim.SGD(oracle.parameters(), lr=0.1)
    stock = torch.optim.SGD(model.parameters(), lr=0.1)
    compiled = dsx.optim.SGD(model.parameters(), lr=0.1, max_grad_norm=MAX_NORM)

    def finish_step(optimizer):
        assert_gradients_match(model, oracle)
        clipped_step_on_both(model, oracle, optimizer, reference, MAX_NORM)
        for either in (model, oracle):
            either.zero_grad()

    for step, optimizer in enumerate((stock, compiled)):
        backward_on_both(
            model,
            oracle,
            lambda either, rank, step=step: either(**make_batch(name, step, rank)).loss,
        )
        finish_step(optimizer)

    forward_backward_on_both(
        model,
        oracle,
        lambda rank: [make_batch(name, s, rank) for s in (3, 4, 5)],
        lambda batch: models.count_targets(name, batch),
    )
    finish_step(compiled)
    assert dsx.explain(model).graph_breaks == 0
    return model


@contextlib.contextmanager
def naming(case):
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {case}")
        raise


def train_each(cases):
    for case in cases:
        with naming(case):
            train(*case)
