"""A model's own collectives stay in its graph. The oracle makes them eagerly."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.nn.functional import cross_entropy

import dsx
from eager import assert_gradients_match, compile_beside_eager, get_rank
from ranked import WIDTH, build_mlp, draw, on_ranks
from splitting import naming


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.zeros_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return tuple(parts)

    @staticmethod
    def backward(ctx, *gradients):
        total = torch.stack(gradients)
        dist.all_reduce(total)
        return total[dist.get_rank()]


def contrast(z, everyones):
    targets = torch.arange(len(z)) + len(z) * dist.get_rank()
    return cross_entropy(z @ torch.cat(everyones).T, targets)


def gather_constants(model, z):
    parts = [torch.empty_like(z) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, z.detach())
    parts[dist.get_rank()] = z
    return contrast(z, parts)


def keep_a_center(model, z):
    center = z.detach().mean(0)
    dist.all_reduce(center, op=dist.ReduceOp.MAX, group=dist.group.WORLD)
    model.center.lerp_(center, 0.5)
    return (z - model.center).square().mean()


def move_around(model, z):
    own, first = z.detach(), z.detach().clone()
    everyones, swapped = own.new_empty(2 * own.shape[0], WIDTH), torch.empty_like(own)
    dist.broadcast(first, src=1)
    dist.all_gather_into_tensor(everyones, own)
    dist.all_to_all_single(swapped, own)
    return (z * (first + 2 * swapped) + everyones.mean(0)).square().mean()


def gather_at_first(model, z):
    parts = None if dist.get_rank() else [torch.empty_like(z) for _ in range(2)]
    dist.gather(z.detach(), parts, dst=0)
    return (z * sum(parts or [1])).square().mean()


def overlap(model, z):
    total = z.detach().clone()
    dist.all_reduce(total, async_op=True).wait()
    return (z * total).mean()


LOSSES = {
    "without gradients": gather_constants,
    "a custom function": lambda m, z: contrast(z, Gather.apply(z)),
    "PyTorch's all-gather": lambda m, z: contrast(z, differentiable.all_gather(z)),
    "PyTorch's all-reduce": lambda m, z: differentiable.all_reduce(z).square().mean(),
    "a buffer": keep_a_center,
    "others": move_around,
    "a gather": gather_at_first,
}


class Communicating(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layers, self.loss = nn.Sequential(build_mlp(), build_mlp(1)), loss
        self.register_buffer("center", torch.zeros(WIDTH))

    def forward(self, x):
        return self.loss(self, self.layers(x))


def train(model, oracle, run=lambda model, x: model(x).backward()):
    for step in range(3):
        x = draw(step, dsx.data_shard(model)[0], rows=4 + 2 * step)
        for each in (model, oracle):
            each.zero_grad()
        run(model, x)
        oracle(x).backward()
        for parameter in oracle.parameters():
            dist.all_reduce(parameter.grad.div_(2))
        assert_gradients_match(model, oracle)
        torch.testing.assert_close(model.center, oracle.center)


@on_ranks(2)
def test_collectives_are_captured():
    for name, loss in LOSSES.items():
        with naming(name):
            train(*compile_beside_eager(Communicating(loss), zero=3, fullgraph=True))
    train(
        *compile_beside_eager(Communicating(gather_constants), fullgraph=True),
        lambda model, x: dsx.forward_backward(model, [{"x": x}]),
    )


@on_ranks(2)
def test_those_that_a_graph_cannot_hold_run_eagerly():
    for loss, options in ((overlap, {"zero": 3}), (keep_a_center, {"pp": 2})):
        model, oracle = compile_beside_eager(Communicating(loss), **options)
        train(model, oracle)
        assert "ranks communicate here" in str(dsx.explain(model))


@on_ranks(2)
def test_a_rank_whose_forward_turns_eager_meets_one_whose_does_not():
    for rows in (0, 4):

        def loss(model, z, rows=rows):
            is_odd = get_rank() == 1 and z.shape[0] > rows
            scale = z.detach().max().item() if is_odd else 1
            return gather_constants(model, z * scale)

        train(*compile_beside_eager(Communicating(loss), zero=3))


class Looping(Communicating):
    """Its own forward is eager, and its loop is captured until rank 1 reads a value."""

    def forward(self, x):
        x = x * x.max().item()
        for layer in self.layers:
            x = layer(x)
            total = x.detach().mean(0)
            dist.all_reduce(total)
            is_odd = get_rank() == 1 and x.shape[0] > 4
            x = x * total * (x.detach().max().item() if is_odd else 1)
        return x.square().mean()


@on_ranks(2)
def test_a_loop_that_turns_eager_on_one_rank_meets_one_that_does_not():
    for zero in (0, 3):
        looping = Looping(None)
        looping.layers = nn.ModuleList(looping.layers)
        train(*compile_beside_eager(looping, zero=zero))
