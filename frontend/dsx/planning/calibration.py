"""Measures the devices and the links of a job into the text of a cluster's file.

All ranks run each probe at once, as they would in training, and the slowest counts.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from dsx.capture.ir import Type
from dsx.capture.update_builder import UpdateBuilder
from dsx.distributed.ranks import Ranks
from dsx.distributed.topology import count_host_ranks
from dsx.native import devices, memory
from dsx.native.compiler import compile_module
from dsx.native.program import Axis
from dsx.options import Options

# Those of the H100's preset. A thread of the host cannot measure them.
_GPU_OVERLAPS = {"host_link": 0.8, "network": 0.9}


class Probe(NamedTuple):
    """A small compiled program, whose time tells what a device achieves."""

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


def _probe_layer(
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


def _probe_attention(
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


def _probe_memory(elements: int, device: torch.device) -> Probe:
    b, vector = UpdateBuilder(), Type(torch.float32, (elements,))
    b.output(b.input(vector) + b.input(vector))
    return Probe(_load(b, device), 12 * elements)


def _repeat(probe: Probe, times: int) -> Probe:
    def run() -> None:
        for _ in range(times):
            probe.run()

    return Probe(run, times * probe.amount, probe.thinness)


def _probe_overhead(device: torch.device) -> Probe:
    """A chain of matmuls and kernels that have next to nothing to do."""
    b, pairs, small = UpdateBuilder(), 128, Type(torch.float32, (8, 8))
    x, weight = b.input(small), b.input(small)
    for _ in range(pairs):
        x = b.unary("tanh", b.one("matmul", [x, weight], small))
    b.output(x)
    return Probe(_load(b, device), 2 * pairs)


class _Stopwatch:
    def __init__(self, ranks: Ranks, rounds: int) -> None:
        self._ranks, self._rounds = ranks, rounds

    def _time(self, run: Callable[[], None]) -> float:
        device = self._ranks.device
        self._ranks.exchange(None, "the start of a probe")
        start = time.perf_counter()
        run()
        if device != devices.CPU:
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    def time(self, runs: Mapping[str, Callable[[], None]]) -> dict[str, float]:
        """They take turns, after a round that warms them up."""
        own = [[self._time(r) for r in runs.values()] for _ in range(self._rounds + 1)]
        everyone = self._ranks.exchange(own[1:], "the times of the probes")
        slowest = torch.tensor(everyone, device="cpu").amax(0).T.tolist()
        return dict(zip(runs, map(median, slowest), strict=True))


def _fit_rate(
    times: Mapping[str, float], found: Mapping[str, Probe], wide: str, thin: str
) -> tuple[float, float]:
    """The rate for large operands, and the size at which it is halved."""
    first, second = (times[name] / found[name].amount for name in (wide, thin))
    slope = max(second - first, 0) / (found[thin].thinness - found[wide].thinness)
    best = max(first - slope * found[wide].thinness, first / 2)
    return 1 / best, slope / best


def _find_cache_bytes() -> int:
    """Those of the second level, which a core has to itself."""
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return max(int(size.strip().removesuffix("K")), 64) << 10
    return 1 << 20


def _measure_device(watch: _Stopwatch, device: torch.device) -> Iterator[str]:
    on_cpu = device == devices.CPU
    side, usual = (1024, torch.float32) if on_cpu else (4096, torch.bfloat16)
    cache = _find_cache_bytes()
    types = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    found = {
        name: _probe_layer(side, side, 1, dtype, device)
        for name, dtype in types.items()
    }
    found |= {
        "thin": _probe_layer(side // 8, side // 2, 16, usual, device),
        "long": _probe_attention(1, side, usual, device),
        "short": _probe_attention(16, side // 8, usual, device),
        "memory": _probe_memory(1 << (24 if on_cpu else 26), device),
        "cache": _repeat(_probe_memory(cache // 24, device), 64),
        "ops": _probe_overhead(device),
    }
    times = watch.time({name: probe.run for name, probe in found.items()})
    wide = "fp32" if on_cpu else "bf16"
    rate, half_side = _fit_rate(times, found, wide, "thin")
    attention, half_length = _fit_rate(times, found, "long", "short")
    for name in types:
        yield f"{name}: {rate * times[wide] / times[name] / 1e9:.4g} GFLOP/s"
    for name in ("memory", "cache")[: 1 + on_cpu]:
        yield f"{name}_bandwidth: {found[name].amount / times[name] / 1e9:.4g} GB/s"
    if on_cpu:
        yield f"cache: {cache >> 10} KiB"
    yield f"op_overhead: {times['ops'] / found['ops'].amount * 1e6:.3g} us"
    yield f"half_side: {half_side:.0f}"
    yield f"half_length: {half_length:.0f}"
    yield f"efficiency:\n  attention: {min(attention / rate, 1):.3g}"


def _measure_overlap(
    watch: _Stopwatch, send: Callable[[], None], seconds: float
) -> float:
    """The share of a transfer's time that computation beside it does not lose."""
    layer = _probe_layer(256, 512, 1, torch.float32, devices.CPU).run
    count = round(1.5 * seconds / watch.time({"": layer})[""]) + 1

    def compute() -> None:
        for _ in range(count):
            layer()

    def both() -> None:
        sender = threading.Thread(target=send)
        sender.start()
        compute()
        sender.join()

    times = watch.time({"alone": compute, "both": both})
    return min(max(1 - (times["both"] - times["alone"]) / seconds, 0), 1)


def _measure_link(
    watch: _Stopwatch, ranks: Ranks, axis: int, name: str
) -> Iterator[str]:
    mesh, count, device = ranks.mesh, ranks.locate(axis)[1], ranks.device
    assert mesh is not None

    def prepare(elements: int, repeats: int) -> Callable[[], None]:
        whole = memory.allocate([count * elements], torch.float32, device).zero_()
        piece = memory.allocate([elements], torch.float32, device).zero_()

        def run() -> None:
            for _ in range(repeats):
                mesh.collective("ALL_GATHER", axis, piece, whole, "a probe", False)
                mesh.collective("REDUCE_SCATTER", axis, whole, piece, "a probe", False)

        return run

    elements, repeats = (1 << (22 if device == devices.CPU else 26)) // count, 8
    send = prepare(elements, 1)
    times = watch.time({"large": send, "small": prepare(16, repeats)})
    latency, seconds = times["small"] / (2 * repeats), times["large"] / 2
    bandwidth = 4 * elements * (count - 1) / max(seconds - latency, seconds / 2)
    overlap = _GPU_OVERLAPS[name]
    if device == devices.CPU:
        overlap = _measure_overlap(watch, send, times["large"])
    yield f"{name}:\n  bandwidth: {bandwidth / 1e9:.4g} GB/s"
    yield f"  latency: {latency * 1e6:.3g} us\n  overlap: {overlap:.2f}"


def find_free_host_memory() -> int:
    found = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
    free = int(found[1]) * 1024 if found else 0
    # A container may have less than its host.
    with contextlib.suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup")
        used = re.search(r"^anon (\d+)", (group / "memory.stat").read_text(), re.M)
        limit = int((group / "memory.max").read_text())
        free = min(free, limit - int(used[1]) if used else limit)
    return free


def describe_memory(ranks: Ranks, held: int = 0) -> str:
    """The line for what every rank can spare now, and has `held` for the model."""
    if ranks.device == devices.CPU:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        own = 0.85 * find_free_host_memory() / neighbours
    else:
        cached = torch.accelerator.memory_reserved(ranks.device)
        cached -= torch.accelerator.memory_allocated(ranks.device)
        own = 0.95 * (torch.accelerator.get_memory_info(ranks.device)[0] + cached)
    return f"memory: {min(ranks.exchange(own + held, 'the memory')) / 2**20:.0f} MiB\n"


def describe_speeds(ranks: Ranks, rounds: int) -> str:
    """All the other lines. `ranks` must have no other use, as this arranges them."""
    in_host = count_host_ranks(ranks)
    hosts, watch = ranks.count // in_host, _Stopwatch(ranks, rounds)
    lines = [f"target: {devices.find_target(ranks.device)}", f"hosts: {hosts}"]
    lines += [f"ranks_per_host: {in_host}", *_measure_device(watch, ranks.device)]
    sizes = {"network": hosts, "host_link": in_host}
    axes = [Axis(name, size) for name, size in sizes.items() if size > 1]
    ranks.arrange(axes)
    for axis, (name, *_) in enumerate(axes):
        lines += _measure_link(watch, ranks, axis, name)
    devices.release_arena(ranks.device)
    return "\n".join(lines) + "\n"


def connect(count: int, like: Options, device: torch.device) -> Ranks:
    """Ranks for `describe_speeds`, over the transport that `like` asks for."""
    ranks = Ranks(Options(dp=count, transport=like.transport, timeout=like.timeout))
    ranks.use_device(device)
    return ranks
