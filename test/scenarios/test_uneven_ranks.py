"""Ranks that differ in their data or their pace go on together, or are told why not."""

import copy
import functools
import time

import pytest
import torch
from torch import nn

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from ranked import (
    WIDTH,
    build_mlp,
    check_layouts,
    draw,
    on_ranks,
    square_loss,
    step_all,
)

build_llama = functools.partial(models.build, "llama")


@on_ranks(2)
def test_a_rank_with_fewer_rows_works_and_one_with_fewer_batches_is_named():
    model, oracle = dsx.compile(build_mlp(), zero=3), build_mlp()
    backward_on_both(model, oracle, square_loss(0))
    backward_on_both(model, oracle, lambda m, r: m(draw(r, rows=2 - r)).square().mean())
    assert_gradients_match(model, oracle)

    # Within one step, the rank that runs out joins in at no weight.
    forward_backward_on_both(
        model,
        oracle,
        lambda rank: [(draw(n, rank), draw(9, n)) for n in range(3 - rank)],
        lambda pair: len(pair[0]),
        nn.functional.mse_loss,
    )
    assert_gradients_match(model, oracle)

    if get_rank() == 0:
        with pytest.raises(dsx.Error, match=r"rank 1 has exited.*ran out of data"):
            model(draw(2)).sum().backward()


@pytest.mark.full
@on_ranks(4)
def test_a_pipeline_takes_new_lengths_and_keeps_what_it_has_accumulated():
    def list_batches(step, rank):
        lengths = [(8, 9, 5)[(step + rank + number) % 3] for number in range(3)]
        return [models.batch("llama", 2, n, 10 * step + rank) for n in lengths]

    def check(model, oracle):
        weigh = functools.partial(models.count_targets, "llama")
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, oracle)]
        for step in range(3):
            batches = functools.partial(list_batches, step)
            forward_backward_on_both(model, oracle, batches, weigh)
            assert_gradients_match(model, oracle)
            # The first step's gradients stay, and the second adds to them.
            if step > 0:
                step_all(*optimizers)
        assert_weights_match(model, oracle)

    check_layouts(build_llama, [{"pp": 2, "zero": 1}], check)


@pytest.mark.full
@on_ranks(2)
def test_generation_between_steps_may_stop_at_another_length_on_each_rank():
    rank = get_rank()
    prompt = models.batch("llama", 1, 4, seed=rank)["input_ids"]

    def generate(model, last):
        settings = {"max_new_tokens": 8, "do_sample": False, "use_cache": True}
        # So that the last token is not among the earlier ones.
        settings["no_repeat_ngram_size"] = 1
        output = model.eval().generate(prompt, eos_token_id=last, **settings)
        model.train()
        return output[0, 4:].tolist()

    def check(model, oracle):
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.02) for m in (model, oracle)]

        def train(step):
            batches = [models.batch("llama", 2, 6, 2 * step + r) for r in range(2)]
            backward_on_both(model, oracle, lambda m, r: m(**batches[r]).loss)
            step_all(*optimizers)

        train(0)
        expected = generate(oracle, None)[: (2, 6)[rank]]
        assert generate(model, expected[-1]) == expected
        with dsx.gathered(model):
            assert generate(model, expected[-1]) == expected
        train(1)
        assert_weights_match(model, oracle)

    check_layouts(build_llama, [{"zero": 3}, {"pp": 2}, {"tp": 2}], check)


class SlowToCapture(nn.Sequential):
    def forward(self, x):
        if get_rank() == 1:
            _sleep_once()
        return super().forward(x)


@functools.cache
def _sleep_once():
    time.sleep(10)


@pytest.mark.full
@on_ranks(2)
def test_a_compile_may_take_longer_than_the_timeout():
    dsx.compile(build_mlp())
    model = dsx.compile(SlowToCapture(*build_mlp()), zero=3, timeout=5)
    oracle = build_mlp()
    backward_on_both(model, oracle, square_loss(0))
    assert _sleep_once.cache_info().currsize == get_rank()
    assert_gradients_match(model, oracle)


class Generating(nn.Sequential):
    def generate(self, x, steps):
        for _ in range(steps):
            x = self[0](x)
        return x


@on_ranks(2)
def test_generate_may_reach_past_forward_and_needs_peers_only_for_shards():
    x, steps = draw(0), 1 + get_rank()
    expected = Generating(*build_mlp()).generate(x, steps)
    for zero in (0, 3):
        model = dsx.compile(Generating(*build_mlp()), zero=zero)
        model(x)
        if zero or get_rank() == 0:
            torch.testing.assert_close(model.generate(x, steps), expected)
        with dsx.gathered(model):
            plain = copy.deepcopy(model)
        if get_rank() == 0:
            torch.testing.assert_close(plain.generate(x, steps), expected)


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.kept = []

    def forward(self, x):
        hidden = self.up(x).tanh()
        self.kept.append(hidden.detach())
        return self.down(hidden).square().mean()


@pytest.mark.full
@on_ranks(4)
def test_split_tensors_that_are_kept_from_uneven_micro_batches():
    model, oracle = compile_beside_eager(Keeping(), tp=2, timeout=20)
    batches = [{"x": draw(n)} for n in range(1 + dsx.data_shard(model)[0])]
    dsx.forward_backward(model, batches)
    for batch in batches:
        oracle(**batch)
    torch.testing.assert_close(model.kept, oracle.kept)
