"""Attention's mask is structure, whatever its values and however it is written."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.varlen import varlen_attn

import batches
import dsx
import masks
from eager import assert_gradients_match, backward_on_both, compile_beside_eager
from launch import launch

SPLITS = [{"tp": 2}, {"sp": 2}, {"sp": 2, "sp_mode": "ring"}]


def assert_structured(model):
    report = dsx.explain(model)
    assert report.graph_breaks == 0
    assert "dense mask" not in str(report)
    assert "written out" not in str(report)


def check_drawn_masks(seeds, options):
    for seed in seeds:
        model, oracle = compile_beside_eager(masks.Masked(seed), **options)
        for number, length in enumerate([13, 14, 150, 5]):
            batch = masks.draw_batch(4 * seed + number, length)
            try:
                backward_on_both(model, oracle, lambda m, _, b=batch: m(**b))
                assert_gradients_match(model, oracle)
            except AssertionError as error:
                raise AssertionError(
                    f"seed {seed}, batch {number}: {oracle}"
                ) from error
        assert_structured(model)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (16, 32, 48, 64))]
)
def test_drawn_masks_match_eager(first):
    check_drawn_masks(range(first, first + 16), {})


@pytest.mark.parametrize("options", SPLITS, ids=str)
@pytest.mark.parametrize("first", [100, pytest.param(200, marks=pytest.mark.full)])
def test_drawn_masks_match_eager_when_split(options, first):
    count = 4 if first == 100 else 24
    launch(2, check_drawn_masks, range(first, first + count), options)


class Tampered(nn.Linear):
    """Written out, but not the attention that it looks like."""

    def __init__(self, how):
        super().__init__(4, 12)
        self.how = how

    def forward(self, x):
        query, key, value = super().forward(x)[:, None].chunk(3, -1)
        scores = query @ key.transpose(2, 3)
        if self.how == "scaled backward":
            scores = scores.detach() * 0.5 + scores * 0.5
        weights = scores.softmax(-2 if self.how == "over queries" else -1)
        if self.how == "detached":
            weights = weights.detach()
        loss = (weights @ value).square().sum()
        return loss + weights.square().sum() if self.how == "weights used" else loss


@pytest.mark.parametrize(
    "how", ["scaled backward", "over queries", "detached", "weights used"]
)
def test_what_only_looks_like_attention_keeps_its_meaning(how):
    model, oracle = compile_beside_eager(Tampered(how))
    x = torch.randn(2, 5, 4)
    backward_on_both(model, oracle, lambda m, _: m(x))
    assert_gradients_match(model, oracle)


def test_a_dense_mask_is_reported():
    class Dense(nn.Linear):
        def forward(self, x, mask):
            heads = super().forward(x)[:, None]
            return functional.scaled_dot_product_attention(heads, heads, heads, mask)

    model = dsx.compile(Dense(4, 4))
    model(torch.randn(2, 5, 4), torch.rand(5, 5) < 0.5)
    assert "attention has a dense mask" in str(dsx.explain(model))


def add_offsets(batch):
    """As the flattening collator does."""
    flat = {name: tensor.reshape(1, -1) for name, tensor in batch.items()}
    starts = (flat["position_ids"][0] == 0).nonzero()[:, 0]
    offsets = functional.pad(starts, (0, 1), value=flat["labels"].numel()).int()
    longest = int(offsets.diff().max())
    return flat | {
        **{"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        **{"max_length_q": longest, "max_length_k": longest},
    }


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("mistral", "flash_attention_2"),
        ("gemma2", "flex_attention"),
        *(
            pytest.param(name, implementation, marks=pytest.mark.full)
            for name, implementation in [
                ("llama", "flex_attention"),
                ("gemma2", "flash_attention_2"),
                ("gpt_oss", "flash_attention_2"),
                ("deepseek_v3", "flash_attention_2"),
                ("bert", "flash_attention_2"),
            ]
        ),
    ],
)
def test_other_implementations_of_transformers(name, implementation):
    """The oracle has the default one, which differs only in what padding gives."""
    model, oracle = compile_beside_eager(batches.build(name))
    model.config._attn_implementation_internal = implementation
    if name == "gemma2":  # In transformers 5.3 its default leaves out the soft cap.
        oracle.config._attn_implementation_internal = "eager"
    padded = batches.draw("padded", 0)
    padded = {key: tensor[[0, 1, 3, 4]] for key, tensor in padded.items()}
    padded["labels"][:, 1:][padded["attention_mask"][:, :-1] == 0] = -100
    flat = [add_offsets(batches.draw("packed", seed, 9 + seed)) for seed in (1, 2, 3)]
    by_positions = {key: flat[0][key] for key in batches.draw("packed", 0)}
    calls = [padded, *([by_positions, *flat] if name != "bert" else [])]
    for batch in calls:
        backward_on_both(model, oracle, lambda m, _, b=batch: m(**b).loss)
        assert_gradients_match(model, oracle)
    assert_structured(model)
    assert dsx.explain(model).compiles <= 3
    if implementation == "flash_attention_2" and name != "bert":
        # It takes a mask of ones for none, and then tells documents apart.
        ones = torch.ones_like(by_positions["labels"])
        found = model(**by_positions, attention_mask=ones).loss
        torch.testing.assert_close(found, oracle(**by_positions).loss)
        assert_structured(model)


class Flexible(nn.Linear):
    def __init__(self, attend):
        super().__init__(8, 48)
        self.attend = attend

    def forward(self, x, documents):
        heads = super().forward(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.attend(*heads, documents).square().sum()


def attend_densely(query, key, value, documents, cap=None):
    places = torch.arange(documents.shape[1])
    seen = (documents[:, None, :, None] == documents[:, None, None, :]) & (
        (places[:, None] >= places) & (places[:, None] - places <= 3)
    )
    scores = query @ key.mT / 8**0.5
    scores = torch.tanh(scores / cap) * cap if cap else scores
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ value


def attend_by_flex(query, key, value, documents, cap=None):
    def sees(row, head, asker, asked):
        is_near = (asker >= asked) & (asker - asked <= 3)
        return is_near & (documents[row, asker] == documents[row, asked])

    def soften(score, *_):
        return torch.tanh(score / cap) * cap

    rows, length = documents.shape
    mask = flex.create_block_mask(sees, rows, None, length, length, device="cpu")
    attend = torch.compile(flex.flex_attention)
    return attend(query, key, value, soften if cap else None, mask)


def attend_by_offsets(query, key, value, documents):
    counts = functional.one_hot(documents[0], 3).sum(0)
    offsets = functional.pad(counts.cumsum(0), (1, 0)).int()
    tokens = (each[0].transpose(0, 1) for each in (query, key, value))
    longest = documents.shape[1]
    return varlen_attn(*tokens, offsets, offsets, longest, longest, window_size=(3, 0))


@pytest.mark.parametrize(
    ("attend", "settings"),
    [(attend_by_flex, {}), (attend_by_flex, {"cap": 0.5}), (attend_by_offsets, {})],
)
def test_pytorchs_other_attention_functions(attend, settings):
    model, oracle = compile_beside_eager(Flexible(lambda *a: attend(*a, **settings)))
    oracle.attend = lambda *a: attend_densely(*a, **settings)
    for length in (9, 12, 14):
        x, documents = (
            torch.randn(1, length, 8),
            torch.randint(3, (1, length)).sort()[0],
        )
        backward_on_both(model, oracle, lambda m, _, b=(x, documents): m(*b))
        assert_gradients_match(model, oracle)
    assert_structured(model)
    assert dsx.explain(model).compiles == 1


def test_a_score_mod_may_hide_all_keys_and_needs_no_block_mask():
    def hide(score, row, head, asker, asked):
        return torch.where(asked < asker, score, -torch.inf)

    def attend_by_mask(query, key, value, _):
        seen = torch.ones(7, 7, dtype=torch.bool).tril(-1)
        return functional.scaled_dot_product_attention(query, key, value, seen)

    model, oracle = compile_beside_eager(
        Flexible(lambda *given: flex.flex_attention(*given[:3], hide)), fullgraph=True
    )
    oracle.attend, x = attend_by_mask, torch.randn(2, 7, 8)
    backward_on_both(model, oracle, lambda m, _: m(x, None))
    assert_gradients_match(model, oracle)


@pytest.mark.parametrize("implementation", ["flash_attention_2", "flex_attention"])
def test_other_implementations_are_exported(implementation, tmp_path):
    model = batches.build("llama")
    model.config._attn_implementation_internal = implementation
    dsx.export(model, batches.draw("padded", 0), tmp_path / "model.mlir")
    assert "dsx.attention_grad" in (tmp_path / "model.mlir").read_text()


class Mixing(nn.Linear):
    """Each token attends to two of its own states, so positions stand for heads."""

    def __init__(self, is_written_out):
        super().__init__(8, 8)
        self.is_written_out = is_written_out
        self.head = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, x):
        states = torch.stack([x, super().forward(x)], 2)
        query = states[:, :, 1:]
        if self.is_written_out:
            mixed = (query @ states.mT).softmax(-1) @ states
        else:
            mixed = nn.functional.scaled_dot_product_attention(query, states, states)
        return self.head(mixed[:, :, 0]).square().mean()


def mix_under_tp():
    for is_written_out in (True, False):
        torch.manual_seed(0)
        model, oracle = compile_beside_eager(Mixing(is_written_out), tp=2)
        x = torch.randn(3, 5, 8)
        backward_on_both(model, oracle, lambda each, _, x=x: each(x))
        assert_gradients_match(model, oracle)


def test_tp_does_not_take_tokens_for_heads():
    launch(2, mix_under_tp)
