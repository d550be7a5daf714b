"""Generated kernels give eager PyTorch's values and gradients."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsx
from kernel_checks import assert_same_results, sweep_every_way
from op_cases import CASES, Function


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_lowering_rule(case):
    compiled = dsx.compile(case.module())
    for seed, shape in enumerate([(3, 5), (1, 19)]):
        inputs = case.inputs(*shape, seed)
        assert_same_results(compiled, case.module(), inputs, case.tolerance)


@functools.cache
def _compile_sweeps(dtype):
    return dsx.compile(Function(sweep_every_way))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(2, 5), st.integers(2, 40), st.integers(2, 70)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    threads=st.integers(1, 3),
)
def test_any_size_and_number_of_threads(shape, dtype, threads):
    # Past the threshold for threads, and the length of one item of work.
    shape = (*shape[:2], shape[2] * 131) if threads > 1 else shape
    x = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_same_results(
            _compile_sweeps(dtype),
            Function(sweep_every_way),
            [x.requires_grad_()],
            1e-5 if dtype == torch.float32 else 1e-12,
        )
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_extreme_values(dtype):
    def apply(x):
        functions = (torch.exp, torch.log, torch.tanh, torch.erf, torch.sigmoid)
        functions += (lambda x: x.float().exp().log().round(),)
        return [function(x) for function in functions] + [x.relu(), x.amax(), x.bool()]

    inf, nan = float("inf"), float("nan")
    x = torch.tensor(
        [-inf, -1e4, -95, 1e-40, -1, 0, 1e-30, 1, 80, 1e4, inf, nan], dtype=dtype
    )
    torch.testing.assert_close(
        dsx.compile(Function(apply))(x), apply(x), equal_nan=True
    )


def test_dropout_masks_are_uniform_and_independent():
    def drop(x):
        return [torch.nn.functional.dropout(x, 0.5) - 1 for _ in range(2)]

    model, ones = dsx.compile(Function(drop)), torch.ones(512, 512)
    torch.manual_seed(0)
    first, second = model(ones)
    others = [1, second, model(ones)[0], first.roll(1, 0), first.roll(1, 1), first.T]
    for other in others:
        # Five standard deviations, and the diagonal that a transpose keeps.
        assert abs((first * other).mean()) < 6 / 512


def test_a_label_out_of_range_is_an_error():
    model = dsx.compile(Function(torch.nn.functional.cross_entropy))
    with pytest.raises(dsx.Error, match="out of bounds"):
        model(torch.randn(2, 3), torch.tensor([0, 3]))
