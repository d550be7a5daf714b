"""Unmodified models under sp, tp and ep, alone and with the other strategies."""

import itertools
import re
import subprocess

import pytest
import torch

import dsx
import models
from dsx.native.compiler import DSX_OPT
from eager import assert_tensors_match, get_rank
from launch import launch
from splitting import build, make_batch, naming, train_each

DENSE = ("llama", "gpt2", "phi3", "qwen3", "gemma2", "bert", "vit")
MODES = {
    "tp": lambda ranks: {"tp": ranks},
    "ulysses": lambda ranks: {"sp": ranks},
    "ring": lambda ranks: {"sp": ranks, "sp_mode": "ring"},
}
STRATEGIES = {
    "zero": {"zero": 3},
    "pp": {"pp": 2},
    "sp": {"sp": 2},
    "tp": {"tp": 2},
    "ep": {"ep": 2},
}


def mark(cases, quick):
    return [
        pytest.param(*case, marks=() if case in quick else pytest.mark.full)
        for case in cases
    ]


@pytest.mark.parametrize(
    ("name", "mode", "ranks"),
    mark(
        itertools.product(DENSE, MODES, (2, 3)),
        quick={
            ("llama", "ring", 3),
            ("gpt2", "tp", 3),
            ("phi3", "tp", 2),
            ("qwen3", "ulysses", 2),
            ("gemma2", "tp", 2),
            ("bert", "ulysses", 3),
            ("vit", "ring", 2),
        },
    ),
)
def test_seven_heads_match_eager(name, mode, ranks):
    launch(ranks, train_each, [(name, MODES[mode](ranks), {"heads": 7})])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "heads", "groups", "mode"),
    mark(
        [
            (*model, mode)
            for model in [
                ("llama", 7, 1),
                ("phi3", 4, 2),
                ("gemma2", 4, 2),
                ("qwen3", 8, 4),
            ]
            for mode in MODES
        ],
        quick={("phi3", 4, 2, "tp"), ("llama", 7, 1, "ulysses")},
    ),
)
def test_grouped_heads_on_three_ranks(name, heads, groups, mode):
    launch(3, train_each, [(name, MODES[mode](3), {"heads": heads, "groups": groups})])


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["t5", "bloom", "lora"])
def test_other_families_match_eager(name, mode):
    launch(2, train_each, [(name, MODES[mode](2))])


@pytest.mark.parametrize(
    ("name", "ep", "zero"),
    mark(
        [(name, *setup) for name in models.MOE for setup in [(1, 3), (2, 0), (4, 0)]],
        quick={("deepseek_v3", 2, 0)},
    ),
)
def test_experts_match_eager(name, ep, zero):
    launch(max(ep, 2), train_each, [(name, {"ep": ep, "zero": zero})])


@pytest.mark.parametrize(
    ("first", "second"),
    mark(itertools.combinations(STRATEGIES, 2), quick={("sp", "tp"), ("pp", "ep")}),
)
def test_each_pair_on_four_ranks(first, second):
    name = "mixtral" if second == "ep" else "llama"
    launch(4, train_each, [(name, STRATEGIES[first] | STRATEGIES[second])])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"zero": 3, "pp": 2, "tp": 2}),
        (
            "gpt2",
            {"sp": 2, "sp_mode": "ring", "tp": 2, "pp": 2, "schedule": "zb", "zero": 1},
        ),
        ("mixtral", {"zero": 3, "shard_size": 2, "ep": 2, "sp": 2}),
    ],
)
def test_mixes_on_eight_ranks(name, options):
    launch(8, train_each, [(name, options)])


DROPOUT = {
    "gpt2": {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2},
    "bert": {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2},
    "vit": {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2},
    "phi3": {"resid_pdrop": 0.2, "attention_dropout": 0.2},
}


def compute_gradients(name, settings, choices):
    """For each set of options, two steps' gradients. Only rank 0's seed may count."""
    results = []
    for options in choices:
        model = dsx.compile(build(name, **settings), **options)
        torch.manual_seed(get_rank())
        for step in range(2):
            model(**make_batch(name, step, 0)).loss.backward()
        with dsx.gathered(model, grads=True):
            named = model.named_parameters()
            results.append({n: p.grad for n, p in named if p.grad is not None})
    return results


@pytest.mark.parametrize(
    ("name", "ranks"), mark(itertools.product(DENSE, (2, 3)), quick={("gpt2", 3)})
)
def test_dropout_matches_one_rank(name, ranks):
    settings = DROPOUT.get(name, {"attention_dropout": 0.2})
    ((expected,),) = launch(1, compute_gradients, name, settings | {"heads": 7}, [{}])
    choices = [mode(ranks) for mode in MODES.values()]
    found = launch(ranks, compute_gradients, name, settings | {"heads": 7}, choices)
    for options, gradients in zip(choices, found[-1], strict=True):
        with naming(options):
            assert_tensors_match(gradients, expected)


@pytest.mark.parametrize(
    ("name", "options", "precision"),
    mark(
        [
            ("llama", "tp", "bf16"),
            ("gpt2", "tp", "fp16"),
            ("llama", "ulysses", "fp16"),
            ("bert", "ring", "bf16"),
        ],
        quick={("gpt2", "tp", "fp16")},
    ),
)
def test_sixteen_bits_stay_close(name, options, precision):
    ((expected,),) = launch(1, compute_gradients, name, {}, [{}])
    chosen = MODES[options](2) | {"precision": precision}
    (found,) = launch(2, compute_gradients, name, {}, [chosen])[0]
    error = torch.cat([(found[n] - expected[n]).flatten() for n in expected]).norm()
    share = error / torch.nn.utils.get_total_norm(list(expected.values()))
    assert 1e-5 < share < (0.03 if precision == "bf16" else 0.004)


def count_forward_collectives(folder, layers, *flags):
    path = folder / f"{layers}.mlir"
    dsx.export(
        build("llama", num_hidden_layers=layers), make_batch("llama", 0, 0), path
    )
    text = subprocess.check_output([DSX_OPT, path, *flags], text=True)
    forward = text[text.index("func @forward") : text.index("func @backward")]
    kinds = "all_to_all|all_gather|reduce_scatter|all_reduce|send_next|replicate"
    return re.findall(rf"dsx\.({kinds}) ", forward)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--sp=2"], ["all_to_all"] * 4),
        (["--sp=3", "--sp-mode=ring"], ["send_next"] * 2),
        (["--tp=2"], ["all_gather", "all_gather", "reduce_scatter", "reduce_scatter"]),
    ],
)
def test_a_block_has_just_the_textbook_collectives(tmp_path, flags, expected):
    two, three = (count_forward_collectives(tmp_path, n, *flags) for n in (2, 3))
    assert sorted(three) == sorted(two + expected)
    # Outside the blocks: the loss, and under tp the embedding and the output layer.
    assert len(two) <= 2 * len(expected) + (4 if "--tp=2" in flags else 1)


def measure(choices):
    """The bytes of weights, and those that a forward leaves for its backward."""
    sizes = []
    for options in choices:
        settings = {"hidden_size": 64, "intermediate_size": 176, "vocab_size": 512}
        model = dsx.compile(models.build("llama", **settings), **options)
        output = model(**models.batch("llama", 2, 128))
        saved = output.loss.grad_fn.saved_tensors
        report = dsx.explain(model)
        sizes.append((report.weight_bytes, sum(t.nbytes for t in saved)))
    return sizes


@pytest.mark.full
def test_a_rank_holds_its_share():
    (((weights, activations),),) = launch(1, measure, [{}])
    choices = [mode(2) for mode in MODES.values()]
    for tp, ulysses, ring in launch(2, measure, choices):
        print(tp[0] / weights, *(each[1] / activations for each in (tp, ulysses, ring)))
        assert tp[0] <= 0.6 * weights
        assert max(tp[1], ulysses[1], ring[1]) <= 0.6 * activations
