"""Real batches give eager's results, with padding and unlabelled tokens left out."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import batches
import dsx
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from launch import launch

LAYOUTS = [{"tp": 2}, {"sp": 2}, {"sp": 2, "sp_mode": "ring"}, {"pp": 2}]
PACKED = "padding is left out"


def check_family(name, options):
    """The second length is shorter than the window."""
    model, oracle = compile_beside_eager(batches.build(name), **options)
    weigh = functools.partial(batches.count_targets, name)
    for kind in batches.KINDS:
        drawn = [batches.draw(kind, 0), batches.draw(kind, 1, length=3)]
        forward_backward_on_both(model, oracle, lambda _, b=drawn: b, weigh)
        assert_gradients_match(model, oracle)
    batch = batches.draw("padded", 2)
    with torch.no_grad():
        torch.testing.assert_close(
            model(**batch).logits.clone(), oracle(**batch).logits, rtol=1e-4, atol=1e-4
        )
    report = str(dsx.explain(model))
    assert "dense mask" not in report
    assert "written out" not in report
    assert (PACKED in report) == ("pp" not in options)


def _list_cases():
    quick = [("gemma2", {}), ("gpt_oss", {}), ("bert", {})]
    quick += zip(("qwen3", "llama", "mistral", "gemma3"), LAYOUTS, strict=True)
    for name in batches.FAMILIES:
        for options in ({}, *LAYOUTS):
            marks = () if (name, options) in quick else pytest.mark.full
            yield pytest.param(name, options, marks=marks, id=f"{name}-{options}")
    for options in ({"ep": 2}, {"zero": 3, "recompute": "full"}):
        yield pytest.param("gpt_oss", options, marks=pytest.mark.full, id=str(options))


@pytest.mark.parametrize(("name", "options"), list(_list_cases()))
def test_a_family_matches_eager(name, options):
    launch(2 if options else 1, check_family, name, options)


def test_packing_leaves_out_the_work_for_padding():
    model = dsx.compile(batches.build("llama"))
    batch = batches.draw("padded", 0)
    # No row of the embedding has this index, so looking it up would raise.
    batch["input_ids"][4] = 10**6
    assert dsx.forward_backward(model, [batch]).isfinite()


class Observing(nn.Module):
    """Its loss can see padding."""

    def __init__(self, how):
        super().__init__()
        self.inner, self.how = batches.build("llama"), how

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.inner.model(input_ids, attention_mask).last_hidden_state
        extra = hidden.square().mean() if self.how == "penalty" else 0
        if self.how == "statistics":
            hidden = hidden - hidden.mean((0, 1))
        elif self.how == "pooling":
            hidden = hidden + hidden.amax(1, keepdim=True)
        elif self.how == "neighbours":
            hidden = hidden + hidden.roll(-1, 1)
        elif self.how == "rows":
            hidden = hidden * torch.arange(1, 1 + len(hidden))[:, None, None]
        logits = self.inner.lm_head(hidden).flatten(0, 1)
        return functional.cross_entropy(logits, labels.flatten()) + extra


@pytest.mark.parametrize(
    "how", ["penalty", "statistics", "pooling", "neighbours", "rows"]
)
def test_padding_stays_where_a_result_depends_on_it(how):
    model, oracle = compile_beside_eager(Observing(how))
    batch = batches.draw("padded", 0)
    backward_on_both(model, oracle, lambda m, _: m(**batch))
    assert_gradients_match(model, oracle)
    assert PACKED not in str(dsx.explain(model))


def test_a_routers_loss_sees_padding_as_in_eager():
    model, oracle = compile_beside_eager(batches.build("mixtral"))
    drawn = [batches.draw("padded", 0)]
    weigh = functools.partial(batches.count_targets, "mixtral")
    forward_backward_on_both(model, oracle, lambda _: drawn, weigh)
    assert_gradients_match(model, oracle)


def test_packing_gives_embeddings_their_gradient_and_takes_any_labels():
    class Embedded(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = batches.build("gpt2")

        def forward(self, **batch):
            return self.inner(**batch).loss

    model, oracle = compile_beside_eager(Embedded())
    for labels in ("masked", "all", "none"):
        batch = batches.draw("padded", 0)
        tokens = batch.pop("input_ids")
        if labels != "masked":
            batch["labels"] = tokens if labels == "all" else tokens * 0 - 100
        batch["attention_mask"] *= labels != "none"
        given = [torch.randn(*tokens.shape, 16)] * 2
        given = [each.clone().requires_grad_() for each in given]
        for either, embeddings in zip((model, oracle), given, strict=True):
            either(inputs_embeds=embeddings, **batch).backward()
        torch.testing.assert_close(given[0].grad, given[1].grad)
        assert_gradients_match(model, oracle)
    assert PACKED in str(dsx.explain(model))


# So many that only the first chunk's logits are saved.
WORDS = 50_000


def draw_long(seed, length=250):
    """Its labels fill more than one chunk."""
    return batches.draw("padded", seed, length, WORDS)


def check_chunks(name, options):
    model, oracle = compile_beside_eager(
        batches.build(name, vocab_size=WORDS, max_position_embeddings=256), **options
    )
    weigh = functools.partial(batches.count_targets, name)

    def list_batches(rank):
        return [draw_long(rank), draw_long(2, length=4)]

    forward_backward_on_both(model, oracle, list_batches, weigh)
    assert_gradients_match(model, oracle)

    def distil(either, rank):
        output = either(**draw_long(rank))
        return output.loss + output.logits[:, ::9].square().mean()

    # One rank's logits are too few to be deferred.
    def train(either, rank):
        return either(**draw_long(rank, 250 if rank == 0 else 9)).loss

    for compute_loss in (train, distil):
        backward_on_both(model, oracle, compute_loss)
        assert_gradients_match(model, oracle)
    assert "eagerly" not in str(dsx.explain(model))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma2", {"zero": 3}),
        *(
            pytest.param(name, options, marks=pytest.mark.full)
            for name, options in [
                ("bert", {"zero": 3}),
                ("llama", {"zero": 1, "recompute": "full"}),
                ("lora", {"zero": 3}),
                *(("llama", layout) for layout in LAYOUTS),
            ]
        ),
    ],
    ids=str,
)
def test_logits_in_chunks_match_eager(name, options):
    launch(2, check_chunks, name, options)


def read_logits_late():
    model, oracle = compile_beside_eager(
        batches.build("llama", vocab_size=WORDS), zero=3
    )
    batch = batches.draw("padded", get_rank(), 30, WORDS)
    expected = oracle(**batch).logits.detach()
    optimizer = dsx.optim.SGD(model.parameters(), 1.0)
    output = model(**batch)
    assert type(output.logits) is not torch.Tensor
    output.loss.backward()
    optimizer.step()
    model.lm_head.weight.data.zero_()
    if get_rank() == 1:
        torch.testing.assert_close(output.logits.detach().clone(), expected)
        assert repr(output.logits.detach()) == repr(output.logits.detach().clone())


def test_logits_are_right_on_one_rank_after_the_update():
    launch(2, read_logits_late)


def test_logits_that_are_read_at_each_call_are_no_longer_deferred():
    model, oracle = compile_beside_eager(batches.build("llama", vocab_size=WORDS))
    kinds = []
    for length in (3, 30, 31, 30, 30, 30, 30):
        batch = batches.draw("whole", 0, length, WORDS)
        logits = model(**batch).logits
        kinds.append(type(logits) is torch.Tensor)
        torch.testing.assert_close(logits + 0, oracle(**batch).logits)
    assert kinds == [True, False, False, False, False, True, True]


def test_explain_counts_the_calls_with_deferred_logits():
    model = dsx.compile(batches.build("llama", vocab_size=WORDS))
    for length in (3, 30):
        model(**batches.draw("whole", 0, length, WORDS))
    assert str(dsx.explain(model)).count("Graph of the model") == 2


class Chunked(nn.Module):
    def __init__(self, is_static):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.is_static = is_static

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        if self.is_static:
            return (self.head(hidden) * torch.arange(len(hidden))[:, None]).sum()
        starts = range(0, hidden.shape[0], 16)
        return sum(self.head(hidden[at : at + 16]).square().sum() for at in starts)


def train_on_lengths(model, oracle, lengths):
    for length in lengths:
        tokens = torch.randint(9, (length,))
        backward_on_both(model, oracle, lambda m, _, t=tokens: m(t))
    assert_gradients_match(model, oracle)
    return dsx.explain(model)


def test_a_loop_over_chunks_compiles_for_their_count():
    model, oracle = compile_beside_eager(Chunked(is_static=False))
    assert train_on_lengths(model, oracle, range(18, 48)).compiles <= 4


def test_a_model_that_needs_a_graph_for_each_length_stops_compiling():
    model, oracle = compile_beside_eager(Chunked(is_static=True))
    with pytest.warns(UserWarning, match="5 calls in a row. The last reason: .*shape"):
        before = train_on_lengths(model, oracle, range(3, 23)).compiles
    report = train_on_lengths(model, oracle, range(23, 33))
    assert report.compiles == before
    assert "each new size would need a graph of its own" in str(report)


class Normalized(nn.Linear):
    """The gradient of each token's logits depends on all the others'."""

    def forward(self, x, labels):
        logits = super().forward(x)
        logits.register_hook(lambda g: g / (g * g).sum(0, keepdim=True).add(1e-6))
        return functional.cross_entropy(logits, labels)


def test_a_sum_over_all_tokens_is_not_taken_by_chunks():
    model, oracle = compile_beside_eager(Normalized(4, WORDS), fullgraph=True)
    x, labels = torch.randn(600, 4), torch.randint(9, (600,))
    backward_on_both(model, oracle, lambda m, _: m(x, labels))
    assert_gradients_match(model, oracle)
