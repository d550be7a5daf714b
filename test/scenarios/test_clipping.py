"""Clipping hides no overflow, and the Trainer's callbacks see its result."""

import pytest
import torch
import transformers
from torch import nn

import dsx
import models
from eager import get_rank
from ranked import WIDTH, build_mlp, draw, on_ranks
from trainers import assert_same_run, make_trainer, train_stock


@on_ranks(2)
def test_clipping_by_value_does_not_hide_an_overflow_on_one_rank():
    for zero, kind in ((0, torch.optim.SGD), (3, dsx.optim.SGD)):
        model = dsx.compile(build_mlp()[0], zero=zero, precision="fp16")
        # Its gradient comes through the model.
        gain = nn.Parameter(torch.ones(WIDTH))
        optimizers = kind(model.parameters(), lr=0.1), torch.optim.SGD([gain], lr=0.1)
        nn.init.ones_(model.weight)
        (model(draw(0).abs() * gain).sum() * (1, 50)[get_rank()]).backward()
        nn.utils.clip_grad_value_([*model.parameters(), gain], 1)
        for optimizer in optimizers:
            optimizer.step()
        assert model.weight.eq(1).all()
        assert gain.eq(1).all() == (get_rank() == 1)
        assert dsx.explain(model).skipped_steps == 1


class Amplifying(transformers.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, *args, model, **keywords):
        gradients = [parameter.grad for parameter in model.parameters()]
        self.norms.append(float(nn.utils.get_total_norm(gradients)))
        torch._foreach_mul_(gradients, 2)


@on_ranks(2)
def test_a_callback_sees_and_edits_clipped_gradients(tmp_path):
    seen, expected, arguments = Amplifying(), Amplifying(), {"max_steps": 2}
    arguments["max_grad_norm"] = 0.1
    stock = train_stock(
        models.build("llama"), tmp_path, arguments, callbacks=[expected]
    )
    model = models.build("llama")
    trainer = make_trainer(model, tmp_path, {"zero": 3}, arguments, callbacks=[seen])
    trainer.train()
    assert seen.norms == pytest.approx(expected.norms, rel=1e-4)
    assert_same_run(trainer, stock)
