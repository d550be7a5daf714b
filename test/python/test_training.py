"""The Python interface on compiled programs, against one eager process."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dsx
from dsx.model.engine import get_engine
from launch import launch

RANKS = 2


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(6, 33)
        self.second = nn.Linear(33, 33)
        self.head = nn.Linear(33, 5)
        self.unused = nn.Parameter(torch.ones(40))
        self.second.bias.requires_grad_(False)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.second(self.first(x).tanh()).tanh()
        return {
            "loss": functional.cross_entropy(self.head(hidden), labels),
            "hidden": hidden,
        }


def make_batch(step: int, rank: int | None = None) -> dict[str, torch.Tensor]:
    rank = int(os.environ.get("RANK", 0)) if rank is None else rank
    generator = torch.Generator().manual_seed(step * RANKS + rank)
    rows = 2 + step + 2 * rank
    labels = torch.randint(5, (rows,), generator=generator)
    labels[1] = -100
    return {"x": torch.randn(rows, 6, generator=generator), "labels": labels}


def run_oracle(oracle: Net, *steps: int) -> None:
    for step in steps:
        for rank in range(RANKS):
            (oracle(**make_batch(step, rank))["loss"] / RANKS).backward()


def assert_same(model: nn.Module, oracle: nn.Module, grads: bool = True) -> None:
    with dsx.gathered(model, grads=grads):
        for found, expected in zip(
            model.parameters(), oracle.parameters(), strict=True
        ):
            assert_close(found, expected, rtol=1e-4, atol=1e-5)
            if grads:
                assert_close(found.grad, expected.grad, rtol=1e-4, atol=1e-6)


def check_accumulation(model: Net, oracle: Net) -> None:
    first, second = (model(**make_batch(step))["loss"] for step in (0, 1))
    first.backward(retain_graph=True)
    (first + second).backward()
    run_oracle(oracle, 0, 0, 1)
    assert_same(model, oracle)

    # A gradient that is dropped, one that is replaced, and deferred ones on top.
    for either in (model, oracle):
        either.first.weight.grad = None
        either.head.weight.grad = torch.ones(5, 33)
    sent = dsx.explain(model).bytes_sent
    with dsx.no_sync(model):
        model(**make_batch(2))["loss"].backward()
        model(**make_batch(3))["loss"].backward()
    assert dsx.explain(model).deferred_bytes > 0
    for optimizer in (torch.optim.SGD, dsx.optim.SGD):
        with pytest.raises(dsx.Error, match="held back by dsx"):
            optimizer(model.parameters(), lr=1).step()
    model(**make_batch(4))["loss"].backward()
    run_oracle(oracle, 2, 3, 4)
    assert_same(model, oracle)
    report = dsx.explain(model)
    assert report.compiles == 1
    parameters = get_engine(model, "explain").parameters
    assert parameters
    assert (report.deferred_bytes > 0) == parameters.keeps_deferred
    assert report.bytes_sent > sent

    for set_to_none in (True, False):
        with dsx.no_sync(model):
            model(**make_batch(0))["loss"].backward()
        model.zero_grad(set_to_none)
        oracle.zero_grad()
        model(**make_batch(1))["loss"].backward()
        run_oracle(oracle, 1)
        assert_same(model, oracle)


def check_other_cotangents(model: Net, oracle: Net) -> None:
    model(**make_batch(0))["hidden"].square().sum().backward()
    for rank in range(RANKS):
        (oracle(**make_batch(0, rank))["hidden"].square().sum() / RANKS).backward()
    assert model.head.weight.grad is None
    assert_same(model, oracle)
    assert (dsx.explain(model).compiles, dsx.explain(model).variants) == (1, 1)

    # The gradient of an input alone leaves those of the parameters as they are.
    found = []
    for either in (model, oracle):
        batch = make_batch(1)
        batch["x"].requires_grad_()
        found.append(torch.autograd.grad(either(**batch)["loss"], batch["x"]))
    assert_close(*found)
    assert_same(model, oracle)


def check_forward_backward(model: Net, oracle: Net) -> None:
    lists = [[make_batch(s, rank) for s in range(3 - rank)] for rank in range(RANKS)]
    lists[0][1]["labels"].fill_(-100)
    everything = [batch for batches in lists for batch in batches]
    joined = {
        key: torch.cat([batch[key] for batch in everything]) for key in lists[0][0]
    }
    expected = oracle(**joined)["loss"]
    expected.backward()
    own = lists[dsx.data_shard(model)[0]]
    assert_close(dsx.forward_backward(model, own), expected)
    with torch.no_grad():
        assert_close(dsx.forward_backward(model, own), expected)
    assert_same(model, oracle)

    def loss_fn(output: Any, target: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(output["hidden"], target)

    expected = oracle(**joined)["hidden"].square().mean()
    expected.backward()
    pairs = [(batch, torch.zeros(len(batch["x"]), 33)) for batch in own]
    assert_close(dsx.forward_backward(model, pairs, loss_fn), expected)
    assert_same(model, oracle)


def make_groups(model: Net) -> list[dict[str, Any]]:
    parameters = list(model.parameters())
    return [
        {"params": []},
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() == 1], "maximize": True},
    ]


def check_optimizers(model: Net, oracle: Net) -> None:
    for name, settings in [
        ("AdamW", {"eps": 1e-3}),
        ("Adam", {"eps": 1e-3, "amsgrad": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ]:
        kind = getattr(dsx.optim, name)
        ours = kind(make_groups(model), max_grad_norm=0.5, **settings)
        stock = getattr(torch.optim, name)(make_groups(oracle), **settings)
        schedulers = [
            torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
            for optimizer in (ours, stock)
        ]
        for step in range(4):
            model(**make_batch(step))["loss"].backward()
            run_oracle(oracle, step)
            if step == 1:
                # From here on this one has taken fewer steps than its neighbours.
                model.first.weight.grad = oracle.first.weight.grad = None
            if step == 2:
                ours.load_state_dict(copy.deepcopy(ours.state_dict()))
            if step == 3:
                ours.load_state_dict(copy.deepcopy(stock.state_dict()))
            norm = nn.utils.clip_grad_norm_(oracle.parameters(), 0.5)
            for part in (ours, stock, *schedulers):
                part.step()
            assert_close(ours.grad_norm, norm, rtol=1e-4, atol=0)
            ours.zero_grad()
            stock.zero_grad()
        assert_same(model, oracle)
        found, expected = ours.state_dict()["state"], stock.state_dict()["state"]
        assert {k: set(v) for k, v in found.items()} == {
            k: set(v) for k, v in expected.items()
        }


def check_gathered(model: Net, oracle: Net) -> None:
    batch = make_batch(0)
    model(**batch)
    rank = dsx.data_shard(model)[0]
    with dsx.gathered(model), torch.no_grad():
        assert_close(model(**batch), oracle(**batch))
        model.first.weight.mul_(0.5)
    with dsx.gathered(model.head, write=True, rank0_only=True), torch.no_grad():
        if rank == 0:
            model.head.weight.mul_(2)
            model.head.bias.add_(1)
    with torch.no_grad():
        oracle.first.weight.mul_(0.5)
        oracle.head.weight.mul_(2)
        oracle.head.bias.add_(1)
    assert_close(model(**batch), oracle(**batch))
    model.load_state_dict(Net().state_dict())
    assert_close(model(**batch), Net()(**batch))


def check_refusals(model: Net, oracle: Net) -> None:
    model(**make_batch(0))["loss"].backward()
    loss = model(**make_batch(0))["loss"]
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()
    with pytest.raises(dsx.Error, match="changed between a forward and its backward"):
        loss.backward()
    model.head.bias = nn.Parameter(torch.zeros(5))
    with pytest.raises(dsx.Error, match="was replaced"):
        model(**make_batch(0))


CHECKS: list[Callable[[Net, Net], None]] = [
    check_accumulation,
    check_other_cotangents,
    check_forward_backward,
    check_optimizers,
    check_gathered,
    check_refusals,
]


def run_checks(options: dict[str, Any]) -> None:
    for check in CHECKS:
        model = Net()
        if os.environ["RANK"] != "0":
            nn.init.zeros_(model.first.weight)
        check(dsx.compile(model, bucket_mb=0.005, timeout=30, **options), Net())


@pytest.mark.parametrize(
    "options", [{"zero": 0}, {"zero": 1, "transport": "gloo"}, {"zero": 3}], ids=str
)
def test_two_ranks_match_eager(options: dict[str, Any]) -> None:
    launch(RANKS, run_checks, options)


def test_the_optimizer_steps_parameters_of_no_model() -> None:
    results = []
    for kind in (dsx.optim.AdamW, torch.optim.AdamW):
        parameter = nn.Parameter(torch.arange(6.0).view(2, 3).t())
        optimizer = kind([parameter], lr=0.1)

        def closure(parameter: torch.Tensor = parameter) -> Any:
            parameter.grad = None
            parameter.sin().sum().backward()

        for _ in range(3):
            optimizer.step(closure)
        results.append(parameter)
    assert_close(*results)


def test_the_cache_mends_itself_and_dumps_are_numbered(tmp_path: Path) -> None:
    batch = make_batch(0)
    expected = dsx.compile(Net())(**batch)
    for entry in (dsx.native.cache.get_cache_folder() / "programs").glob("*.dsx"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert_close(dsx.compile(Net())(**batch), expected)

    model = dsx.compile(Net(), dump_dir=tmp_path)
    model(**batch)
    with torch.no_grad():
        model(**batch)
    assert (tmp_path / "00-model.mlir").exists()
    assert (tmp_path / "1-graph" / "00-model.mlir").exists()
    assert "compiled again: " in str(dsx.explain(model))
