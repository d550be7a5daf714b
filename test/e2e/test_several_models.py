"""The examples with several models, or with generation, beside one eager process."""

import contextlib
import re
import runpy
import sys
import types

import pytest
import torch
import transformers

import dsx
from eager import assert_tensors_match
from launch import launch
from test_examples import EXAMPLES, run_script

full = pytest.mark.full


def forward_backward_eagerly(model, pairs, loss_fn):
    """The examples' micro-batches have equal numbers of rows."""
    loss = torch.stack([loss_fn(model(**x), target) for x, target in pairs]).mean()
    loss.backward()
    return loss


def use_plain_pytorch():
    """Takes dsx out of an example, which then trains on the whole batch."""
    dsx.compile = lambda model, **options: model
    dsx.data_shard = lambda model: (0, 1)
    dsx.gathered = contextlib.nullcontext
    dsx.forward_backward = forward_backward_eagerly
    dsx.optim = types.SimpleNamespace(SGD=torch.optim.SGD)


def run_with_sgd(script, arguments, names, eager):
    """The weights of the named models, and the script's last micro-batches."""
    if eager:
        use_plain_pytorch()
    dsx.optim.AdamW = lambda parameters, **_: dsx.optim.SGD(parameters, lr=0.3)
    sys.argv = [script, "--steps=3", *arguments]
    found = runpy.run_path(str(EXAMPLES / script))
    weights = {}
    for name in names:
        with dsx.gathered(found[name]):
            weights |= found[name].state_dict(prefix=f"{name}.")
    return weights, found.get("micro_batches")


def compare(script, names, *arguments):
    ((expected, _),) = launch(1, run_with_sgd, script, arguments, names, True)
    results = launch(2, run_with_sgd, script, arguments, names, False)
    for weights, _ in results:
        assert_tensors_match(weights, expected)
    return results


def test_the_gan_matches_eager():
    compare("gan.py", ["generator", "critic"])


@full
@pytest.mark.parametrize("pp", [pytest.param(1, marks=full), 2])
def test_dpo_with_a_frozen_reference_matches_eager(pp):
    (weights, _), _ = compare("dpo.py", ["policy", "reference"], f"--pp={pp}")
    moved = weights["policy.lm_head.weight"] - weights["reference.lm_head.weight"]
    assert moved.norm() > 0.01


@full
def test_grpo_matches_eager_while_ranks_stop_at_different_lengths():
    lengths = [
        [inputs["input_ids"].shape[1] for inputs, _ in micro_batches]
        for _, micro_batches in compare("grpo.py", ["model"])
    ]
    assert lengths[0] != lengths[1]


@full
@pytest.mark.parametrize("script", ["gan.py", "dpo.py", "grpo.py"])
def test_it_learns_under_torchrun(script, tmp_path):
    run = run_script(EXAMPLES / script, tmp_path)
    assert run.returncode == 0, run.stderr
    first, *_, last = map(float, re.findall(r"step \d+: .* (\S+)\n", run.stdout))
    assert last < first / 2


def run_trainer(folder, arguments, stock):
    import dsx.hf

    if stock:
        dsx.hf.TrainingArguments = transformers.TrainingArguments
        dsx.hf.Trainer = lambda dsx, **keywords: transformers.Trainer(**keywords)
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = ["trainer.py", f"--output={folder}", "--steps=30", *arguments]
    history = runpy.run_path(str(EXAMPLES / "trainer.py"))["trainer"].state.log_history
    keys = ("loss", "grad_norm", "eval_loss")
    return [entry[key] for entry in history for key in keys if key in entry]


@full
@pytest.mark.parametrize("arguments", [[], ["--lora"]], ids=["whole", "lora"])
def test_the_trainer_example_matches_the_stock_trainer(tmp_path, arguments):
    (expected,) = launch(1, run_trainer, tmp_path / "a", [*arguments, "--rows=8"], True)
    found, _ = launch(2, run_trainer, tmp_path / "b", arguments, False)
    assert len(found) == 7
    assert found == pytest.approx(expected, rel=1e-3)
