"""Faults planted in real compiles, all of which the verifiers must catch."""

import bisect
import collections
import itertools
import random
import re
import subprocess

import pytest
import torch

import dsx
from dsx.native import runtime
from dsx.native.compiler import DSX_OPT, run_compiler
from faults import generic_ir, in_ir, in_program
from programs.network import Network, make_batch

BLOCKS = [
    {"kind": "attention", "wiring": "normed", "order": "causal", "bias": True},
    {"kind": "mlp", "wiring": "normed", "bias": True, "copies": 2},
    {"kind": "norm", "over": "batch"},
    {"kind": "ops", "first": "sequence_mean", "second": "whole_mean", "third": "gram"},
    {"kind": "experts"},
]
QUICK = [
    "--zero3 --dp 4 --shard-size 2 --tp 2 --offload parameters --offload-dir .",
    "--zero2 --dp 4 --ep 2 --sp 2 --sp-mode ring",
    "--zero1 --pp 2 --tp 2 --schedule zb",
]
MORE = [
    "--dp 2",
    "--zero1",
    "--zero3 --recompute full",
    "--zero3 --precision bf16 --dp 4 --fp8-comm",
    "--zero2 --precision bf16 --compress-grads int8",
    "--zero3 --offload optimizer,parameters,activations --offload-dir .",
    "--tp 3",
    "--sp 2 --tp 2 --zero3",
    "--sp 3 --dp 2 --ep 2",
    "--pp 3 --dp 2",
    "--pp 2 --zero3 --schedule interleaved --sp 2",
    "--pp 2 --zero2 --schedule zbv --ep 2",
]
STRATEGIES = [
    pytest.param(QUICK, 4, id="quick"),
    pytest.param(QUICK + MORE, 8, id="full", marks=pytest.mark.full),
]
SYMBOLS = [3, 9, 5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    network = Network({"words": 64, "head": "tied"}, BLOCKS)
    inputs, labels = make_batch(network.settings, 0, *SYMBOLS)
    path = tmp_path_factory.mktemp("faults")
    dsx.export(network, {**inputs, "labels": labels}, path / "model.mlir")
    return path


def compile_model(folder, strategy, *flags):
    return run_compiler("model.mlir", *strategy.split(), *flags, folder=folder)


def choose(places, count, seed):
    places = list(places)
    return random.Random(seed).sample(places, min(count, len(places)))


def verify(texts):
    """The first error in each module, or None."""
    passes = ["--dsx-verify", "--dsx-verify-pipeline", "--split-input-file"]
    result = subprocess.run(
        [DSX_OPT, *passes, "-o", "/dev/null"],
        input="// -----\n".join(texts),
        capture_output=True,
        text=True,
    )
    assert result.returncode in (0, 1), result.stderr
    ends = list(itertools.accumulate(text.count("\n") + 1 for text in texts))
    errors = [None] * len(texts)
    for line, error in re.findall(r"<stdin>:(\d+):\d+: error: (.*)", result.stderr):
        number = bisect.bisect(ends, int(line))
        errors[number] = errors[number] or error
    return errors


def assert_all_caught(faults, outcomes):
    """`outcomes` has each planted fault, its place, and its error or None."""
    missed = [f"{fault.__name__}: {place}" for fault, place, e in outcomes if not e]
    assert not missed, "\n".join(missed)
    counts = collections.Counter(fault.__name__ for fault, _, _ in outcomes)
    print(f"caught {counts.total()}: {dict(counts)}")
    assert counts.keys() == {fault.__name__ for fault in faults}


@pytest.mark.parametrize(("strategies", "count"), STRATEGIES)
def test_faults_in_the_ir(folder, strategies, count):
    outcomes = []
    for strategy in strategies:
        lines = generic_ir.parse(
            compile_model(folder, strategy, "--mlir-print-op-generic")
        )
        module = in_ir.Module(lines)
        planted = [
            (fault, f"{strategy}: {place}", generic_ir.write(plant()))
            for fault in in_ir.FAULTS
            for place, plant in choose(fault(module), count, strategy)
        ]
        sound, *errors = verify([generic_ir.write(lines), *(p[2] for p in planted)])
        assert sound is None
        for (fault, place, _), error in zip(planted, errors, strict=True):
            # Not the parser's, nor MLIR's own.
            assert not error or re.match(r"'dsx\.\w+' op |rank \d|.*deadlock", error), (
                place
            )
            outcomes.append((fault, place, error))
    assert_all_caught(in_ir.FAULTS, outcomes)


def load(file, name):
    """The error from loading a program and planning a function, or None."""
    try:
        runtime.Executable(file).arena_bytes(name, SYMBOLS)
    except dsx.Error as error:
        return str(error)
    return None


@pytest.mark.parametrize(("strategies", "count"), STRATEGIES)
def test_faults_in_programs(folder, strategies, count):
    outcomes = []
    for strategy in strategies:
        cache = f"--kernel-cache={dsx.native.cache.get_cache_folder()}"
        compile_model(folder, strategy, "--emit=program", cache, "-o", "program.dsx")
        functions = in_program.list_functions((folder / "program.dsx").read_bytes())
        for each in functions:
            assert load(each.write(each.instructions), each.name) is None
        for fault in in_program.FAULTS:
            places = [(f.name, *place) for f in functions for place in fault(f)]
            for name, place, plant in choose(places, count, strategy):
                error = load(plant(), name)
                assert not error or re.search("in flight|awaited|written", error), error
                outcomes.append((fault, f"{strategy}: {place}", error))
    assert_all_caught(in_program.FAULTS, outcomes)
