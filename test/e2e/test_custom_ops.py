"""Users' own kernels, and their sharding rules."""

import os

import pytest
import torch
from torch import Tensor, nn

import dsx
from eager import assert_gradients_match, backward_on_both, compile_beside_eager
from launch import launch

# Of the first operand, in each call of an op's body.
SHAPES = []


@torch.library.custom_op("users::gate", mutates_args=())
def gate(x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    SHAPES.append(tuple(x.shape))
    return x.tanh() * scale


@torch.library.custom_op("users::gate_grad", mutates_args=())
def gate_grad(grad: Tensor, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    SHAPES.append(tuple(x.shape))
    return grad * scale / x.cosh() ** 2, (grad * x.tanh()).sum_to_size(scale.shape)


gate.register_fake(lambda x, scale, shift=None: torch.empty_like(x))
gate_grad.register_fake(lambda _, *inputs: tuple(map(torch.empty_like, inputs)))
gate.register_autograd(
    lambda ctx, grad: (*gate_grad(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
)


class _Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.mix, self.out, self.activation = (
            nn.Linear(8, 24),
            nn.Linear(8, 8),
            activation,
        )
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)
        self.scale = nn.Parameter(torch.randn(32))

    def forward(self, x):
        heads = self.mix(x).unflatten(2, (2, 12)).transpose(1, 2).chunk(3, 3)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(x), self.scale))


def _compute_loss(model, rank):
    x = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(rank))
    return model(x).square().mean()


def _list_shapes(activation, options):
    """Those that the op gets in a compiled step."""
    torch.manual_seed(0)
    model, oracle = compile_beside_eager(_Block(activation), **options)
    backward_on_both(model, oracle, _compute_loss)
    assert_gradients_match(model, oracle)
    assert dsx.explain(model).graph_breaks == 0
    SHAPES.clear()
    _compute_loss(model, 0).backward()
    return set(SHAPES)


def _split():
    assert _list_shapes(torch.ops.users.gate.default, {"tp": 2}) == {(3, 6, 32)}
    dsx.register_sharding(gate, "...h, h, h -> ...h")
    dsx.register_sharding("users::gate_grad", "...h, ...h, h -> ...h, h")
    assert _list_shapes(torch.ops.users.gate.default, {"tp": 2}) == {(3, 6, 16)}
    assert _list_shapes(torch.ops.users.gate.default, {"sp": 2}) == {(3, 3, 32)}


def test_a_rule_lets_ranks_run_an_op_on_their_pieces():
    launch(2, _split)


def _run_triton():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton_gate

    dsx.register_sharding(triton_gate.product, "..., ... -> ...")
    assert _list_shapes(triton_gate.activate, {"tp": 2}) == set()
    return set(triton_gate.COUNTS[-2:])


@pytest.mark.full
def test_a_triton_kernel_stays_in_the_graph():
    assert launch(2, _run_triton, fork=False) == [{3 * 6 * 16}] * 2


@pytest.mark.parametrize(
    ("op", "rule", "message"),
    [
        (torch.tanh, "a -> a", "takes a custom op"),
        ("users::absent", "a -> a", "takes a custom op"),
        (gate, "ab, b -> ab", "takes 3 tensors and returns 1"),
        (gate, "ab, b, b", "before and after"),
        (gate, "aa, b, b -> ab", "different letters"),
        (gate, "a b!, b, b -> ab", "different letters"),
    ],
)
def test_a_rule_is_refused(op, rule, message):
    with pytest.raises(dsx.Error, match=message):
        dsx.register_sharding(op, rule)


@pytest.mark.parametrize(
    ("rule", "message"),
    [("ab, b, b -> ab", "of 3 dimensions"), ("abc, b, b -> abc", "of 32 and ")],
)
def test_a_rule_that_does_not_fit_the_call_raises(rule, message, monkeypatch):
    monkeypatch.setattr("dsx.capture.sharding_rules._rules", {})
    dsx.register_sharding(gate, rule)
    with pytest.raises(dsx.Error, match=message):
        _compute_loss(dsx.compile(_Block(gate)), 0)
