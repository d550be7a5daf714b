"""Sharded parameters answer as whole ones do, or raise. No compiler is involved."""

import copy
import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch.testing import assert_close

import dsx
from dsx.distributed.ranks import Ranks
from dsx.native.program import Axis, BucketLayout
from dsx.native.store import Store
from dsx.options import Options
from dsx.state import step_hooks
from dsx.state.buckets import Bucket
from dsx.state.sharded import get_whole
from launch import launch

# On three ranks, pieces are whole, cut in the middle of a row, and empty.
SHAPES = {"a": (5, 3), "b": (7,), "c": (), "d": (2, 2), "whole": (3,)}
LAYOUTS = [
    BucketLayout({"a": 0, "b": 16, "c": 23}, torch.float32, 27, 0, False),
    BucketLayout({"d": 0}, torch.float32, 6, 0, True),
    BucketLayout({"whole": 0}, torch.float32, 3, None, False),
]


def make_model() -> torch.nn.ParameterDict:
    torch.manual_seed(0)
    return torch.nn.ParameterDict({k: torch.randn(s) for k, s in SHAPES.items()})


def shard(model: torch.nn.Module) -> list[Bucket]:
    ranks = Ranks(Options(dp=3, timeout=30))
    ranks.arrange([Axis("dp", 3)])
    step_hooks.install()
    with torch.no_grad():
        store = Store(ranks.device, None)
        return [
            Bucket(it, dict(model.named_parameters()), ranks, store) for it in LAYOUTS
        ]


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return get_whole(tensor)


def check_optimizers() -> None:
    kinds: list[tuple[Any, dict[str, Any]]] = [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.Adagrad, {}),
    ]
    for kind, settings in kinds:
        for way in ({}, {"foreach": True}, {"fused": True}):
            models = make_model(), make_model()
            optimizers = [kind(m.parameters(), 0.1, **settings, **way) for m in models]
            buckets: list[Bucket] = []
            for step in range(3):
                # After a step, so that there is state to carry over.
                if step == 1:
                    buckets = shard(models[0])
                norms = []
                for model, optimizer in zip(models, optimizers, strict=True):
                    torch.manual_seed(step)
                    for parameter in model.parameters():
                        parameter.grad = torch.randn(parameter.shape)
                    for bucket in buckets:
                        bucket.gradients.prepare()
                    norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
                assert_close(*norms)
            for name in SHAPES:
                assert_close(whole(models[0][name]), models[1][name])
            assert buckets[1].stale


def check_answers() -> None:
    model, plain = make_model(), make_model()
    identities = list(model.parameters())
    buckets = shard(model)
    assert all(a is b for a, b in zip(identities, model.parameters(), strict=True))
    assert isinstance(model["a"], torch.nn.Parameter)
    assert [bucket.weights.numel() for bucket in buckets] == [9, 6, 3]
    questions: list[Callable[[torch.Tensor], Any]] = [
        lambda p: p.norm(),
        lambda p: p.data.norm(1),
        lambda p: p.norm(math.inf),
        lambda p: p.norm(-math.inf),
        lambda p: p.norm(0),
        lambda p: p.pow(2).sum(),
        lambda p: p.mean(),
        lambda p: (-p.abs()).max(),
        lambda p: p.abs().min(),
        lambda p: p.isfinite().all(),
        lambda p: (p > 1).any(),
        lambda p: (p > 0).sum(),
        lambda p: whole(p.double() * torch.full(p.shape[-1:], 3)),
        lambda p: whole(copy.deepcopy(p)),
        lambda p: torch.equal(p, p + 1),
        lambda p: whole(p.reshape(-1)[1:]),
        lambda p: p.reshape(1, -1) @ p.reshape(-1, 1),
        lambda p: p.sum(0),
        lambda p: p + torch.ones(2, *p.shape),
        lambda p: whole(p * p.sum()),
        lambda p: torch.empty(p.shape).copy_(p),
        lambda p: torch.tensor(p.tolist()),
        lambda p: torch.tensor(p.detach().numpy()),
        lambda p: torch.cat([p.reshape(-1), p.flatten().flip(0)]),
    ]
    for mode in (torch.no_grad, torch.inference_mode):
        for name in SHAPES:
            for ask in questions:
                with mode():
                    assert_close(ask(model[name]), ask(plain[name]))
    assert model["c"].item() == plain["c"].item()

    assert_close(model["a"] * model["c"], plain["a"] * plain["c"])

    for either in (model, plain):
        (either["a"].norm() + either["a"].pow(2).sum()).backward()
    assert_close(whole(model["a"].grad), plain["a"].grad)

    assert not buckets[1].stale
    model.to("cpu").load_state_dict({k: v + 1 for k, v in plain.state_dict().items()})
    assert buckets[1].stale
    for name in SHAPES:
        assert_close(whole(model[name]), plain[name] + 1)


def check_writes() -> None:
    model, plain = make_model(), make_model()
    shard(model)
    kept = []
    for either in (model, plain):
        a, d = either["a"], either["d"]
        with torch.no_grad():
            a[1:3, 0] = 7
            a.t()[2].mul_(a[:, 1])
            a.index_add_(0, torch.tensor([4]), torch.ones(1, 3))
            d.triu_()
        # As an average of weights is swapped in for an evaluation, and out again.
        before, other = a.data, a.data * 2
        a.data = other
        other.add_(1)
        kept.append(whole(a).clone())
        a.data = before
        values = torch.ones(2, 2)
        d.data, d_before = values, d.data
        d.data.mul_(3)
        kept += [values, whole(d_before)]
    assert_close(kept[:3], kept[3:])
    assert_close([whole(p) for p in model.values()], list(plain.values()))

    torch.manual_seed(torch.distributed.get_rank())
    model["a"].detach().normal_()
    torch.manual_seed(0)
    assert_close(whole(model["a"]), torch.empty(5, 3).normal_())


def check_ranks_own_operands() -> None:
    """A piece must not be computed with one rank's operand and read by another."""
    model, plain = make_model(), make_model()
    shard(model)
    rank = torch.distributed.get_rank()
    with torch.no_grad():
        for own in (rank + 1, torch.tensor(rank + 1.0), torch.full((5, 3), rank + 1.0)):
            assert_close((model["a"] * own).sum(), (plain["a"] * own).sum())
        with pytest.raises(dsx.Error, match="never had"):
            model["a"].clone().add_(own).sum()
    torch.distributed.barrier()


def check_refusals() -> None:
    model = make_model()
    shard(model)
    a = model["a"]
    if torch.distributed.get_rank() == 0:
        assert "shape=[5, 3]" in repr(a)
    for use in (a.data_ptr, a.untyped_storage, a.detach().t_):
        with pytest.raises(dsx.Error, match=r"`a`.*full_tensor.*dsx\.gathered"):
            use()
    with pytest.raises(dsx.Error, match="cannot be moved, cast"):
        model.half()
    with pytest.raises(ValueError, match="read-only"):
        a.detach().numpy()[0] = 1


@pytest.mark.parametrize(
    "check",
    [
        check_optimizers,
        check_answers,
        check_writes,
        check_ranks_own_operands,
        check_refusals,
    ],
)
def test_on_three_ranks(check: Callable[[], None]) -> None:
    launch(3, check)
