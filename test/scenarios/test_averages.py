"""Averages of the weights, and PyTorch's GradScaler, on sharded tensors."""

import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import dsx
from dsx.state.sharded import ShardedTensor
from eager import assert_weights_match, backward_on_both, compile_beside_eager, get_rank
from ranked import build_mlp, check_layouts, draw, on_ranks, square_loss, step_all


class ByStateDict(torch.nn.Module):
    """As timm averages."""

    def __init__(self, model):
        super().__init__()
        self.module = copy.deepcopy(model).eval()

    @torch.no_grad()
    def update_parameters(self, model):
        pairs = zip(
            self.module.state_dict().values(), model.state_dict().values(), strict=True
        )
        for own, new in pairs:
            own.lerp_(new.to(device=own.device), 0.3)


class ByShadows(torch.nn.Module):
    """As diffusers averages, and swaps the average in for an evaluation."""

    def __init__(self, model):
        super().__init__()
        self.shadows = [p.clone().detach() for p in model.parameters()]
        self.model = [model]

    @torch.no_grad()
    def update_parameters(self, model):
        for shadow, parameter in zip(self.shadows, model.parameters(), strict=True):
            shadow.sub_(0.3 * (shadow - parameter))

    def module(self, x):
        parameters = list(self.model[0].parameters())
        stored = [p.detach().cpu().clone() for p in parameters]
        for parameter, shadow in zip(parameters, self.shadows, strict=True):
            parameter.data.copy_(shadow.to(parameter.device).data)
        result = self.model[0](x)
        for parameter, before in zip(parameters, stored, strict=True):
            parameter.data.copy_(before.data)
        return result


AVERAGES = [
    AveragedModel,
    lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)),
    ByStateDict,
    ByShadows,
]


@on_ranks(2)
def test_averages_of_the_weights():
    def check(model, oracle):
        optimizers = [torch.optim.SGD(m.parameters(), 0.3) for m in (model, oracle)]
        pairs = []
        for step in range(4):
            # Before the model's first call, and after.
            pairs += [(make(model), make(oracle)) for make in AVERAGES * (step < 2)]
            backward_on_both(model, oracle, square_loss(step))
            step_all(*optimizers)
            for average, reference in pairs:
                sent = dsx.explain(model).bytes_sent
                average.update_parameters(model)
                reference.update_parameters(oracle)
                if step == 3 and not isinstance(average, ByShadows):
                    assert dsx.explain(model).bytes_sent == sent
                    assert isinstance(average.module[0].weight, ShardedTensor)
        for average, reference in pairs:
            with torch.no_grad():
                if get_rank() == 0 or isinstance(average, ByShadows):
                    assert_close(average.module(draw(9)), reference.module(draw(9)))
        assert_weights_match(model, oracle)

    check_layouts(build_mlp, [{"zero": 3}, {"tp": 2}], check)


@on_ranks(2)
def test_an_average_on_one_rank_stays_whole():
    def check(model, oracle):
        optimizers = [torch.optim.SGD(m.parameters(), 0.3) for m in (model, oracle)]
        averages = [AveragedModel(m) for m in (model, oracle) if get_rank() == 0]
        for step in range(3):
            backward_on_both(model, oracle, square_loss(step))
            step_all(*optimizers)
            for average, source in zip(averages, (model, oracle), strict=False):
                average.update_parameters(source)
        assert_weights_match(model, oracle)
        if averages:
            assert_close(*(each.state_dict() for each in averages))

    check_layouts(build_mlp, [{"zero": 3}], check)


@on_ranks(2)
def test_training_a_sharded_copy_is_refused_with_a_remedy():
    model = dsx.compile(build_mlp(), zero=3)
    model(draw(0))
    twin = copy.deepcopy(model)
    square_loss(0)(twin, get_rank()).backward()
    with pytest.raises(dsx.Error, match="is a copy of a sharded parameter"):
        torch.optim.SGD(twin.parameters(), 0.1).step()
    with dsx.gathered(model):
        twin = copy.deepcopy(model)
    twin, oracle = dsx.compile(twin, zero=3), build_mlp()
    backward_on_both(twin, oracle, square_loss(0))
    step_all(*(torch.optim.SGD(m.parameters(), 0.1) for m in (twin, oracle)))
    assert_weights_match(twin, oracle)


@on_ranks(2)
def test_a_plain_tensor_takes_the_data_of_a_sharded_result():
    model, oracle = compile_beside_eager(build_mlp(), zero=3)
    backward_on_both(model, oracle, square_loss(0))
    found, expected = (torch.zeros_like(oracle[0].weight) for _ in range(2))
    for average, weight in [(found, model[0].weight), (expected, oracle[0].weight)]:
        average.data = weight.data * 0.5
        average.data = average.data + weight.data.clone()
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found, expected)
    with pytest.raises(dsx.Error, match=r"cannot share the memory of `0\.weight`"):
        found.data = model[0].weight.data
