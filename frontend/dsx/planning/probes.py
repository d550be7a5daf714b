"""Small compiled programs, whose times tell what a device achieves."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from dsx.native import devices, memory
from dsx.native.compiler import compile_module
from dsx.native.update_modules import format_element, write_module
from dsx.options import Options


class Probe(NamedTuple):
    run: Callable[[], None]
    amount: float
    """The FLOPs, bytes or ops of one run."""
    thinness: float = 0.0
    """See Effort.h."""


def _load(
    inputs: Sequence[str],
    lines: Sequence[str],
    outputs: Sequence[tuple[str, str]],
    device: torch.device,
    copies: int = 1,
) -> Callable[[], None]:
    """`inputs` are the types of %i0, %i1 and so on. A run calls the function once for
    each of `copies` sets of tensors, so that caches hold as little as in a model."""
    heads = [
        f"%i{index} = dsx.input {{index = {index}}} : {type_}"
        for index, type_ in enumerate(inputs)
    ]
    tails = [
        f"dsx.output {value} {{index = {index}}} : {type_}"
        for index, (value, type_) in enumerate(outputs)
    ]
    options = Options(target=devices.find_target(device)).to_json()
    text = write_module([*heads, *lines, *tails], mesh=())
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
    """The three products of a square linear layer."""
    element = format_element(dtype)
    batch, turned = f"{element}[{rows}, {width}]", f"{element}[{width}, {rows}]"
    weight, swap = f"{element}[{width}, {width}]", "{permutation = array<i64: 1, 0>}"
    lines = [
        f"%wt = dsx.transpose %i2 {swap} : ({weight}) -> {weight}",
        f"%y = dsx.matmul %i0, %wt : ({batch}, {weight}) -> {batch}",
        f"%dx = dsx.matmul %i1, %i2 : ({batch}, {weight}) -> {batch}",
        f"%dyt = dsx.transpose %i1 {swap} : ({batch}) -> {turned}",
        f"%dw = dsx.matmul %dyt, %i0 : ({turned}, {batch}) -> {weight}",
    ]
    outputs = [("%y", batch), ("%dx", batch), ("%dw", weight)]
    run = _load([batch, batch, weight], lines, outputs, device, copies)
    return Probe(run, 6 * rows * width**2 * copies, 1 / rows + 2 / width)


def probe_attention(
    rows: int, length: int, dtype: torch.dtype, device: torch.device
) -> Probe:
    """Causal attention and its backward."""
    heads, width = 8, 64 if device == devices.CPU else 128
    shape = f"{rows}, {heads}, {length}"
    each, sums = f"{format_element(dtype)}[{shape}, {width}]", f"f32[{shape}]"
    three, settings = ", ".join([each] * 3), "{scale = 0.125, causal}"
    lines = [
        f"%y, %sums = dsx.attention %i0, %i1, %i2 {settings} "
        f": ({three}) -> {each}, {sums}",
        f"%dq, %dk, %dv = dsx.attention_grad %i3, %y, %sums, %i0, %i1, %i2 {settings} "
        f": ({each}, {each}, {sums}, {three}) -> {three}",
    ]
    outputs = [(name, each) for name in ("%dq", "%dk", "%dv")]
    run = _load([each] * 4, lines, outputs, device)
    return Probe(run, 7 * rows * heads * length**2 * width, 1 / length)


def probe_memory(elements: int, device: torch.device) -> Probe:
    type_ = f"f32[{elements}]"
    lines = [f"%sum = dsx.add %i0, %i1 : {type_}"]
    run = _load([type_] * 2, lines, [("%sum", type_)], device)
    return Probe(run, 12 * elements)


def repeat(probe: Probe, times: int) -> Probe:
    def run() -> None:
        for _ in range(times):
            probe.run()

    return Probe(run, times * probe.amount, probe.thinness)


def probe_overhead(device: torch.device) -> Probe:
    """A chain of products and kernels that have next to nothing to do."""
    pairs, type_, lines = 128, "f32[8, 8]", []
    for number, (last, new) in enumerate(
        itertools.pairwise(["%i0", *(f"%x{n}" for n in range(pairs))])
    ):
        lines.append(f"%y{number} = dsx.matmul {last}, %i1 : {type_}")
        lines.append(f"{new} = dsx.tanh %y{number} : {type_}")
    outputs = [(f"%x{pairs - 1}", type_)]
    return Probe(_load([type_] * 2, lines, outputs, device), 2 * pairs)
