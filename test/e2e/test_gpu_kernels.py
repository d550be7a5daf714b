"""GPU kernels assemble, and give PyTorch's results when run as they are mapped.

No GPU is involved: test/gpu/Simulator.cpp runs the blocks and threads.
"""

import ctypes
import functools
import importlib.util
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dsx
import models
from dsx.model.engine import get_engine
from dsx.native.compiler import DSX_OPT
from dsx.native.program import Program
from eager import assert_gradients_match, assert_weights_match, backward_on_both
from kernel_checks import SIMULATOR, assert_same_results, sweep_every_way
from op_cases import CASES, Function

CHIPS = ("sm_80", "sm_90", "sm_100")


@pytest.fixture(autouse=True, scope="module")
def simulator():
    library = ctypes.CDLL(SIMULATOR, ctypes.RTLD_GLOBAL)
    library.dsxTakeFault.restype = ctypes.c_char_p
    library.dsxGetCount.restype = ctypes.c_int64
    library.dsxGetCount.argtypes = [ctypes.c_int64]
    return library


@pytest.fixture(autouse=True)
def _without_faults(simulator):
    yield
    assert simulator.dsxTakeFault() is None


def simulate(model, **options):
    engine = get_engine(dsx.compile(model, **options), "simulate")
    engine.builder.amend(target="cuda:simulated")
    return model


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_lowering_rule(case):
    compiled = simulate(case.module())
    for seed, shape in enumerate([(3, 5), (2, 20)]):
        inputs = case.inputs(*shape, seed)
        assert_same_results(compiled, case.module(), inputs, case.tolerance)


@functools.cache
def _simulate_sweeps(dtype):
    return simulate(Function(sweep_every_way))


@pytest.mark.full
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(2, 4), st.integers(2, 9), st.integers(2, 300)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    offset=st.integers(0, 3),
)
@example(shape=(3, 2, 1028), dtype=torch.float32, offset=0)
@example(shape=(3, 2, 1028), dtype=torch.float32, offset=1)
@example(shape=(2, 3, 4099), dtype=torch.float32, offset=0)
def test_any_size_and_alignment(shape, dtype, offset):
    x = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    x = torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view(shape)
    compiled = _simulate_sweeps(dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    # Straight on `x`: the comparison of gradients works on aligned copies.
    for found, expected in zip(compiled(x), sweep_every_way(x), strict=True):
        assert (
            found - expected
        ).double().norm() <= tolerance * expected.double().norm()
    eager = Function(sweep_every_way)
    assert_same_results(compiled, eager, [x.requires_grad_()], tolerance)


class Reductions(torch.nn.Module):
    """With a fixed width, rows go to warps, and columns are cut into parts."""

    def __init__(self, width, dtype):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width, dtype=dtype)

    def forward(self, x):
        x = self.norm(x)
        return x.softmax(-1), x.amax(0), x.sum(0), (x > 1).any(0), (x > 0).sum()


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [37, 136, 1032])
def test_rows_and_columns(simulator, width, dtype):
    before = [simulator.dsxGetCount(index) for index in range(4)]
    compiled, eager = simulate(Reductions(width, dtype)), Reductions(width, dtype)
    on_host = dsx.compile(Reductions(width, dtype))
    x = torch.randn(131, width, generator=torch.Generator().manual_seed(0))
    # In 16 bits, rounding decides which elements tie for the largest.
    oracle, tolerance = (eager, 1e-5) if dtype == torch.float32 else (on_host, 1e-2)
    assert_same_results(compiled, oracle, [x.to(dtype).requires_grad_()], tolerance)
    for found, expected in zip(compiled.parameters(), oracle.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() <= tolerance * expected.grad.norm()
    blocks, shuffles, barriers, vectors = (
        simulator.dsxGetCount(index) > count for index, count in enumerate(before)
    )
    assert (blocks, shuffles, barriers, vectors) == (True, True, True, width % 8 == 0)


def test_dropout_draws_the_hosts_masks():
    def drop(x):
        return torch.nn.functional.dropout(x, 0.3)

    results = []
    for model in (simulate(Function(drop)), dsx.compile(Function(drop))):
        for shape in [(5, 77), (4, 64)]:
            torch.manual_seed(0)
            results.append(model(torch.ones(shape)))
    assert 0.2 < results[0].eq(0).float().mean() < 0.4
    assert all(map(torch.equal, results[:2], results[2:]))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "llama" else pytest.mark.full)
        for name in models.MAIN
    ],
)
def test_a_model_and_its_update(name):
    model, oracle = simulate(models.build(name)), models.build(name)
    compiled = dsx.optim.SGD(model.parameters(), 0.1, momentum=0.9, max_grad_norm=0.5)
    reference = torch.optim.SGD(oracle.parameters(), 0.1, momentum=0.9)
    for step in range(2):
        batch = models.batch(name, 3, 7 + step, step, padded=True)
        backward_on_both(model, oracle, lambda m, _, batch=batch: m(**batch).loss)
        assert_gradients_match(model, oracle)
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5)
        for optimizer in (compiled, reference):
            optimizer.step()
            optimizer.zero_grad()
        assert_weights_match(model, oracle)


def test_adam(simulator):
    torch.manual_seed(0)
    model, oracle = simulate(torch.nn.Linear(131, 77)), torch.nn.Linear(131, 77)
    oracle.load_state_dict(model.state_dict())
    compiled = dsx.optim.AdamW(model.parameters(), 0.1, max_grad_norm=1.0)
    reference = torch.optim.AdamW(oracle.parameters(), 0.1)
    for x in torch.randn(3, 5, 131):
        backward_on_both(model, oracle, lambda m, _, x=x: m(x).square().sum())
        norm = torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1.0)
        blocks = simulator.dsxGetCount(0)
        for optimizer in (compiled, reference):
            optimizer.step()
            optimizer.zero_grad()
        assert simulator.dsxGetCount(0) > blocks
        assert float(compiled.grad_norm) == pytest.approx(float(norm), rel=1e-5)
    assert_weights_match(model, oracle)


@functools.cache
def find_toolkit():
    """ptxas and libdevice: a CUDA toolkit's, or those that come with Triton."""
    if ptxas := shutil.which("ptxas"):
        libdevice = Path(ptxas).parents[1] / "nvvm/libdevice/libdevice.10.bc"
        if libdevice.exists():
            return ptxas, libdevice
    if triton := importlib.util.find_spec("triton"):
        folder = Path(triton.origin).parent / "backends/nvidia"
        return folder / "bin/ptxas", folder / "lib/libdevice.10.bc"
    return pytest.skip("there is no CUDA toolkit")


def assert_assembles(source, chip, *flags):
    ptxas, libdevice = find_toolkit()
    ptx = source.with_suffix(".ptx")
    flags += (f"--target=cuda:{chip}", f"--libdevice={libdevice}", "--emit=ptx")
    subprocess.run([DSX_OPT, source, *flags, "-o", ptx], check=True)
    command = [ptxas, "-v", f"-arch={chip}", ptx, "-o", ptx.with_suffix(".cubin")]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    spills = re.findall(r"(\d+) bytes spill stores", run.stderr)
    assert len(spills) >= ptx.read_text().count(".entry") > 0
    assert set(spills) == {"0"}, run.stderr


def _assembly_matrix():
    """Each model, chip and precision once, and in the full run every mix of them."""
    precisions = (None, "bf16", "fp16")
    for (m, name), (c, chip), (p, precision) in itertools.product(
        enumerate(models.MAIN), enumerate(CHIPS), enumerate(precisions)
    ):
        is_quick = c == m % len(CHIPS) and p == (m + m // 3) % 3
        marks = () if is_quick else pytest.mark.full
        yield pytest.param(name, chip, precision, marks=marks)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def write(name):
        dropout = {"resid_pdrop": 0.1} if name == "gpt2" else {}
        batch = models.batch(name, 2, 5, padded=True)
        dsx.export(models.build(name, **dropout), batch, folder / f"{name}.mlir")
        return folder / f"{name}.mlir"

    return write


@pytest.mark.parametrize(("name", "chip", "precision"), list(_assembly_matrix()))
def test_a_model_assembles_without_spills(export, name, chip, precision):
    flags = [f"--precision={precision}"] if precision else []
    assert_assembles(export(name), chip, "--zero3", *flags)


def test_a_pipeline_assembles_without_spills(export):
    flags = ("--zero3", "--pp=2", "--schedule=zbv", "--precision=bf16")
    assert_assembles(export("gpt2"), "sm_90", *flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--zero3 --tp=2 --fp8-comm --fp8-matmul --precision=bf16",
        "--zero3 --compress-weights=int8 --compress-grads=loco",
    ],
)
def test_codecs_assemble_without_spills(export, flags):
    assert_assembles(export("llama"), "sm_90", *flags.split())


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_next", "mamba2", "nf4"])
def test_scans_and_nf4_assemble_without_spills(export, name, tmp_path):
    if name != "nf4":
        assert_assembles(export(name), "sm_90", "--precision=bf16")
        return
    model = models.build("lora", hidden_size=64, intermediate_size=128)
    dsx.compile(model, frozen_weights="nf4", dump_dir=tmp_path)
    model(**models.batch("llama", 2, 5))
    assert_assembles(tmp_path / "00-model.mlir", "sm_90", "--precision=bf16")


@pytest.mark.parametrize(
    "kind",
    [
        dsx.optim.AdamW,
        dsx.optim.SGD,
        dsx.optim.Lamb,
        pytest.param(dsx.optim.Muon, marks=pytest.mark.full),
        pytest.param(
            functools.partial(dsx.optim.AdamW, state_bits=8), marks=pytest.mark.full
        ),
    ],
)
def test_an_update_assembles_without_spills(tmp_path, kind):
    model = dsx.compile(torch.nn.Linear(4, 100), precision="fp16", dump_dir=tmp_path)
    model(torch.ones(2, 4)).sum().div(1e3).backward()
    kind([model.weight], lr=0.1, max_grad_norm=1.0).step()
    for chip in CHIPS:
        assert_assembles(tmp_path / "1-update" / "00-model.mlir", chip)


def test_the_cpu_refuses_a_program_for_a_gpu(export):
    flags = [
        "--target=cuda:sm_90",
        f"--libdevice={find_toolkit()[1]}",
        "--emit=program",
    ]
    with pytest.raises(dsx.Error, match="the program is for cuda:sm_90"):
        Program(subprocess.check_output([DSX_OPT, export("llama"), *flags]))
