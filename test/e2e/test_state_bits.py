"""`state_bits=8`. The oracle is AdamW, given the rounded moments before each step."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dsx
import models
from dsx.optim.moments import place_moment
from dsx.state.coded import list_memory
from dsx.state.sharded import get_whole
from eager import backward_on_both, clipped_step_on_both
from launch import launch

KEYS = ("exp_avg", "exp_avg_sq")
# The ratio of neighbouring codes.
RATIO = 2 ** (1 / 8)


def _assert_rounded(found, exact, key, ratio=RATIO):
    """A value that is too small beside the greatest has no code."""
    least = exact.abs().max() * RATIO ** (-125 if key == "exp_avg" else -253)
    error = (found - exact).abs()
    assert (error <= (ratio - 1) * 1.001 * exact.abs() + least + 1e-30).all()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.integers(0, 2**31),
    st.integers(1, 700),
    st.sampled_from([0, 1e-20, 1, 1e20]),
    st.sampled_from(KEYS),
)
def test_a_value_goes_to_the_nearest_code_and_stays(seed, count, size, key):
    generator = torch.Generator().manual_seed(seed)
    exact = size * torch.randn(count, generator=generator) ** 3
    state = {key: (exact := exact if key == "exp_avg" else exact.abs())}
    place_moment(torch.zeros(count), state, key)
    rounded = state[key].clone()
    _assert_rounded(rounded, exact, key, RATIO**0.5)
    assert key == "exp_avg" or (rounded > 0).equal(exact > 0)
    assert state[key].copy_(rounded).equal(rounded)


def _read_moments(optimizer, model):
    return {
        (name, key): get_whole(optimizer.state[parameter][key]).clone()
        for name, parameter in model.named_parameters()
        for key in KEYS
    }


def _train(layouts, folder):
    """Each layout resumes from the one before it."""
    oracle, moments = models.build("llama", hidden_size=48, intermediate_size=100), {}
    arguments = {"lr": 1e-3, "eps": 1e-5}
    reference = torch.optim.AdamW(oracle.parameters(), **arguments)
    for number, options in enumerate(layouts):
        model = dsx.compile(copy.deepcopy(oracle), **options)
        optimizer = dsx.optim.AdamW(
            model.parameters(), state_bits=8, max_grad_norm=1.0, **arguments
        )
        if number:
            dsx.load(folder, model, optimizer)
            for (_, key), found in _read_moments(optimizer, model).items():
                _assert_rounded(found, moments[_, key], key, 1.0001)
        for step in range(2):

            def compute_loss(model, rank, seed=10 * (2 * number + step)):
                return model(**models.batch("llama", 4, 8, seed + rank)).loss

            backward_on_both(model, oracle, compute_loss)
            clipped_step_on_both(model, oracle, optimizer, reference, 1.0)
            model.zero_grad()
            oracle.zero_grad()
            moments = _read_moments(optimizer, model)
            for (name, key), found in moments.items():
                exact = reference.state[oracle.get_parameter(name)][key]
                _assert_rounded(found, exact, key, RATIO * 1.01)
                exact.copy_(found)
        states = [state[key] for state in optimizer.state.values() for key in KEYS]
        held = sum(part.nbytes for state in states for part in list_memory(state))
        elements = sum(list_memory(p)[0].numel() for p in model.parameters())
        assert 2 * elements < held <= 2.1 * elements
        dsx.save(folder, model, optimizer)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"zero": 3}, {"tp": 2}]),
        pytest.param(2, [{}, {"pp": 2}, {"zero": 1}], marks=pytest.mark.full),
        pytest.param(3, [{"zero": 2}, {"zero": 3}], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_it_steps_as_adamw_and_reshards(ranks, layouts, tmp_path):
    launch(ranks, _train, layouts, tmp_path / "checkpoint")


def _start(dtype=torch.float32, **arguments):
    parameter = nn.Parameter(torch.zeros(3, 100, dtype=dtype))
    optimizer = dsx.optim.Adam([parameter], state_bits=8, **arguments)
    parameter.grad = torch.logspace(-2, 1, 300, dtype=dtype).view(3, 100)
    optimizer.step()
    return parameter, optimizer


def test_a_moment_that_moves_by_less_than_a_code_does_not_stick():
    parameter, optimizer = _start()
    moment = optimizer.state[parameter]["exp_avg_sq"]
    first = moment.clone()
    parameter.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    torch.testing.assert_close(
        moment / first, first * 0 + 0.999**1000, rtol=0.2, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_amsgrad(dtype):
    parameter, _ = _start(dtype, amsgrad=True, lr=0.5)
    torch.testing.assert_close(parameter, parameter * 0 - 0.5, rtol=1e-5, atol=0)


def test_scripts_see_floats():
    parameter, optimizer = _start()
    moment = optimizer.state[parameter]["exp_avg"]
    _assert_rounded(moment.clone(), parameter.grad / 10, "exp_avg")
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))["state"][0]["exp_avg"]
    assert type(saved) is torch.Tensor
    assert saved.equal(moment)
    moment[1].zero_()
    assert moment.count_nonzero() == 200
    with pytest.raises(dsx.Error, match="quantized"):
        moment.data_ptr()


@pytest.mark.parametrize("kind", [torch.optim.Adam, dsx.optim.Adam])
def test_an_optimizer_of_32_bits_takes_the_state_as_floats(kind):
    parameter, optimizer = _start()
    before = optimizer.state[parameter]["exp_avg_sq"].clone()
    other = kind([parameter])
    other.load_state_dict(optimizer.state_dict())
    parameter.grad.zero_()
    other.step()
    torch.testing.assert_close(other.state[parameter]["exp_avg_sq"], 0.999 * before)


def test_a_group_may_keep_32_bits():
    narrow, wide = (nn.Parameter(torch.zeros(4)) for _ in range(2))
    groups = [{"params": [narrow]}, {"params": [wide], "state_bits": 32}]
    optimizer = dsx.optim.AdamW(groups, state_bits=8)
    narrow.grad = wide.grad = torch.ones(4)
    optimizer.step()
    held = [list_memory(optimizer.state[p]["exp_avg"])[0] for p in (narrow, wide)]
    assert [each.dtype for each in held] == [torch.int8, torch.float32]
    with pytest.raises(dsx.Error, match="state_bits=4 must be 8 or 32"):
        dsx.optim.AdamW([wide], state_bits=4)


def _list_losses(kind, options):
    model = dsx.compile(models.build("llama"), **options)
    matrices = [p for p in model.parameters() if p.dim() == 2]
    more = {"state_bits": 8} if kind == "AdamW" else {}
    optimizer, losses = getattr(dsx.optim, kind)(matrices, 0.01, **more), []
    for _ in range(4):
        (loss := model(**models.batch("llama", 2, 8)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        with dsx.offloaded(model, optimizer):
            pass
    return torch.tensor(losses).diff()


def _compare_options(kind, folder):
    expected = _list_losses(kind, {})
    for options in (
        {"zero": 3, "precision": "bf16"},
        {"zero": 1, "precision": "fp16"},
        {"zero": 3, "offload": ["optimizer", "parameters"], "offload_dir": folder},
        {"averaging": "shift_one"},
    ):
        found = _list_losses(kind, options)
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
def test_it_and_muon_go_with_precision_offloading_and_averaging(kind, tmp_path):
    launch(2, _compare_options, kind, tmp_path)
