"""A rank's 16-bit copy of its weights follows every way of writing them, and a model
in 16 bits is widened piece by piece."""

import copy

import pytest
import torch
from torch import nn

import dsx
from eager import get_rank
from ranked import on_ranks
from splitting import naming

LAYOUTS = [{"zero": 3}, {"zero": 1}, {"tp": 2}, {"pp": 2}]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))


def list_writes(model, folder):
    fused = dsx.optim.AdamW(model.parameters(), 0.05)
    partial = dsx.optim.SGD([model[2].weight], 0.5)
    stock = torch.optim.SGD(model.parameters(), 5)

    def edit_gathered():
        with dsx.gathered(model), torch.no_grad():
            model[0].weight[:5] += 1

    def edit_then_step_another():
        model[0].weight.data.mul_(0.7)
        partial.step()

    def assign():
        model[2].weight.data = torch.full((32, 64), 0.01)

    dsx.save(folder, model)
    return [
        fused.step,
        stock.step,
        fused.step,
        edit_then_step_another,
        edit_gathered,
        assign,
        fused.step,
        lambda: model.load_state_dict(build().state_dict()),
        fused.step,
        lambda: dsx.load(folder, model),
    ]


@on_ranks(2)
def test_a_forward_reads_what_was_last_written(tmp_path):
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    for number, options in enumerate(LAYOUTS):
        with naming(options):
            model = dsx.compile(build(), precision="bf16", **options)
            oracle, last = build(), None
            model(x).square().mean().backward()
            for write in list_writes(model, tmp_path / str(number)):
                write()
                with dsx.gathered(model):
                    oracle.load_state_dict(model.state_dict())
                found, expected = model(x), oracle(x)
                assert (found - expected).norm() < 0.02 * expected.norm(), write
                # Or a copy that is out of date would pass.
                if last is not None:
                    assert (last - expected).norm() > 0.04 * expected.norm(), write
                last = expected


@on_ranks(2)
def test_no_rank_widens_more_than_its_piece():
    torch.manual_seed(get_rank())
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    model, x = model.bfloat16(), torch.ones(2, 256)
    torch.manual_seed(0)
    oracle = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.profiler.profile(profile_memory=True) as profile:
        dsx.compile(model, precision="bf16", zero=3)
    assert sum(event.self_cpu_memory_usage for event in profile.events()) < 1 << 16
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    lazy = [p.contents for p in model.parameters()]
    model(x).sum().backward()
    assert all(contents.fingerprint is None for contents in lazy), "one was made whole"
    with dsx.gathered(model):
        expected = oracle.bfloat16().float().state_dict()
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    optimizer.step()
    assert not model[0].weight.equal(expected["0.weight"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_such_a_model_can_be_read_and_cast_before_its_first_call(dtype):
    model = build().bfloat16()
    expected = copy.deepcopy(model).to(dtype).state_dict()
    dsx.compile(model, precision="bf16", zero=3).to(dtype)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def restore_data(model):
    old, model[0].weight.data = model[0].weight.data, torch.zeros(64, 32)
    model[0].weight.data = old


def restore_state(model):
    state, model[0].weight.data = model.state_dict(), torch.zeros(64, 32)
    model.load_state_dict(state)


def swap_data(model):
    first, second = model[0].weight, model[2].weight
    first.data, second.data = second.data.T, first.data.T


def share_data(model):
    other = nn.Linear(32, 64)
    other.weight.data = model[0].weight.data
    other.weight.data.mul_(2)


def write_through_dlpack(model):
    torch.from_dlpack(model[0].weight.detach()).mul_(2)


@pytest.mark.parametrize(
    "edit", [restore_data, restore_state, swap_data, share_data, write_through_dlpack]
)
def test_and_its_tensors_alias_as_plain_ones_do(edit):
    model = dsx.compile(build().bfloat16(), precision="bf16", zero=3)
    oracle = build().bfloat16().float()
    for either in (model, oracle):
        edit(either)
    model(torch.ones(2, 32))
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), rtol=0, atol=0)


def test_fp8_scales_follow_a_whole_weight_that_changes_before_the_backward():
    model = dsx.compile(nn.Linear(32, 32), fp8_matmul=True)
    x = torch.randn(16, 32, requires_grad=True)
    loss = model(x).sum()
    model.weight.data.mul_(4)
    loss.backward()
    expected = model.weight.detach().sum(0)
    assert (x.grad[0] - expected).norm() < 0.1 * expected.norm()
