"""Whole models under fp8, ZeRO++ and hierarchical collectives."""

import copy
import ctypes
import functools
import math
import re

import pytest
import torch
from torch import nn

import dsx
import lossy
import models
import splitting
from dsx.model.engine import get_engine
from eager import get_rank
from kernel_checks import SIMULATOR
from launch import launch
from splitting import naming

# Heads of 64, as real models have: each row of a message has a scale.
WIDE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2}


def run_step(name, options, **settings):
    """The gradients of a step on micro-batches, and the bytes that it sent."""
    model = dsx.compile(models.build(name, **WIDE | settings), **options)
    seed = dsx.data_shard(model)[0]
    batches = [models.batch(name, 3, 45 + i, seed + 9 * i, padded=True) for i in (0, 1)]
    optimizer = dsx.optim.SGD(model.parameters(), lr=0)
    for _ in range(2):
        optimizer.zero_grad()
        before = dsx.explain(model).bytes_sent
        dsx.forward_backward(model, batches)
        sent = dsx.explain(model).bytes_sent - before
        optimizer.step()
    with dsx.gathered(model, grads=True):
        return torch.cat([p.grad.flatten() for p in model.parameters()]), sent


def stay_close(name, options, lossy_options, most_bytes, most_error=0.2, **settings):
    exact, plain = run_step(name, options, **settings)
    found, sent = run_step(name, options | lossy_options, **settings)
    error = float((found - exact).norm() / exact.norm())
    assert 1e-3 < error < most_error
    assert sent <= most_bytes * plain, sent / plain
    return found


def run_each(cases):
    results = []
    for name, options, lossy_options, most_bytes, *settings in cases:
        with naming((name, options, lossy_options)):
            more = settings[0] if settings else {}
            results.append(stay_close(name, options, lossy_options, most_bytes, **more))
    return torch.cat(results)


FP8 = {"fp8_comm": True}
BF16, CLOSE = {"reduce_dtype": "bf16"}, {"most_error": 4e-3}
ZERO_PLUS = {"compress_weights": "int8", "compress_grads": "loco"}
EXPERTS = {"num_experts_per_tok": 4}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [("llama", {"tp": 2}, FP8, 0.27), ("llama", {"pp": 2}, FP8, 0.4)]),
        (
            2,
            [
                ("llama", {}, BF16, 0.51, CLOSE),
                ("llama", {"zero": 2}, BF16, 0.7, CLOSE),
            ],
        ),
        full(
            2,
            [
                ("llama", {"sp": 2}, FP8, 0.27),
                ("llama", {"sp": 2, "sp_mode": "ring"}, FP8, 0.27),
                ("mixtral", {"ep": 2}, FP8, 0.27, EXPERTS),
                ("bert", {"tp": 2}, FP8, 0.27),
                ("vit", {"tp": 2}, FP8, 0.27),
                ("llama", {"zero": 3, "precision": "bf16"}, FP8, 0.4),
                ("llama", {"zero": 2, "precision": "fp16"}, ZERO_PLUS, 0.25),
                ("llama", {"zero": 3, "memory_budget": "1GiB"}, ZERO_PLUS, 0.2),
                ("llama", {"tp": 2, "precision": "bf16"}, {"fp8_matmul": True}, 1),
                ("llama", {"pp": 2, "schedule": "zb"}, {"fp8_matmul": True}, 1),
            ],
        ),
        full(
            4,
            [
                ("llama", {"pp": 4}, FP8, 1, {"num_hidden_layers": 4}),
                (
                    "llama",
                    {"pp": 2, "zero": 3},
                    FP8,
                    0.27,
                    {"tie_word_embeddings": True},
                ),
                ("llama", {"tp": 2, "zero": 1}, FP8, 0.27),
                ("llama", {"sp": 2, "zero": 3}, ZERO_PLUS | FP8, 0.27),
                ("llama", {"zero": 3, "shard_size": 2}, ZERO_PLUS, 0.27),
            ],
        ),
    ],
)
def test_gradients_stay_close_on_far_fewer_bytes(ranks, cases):
    first, *others = launch(ranks, run_each, cases, timeout=600)
    assert all(other.equal(first) for other in others)


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(300, 300, bias=False), nn.Linear(300, 2)

    def forward(self, x):
        return self.second(self.first(x)).square().mean()


def send_rows():
    model = Stages()
    oracle, x = copy.deepcopy(model), torch.randn(256, 300)
    dsx.compile(model, pp=2, cut_at=["second"], fp8_comm=True)
    model(x)
    before = dsx.explain(model).bytes_sent
    model(x).backward()
    sent = dsx.explain(model).bytes_sent - before
    assert sent <= 0.27 * 256 * 300 * 4

    def round_rows(codec, rows):
        return torch.stack([lossy.round_trip(codec, row) for row in rows.detach()])

    hidden = oracle.first(x)
    arrived = round_rows("e4m3", hidden).requires_grad_()
    oracle.second(arrived).square().mean().backward()
    hidden.backward(round_rows("e5m2", arrived.grad))
    with dsx.gathered(model, grads=True):
        for found, expected in zip(
            model.parameters(), oracle.parameters(), strict=True
        ):
            assert (found.grad - expected.grad).norm() < 2e-3 * expected.grad.norm()


def skip_an_overflow():
    model = dsx.compile(Stages(), zero=3, precision="fp16", fp8_comm=True)
    optimizer = dsx.optim.AdamW(model.parameters())
    for size in (1, math.inf if get_rank() else 1, 1):
        (model(torch.randn(4, 300)) * size).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert dsx.explain(model).skipped_steps == 1
    assert model(torch.ones(4, 300)).isfinite()


def measure_the_link():
    model = dsx.compile(nn.Linear(3000, 3000))
    return get_engine(model, "").options.link_bytes


def run_small_cases():
    send_rows()
    skip_an_overflow()
    lossy.pretend_hosts(1 + get_rank())
    with pytest.raises(dsx.Error, match="same number of ranks on each host"):
        dsx.compile(Stages(), zero=3, host_copy=True)
    return measure_the_link()


def test_messages_overflows_and_the_link():
    first, second = launch(2, run_small_cases)
    assert first == second > 0


def list_axes(model, function):
    """The axes of the gathers that a function's part of the report lists."""
    part = re.search(rf"\n  {function}.*((\n    .*)*)", str(dsx.explain(model)))[1]
    return set(re.findall(r"all_gather of .* over (\S+),", part))


def train_on_two_hosts(cases, in_host):
    lossy.pretend_hosts(in_host)
    for name, options, forward, backward in cases:
        with naming(options):
            model = splitting.train(name, options)
            if forward is not None:
                assert list_axes(model, "forward") == forward
                assert list_axes(model, "backward") >= backward
    with naming("ZeRO++"):
        return stay_close("llama", {"zero": 3}, ZERO_PLUS, 0.27)


BOTH = {"dp%2", "dp/2"}


def copy_in_host():
    lossy.pretend_hosts(2)
    model = splitting.train("llama", {"zero": 3, "host_copy": True})
    assert list_axes(model, "forward") == BOTH
    assert list_axes(model, "backward") == {"dp%2"}


@pytest.mark.full
def test_a_host_copy_keeps_the_backward_gathers_inside_hosts():
    launch(4, copy_in_host)


@pytest.mark.full
@pytest.mark.parametrize(
    ("ranks", "in_host", "cases"),
    [
        (
            4,
            2,
            [
                ("gpt2", {}, set(), {"dp%2"}),
                ("gpt2", {"zero": 1}, BOTH, set()),
                ("llama", {"zero": 3}, BOTH, BOTH),
                ("llama", {"zero": 3, "sp": 2}, None, None),
                ("mixtral", {"zero": 3, "ep": 2}, None, None),
            ],
        ),
        (6, 3, [("llama", {"zero": 2}, {"dp%3", "dp/3"}, set())]),
        (8, 2, [("gpt2", {"zero": 3, "pp": 2}, None, None)]),
    ],
)
def test_hierarchical_collectives_are_exact(ranks, in_host, cases):
    first, *others = launch(ranks, train_on_two_hosts, cases, in_host, timeout=600)
    assert all(other.equal(first) for other in others)


def multiply(left, left_codec, right, right_codec):
    a, a_scale = lossy.round_scaled(left_codec, left, left.abs().max())
    b, b_scale = lossy.round_scaled(right_codec, right, right.abs().max())
    return a @ b * (a_scale * b_scale)


@pytest.mark.parametrize("target", ["cpu", "cuda:simulated"])
def test_fp8_matmul_rounds_its_operands_and_reports_other_shapes(target):
    """The second target calls libtorch's scaled product, as a GPU does."""
    ctypes.CDLL(SIMULATOR, ctypes.RTLD_GLOBAL)
    torch.manual_seed(0)
    model = nn.ModuleDict({"fits": nn.Linear(48, 32), "odd": nn.Linear(48, 20)})
    model.forward = lambda x: (model.fits(x), model.odd(x.detach()))
    engine = get_engine(dsx.compile(model, fp8_matmul=True), "")
    engine.builder.amend(target=target)
    weight, bias = model.fits.weight.detach().clone(), model.fits.bias.detach().clone()
    for rows, size in ((21, 1), (32, 1e-4), (5, 0)):
        x, cotangent = (
            torch.randn(rows, 48).requires_grad_(),
            torch.randn(rows, 32) * size,
        )
        model.zero_grad()
        y, odd = model.forward(x)
        y.backward(cotangent)
        close = functools.partial(torch.testing.assert_close, rtol=1e-5)
        close(y, multiply(x.detach(), "e4m3", weight.T, "e4m3") + bias, atol=1e-5)
        close(x.grad, multiply(cotangent, "e5m2", weight, "e4m3"), atol=1e-5 * size)
        expected = multiply(cotangent.T, "e5m2", x.detach(), "e4m3")
        close(model.fits.weight.grad, expected, atol=1e-5 * size)
        close(model.fits.bias.grad, cotangent.sum(0), atol=1e-5 * size)
        close(odd, model.odd(x), atol=1e-5)
    assert re.search("a matmul stays out of fp8.*: odd", str(dsx.explain(model)))
