"""Small compiled programs, whose times tell what a device achieves."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from dsx.capture.ir import Type
from dsx.capture.update_builder import UpdateBuilder
from dsx.native import devices, memory
from dsx.native.compiler import compile_module
from dsx.options import Options


class Probe(NamedTuple):
    run: Callable[[], None]
    amount: float
    """The FLOPs, bytes or ops of one run."""
    thinness: float = 0.0
    """See OpCost.h."""


def _load(
    b: UpdateBuilder, device: torch.device, copies: int = 1
) -> Callable[[], None]:
    """A run calls the function once for each of `copies` sets of tensors, so that
    caches hold as little as in a model."""
    text, options = b.mlir(), Options(target=devices.find_target(device)).to_json()
    function = compile_module(text, options, device).functions["update"]
    sets = [
        [
            memory.allocate(shape, binding.dtype, device).fill_(0.01)
            for binding, shape in zip(
                function.bindings, function.shapes(()), strict=True
            )
        ]
        for _ in range(copies)
    ]

    def run() -> None:
        for tensors in sets:
            function.executable.run("update", (), tensors, (), 0, None)

    return run


def probe_layer(
    rows: int, width: int, copies: int, dtype: torch.dtype, device: torch.device
) -> Probe:
    """The three matmuls of a square linear layer."""
    b, batch, square = (
        UpdateBuilder(),
        Type(dtype, (rows, width)),
        Type(dtype, (width, width)),
    )
    x, dy, weight = map(b.input, (batch, batch, square))
    b.output(
        b.one("matmul", [x, b.transpose(weight, (1, 0))], batch),
        b.one("matmul", [dy, weight], batch),
        b.one("matmul", [b.transpose(dy, (1, 0)), x], square),
    )
    run = _load(b, device, copies)
    return Probe(run, 6 * rows * width**2 * copies, 1 / rows + 2 / width)


def probe_attention(
    rows: int, length: int, dtype: torch.dtype, device: torch.device
) -> Probe:
    """Causal attention and its backward."""
    heads, width = 8, 64 if device == devices.CPU else 128
    b, each = UpdateBuilder(), Type(dtype, (rows, heads, length, width))
    *three, dy = map(b.input, [each] * 4)
    sums, settings = (
        Type(torch.float32, each.shape[:3]),
        {"scale": 0.125, "causal": True},
    )
    results = b.emit("attention", three, [each, sums], settings)
    b.output(*b.emit("attention_grad", [dy, *results, *three], [each] * 3, settings))
    run = _load(b, device)
    return Probe(run, 7 * rows * heads * length**2 * width, 1 / length)


def probe_memory(elements: int, device: torch.device) -> Probe:
    b, vector = UpdateBuilder(), Type(torch.float32, (elements,))
    b.output(b.input(vector) + b.input(vector))
    return Probe(_load(b, device), 12 * elements)


def repeat(probe: Probe, times: int) -> Probe:
    def run() -> None:
        for _ in range(times):
            probe.run()

    return Probe(run, times * probe.amount, probe.thinness)


def probe_overhead(device: torch.device) -> Probe:
    """A chain of matmuls and kernels that have next to nothing to do."""
    b, pairs, small = UpdateBuilder(), 128, Type(torch.float32, (8, 8))
    x, weight = b.input(small), b.input(small)
    for _ in range(pairs):
        x = b.unary("tanh", b.one("matmul", [x, weight], small))
    b.output(x)
    return Probe(_load(b, device), 2 * pairs)
