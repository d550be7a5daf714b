"""Checks, as those of checks.py are, of `reproducible`, `detect_anomaly` and waits."""

import contextlib
import tempfile
import time

import torch
from torch import nn

import dsx
from checks import compile_on, move
from decoder import Decoder, make_batch
from dsx.cli import main
from eager import assert_gradients_match, get_rank


class Dropping(Decoder):
    def forward(self, **batch):
        loss = super().forward(**batch)
        kept = nn.functional.dropout(torch.ones(64, device=loss.device), 0.5)
        return loss * kept.mean()


def _train(device, model, options):
    model = compile_on(device, model, reproducible=True, **options)
    optimizer = dsx.optim.AdamW(model.parameters(), max_grad_norm=0.1)
    index, count = dsx.data_shard(model)
    for step in range(2):
        run = torch.arange(3).tensor_split(count)[index].tolist()
        batches = [make_batch(2, 5 + n, 9 * step + n) for n in run]
        dsx.forward_backward(model, [move(batch, device) for batch in batches])
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.cpu() for name, weight in dsx.iter_weights(model)}


def check_one_checksum(device, common):
    """Under pp=2, two ranks are one data rank."""
    torch.manual_seed(0)
    model = Dropping()
    layouts = [{"pp": 2}, {"zero": 0}, {"zero": 3, "recompute": "full"}]
    first, *others = (_train(device, model, each | common) for each in layouts)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def check_binned_sums(device, options):
    oracle = Decoder()
    model = compile_on(device, oracle, reproducible=True, **options)
    batches = [make_batch(2, 7, seed) for seed in range(2)]
    dsx.forward_backward(model, [move(batches[get_rank()], device)])
    (sum(oracle(**batch) for batch in batches) / 2).backward()
    assert_gradients_match(model, oracle)


class Logarithm(nn.Linear):
    def forward(self, x, y):
        return (super().forward(x) * y.log()).sum()


def check_anomaly(device, options):
    model = compile_on(device, Logarithm(4, 4), detect_anomaly=True, **options)
    optimizer = dsx.optim.SGD(model.parameters())
    x = torch.ones(3, 4)
    y = x.clone()
    for spoils in (False, True):
        y[2, 1] = -1 if spoils and get_rank() == 1 else 1
        model(x.to(device), y.to(device)).backward()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                optimizer.step()
                found = None
            except dsx.AnomalyError as error:
                found = error.op, error.ranks, error.row
                if get_rank() == 1:
                    main(["replay", error.path, "--device", str(device)])
        assert found == (("log", [1], 2) if spoils else None), found


def check_wait_time(device, options):
    model = compile_on(device, Logarithm(4, 4), **options)
    optimizer = dsx.optim.SGD(model.parameters())
    ones = torch.ones(3, 4).to(device)
    for delay in (0, 0, 1):
        time.sleep(delay * get_rank())
        model(ones, ones).backward()
        optimizer.step()
        waited = dsx.metrics(model)["wait_time"]
    assert (waited > 0.5) == (get_rank() == 0), waited


# The ranks, the check and its options.
CHECKS = [
    (2, check_one_checksum, {}),
    (2, check_one_checksum, {"precision": "bf16"}),
    (2, check_binned_sums, {"zero": 3}),
    (2, check_anomaly, {"zero": 3}),
    (2, check_wait_time, {"zero": 3}),
]
