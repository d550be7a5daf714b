"""dsx.nn.MoE(balance="bias") moves its bias as one process with all the tokens does."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsx
from eager import assert_weights_match
from ranked import on_ranks
from splitting import naming

RATE = 0.01


class Network(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.recomputes = recomputes
        self.layers = nn.ModuleList(
            dsx.nn.MoE(8, 8, 4, balance="bias", bias_rate=RATE) for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers:
            if self.recomputes:
                x = x + checkpoint(layer, x, use_reentrant=False)[0]
            else:
                x = x + layer(x)[0]
        return x.square().mean()


def draw(seed, tokens=24):
    return torch.randn(tokens, 8, generator=torch.Generator().manual_seed(seed)) + 1


def step_by_hand(oracle, batches):
    """Without an optimizer, which would talk to the other ranks."""
    for x in batches:
        (oracle(x) / len(batches)).backward()
    with torch.no_grad():
        for parameter in oracle.parameters():
            parameter -= 0.01 * parameter.grad
        for layer in oracle.layers:
            load = layer.balancer.load.double()
            assert load.sum() == 2 * sum(map(len, batches))
            change = RATE * (load.mean() - load).sign()
            layer.balancer.bias += change - change.mean()
            layer.balancer.load.zero_()
    oracle.zero_grad()


@pytest.mark.full
@on_ranks(2)
def test_the_bias_follows_all_ranks_and_micro_batches():
    for options in [
        {"zero": 3},
        {"ep": 2},
        {"pp": 2},
        {"tp": 2},
        {"recompute": "full"},
    ]:
        with naming(options):
            model, oracle = dsx.compile(Network("ep" in options), **options), Network()
            optimizer = dsx.optim.SGD(model.parameters(), 0.01)
            index, ranks = dsx.data_shard(model)
            for step in range(4):
                batches = [draw(10 * step + n) for n in range(3 * ranks)]
                own = batches[index::ranks]
                if step % 2:
                    dsx.forward_backward(model, [{"x": x} for x in own])
                else:
                    for x in own:
                        (model(x) / len(own)).backward()
                with torch.no_grad():
                    model.eval()(draw(99))
                model.train()
                optimizer.step()
                optimizer.zero_grad()
                step_by_hand(oracle, batches)
                assert_weights_match(model, oracle)
            assert model.layers[0].balancer.bias.abs().max() > RATE


@pytest.mark.parametrize(
    "make", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_without_dsx_a_copy_counts_once_what_is_recomputed(make):
    model, oracle = make(Network(recomputes=True)), Network()
    model(draw(0)).backward()
    assert model.layers[0].balancer.load.sum() == 48
    torch.optim.SGD(model.parameters(), 0.01).step()
    step_by_hand(oracle, [draw(0)])
    torch.testing.assert_close(model.state_dict(), oracle.state_dict())


def test_it_evens_out_the_load_and_stays_in_fp32():
    layer = Network().layers[0].bfloat16()
    optimizer, spreads = torch.optim.SGD(layer.parameters(), 0), []
    for step in range(60):
        assert layer(draw(step, 512).bfloat16())[1] == 0
        spreads.append(layer.balancer.load.float().std())
        optimizer.step()
    assert layer.balancer.bias.dtype == torch.float32
    assert sum(spreads[-10:]) / 10 < spreads[0] / 3


@pytest.mark.parametrize("wrong", [{"balance": "none"}, {"bias_rate": 0}])
def test_a_wrong_setting_is_refused(wrong):
    with pytest.raises(dsx.Error, match="pass 'loss' or 'bias', and a positive"):
        dsx.nn.MoE(8, 8, 4, **wrong)


def test_one_from_the_meta_device_starts_with_no_load():
    with torch.device("meta"):
        model = Network()
    torch.use_deterministic_algorithms(True)  # Fills what is empty with garbage.
    try:
        model.to_empty(device="cpu").double().float()
    finally:
        torch.use_deterministic_algorithms(False)
    layer = model.layers[0]
    assert not layer.balancer.load.any()
    layer.reset_parameters()
    torch.testing.assert_close(layer.balancer.bias, torch.zeros(4))


def test_a_layer_that_was_pickled_before_there_were_balancers_runs():
    layer, x = dsx.nn.MoE(8, 16, 4), draw(0)
    expected = layer(x)
    del layer.balancer
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
