"""`inputs=`, `autograd.grad`, hooks and `retain_grad` give what they do in eager."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close

import dsx
from eager import assert_gradients_match, backward_on_both
from ranked import WIDTH, build_mlp, check_layouts, draw, on_ranks, square_loss


def check_requests(model, oracle):
    own, ranks = dsx.data_shard(model)

    def compute_loss(either, step):
        """The oracle's is the mean of all ranks'. It takes two calls."""
        seeds = [own] if either is model else range(ranks)
        terms = [square_loss(step)(either, r) + either(draw(r)).mean() for r in seeds]
        return sum(terms) / len(terms)

    backward_on_both(model, oracle, square_loss(0))
    found = [
        torch.autograd.grad(
            compute_loss(m, 1), [m[2].weight, get_gradient_edge(m[0].bias)]
        )
        for m in (model, oracle)
    ]
    assert_close(*found)
    assert_gradients_match(model, oracle)

    for either in (model, oracle):
        either[0].bias.grad = None
        compute_loss(either, 2).backward(inputs=list(either[0].parameters()))
        compute_loss(either, 3).backward(inputs=list(either.parameters()))
    assert_gradients_match(model, oracle)

    for either in (model, oracle):
        either.zero_grad()
        compute_loss(either, 4).backward(inputs=[either[2].weight])
    assert_gradients_match(model, oracle)


@on_ranks(2)
def test_named_parameters_get_their_gradients_and_no_others_do():
    check_layouts(build_mlp, [{}, {"zero": 3}, {"pp": 2}], check_requests)


@pytest.mark.full
@on_ranks(4)
def test_named_parameters_get_their_gradients_on_a_mesh():
    layouts = [{"pp": 2, "zero": 1}, {"tp": 2, "zero": 2}, {"pp": 2, "schedule": "zb"}]
    check_layouts(build_mlp, layouts, check_requests)


@on_ranks(2)
def test_a_gradient_from_inside_and_outside_the_model_is_one_mean():
    def compute_loss(either, rank):
        return square_loss(0)(either, rank) + (1 + rank) * either[0].weight.sin().sum()

    model, oracle = dsx.compile(build_mlp()), build_mlp()
    own = compute_loss(model, dsx.data_shard(model)[0])
    mean = (compute_loss(oracle, 0) + compute_loss(oracle, 1)) / 2
    assert_close(
        torch.autograd.grad(own, model[0].weight),
        torch.autograd.grad(mean, oracle[0].weight),
    )


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side, self.probe = build_mlp(), build_mlp(1), build_mlp(2)

    def forward(self, x, target=None):
        scores = self.main(x)
        outputs = {"scores": scores, "side": self.side(x)}
        outputs["probed"] = self.probe(scores.detach())
        if target is not None:
            outputs["loss"] = nn.functional.mse_loss(scores.flatten(), target.flatten())
        return outputs


def test_a_parameter_that_is_not_reached_is_an_error_or_none():
    def differentiate(either, **settings):
        x = draw(0).requires_grad_()
        inputs = [x, either.main[0].weight, either.side[0].weight]
        return torch.autograd.grad(either(x)["scores"].sum(), inputs, **settings)

    model = dsx.compile(Heads())
    with pytest.raises(RuntimeError, match="index 2 appears to not have been used"):
        differentiate(model)
    assert_close(*(differentiate(m, allow_unused=True) for m in (model, Heads())))
    assert all(p.grad is None for p in model.parameters())


def test_an_output_that_the_loss_passes_through():
    model, oracle = dsx.compile(Heads()), Heads()
    x, target = draw(0).view(2, 2, WIDTH), draw(1).view(2, 2, WIDTH)

    def both(out):
        return out["loss"] + out["scores"].sum()

    for ask in (
        lambda out: (out["scores"].retain_grad(), out["loss"].backward()),
        lambda out: (out["scores"].retain_grad(), both(out).backward()),
        lambda out: (out["scores"].register_hook(torch.neg), both(out).backward()),
        lambda out: out["loss"].backward(inputs=[out["scores"]]),
        lambda out: torch.autograd.grad(both(out), out["scores"]),
    ):
        found = []
        for either in (model, oracle):
            outputs = either(x, target)
            result, scores = ask(outputs), outputs["scores"]
            gradient = scores.grad if scores.retains_grad else None
            found.append(
                [gradient, result[0] if result and torch.is_tensor(result[0]) else None]
            )
        assert_close(*found)
        assert_gradients_match(model, oracle)

    found = []
    for either in (model, oracle):
        outputs, calls = either(x, target), []
        outputs["scores"].register_hook(torch.neg).remove()
        outputs["side"].register_hook(calls.append)
        outputs["loss"].backward()
        assert not calls
        # The remedy, and an output that was computed from a detached one.
        outputs = either(x)
        outputs["scores"].register_hook(torch.neg)
        outputs["scores"].retain_grad()
        loss = nn.functional.mse_loss(outputs["scores"], target)
        (loss + outputs["probed"].sum()).backward()
        found.append(outputs["scores"].grad)
    assert_close(*found)
    assert_gradients_match(model, oracle)


def check_hooks(model, oracle):
    """A hook sees the mean over the ranks of all that a backward gives, once."""
    own, ranks = dsx.data_shard(model)
    seen = {model: [], oracle: []}
    for either in (model, oracle):
        either[0].weight.register_hook(lambda g: g.clamp(-0.01, 0.01))
        either[2].weight.register_hook(lambda g, log=seen[either]: log.append(g.norm()))
        either[2].bias.register_post_accumulate_grad_hook(
            lambda p, log=seen[either]: log.append(p.grad.sum())
        )

    def compute_loss(either, step, rank):
        penalty = (1 + rank) * either[0].weight.sin().sum() / 100
        return square_loss(step)(either, rank) + either(draw(rank)).mean() + penalty

    for step in range(2):
        loss = compute_loss(model, step, own)
        with (
            model[0].bias.register_hook(torch.neg),
            oracle[0].bias.register_hook(torch.neg),
        ):
            loss.backward()
            (
                sum(compute_loss(oracle, step, r) for r in range(ranks)) / ranks
            ).backward()
        assert_gradients_match(model, oracle)
    assert_close(sorted(seen[model]), sorted(seen[oracle]))
    assert len(seen[model]) == 4


@on_ranks(2)
def test_hooks_on_parameters():
    check_layouts(build_mlp, [{}, {"zero": 3}, {"pp": 2}], check_hooks)


@on_ranks(2)
def test_a_hook_that_logs_on_one_rank_while_gradients_accumulate():
    def check(model, oracle):
        logs = [], []
        if dsx.data_shard(model)[0] == 0:
            for either, log in zip((model, oracle), logs, strict=True):
                either[0].weight.register_hook(
                    lambda g, log=log: log.append(g.tolist())
                )
        for step in range(2):
            square_loss(step)(model, dsx.data_shard(model)[0]).backward()
            (sum(square_loss(step)(oracle, rank) for rank in range(2)) / 2).backward()
        assert_gradients_match(model, oracle)
        assert_close(*logs)

    check_layouts(build_mlp, [{"zero": 3}], check)


def penalize_slope(model, rank):
    x = draw(rank).requires_grad_()
    score = model(model(x))
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return score.mean() + (slope.norm(dim=1) - 1).square().mean()


@on_ranks(2)
def test_create_graph():
    def check(model, oracle):
        own, ranks = dsx.data_shard(model)
        backward_on_both(model, oracle, penalize_slope)
        assert_gradients_match(model, oracle)
        mean = sum(square_loss(1)(oracle, rank) for rank in range(ranks)) / ranks
        for either, loss in ((model, square_loss(1)(model, own)), (oracle, mean)):
            found = torch.autograd.grad(
                loss, list(either.parameters()), create_graph=True
            )
            sum(each.square().sum() for each in found).backward()
        assert_gradients_match(model, oracle)

    check_layouts(build_mlp, [{}, {"zero": 3}, {"tp": 2}], check)


def test_create_graph_through_dropout_is_refused_with_a_remedy():
    model = dsx.compile(build_mlp().append(nn.Dropout(0.5)))
    oracle = build_mlp().append(nn.Dropout(0.5))
    with pytest.raises(dsx.Error, match=r"create_graph.*random.*dsx\.gathered"):
        penalize_slope(model, 0)
    torch.manual_seed(1)
    with dsx.gathered(model):
        penalize_slope(model, 0).backward()
    torch.manual_seed(1)
    penalize_slope(oracle, 0).backward()
    assert_gradients_match(model, oracle)
