"""Muon and Adafactor, whose steps need whole matrices, under each layout.

Muon's iteration is in bf16, and magnifies a gradient's last bit. So the oracle steps on
the compiled model's gradients, once those have been compared with its own.
"""

import copy

import pytest
import torch
from torch import nn

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    count_ranks,
)
from launch import launch

ADAMW = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.0}


def _sort(model):
    """Muon's parameters, and the others."""
    named = dict(model.named_parameters())
    hidden = [n for n, p in named.items() if p.dim() > 1 and "lm_head" not in n]
    return [named.pop(name) for name in hidden], list(named.values())


class _Reference:
    """PyTorch's Muon on each matrix of a stack, and its AdamW on the rest."""

    def __init__(self, model, **settings):
        self.stacks, others = _sort(model)
        self.views = [list(self._cut(p.data)) for p in self.stacks]
        matrices = [view for views in self.views for view in views]
        self.parts = [torch.optim.Muon(matrices, **settings)]
        self.parts += [torch.optim.AdamW(others, **ADAMW)] if others else []

    def _cut(self, x):
        return x if x.dim() == 3 else [x.flatten(1)]

    def step(self):
        for stack, views in zip(self.stacks, self.views, strict=True):
            for view, gradient in zip(views, self._cut(stack.grad), strict=True):
                view.grad = gradient
        for part in self.parts:
            part.step()


def _make_muon(model, **settings):
    matrices, others = _sort(model)
    groups = [{"params": matrices}, {"params": others, "use_muon": False, **ADAMW}]
    return dsx.optim.Muon(groups, **settings)


def _make_stock_muon(model, **settings):
    return torch.optim.Muon([p for p in _sort(model)[0] if p.dim() == 2], **settings)


def _make_adafactor(model, **settings):
    return torch.optim.Adafactor(model.parameters(), **settings)


KINDS = {
    "muon": (_make_muon, _Reference),
    "stock muon": (_make_stock_muon, _make_stock_muon),
    "adafactor": (_make_adafactor, _make_adafactor),
}


def _step(model, oracle, optimizer, reference, compute_loss, limit=None):
    backward_on_both(model, oracle, compute_loss)
    assert_gradients_match(model, oracle)
    before = copy.deepcopy(oracle.state_dict())
    with dsx.gathered(model, grads=True):
        for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
            theirs.grad.copy_(ours.grad)
    if limit:
        nn.utils.clip_grad_norm_(oracle.parameters(), limit)
    optimizer.step()
    reference.step()
    model.zero_grad()
    oracle.zero_grad()
    with dsx.gathered(model), torch.no_grad():
        for name, ours in model.named_parameters():
            theirs = oracle.get_parameter(name)
            error, update = (ours - theirs).norm(), (theirs - before[name]).norm()
            assert error <= 0.03 * update + 1e-7, f"{name}: {error} of {update}"
            theirs.copy_(ours)


def _build(options):
    if "ep" in options:
        return "mixtral", models.build("mixtral", num_local_experts=6)
    return "llama", models.build("llama", num_hidden_layers=3, tie_word_embeddings=True)


def _train(kind, layouts, folder):
    """Each layout resumes from the one before it."""
    make, make_reference = KINDS[kind]
    name, oracle = _build(layouts[0])
    reference = make_reference(oracle, lr=0.02)
    for number, options in enumerate(layouts):
        model = dsx.compile(_build(layouts[0])[1], **options)
        optimizer = make(model, lr=0.02)
        if number:
            dsx.load(folder, model, optimizer)
            assert_weights_match(model, oracle)
        for step in range(2):

            def compute_loss(model, rank, seed=10 * (2 * number + step)):
                return model(**models.batch(name, 6, 12, seed + rank)).loss

            _step(model, oracle, optimizer, reference, compute_loss)
        dsx.save(folder, model, optimizer)


_ZERO = [{"zero": 1}, {"zero": 2}, {"zero": 3, "bucket_mb": 0.004}, {}]
_FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("kind", "ranks", "layouts"),
    [
        ("muon", 2, [{"zero": 3}, {"tp": 2}]),
        *(
            pytest.param(kind, ranks, layouts, marks=_FULL)
            for kind in KINDS
            for ranks, layouts in (
                (2, [*_ZERO, {"tp": 2}, {"pp": 2}, {"zero": 3}]),
                (2, [{"ep": 2}, {"tp": 2}, {"ep": 2, "zero": 3}]),
                (3, [*_ZERO, {"pp": 3}]),
                (3, [{"ep": 3, "zero": 2}, {"zero": 3}]),
            )
        ),
        pytest.param(
            "muon",
            4,
            [
                {"ep": 2, "zero": 3},
                {"tp": 2, "zero": 3},
                {"tp": 2, "pp": 2},
                {"pp": 2, "zero": 1},
                {"zero": 3, "shard_size": 2},
                {"sp": 2, "zero": 1},
            ],
            marks=_FULL,
        ),
    ],
    ids=str,
)
def test_they_match_one_process_and_resume(kind, ranks, layouts, tmp_path):
    launch(ranks, _train, kind, layouts, tmp_path / "checkpoint")


def _count_iteration(options):
    """This rank's FLOPs in a step, and those of one process."""
    name, model = _build(options)
    shapes = [p.shape for p in _sort(model)[0]]
    dsx.compile(model, **options)
    optimizer = _make_muon(model)
    model(**models.batch(name, 6, 4)).loss.backward()
    optimizer.step()
    with torch.profiler.profile(with_flops=True, record_shapes=True) as run:
        optimizer.step()
    own = sum(event.flops for event in run.events() if "mm" in event.name)
    each = (
        s.numel() * (4 + 2 * min(s[-2:]) / max(s[-2:])) * min(s[-2:]) for s in shapes
    )
    return own, 5 * sum(each)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (3, {"zero": 3}),
        *(
            pytest.param(ranks, options, marks=_FULL)
            for ranks in (2, 3)
            for options in ({}, {"zero": 1}, {"pp": ranks}, {"ep": ranks})
        ),
        pytest.param(2, {"tp": 2}, marks=_FULL),
    ],
    ids=str,
)
def test_ranks_share_the_iteration(ranks, options):
    owns, (total, *_) = zip(*launch(ranks, _count_iteration, options), strict=True)
    assert sum(owns) == pytest.approx(total)
    assert max(owns) <= 1.2 * total / ranks


def _follow_settings():
    def build():
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 6, 3), nn.Flatten(), nn.Linear(24, 40), nn.Linear(40, 8)
        return nn.Sequential(*layers)

    def compute_loss(model, rank):
        generator = torch.Generator().manual_seed(rank)
        return model(torch.randn(64, 2, 4, 4, generator=generator)).sin().mean()

    for limit, settings in (
        (None, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}),
        (0.01, {"momentum": 0.5, "weight_decay": 0, "ns_coefficients": (2, -1.5, 0.5)}),
    ):
        model, oracle = compile_beside_eager(build(), zero=3 * (count_ranks() > 1))
        optimizer = _make_muon(model, max_grad_norm=limit, **settings)
        reference = _Reference(oracle, **settings)
        for _ in range(2):
            _step(model, oracle, optimizer, reference, compute_loss, limit)


def _step_apart():
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(2)))
    model, oracle = compile_beside_eager(layers, comm_hook=lambda b: b.gradients)
    torch.manual_seed(dsx.data_shard(model)[0])
    x = torch.randint(-2, 3, (64, 16)).float()
    for either, kind in ((model, dsx.optim.Muon), (oracle, torch.optim.Muon)):
        either(x).square().mean().backward()
        kind(either.parameters(), lr=0.1).step()
    torch.testing.assert_close(
        model.state_dict(), oracle.state_dict(), rtol=0, atol=0.01
    )


@_FULL
def test_muon_follows_the_gradients_that_a_hook_leaves_apart():
    launch(2, _step_apart)


def _follow_a_deepspeed_file():
    params = {"lr": 0.01, "muon_lr": 0.02, "weight_decay": 0.1, "ns_method": "gram"}
    config = {"train_micro_batch_size_per_gpu": 6, "zero_optimization": {"stage": 2}}
    config["optimizer"] = {"type": "Muon", "params": params}
    model = models.build("llama")
    _, optimizer, *_ = dsx.initialize(model=model, config=config)
    names = {parameter: name for name, parameter in model.named_parameters()}
    matrices, others = optimizer.param_groups
    assert type(optimizer) is dsx.optim.Muon
    assert {names[p] for p in matrices["params"]} == {
        name for name in names.values() if "_proj" in name
    }
    assert (matrices["lr"], matrices["weight_decay"]) == (0.02, 0.1)
    assert (others["lr"], others["use_muon"], others["eps"]) == (0.01, False, 1e-10)


def test_a_deepspeed_file_may_name_muon():
    launch(1, _follow_a_deepspeed_file)


def test_muons_settings_on_one_rank():
    _follow_settings()


@_FULL
def test_muons_settings_on_two_ranks():
    launch(2, _follow_settings)


def test_muon_without_a_compiled_model_takes_pytorchs_state():
    torch.manual_seed(0)
    ours, theirs = (nn.Parameter(torch.ones(12, 20)) for _ in range(2))
    optimizer, reference = dsx.optim.Muon([ours]), torch.optim.Muon([theirs], lr=0.1)
    theirs.grad = torch.randn(12, 20)
    reference.step()
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    ours.data.copy_(theirs)
    ours.grad = theirs.grad = torch.randn(12, 20)
    optimizer.step()
    reference.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [torch.zeros(3)]}, "use_muon=False"),
        ({"params": [torch.zeros(3, 3)], "ns_steps": 100}, "ns_steps=100"),
        ({"params": [torch.zeros(3, 3)], "ns_coefficients": (1, 2)}, "three numbers"),
        ({"params": [torch.zeros(3)], "use_muon": False, "betas": (1, 0)}, "betas"),
    ],
)
def test_muon_refuses(group, message):
    with pytest.raises(dsx.Error, match=message):
        dsx.optim.Muon([group])
