"""Generated kernels give eager PyTorch's values and gradients."""

import functools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsx
from kernel_checks import assert_same_results, check_norms, sweep_every_way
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


def _in_rows(function):
    return lambda x, y: function(x.flatten(0, 1), y.flatten(0, 1)).view(x.shape)


# Each takes and gives `[rows, length, 12]`.
_LINKS = [
    torch.mul,
    torch.sub,
    lambda x, y: x.sigmoid() * y,
    lambda x, y: x.double().tanh().float(),
    lambda x, y: x * y.square().mean(-1, keepdim=True).add(1).rsqrt(),
    # A sum would saturate tanh, whose gradient is then mostly rounding.
    lambda x, y: x + y.mean((0, 1)).tanh(),
    lambda x, y: x * torch.arange(12).cos(),
    lambda x, y: torch.cat([-x[..., 6:], x[..., :6]], -1) * y,
    lambda x, y: torch.cat([x[..., 3:5].exp(), y[..., 1:8], x[..., :3]], -1).neg(),
    lambda x, y: torch.cat([x[..., :4] * y[..., 8:], x[..., 4:] + y[..., :8]], -1),
    lambda x, y: (x.unflatten(2, (3, 4)) * y[..., None, :4]).flatten(2),
    lambda x, y: x.unflatten(2, (2, 6)).softmax(-1).flatten(2),
    lambda x, y: x @ y[0, 0].outer(y[1, 1]).tanh(),
    _in_rows(torch.add),
    _in_rows(lambda x, y: x.softmax(0) * y),
    _in_rows(lambda x, y: x.tril() + y.amax(1, keepdim=True).tanh()),
]


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.full] * (s >= 6)) for s in range(120)]
)
def test_random_chains_through_reshapes_and_concatenations(seed):
    def run_chain(*values):
        chooser, values = random.Random(seed), list(values)
        for link in chooser.choices(_LINKS, k=7):
            values.append(link(chooser.choice(values[-2:]), chooser.choice(values)))
        return values[-1], chooser.choice(values[2:]) + 1

    generator = torch.Generator().manual_seed(seed)
    inputs = [x.requires_grad_() for x in torch.rand(2, 3, 5, 12, generator=generator)]
    compiled = dsx.compile(Function(run_chain), fullgraph=True)
    assert_same_results(compiled, Function(run_chain), inputs, 1e-4)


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


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(width=st.integers(30, 4200), threads=st.integers(1, 3))
def test_norms_sum_their_columns_by_rows(width, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_norms("cpu", [width])
    finally:
        torch.set_num_threads(before)
