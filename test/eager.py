"""The oracle: one eager process that runs each data rank's batches in turn."""

import copy
import os

import torch
from torch.nn.utils import clip_grad_norm_

import dsx


def get_rank():
    return int(os.environ.get("RANK", 0))


def count_ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def compile_beside_eager(model, **options):
    """The model compiled, and a plain copy of it."""
    oracle = copy.deepcopy(model)
    return dsx.compile(model, **options), oracle


def backward_on_both(model, oracle, compute_loss):
    """`compute_loss(model, rank)` is that data rank's loss. Gradients are averaged."""
    own, ranks = dsx.data_shard(model)
    loss = compute_loss(model, own)
    loss.backward()
    # As under DDP, all ranks' next forward has the buffers that rank 0's batch gives.
    before, kept = copy.deepcopy(list(oracle.buffers())), None
    # Not by dividing the loss: a custom backward need not be linear in it.
    _scale_gradients(oracle, ranks)
    for rank in range(ranks):
        _set_buffers(oracle, before)
        expected = compute_loss(oracle, rank)
        expected.backward()
        kept = kept or copy.deepcopy(list(oracle.buffers()))
        if rank == own:
            torch.testing.assert_close(loss.cpu(), expected, rtol=1e-4, atol=1e-5)
    _set_buffers(oracle, kept)
    _scale_gradients(oracle, 1 / ranks)


def forward_backward_on_both(model, oracle, list_batches, weigh, loss_fn=None):
    """`list_batches(rank)` are that data rank's micro-batches, and `weigh(batch)` is
    the number of a batch's targets or rows."""
    own, ranks = dsx.data_shard(model)
    loss = dsx.forward_backward(model, list_batches(own), loss_fn)
    batches = [batch for rank in range(ranks) for batch in list_batches(rank)]
    total, expected = sum(map(weigh, batches)), 0
    for batch in filter(weigh, batches):
        if loss_fn:
            output = oracle(*batch[0] if isinstance(batch[0], tuple) else batch[:1])
        else:
            output = oracle(**batch)
        term = loss_fn(output, batch[1]) if loss_fn else output.loss
        term = term * weigh(batch) / total
        # A router's loss counts by rows.
        if getattr(output, "aux_loss", None) is not None:
            rows = len(batch["labels"]) / sum(len(each["labels"]) for each in batches)
            balance = oracle.router_aux_loss_coef * output.aux_loss
            term = term + balance * (rows - weigh(batch) / total)
        if torch.is_grad_enabled():
            term.backward()
        expected += term.detach()
    torch.testing.assert_close(loss.cpu(), expected, rtol=1e-4, atol=1e-5)


def _scale_gradients(model, factor):
    for gradient in list_gradients(model).values():
        gradient.mul_(factor)


def _set_buffers(model, values):
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)


def assert_tensors_match(found, expected):
    """Each error is at most 1e-4 of its tensor's norm plus 1e-6 of the global norm."""
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    whole = torch.nn.utils.get_total_norm(list(expected.values()))
    for name, wanted in expected.items():
        error, bound = (
            (found[name].cpu() - wanted).norm(),
            1e-4 * wanted.norm() + 1e-6 * whole,
        )
        assert error <= bound, f"{name} is off by {error:.3g}, more than {bound:.3g}"


def list_gradients(model):
    return {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_gradients_match(model, oracle):
    expected = list_gradients(oracle)
    assert expected
    with dsx.gathered(model, grads=True):
        assert_tensors_match(list_gradients(model), expected)


def assert_weights_match(model, oracle):
    with dsx.gathered(model), torch.no_grad():
        assert_tensors_match(*(dict(m.named_parameters()) for m in (model, oracle)))
    # The others have their own until the next forward.
    if dsx.data_shard(model)[0] == 0:
        torch.testing.assert_close(
            *(dict(m.named_buffers()) for m in (model, oracle)),
            rtol=1e-4,
            atol=1e-5,
            check_device=False,
        )


def clipped_step_on_both(model, oracle, optimizer, reference, max_norm):
    """One of dsx.optim clips by itself. The norms and the new weights must match."""
    stock = not hasattr(optimizer, "grad_norm")
    norm = stock and clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    expected = clip_grad_norm_(oracle.parameters(), max_norm)
    reference.step()
    found = norm if stock else optimizer.grad_norm
    assert abs(float(found) - float(expected)) <= 1e-4 * float(expected)
    assert_weights_match(model, oracle)


def train_on_both(model, oracle, compute_loss, steps=3, **settings):
    """Steps of SGD on `compute_loss(model, rank, step)`, with all that must match."""
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.1, **settings) for m in (model, oracle)
    ]
    for step in range(steps):
        backward_on_both(model, oracle, lambda m, r, s=step: compute_loss(m, r, s))
        assert_gradients_match(model, oracle)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_weights_match(model, oracle)
