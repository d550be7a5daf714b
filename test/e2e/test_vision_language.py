"""Vision-language models of transformers, with images on some ranks and steps."""

import pytest
import torch

import dsx
import vision_language
from dsx.model.engine import get_engine
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
)
from launch import launch

# For each step and data rank in turn.
IMAGES = (2, 0, 0, 0, 1, 3, 1, 0, 2, 1, 1)


def _train(family, options, steps):
    model, oracle = compile_beside_eager(vision_language.build(family), **options)
    optimizer = torch.optim.SGD(oracle.parameters(), 0.05)

    def draw(step, rank):
        count = IMAGES[(2 * step + rank) % len(IMAGES)]
        return vision_language.make_batch(family, 10 * step + rank, count)

    for step in range(steps):
        backward_on_both(model, oracle, lambda m, r, step=step: m(**draw(step, r)).loss)
        assert_gradients_match(model, oracle)
        optimizer.step()
        for either in (model, oracle):
            either.zero_grad()
        # Or rounding would grow from step to step.
        model.load_state_dict(oracle.state_dict())

    # Any of these may hold the language blocks.
    holders = ("", "model", "model.language_model", "model.language_model.layers.1")
    entries = [
        each for each in get_engine(model, "").entries if each.seat.path in holders
    ]
    assert 1 <= sum(each.cache.compiles for each in entries) <= 3
    assert dsx.explain(model).compiled_share > 0.6

    forward_backward_on_both(
        model,
        oracle,
        lambda rank: [draw(step, rank) for step in range(3)],
        lambda batch: int((batch["labels"][:, 1:] != -100).sum()),
    )
    assert_gradients_match(model, oracle)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_vl", "llava", "gemma3"])
@pytest.mark.parametrize(
    ("ranks", "options"), [(2, {"zero": 3}), (4, {"tp": 2}), (4, {"pp": 2})], ids=str
)
def test_twenty_steps(family, ranks, options):
    launch(ranks, _train, family, options, 20, timeout=900)


@pytest.mark.full
def test_a_few_steps():
    launch(2, _train, "llava", {"zero": 3}, 4)
