"""Capture of the loss alone, and of the count of targets that it averages over."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import dsx
import models
from dsx.capture import Call, Tracer
from interpreter import Frame
from oracle import run


def count_targets(graph, call):
    frame = Frame(graph.module, "targets", call.inputs, tuple(call.symbols), {})
    (count,) = frame.forward()
    assert (count.dtype, count.shape) == (torch.float32, ())
    return count.item()


def test_a_language_model(verify):
    model = models.build("gpt2")
    tracer = Tracer(model, model.forward)
    graph = tracer.capture((), models.batch("gpt2", 2, 5, padded=True), loss_only=True)
    batch = models.batch("gpt2", 3, 9, padded=True)
    call = graph.bind((), batch)
    assert graph.differentiable == [True]
    torch.testing.assert_close(run(model, graph, call), model(**batch).loss)
    assert count_targets(graph, call) == (batch["labels"][:, 1:] != -100).sum()
    verify(graph)


@pytest.mark.parametrize(
    ("loss_fn", "count"),
    [
        (F.cross_entropy, 3),
        (lambda y, t: F.cross_entropy(y, t).double() * 2 / 3, 3),
        (nn.CrossEntropyLoss(label_smoothing=0.1), 3),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 4])), 9),
        (lambda y, t: F.nll_loss(y.log_softmax(1), t), 3),
        (lambda y, t: F.cross_entropy(y, t, reduction="sum"), None),
        (lambda y, t: F.cross_entropy(y, t) + y.mean(), None),
        (lambda y, t: F.cross_entropy(y, y.argmax(1)), None),
    ],
)
def test_loss_functions(loss_fn, count, verify):
    model = nn.Linear(4, 3)
    x, target = torch.randn(4, 4), torch.tensor([0, 2, -100, 2])
    graph = Tracer(model, model.forward).capture(
        (x[:2],), {}, loss_only=True, loss_fn=loss_fn, target=target[:2]
    )
    call = graph.bind((x,), {}, loss_fn=loss_fn, target=target)
    torch.testing.assert_close(run(model, graph, call), loss_fn(model(x), target))
    assert (count_targets(graph, call) if graph.has_targets else None) == count
    verify(graph)


def test_a_new_lambda_is_the_same_loss_unless_its_closure_differs():
    def loss(factor):
        return {"loss_fn": lambda y, t: factor * F.mse_loss(y, t), "target": x}

    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    graph = Tracer(model, model.forward).capture((x,), {}, loss_only=True, **loss(2))
    assert isinstance(graph.bind((x,), {}, **loss(2)), Call)
    assert "loss_fn" in graph.bind((x,), {}, **loss(3))


def test_no_loss():
    model = nn.Linear(4, 4)
    with pytest.raises(dsx.Error, match="no scalar loss"):
        Tracer(model, model.forward).capture((torch.ones(2, 4),), {}, loss_only=True)
