"""The checks of what runs beside compiled programs, or depends on values. Each is as
those in `checks` are."""

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import dsx
from checks import compile_on, compute_loss, move
from decoder import Decoder, make_batch
from eager import assert_gradients_match, assert_weights_match, backward_on_both


class Choosy(Decoder):
    """Only long batches reach its last block. `choose` gives the mask for its loss."""

    def __init__(self, choose):
        super().__init__()
        self.choose = choose

    def forward(self, input_ids, labels):
        length = input_ids.shape[1]
        angles = torch.arange(length, device=input_ids.device)[:, None] * self.rates
        x = self.embedding(input_ids)
        for block in self.blocks[: 1 + (length > 5)]:
            x = block(x, angles)
        chosen = self.choose(x, labels)
        return cross_entropy(self.head(x[chosen]), labels[chosen])


def read_values(x, labels):
    return labels > 9 * (x.sum().item() != 0)


def _train(model, oracle, steps):
    for lengths in steps:
        batches = [make_batch(2, length, length) for length in lengths]
        backward_on_both(model, oracle, lambda m, r, b=batches: compute_loss(m, b[r]))
        assert_gradients_match(model, oracle)


def check_eager_parent(device):
    """The ranks take different branches in the second step, and one reads alone."""
    oracle = Choosy(read_values)
    model = compile_on(device, oracle, zero=3)
    _train(model, oracle, [(6, 7), (5, 7)])
    if dsx.data_shard(model)[0] == 0:
        assert model.head.weight.full_tensor().cpu().equal(oracle.head.weight)
    assert_weights_match(model, oracle)
    report = dsx.explain(model)
    assert report.graph_breaks == 1
    assert report.compiled_share > 0.5


def check_waves(device):
    oracle = Choosy(read_values)
    model = compile_on(device, oracle, pp=2)
    batches = [make_batch(2, 6, seed) for seed in range(3)]
    for _ in range(2):
        dsx.forward_backward(model, [move(batch, device) for batch in batches])
        oracle(**{k: torch.cat([b[k] for b in batches]) for k in batches[0]}).backward()
        assert_gradients_match(model, oracle)
    assert "3 of the last 3 micro-batches have overlapped" in str(dsx.explain(model))


def check_selections(device):
    """By a mask of the inputs, and by one of the activations."""
    for choose in (lambda x, labels: labels > 9, lambda x, labels: x[..., 0] > 0):
        oracle = Choosy(choose)
        model = compile_on(device, oracle, zero=3, fullgraph=True)
        _train(model, oracle, [(6, 7), (8, 6)])


class Summing(torch.nn.Linear):
    def forward(self, x):
        total = super().forward(x).detach()
        dist.all_reduce(total)
        return super().forward(x) * total


def check_own_collective(device):
    plain, x = Summing(4, 4), torch.ones(3, 4)
    model = dsx.compile(plain.to(device), zero=3, fullgraph=True)
    found = model(x.to(device))
    with dsx.gathered(model):
        own = torch.nn.functional.linear(x, model.weight.cpu(), model.bias.cpu())
    torch.testing.assert_close(found.cpu(), own.square() * dist.get_world_size())


class Scaling(Choosy):
    def __init__(self, choose):
        super().__init__(choose)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return super().forward(input_ids, labels) * self.scale


def _average(bucket):
    dist.all_reduce(bucket.gradients.div_(dist.get_world_size()))


def check_comm_hook(device):
    """It averages the gradients of an eager parent's own parameters too."""
    oracle = Scaling(read_values)
    model = compile_on(device, oracle, comm_hook=_average)
    _train(model, oracle, [(6, 7), (8, 6)])


def check_autograd(device):
    """A parameter's hook, a `GradScaler` and a gradient of a gradient, on shards."""
    oracle = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh())
    for parameter in oracle.parameters():
        parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
    model = compile_on(device, oracle, zero=3)
    for each, place in ((model, device), (oracle, torch.device("cpu"))):
        each[0].weight.register_hook(lambda gradient: 2 * gradient)
        scaler = torch.amp.GradScaler(place.type)
        x = torch.ones(3, 4, device=place, requires_grad=True)
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        scaler.scale(slope.square().mean() + each(x).mean()).backward()
        scaler.step(torch.optim.SGD(each.parameters(), 0.1))
    assert_weights_match(model, oracle)


def check_output_read_alone(device):
    """The logits stay in pieces beside a loss."""
    oracle, kept, batch = Decoder(), [], make_batch(2, 6, 0)
    model = compile_on(device, oracle, tp=2)
    for each in (model, oracle):
        each.head.register_forward_hook(lambda _, args, logits: kept.append(logits))
        compute_loss(each, batch)
    if dist.get_rank() == 0:
        torch.testing.assert_close(kept[0].cpu(), kept[1], rtol=1e-4, atol=1e-4)
    dist.barrier()


# The doubles have no process group.
WITH_PROCESS_GROUP = [check_own_collective, check_comm_hook]
ON_DOUBLES = [
    check_eager_parent,
    check_waves,
    check_selections,
    check_autograd,
    check_output_read_alone,
]
