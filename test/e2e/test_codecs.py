"""The fp8 casts equal PyTorch's, and each codec equals a plain reference on buckets."""

import ctypes
import functools
import json
import math

import pytest
import torch

import dsx
import lossy
from dsx.model.engine import get_engine
from dsx.native.compiler import compile_module
from eager import count_ranks, get_rank
from kernel_checks import SIMULATOR
from launch import launch
from splitting import naming

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
NAMES = {
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}
SHAPES = [(37, 11), (0, 3), (1000,), (5,), (300, 3)]


def cast(values, dtype, target):
    source, result = (NAMES[t] for t in (values.dtype, dtype))
    text = f"""module attributes {{dsx.format = 1}} {{ dsx.func @update {{
      %x = dsx.input {{index = 0}} : {source}[s0]
      %y = dsx.cast %x : ({source}[s0]) -> {result}[s0]
      dsx.output %y {{index = 0}} : {result}[s0]
    }} }}"""
    options = json.dumps({"dp": 1, "target": target})
    function = compile_module(text, options).functions["update"]
    output = torch.empty_like(values, dtype=dtype)
    bound = [values if b.role == "INPUT" else output for b in function.bindings]
    function.executable.run("update", [len(values)], bound, [], 0, None)
    return output


@pytest.mark.parametrize("target", ["cpu", "cuda:simulated"])
@pytest.mark.parametrize("fp8", FP8)
def test_casts_of_every_16_bit_number(fp8, target):
    ctypes.CDLL(SIMULATOR, ctypes.RTLD_GLOBAL)
    largest = torch.finfo(fp8).max
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    seeded = torch.Generator().manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (2**16,), generator=seeded).int()
    for values in (
        bits.view(torch.half),
        bits.view(torch.bfloat16),
        words.view(torch.float),
    ):
        found, finite = cast(values, fp8, target), values.isfinite()
        expected = values.float().clamp(-largest, largest).to(fp8)
        assert found.view(torch.uint8)[finite].equal(expected.view(torch.uint8)[finite])
        assert not cast(found, torch.float32, target)[~finite].isfinite().any()

    codes = torch.arange(256, dtype=torch.uint8).view(fp8)
    found, expected = cast(codes, torch.float32, target), codes.float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert found[128].signbit()


def draw(shapes, rank, step):
    """Gradients of very different sizes, with a stretch of zeros and a negative one."""
    seeded = torch.Generator().manual_seed(100 * step + rank)
    drawn = [torch.randn(s, generator=seeded) * 10**i for i, s in enumerate(shapes)]
    drawn[2][:700] = 0
    drawn[2][0] = -0.0
    return drawn


def lay_out(layout, tensors):
    flat = torch.zeros(layout.elements)
    for name, start in layout.starts.items():
        tensor = tensors[int(name.split(".")[1])]
        flat[start : start + tensor.numel()] = tensor.flatten()
    return flat


def assert_same_members(layout, tensors, expected):
    inside = lay_out(layout, [torch.ones_like(tensor) for tensor in tensors]).bool()
    found = lay_out(layout, tensors)
    torch.testing.assert_close(found[inside], expected[inside], rtol=1e-6, atol=0)


def follow_reference(options, for_gradients, for_weights):
    ranks, model = count_ranks(), lossy.Probe(*SHAPES)
    dsx.compile(model, bucket_mb=0.006, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    wire = lossy.Wire(for_gradients)
    for step in range(3):
        with dsx.gathered(model):
            masters = [weight.detach().clone() for weight in model.weights]
        loss, seen = model(draw(SHAPES, get_rank(), step))
        loss.backward()
        with dsx.gathered(model, grads=True):
            found = [weight.grad.clone() for weight in model.weights]
        for number, bucket in enumerate(get_engine(model, "").parameters.buckets):
            layout, split = bucket.layout, bucket.layout.axis is not None
            weights = lay_out(layout, masters)
            if split and for_weights:
                weights = lossy.Wire(for_weights).gather(weights.view(ranks, -1), 0)
            assert_same_members(layout, seen, weights)
            terms = [lay_out(layout, draw(SHAPES, r, step)) for r in range(ranks)]
            if split:
                total = torch.cat(wire.scatter(terms, number))
            else:
                total = wire.add_up(terms, number)
            assert_same_members(layout, found, total / ranks)
        optimizer.step()
        optimizer.zero_grad()

    # An overflow on one rank reaches all, and leaves nothing behind.
    for bad in (math.inf, math.nan, 0):
        gradients = draw(SHAPES, get_rank(), 0)
        gradients[4][7, 1] = bad if get_rank() == 1 else 0
        model(gradients)[0].backward()
        with dsx.gathered(model, grads=True):
            assert model.weights[4].grad[7, 1].isfinite() == (bad == 0)
        optimizer.zero_grad()
    return torch.cat([tensor.flatten() for tensor in seen + found]).view(torch.int32)


CASES = [
    ({"fp8_comm": True}, "e5m2", None),
    ({"zero": 3, "fp8_comm": True}, "e5m2", "e4m3"),
    ({"zero": 1, "compress_grads": "int8", "compress_weights": "int8"}, "int8", "int8"),
    ({"compress_grads": "loco"}, "loco", None),
    ({"zero": 2, "compress_grads": "int4", "fp8_comm": True}, "int4", "e4m3"),
    ({"zero": 3, "compress_grads": "loco", "compress_weights": "int8"}, "loco", "int8"),
    ({"compress_grads": "int8"}, "int8", None),
]


def follow_each(cases):
    results = []
    for case in cases:
        with naming(case):
            results.append(follow_reference(*case))
    return torch.cat(results)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (3, CASES[:5]),
        *(pytest.param(n, CASES, marks=pytest.mark.full) for n in (2, 3, 4)),
    ],
)
def test_buckets_follow_the_reference_and_replicas_are_identical(ranks, cases):
    first, *others = launch(ranks, follow_each, cases)
    assert all(other.equal(first) for other in others)


def count_step_bytes(make_optimizer=dsx.optim.AdamW, **options):
    shapes = [(96, 130), (130,), (257, 64), (64,)]
    model = dsx.compile(lossy.Probe(*shapes), **options)
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        before = dsx.explain(model).bytes_sent
        model([torch.randn(shape) for shape in shapes])[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return dsx.explain(model).bytes_sent - before


def measure_ratios():
    plain, sharded = count_step_bytes(), count_step_bytes(zero=3)
    ratios = {
        name: count_step_bytes(compress_grads=name) / plain
        for name in ("int8", "int4", "loco")
    }
    ratios["fp8"] = count_step_bytes(fp8_comm=True) / plain
    ratios["fp8, zero=3"] = count_step_bytes(zero=3, fp8_comm=True) / sharded
    both = {"compress_grads": "int8", "compress_weights": "int8"}
    ratios["int8, zero=3"] = count_step_bytes(zero=3, **both) / sharded
    for name, key in [
        ("QAdam", "warmup_steps"),
        ("OneBitAdam", "freeze_step"),
        ("OneBitLamb", "freeze_step"),
        ("ZeroOneAdam", "var_freeze_step"),
    ]:
        make = functools.partial(getattr(dsx.optim, name), **{key: 1})
        ratios[name] = count_step_bytes(make) / plain
    return ratios


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.full)])
def test_bytes_at_the_transport(ranks):
    for ratios in launch(ranks, measure_ratios):
        for name, ratio in ratios.items():
            most = 0.04 if "One" in name else 0.15 if name in ("int4", "loco") else 0.27
            assert 0.8 * most < ratio <= most, ratios
