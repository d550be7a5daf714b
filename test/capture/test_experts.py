"""Expert layers become the dialect's expert ops, and match eager PyTorch."""

import inspect
import itertools
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
import transformers as hf
from torch import nn
from transformers.integrations import moe

import dsx
import models
from oracle import Captured, Pair, ops

_SHAPES = [(1, 6), (3, 9), (2, 5)]
_FORWARD = {"route", "dispatch", "grouped_matmul", "combine"}
_BARRED = {"aten", "call", "output", "matmul", "gradient", "input_grad"}


def _check_rows_stay_apart(graph):
    """What lies between a dispatch and a combine could run on another rank."""
    for function in graph.module.functions:
        routed = set()
        for op in function.ops:
            if op.name == "dispatch":
                routed.update(op.results)
            elif op.name in ("combine", "grouped_matmul_grad"):
                assert routed & set(op.operands)
            elif op.name == "grouped_matmul" or routed & set(op.operands):
                assert op.name not in _BARRED, op.attributes
                rows = op.results[0].shape[0]
                for x in op.operands[: 1 if op.name == "grouped_matmul" else None]:
                    is_constant = x.op.name == "constant"
                    assert is_constant or (x in routed and x.shape[0] == rows), x.op
                routed.update(op.results)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", models.MOE)
def test_one_graph_serves_all_shapes(name, padded, verify):
    model = models.build(name)
    pair = Pair(model)
    for seed, shape in enumerate(_SHAPES):
        pair.check(**models.batch(name, *shape, seed, padded=padded))
    # Its auxiliary loss may add a size to a float, which then becomes an input.
    assert len(pair.graphs) <= 1 + (name == "mixtral" and not padded)
    graph = pair.graphs[-1]
    assert not graph.remarks
    # The two expert layers share a function.
    assert ops(graph).count("route") == 1
    assert ops(graph).count("grouped_matmul_grad") == 2
    _check_rows_stay_apart(graph)
    with torch.no_grad():
        for shape in _SHAPES:
            pair.check(**models.batch(name, *shape, padded=padded))
    inference = pair.graphs[-1]
    assert {op for op in ops(inference) if op in _FORWARD or "grad" in op} == _FORWARD
    verify(graph)
    verify(inference)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Qwen3Moe", {"num_experts": 4, "moe_intermediate_size": 12}),
        ("GptOss", {"num_local_experts": 4, "swiglu_limit": 0.5}),
    ],
)
def test_other_families(kind, settings, verify):
    torch.manual_seed(0)
    config = getattr(hf, f"{kind}Config")(
        **{"hidden_size": 16, "intermediate_size": 24, "vocab_size": models.VOCABULARY},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4},
        **{"num_hidden_layers": 2, "num_experts_per_tok": 2, **settings},
    )
    model = getattr(hf, f"{kind}ForCausalLM")(config).train()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    pair = Pair(model)
    for shape in _SHAPES:
        pair.check(**models.batch(kind, *shape, padded=True), use_cache=False)
    (graph,) = pair.graphs
    assert not graph.remarks
    assert set(ops(graph)) > _FORWARD
    _check_rows_stay_apart(graph)
    verify(graph)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_the_registry_is_ours_only_during_a_trace(implementation):
    model = models.build("mixtral", experts_implementation=implementation)
    before = moe.ALL_EXPERTS_FUNCTIONS.get_interface(implementation, None)
    pair = Pair(model)
    pair.check(**models.batch("mixtral", 2, 5))
    assert set(ops(pair.graphs[0])) > _FORWARD
    assert model.config._experts_implementation == implementation
    assert moe.ALL_EXPERTS_FUNCTIONS.get_interface(implementation, None) is before


def test_transformers_is_not_imported():
    script = (
        "import sys, torch, dsx\n"
        "layer = dsx.nn.MoE(4, 4, 2)\n"
        "dsx.capture.capture(layer, {'x': torch.ones(3, 4)})\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_router_jitter(verify):
    batch = models.batch("mixtral", 2, 5)
    pair = Pair(models.build("mixtral", router_jitter_noise=1e-6))
    pair.check(**batch)
    assert not pair.graphs[0].remarks
    assert ops(pair.graphs[0]).count("random") == 1
    verify(pair.graphs[0])
    noisy = Captured(models.build("mixtral", router_jitter_noise=0.5))(**batch)
    quiet = pair.eager(**batch)
    assert not torch.allclose(noisy.router_logits[0], quiet.router_logits[0], atol=0.01)


def _registered_layer(**flags):
    """Four experts whose eager forward is the registry's `batched_mm`."""

    @moe.use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.GELU()
            first = ("gate_up_proj", 6, 10) if flags["has_gate"] else ("up_proj", 6, 5)
            for name, inputs, outputs in (first, ("down_proj", 5, 6)):
                shape = (outputs, inputs)[:: -1 if flags["is_transposed"] else 1]
                setattr(self, name, nn.Parameter(torch.randn(4, *shape)))
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(4, outputs)))
            self.shift = nn.Parameter(torch.randn(4, 6))

        def _apply_post_expert_norm(self, rows, choices):
            return F.rms_norm(rows, [6]) + self.shift[choices]

    torch.manual_seed(0)
    layer = Experts(hf.MixtralConfig(experts_implementation="batched_mm"))
    layer._is_expert_parallel = True  # Has it take a choice of 4 for a dropped row.
    return layer


# Those that this release of transformers has.
_FLAGS = sorted(
    inspect.signature(moe.use_experts_implementation).parameters.keys()
    & {"has_gate", "has_bias", "is_transposed", "has_post_expert_norm"}
)


@pytest.mark.parametrize(
    "values", list(itertools.product([False, True], repeat=len(_FLAGS)))
)
def test_the_registrys_flags(values, verify):
    pair = Pair(_registered_layer(**dict(zip(_FLAGS, values, strict=True))))
    # Expert 2 is idle, and the last token has no expert.
    choices = torch.tensor([[0, 3], [1, 4], [3, 0], [4, 4]])
    x, weights = torch.randn(4, 6), torch.rand(4, 2)
    pair.check(x.requires_grad_(), choices, weights.requires_grad_())
    assert not pair.captured(x, choices, weights)[3].any()
    _check_rows_stay_apart(pair.graphs[0])
    verify(pair.graphs[0])


def _product_dtypes(graph):
    found = (op for function in graph.module.functions for op in function.ops)
    return {op.results[0].dtype for op in found if op.name.startswith("grouped")}


def test_autocast_acts_on_the_products(verify):
    pair = Pair(models.build("mixtral", experts_implementation="eager"), 5e-2)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        pair.check(**models.batch("mixtral", 2, 5))
    assert _product_dtypes(pair.graphs[0]) == {torch.bfloat16}
    _check_rows_stay_apart(pair.graphs[0])
    verify(pair.graphs[0])


def _token_by_token(layer, x):
    """`dsx.nn.MoE` as its documentation has it."""
    tokens = x.reshape(-1, x.shape[-1])
    experts, top_k = len(layer.router), layer.top_k
    factor = layer.capacity_factor or experts
    capacity = math.ceil(round(top_k * factor * len(tokens) / experts, 9))
    probabilities = (tokens @ layer.router.T).softmax(-1)
    load, outputs = torch.zeros(experts), []
    for token, scores in zip(tokens, probabilities, strict=True):
        chosen = scores.argsort(descending=True)[:top_k]
        load[chosen] += 1
        kept = chosen[load[chosen] <= capacity]
        output = 0 * token if layer.shared is None else layer.shared(token)
        for e in kept:
            inner = F.silu(layer.gate_proj[e] @ token) * (layer.up_proj[e] @ token)
            weight = scores[e] / scores[kept].sum()
            output = output + weight * (layer.down_proj[e] @ inner)
        outputs.append(output)
    balance = experts / top_k * (probabilities.mean(0) * load / len(tokens)).sum()
    return torch.stack(outputs).view_as(x), balance


_LAYERS = [
    {"top_k": 1},
    {"top_k": 4},
    {"top_k": 3, "shared_experts": 2},
    {"top_k": 2, "capacity_factor": 0.3},
    {"top_k": 3, "capacity_factor": 1.0, "shared_experts": 1},
]


@pytest.mark.parametrize("settings", _LAYERS, ids=str)
def test_layer_follows_its_definition(settings):
    torch.manual_seed(0)
    layer = dsx.nn.MoE(6, 10, 4, **settings)
    # All logits are negative, which a mask by zeros would get wrong.
    layer.router.data = -layer.router.data.abs()
    x = torch.rand(3, 7, 6, requires_grad=True)
    cotangents = torch.randn_like(x), torch.tensor(0.7)
    actual, expected = (
        (results, torch.autograd.grad(results, [x, *layer.parameters()], cotangents))
        for results in (layer(x), _token_by_token(layer, x))
    )
    torch.testing.assert_close(actual, expected)


class _Stack(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.layers = nn.ModuleList(dsx.nn.MoE(6, 10, 4, **settings) for _ in range(2))

    def forward(self, x):
        total = 0
        for layer in self.layers:
            y, balance = layer(x)
            x, total = x + y, total + balance
        return x, total


@pytest.mark.parametrize("settings", _LAYERS, ids=str)
def test_layer_is_captured(settings, verify):
    torch.manual_seed(0)
    pair = Pair(_Stack(**settings))
    for shape in _SHAPES:
        pair.check(torch.randn(*shape, 6, requires_grad=True))
    (graph,) = pair.graphs
    assert not graph.remarks
    assert ops(graph).count("route") == 1
    _check_rows_stay_apart(graph)
    verify(graph)


@pytest.mark.parametrize(("factor", "kept"), [(1.1, 55), (1e-9, 1), (1e30, 100)])
def test_tokens_past_the_capacity_give_zeros(factor, kept):
    layer = dsx.nn.MoE(6, 10, 2, 1, capacity_factor=factor)
    for run in (layer, Captured(layer)):
        x = torch.ones(100, 6, requires_grad=True)
        y, _ = run(x)
        y.sum().backward()
        served = [True] * kept + [False] * (100 - kept)
        assert y.any(1).tolist() == x.grad.any(1).tolist() == served
        assert all(p.grad.isfinite().all() for p in layer.parameters())


def test_layer_routes_in_fp32_under_autocast():
    torch.manual_seed(0)
    pair, x = Pair(dsx.nn.MoE(6, 10, 4), 2e-2), torch.randn(9, 6)
    _, expected = pair.eager(x)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        pair.check(x)
        y, balance = pair.captured(x)
    assert _product_dtypes(pair.graphs[0]) == {y.dtype} == {torch.bfloat16}
    torch.testing.assert_close(balance, expected)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"features": 0}, "features=0; pass a whole number of at least 1"),
        ({"hidden": 2.5}, "hidden=2.5; pass a whole number"),
        ({"experts": True}, "experts=True; pass a whole number"),
        ({"top_k": 0}, "top_k=0; pass a whole number of at least 1"),
        ({"top_k": 5}, "use top_k <= 4"),
        ({"shared_experts": -1}, "at least 0"),
        *(({"capacity_factor": f}, "or None") for f in (0, math.nan, math.inf, "1")),
    ],
)
def test_bad_arguments(settings, remedy):
    with pytest.raises(dsx.Error, match=remedy):
        dsx.nn.MoE(**{"features": 6, "hidden": 10, "experts": 4} | settings)


def test_bad_inputs():
    layer = dsx.nn.MoE(6, 10, 4)
    for run in (layer, Captured(layer)):
        with pytest.raises(dsx.Error, match=r"of size 12; pass .* \[\.\.\., 6\]"):
            run(torch.ones(2, 12))
    with pytest.raises(RuntimeError, match="same dtype"):
        Captured(layer)(torch.ones(2, 6, dtype=torch.float64))
