"""Unmodified models match eager PyTorch, at other shapes than the traced one."""

import pytest
import torch
from torch import nn

import dsx
import models
from oracle import Captured, Pair, capture, ops

_SHAPES = [(1, 6), (3, 9), (17, 4), (2, 5)]
_ATEN = {
    "bert": ("gather",),
    "bloom": ("cumsum",),
    "vit": ("convolution",),
    "resnet": ("convolution", "batch_norm", "max_pool"),
}


@pytest.mark.parametrize("name", models.MAIN + models.OTHERS)
def test_one_graph_serves_all_shapes(name, verify):
    # Left unset, a classifier writes this to its configuration in its first call.
    model = models.build(name, problem_type="single_label_classification")
    pair = Pair(model, 2e-3 if name == "resnet" else 1e-4)
    for seed, shape in enumerate(_SHAPES):
        pair.check(**models.batch(name, *shape, seed, padded=True))
    (graph,) = pair.graphs
    assert not graph.remarks
    for fallback in (op for op in ops(graph) if "::" in op):
        assert any(part in fallback for part in _ATEN.get(name, ())), fallback
    assert {"cross_entropy", "cross_entropy_grad"} <= set(ops(graph))
    verify(graph)


def test_short_lengths_cost_one_more_capture():
    pair = Pair(models.build("gpt2"))
    for shape in [(1, 2), (4, 1), (2, 2), (1, 1), (4, 4), (3, 16)]:
        batch = models.batch("gpt2", *shape)
        pair.check(input_ids=batch["input_ids"])
    assert len(pair.graphs) == 2


def test_text_does_not_depend_on_the_sizes_traced():
    model = models.build("llama", num_hidden_layers=3)
    first, second = (
        capture(model, **models.batch("llama", *shape)) for shape in [(1, 4), (16, 2)]
    )
    assert first.mlir() == second.mlir()
    assert [f.name for f in first.module.functions] == ["LlamaDecoderLayer", "step"]
    assert "causal" in first.mlir()
    assert "f32[61, 16]\nBUCKETS\n  dsx.func" in first.mlir("BUCKETS")


def test_default_positions_leave_no_trace_of_packing():
    pair = Pair(models.build("qwen3", use_cache=False))
    pair.check(**models.batch("qwen3", 2, 5))
    step = pair.graphs[0].module.functions[-1]
    call = next(op for op in step.ops if op.name == "call")
    (mask,) = [x for x in call.operands if x.dtype == torch.bool]
    making = {op.name for op in dsx.capture.ir.needed(step.ops, [mask.op])}
    assert making == {"iota", "le", "broadcast"}


def test_packed_positions_are_honoured():
    pair = Pair(models.build("llama", use_cache=False))
    positions = torch.tensor([[0, 1, 2, 0, 1]])
    pair.check(**models.batch("llama", 3, 5), position_ids=positions)


def test_a_cache_is_computed_if_asked_for_or_without_gradients():
    pair = Pair(models.build("llama"))
    batch = models.batch("llama", 2, 5)
    output = pair.captured(**batch, output_hidden_states=True)
    assert type(output) is type(pair.eager(**batch))
    assert len(output.hidden_states) == 3
    with pytest.raises(dsx.Error, match="pass use_cache=True"):
        pair.captured(batch["input_ids"], past_key_values=output.past_key_values)
    pair.check(**batch, use_cache=True)
    with torch.no_grad():
        pair.check(**batch)
        assert pair.captured(**batch).past_key_values.get_seq_length() == 5
    assert not any(pair.graphs[-1].differentiable)
    assert "cotangent" not in ops(pair.graphs[-1])


def test_token_count_and_labels_are_run_time_values():
    pair = Pair(models.build("gpt2"))
    tokens = models.batch("gpt2", 2, 5)["input_ids"]
    pair.check(input_ids=tokens, labels=tokens + 0, num_items_in_batch=8)
    pair.check(input_ids=tokens, labels=tokens.flip(1), num_items_in_batch=20)
    assert len(pair.graphs) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_marks_each_block_as_a_region(reentrant):
    pair = Pair(models.build("gpt2", use_cache=False))
    models.enable_checkpointing(pair.captured.model, {"use_reentrant": reentrant})
    pair.check(**models.batch("gpt2", 2, 5))
    assert "fused<1>" in pair.graphs[0].mlir()


def test_pytorch_transformer_encoder(verify):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    pair = Pair(nn.TransformerEncoder(layer, 2))
    for rows, length in [(3, 5), (1, 7)]:
        padding = torch.arange(length).expand(rows, -1) > 3
        x = torch.randn(rows, length, 8, requires_grad=True)
        pair.check(x, src_key_padding_mask=padding)
    assert len(pair.graphs) == 1
    assert ops(pair.graphs[0]).count("attention") == 1
    verify(pair.graphs[0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        (nn.GRU, {}),
    ],
)
def test_recurrent_layers(kind, settings):
    pair = Pair(kind(4, 5, batch_first=True, **settings))
    for rows in (3, 2):
        pair.check(torch.randn(rows, 2, 4))
    assert len(pair.graphs) == 1
    pair.check(torch.randn(1, 2, 4))


def test_bfloat16_and_autocast(verify):
    pair = Pair(models.build("llama").bfloat16(), 5e-2)
    pair.check(**models.batch("llama", 2, 5))
    verify(pair.graphs[0])
    model = Captured(models.build("gpt2"))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert model(**models.batch("gpt2", 2, 5)).logits.dtype == torch.bfloat16
    assert not model.graphs[0].remarks
    verify(model.graphs[0])


def test_export_from_the_meta_device(tmp_path):
    batch = models.batch("gpt2", 2, 5)
    with torch.device("meta"):
        empty = models.build("gpt2")
    dsx.export(empty, batch, tmp_path / "meta.mlir")
    dsx.export(models.build("gpt2"), batch, tmp_path / "real.mlir")
    text = (tmp_path / "meta.mlir").read_text()
    assert text == (tmp_path / "real.mlir").read_text()
    assert text.count("dsx.gradient @transformer.wte.weight") == 1
    assert "@lm_head" not in text
