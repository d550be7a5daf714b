"""Sizes that depend on the values of a batch, and checks of those, need no break."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import dsx
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
)
from ranked import WIDTH, build_mlp, check_layouts, on_ranks


def assign(model, z, y):
    z = z.clone()
    z[y > 1, :] = z[y > 1, :] * 2 + model.layers[0].bias
    return z.square().mean()


def gather_rows(model, z, y):
    rows = torch.nonzero(y.flatten() > 0, as_tuple=False).squeeze(1)
    return z.flatten(0, 1).index_select(0, rows).square().sum() / rows.numel()


def check(model, z, y):
    count = (y >= 0).sum()
    torch._check_tensor_all_with(ValueError, count > 0, lambda: "no targets")
    torch._check(z.abs().max().item() < 1e3, lambda: "too large")
    model.note = f"{count} targets"
    return z.square().mean()


LOSSES = {
    "x[mask]": lambda m, z, y: cross_entropy(z[y >= 0], y[y >= 0]),
    "a mean": lambda m, z, y: z[y >= 0].square().mean(),
    "a sum": lambda m, z, y: z[y >= 0].square().sum() / 7,
    "by its length": lambda m, z, y: (x := z[y >= 0]).square().sum() / x.shape[0],
    "masked_select": lambda m, z, y: z.masked_select(y[..., None] >= 0).square().mean(),
    "where": lambda m, z, y: z[torch.where(y >= 0)].square().mean(),
    "nonzero": gather_rows,
    "an assignment": assign,
    "masked_scatter": lambda m, z, y: (
        z.masked_scatter((y > 1)[..., None], z.flip(0)[(y > 1).flip(0)] * 3)
        .square()
        .mean()
    ),
    "of a slice": lambda m, z, y: cross_entropy(
        z[:, 1:-1][y[:, 2:] >= 0], y[:, 2:][y[:, 2:] >= 0]
    ),
    "checks": check,
}


class Selecting(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layers, self.loss = build_mlp(), loss

    def forward(self, x, y):
        return self.loss(self, self.layers(x), y)


def draw(seed, rows=3):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 5 + seed % 3, WIDTH, generator=generator)
    y = torch.randint(-2, 5, x.shape[:2], generator=generator)
    return {"x": x, "y": y.masked_fill(y < 0, -100)}


@pytest.mark.parametrize("name", LOSSES)
def test_a_selection_is_captured(name):
    model, oracle = compile_beside_eager(Selecting(LOSSES[name]), fullgraph=True)
    for seed in range(8):
        backward_on_both(model, oracle, lambda m, _, seed=seed: m(**draw(seed)))
        assert_gradients_match(model, oracle)
    assert dsx.explain(model).compiles <= 2
    assert getattr(model, "note", None) == getattr(oracle, "note", None)


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "masked_scatter"])
def test_micro_batches_with_selections_give_one_large_batch(name):
    model, oracle = compile_beside_eager(Selecting(LOSSES[name]), fullgraph=True)
    whole = draw(0, rows=9)
    bounds = [slice(0, 2), slice(2, 5), slice(5, 9)]
    loss = dsx.forward_backward(
        model, [{k: v[at] for k, v in whole.items()} for at in bounds]
    )
    expected = oracle(**whole)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_gradients_match(model, oracle)


def select_few(model, rank):
    """Ranks choose none, one and many rows."""
    batch = draw(0)
    batch["y"].flatten()[(0, 1, 9)[(model.step + rank) % 3] :] = -100
    batch["y"].flatten()[:1] = batch["y"].flatten()[:1].clamp(max=2)
    return model(**batch)


@on_ranks(2)
def test_selections_of_any_length_on_any_rank():
    def check(model, oracle):
        for model.step in range(3):
            oracle.step = model.step
            backward_on_both(model, oracle, select_few)
            assert_gradients_match(model, oracle)

    layouts = [{"zero": 3}, {"tp": 2}, {"pp": 2}]
    check_layouts(lambda: Selecting(LOSSES["a sum"]), layouts, check)


def test_a_failed_check_and_a_mask_of_another_shape_raise():
    model, batch = dsx.compile(Selecting(check), fullgraph=True), draw(0)
    model(**batch)
    with pytest.raises(dsx.Error, match=r"test_selections.py:\d+: `torch._check`"):
        model(batch["x"], batch["y"].clamp(max=-1))
    model = dsx.compile(Selecting(LOSSES["a mean"]))
    model(**batch)
    with pytest.raises(IndexError, match="shape of the mask"):
        model(batch["x"], batch["y"][:, :3])


def test_positions_beyond_what_they_index_raise():
    def loss(model, z, y):
        return z[:, :3][torch.where(y == 4)].sum()

    model, batch = dsx.compile(Selecting(loss), fullgraph=True), draw(0)
    batch["y"].zero_()[0, 2:4] = 4
    with pytest.raises(dsx.Error, match="out of range"):
        model(**batch)


def test_a_transformer_decoder_sees_whether_its_mask_is_causal():
    torch.manual_seed(0)
    layer = nn.TransformerDecoderLayer(WIDTH, 2, 32, 0.0, batch_first=True)
    model, oracle = compile_beside_eager(
        nn.TransformerDecoder(layer, 2), fullgraph=True
    )
    x, causal = draw(0)["x"], nn.Transformer.generate_square_subsequent_mask(5)
    for mask in (causal, causal.T, causal):
        backward_on_both(
            model, oracle, lambda m, _, mask=mask: m(x, x, mask)[..., 0].sum()
        )
        assert_gradients_match(model, oracle)
