"""Linear attention and Mamba, as `dsx.scan` and `dsx.causal_conv`."""

import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dsx
import models
from dsx.capture import capture
from dsx.capture.scans import ops
from eager import (
    assert_gradients_match,
    assert_tensors_match,
    backward_on_both,
    compile_beside_eager,
    list_gradients,
)
from launch import launch

_FULL = pytest.mark.full


def _build(name):
    model = models.build(name, use_cache=False)
    if not getattr(sys.modules[type(model).__module__], "causal_conv1d_fn", None):
        pytest.skip("this release of transformers has its scans inside its layers")
    return model


def _recur(query, key, value, decay, state, beta):
    """Token by token."""
    outputs, each = [], value.shape[2] // key.shape[2]
    query, key = (x.repeat_interleave(each, 2) for x in (query, key))
    for t in range(value.shape[1]):
        state, new = state * decay[:, t].exp().unsqueeze(3), value[:, t]
        if beta is not None:
            new = beta[:, t] * (new - torch.einsum("bhde,bhd->bhe", state, key[:, t]))
        state = state + key[:, t].unsqueeze(3) * new.unsqueeze(2)
        outputs.append(torch.einsum("bhde,bhd->bhe", state, query[:, t]))
    return torch.stack(outputs, 1), state


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(0, 2**31),
    st.integers(1, 21),
    st.sampled_from([1, 4, 8, 64]),
    st.sampled_from([(1, 1), (1, 3), (2, 4)]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([0.1, 100]),
)
def test_chunks_give_what_single_tokens_do(seed, length, chunk, heads, flags, rate):
    (groups, heads), (by_row, is_delta, is_packed) = heads, flags
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.rand(2, *shape, generator=generator, dtype=torch.float64)

    decay = -rate * draw(length, heads, 3 if by_row else 1)
    decay.masked_fill_(draw(length, 1, 1) < 0.2 * is_packed, -torch.inf)
    operands = [draw(length, groups, 3) - 0.5 for _ in range(2)]
    operands += [draw(length, heads, 5), decay, draw(heads, 3, 5)]
    operands += [draw(length, heads, 1)] * is_delta
    cotangents = draw(length, heads, 5), draw(heads, 3, 5)
    given = [*(each.requires_grad_() for each in operands), None][:6]
    found, expected = (
        [*results, *torch.autograd.grad(results, operands, cotangents)]
        for results in (ops.scan(*given, chunk)[:2], _recur(*given))
    )
    torch.testing.assert_close(found, expected)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 5))
def test_a_convolution_stays_inside_its_segment(lengths, width):
    torch.manual_seed(0)
    x = torch.randn(2, sum(lengths), 3, requires_grad=True)
    weight = torch.randn(3, width, requires_grad=True)
    numbers = torch.repeat_interleave(torch.tensor(lengths))[None, :, None]
    padded = (
        nn.functional.pad(part.mT, (width - 1, 0)) for part in x.split(lengths, 1)
    )
    parts = [nn.functional.conv1d(part, weight[:, None], groups=3) for part in padded]
    found, expected = (
        [y, *torch.autograd.grad(y.sin().sum(), [x, weight])]
        for y in (ops.causal_conv(x, weight, numbers), torch.cat(parts, 2).mT)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "name", ["mamba2", *(pytest.param(n, marks=_FULL) for n in ("qwen3_next", "mamba"))]
)
def test_one_compile_serves_twenty_lengths(name):
    model, oracle = compile_beside_eager(_build(name))
    for length in (9, 2, 3, 4, 63, 64, 65, 128, 129, 200, *range(10, 60, 5)):
        batch = models.batch(name, 2, length, seed=length)
        backward_on_both(model, oracle, lambda m, _, b=batch: m(**b).loss)
        assert_gradients_match(model, oracle)
    report = dsx.explain(model)
    assert (report.compiles, report.graph_breaks) == (1, 0)


@_FULL
@pytest.mark.parametrize("name", ["qwen3_next", "mamba2", "mamba"])
def test_the_ir_does_not_depend_on_the_length(name):
    model = _build(name)
    short, long = (capture(model, models.batch(name, 2, n)).mlir() for n in (9, 1000))
    assert "dsx.scan_grad" in short
    assert short == long


def _split(name, options, dump_dir):
    model, oracle = compile_beside_eager(_build(name), **options, dump_dir=dump_dir)
    for length in (70, 13):

        def compute_loss(model, rank, length=length):
            return model(**models.batch(name, 2, length, rank, padded=True)).loss

        backward_on_both(model, oracle, compute_loss)
        assert_gradients_match(model, oracle)
    assert dsx.explain(model).compiles == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_next", {"tp": 2}),
        *(
            pytest.param(name, options, marks=_FULL)
            for name in ("qwen3_next", "mamba2", "mamba")
            for options in (
                {"tp": 2},
                {"sp": 2},
                {"zero": 3, "recompute": "full"},
                {"pp": 2},
            )
            if (name, options) != ("qwen3_next", {"tp": 2})
        ),
    ],
    ids=str,
)
def test_ranks_share_the_heads(name, options, tmp_path):
    _build(name)
    launch(2, _split, name, options, tmp_path)
    if options.keys() & {"tp", "sp"}:
        last = max(tmp_path.glob("*sharding.mlir")).read_text()
        heads = re.findall(r"= dsx.scan .* -> f32\[s0, s1, (\d+),", last)
        assert set(heads) == {"16" if name == "mamba" else "2"}


@_FULL
@pytest.mark.parametrize("name", ["qwen3_next", "mamba2"])
def test_packed_sequences_do_not_see_each_other(name):
    model, oracle = compile_beside_eager(_build(name))
    lengths = torch.tensor([5, 70, 1, 12])
    tokens = models.batch(name, 1, 88)["input_ids"]
    bounds = nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    numbers = torch.repeat_interleave(lengths)
    packing = {"seq_idx": numbers[None].int()}
    if name == "qwen3_next":
        positions = torch.arange(88) - bounds[numbers]
        packing |= {"cu_seq_lens_q": bounds, "position_ids": positions[None]}
    found = model(tokens, **packing).logits
    parts = [oracle(part).logits for part in tokens.split(lengths.tolist(), 1)]
    for logits in (found, expected := torch.cat(parts, 1)):
        logits.sin().mean().backward()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert_tensors_match(list_gradients(model), list_gradients(oracle))


@_FULL
def test_a_scan_that_computes_something_else_is_left_alone(monkeypatch):
    model, oracle = compile_beside_eager(_build("mamba2"))
    module = sys.modules[type(model).__module__]
    original = module.mamba2_chunk_scan
    monkeypatch.setattr(
        module, "mamba2_chunk_scan", lambda *args, **more: 2 * original(*args, **more)
    )
    backward_on_both(model, oracle, lambda m, _: m(**models.batch("mamba2", 2, 9)).loss)
    assert_gradients_match(model, oracle)
