"""Each lowering rule gives eager PyTorch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

from op_cases import CASES, Function
from oracle import Captured, Pair, ops


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_eager(case, verify):
    pair = Pair(case.module(), case.tolerance)
    for seed, shape in enumerate([(3, 5), (1, 8), (2, 3)]):
        pair.check(*case.inputs(*shape, seed))
    assert len(pair.graphs) == (1 if case.symbolic else 2), pair.captured.misses
    fallbacks = [name for name in ops(pair.graphs[0]) if "::" in name]
    assert bool(fallbacks) == case.aten, fallbacks
    verify(pair.graphs[0])


def test_a_gradient_whose_size_only_a_guard_makes_right(verify):
    pair = Pair(Function(lambda x: F.group_norm(x, 2)))
    pair.check(torch.randn(3, 6, 5, requires_grad=True))
    verify(pair.graphs[0])


@pytest.mark.parametrize(
    "index", [slice(0, 12, 2), slice(1, 12, 2), slice(5, 9, 3), slice(7, 8, 12)]
)
def test_a_step_that_divides_its_dimension_needs_no_aten(index, verify):
    def take(x):
        changed = x.repeat(1, 1, 12).mT.clone()
        changed[:, index].mul_(3)
        return changed, (changed * torch.arange(12)[:, None])[:, index]

    pair = Pair(Function(lambda x: (x * torch.arange(12))[:, index] ** 2))
    pair.check(torch.randn(3, 1, requires_grad=True))
    assert not [name for name in ops(pair.graphs[0]) if "::" in name]
    verify(pair.graphs[0])
    Pair(Function(take)).check(torch.randn(3, 5, 1, requires_grad=True))


def test_which_fallbacks_are_elementwise(verify):
    def mixed(x, v):
        pointwise = x.atan2(v), F.hardswish(x), x.detach().frexp()
        return (
            pointwise,
            x.cumsum(1),
            x.detach().clone().tan_(),
            torch.poisson(x.detach()),
        )

    model = Captured(Function(mixed))
    model(torch.rand(3, 4, requires_grad=True), torch.rand(4))
    (step,) = model.graphs[0].module.functions
    calls = [op.attributes for op in step.ops if op.name == "aten"]
    marked = {call["op"] for call in calls if "elementwise" in call}
    names = ("atan2", "hardswish", "hardswish_backward", "frexp.Tensor")
    assert marked == {f"aten::{name}" for name in names}
    assert {call["op"] for call in calls} > {
        "aten::cumsum",
        "aten::tan_",
        "aten::poisson",
    }
    verify(model.graphs[0])


def test_dropout_uses_one_mask_forward_and_backward(verify):
    model = Captured(Function(lambda x: [F.dropout(x, 0.25), F.dropout(x, 0.25)]))
    x = torch.ones(100, 100, requires_grad=True)
    first, second = model(x)
    first.sum().backward()
    assert torch.equal(x.grad, first)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert first.mean().item() == pytest.approx(1, abs=0.03)
    assert not torch.equal(first, second)
    verify(model.graphs[0])


def test_noise_comes_from_the_dialect_where_it_can(verify):
    def noise(x):
        return torch.rand_like(x), x.clone().bernoulli_(0.2), x.bernoulli(), x.normal_()

    model = Captured(Function(lambda x: noise(x.clone())))
    means = [t.mean().item() for t in model(torch.full((100, 100), 0.7))]
    assert means == pytest.approx([0.5, 0.2, 0.7, 0], abs=0.05)
    assert ops(model.graphs[0]).count("random") == 3
    assert (
        "writes = array<i64: 0>, picks = array<i64: 1>, effects"
        in model.graphs[0].mlir()
    )
    verify(model.graphs[0])


def test_attention_with_dropout_stays_one_op(verify):
    attend = F.scaled_dot_product_attention
    model = Captured(Function(lambda x: attend(x, x, x, dropout_p=0.5)))
    model(torch.randn(2, 3, 4, 8, requires_grad=True))
    assert model.graphs[0].mlir().count("dropout = 0.5, stream = 0") == 2
    verify(model.graphs[0])


def test_the_fused_rms_norm_of_accelerators():
    fused = torch.ops.aten._fused_rms_norm_backward

    def backward(grad, x, w):
        return fused(grad, x, [4], x.square().mean(-1, True).rsqrt(), w, [True, True])

    grad, x, w = torch.randn(3, 4), torch.randn(3, 4), torch.randn(4)
    actual = Captured(Function(backward))(grad, x, w)
    y = F.rms_norm(x.requires_grad_(), [4], w.requires_grad_(), 0.0)
    torch.testing.assert_close(actual, torch.autograd.grad(y, (x, w), grad))
