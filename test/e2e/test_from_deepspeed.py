"""Runs that DeepSpeed itself saved on two ranks continue under dsx on three."""

import argparse
import copy
import importlib
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import dsx
from foreign_runs import ADAM, AFTER, BEFORE, ROWS, Network, list_groups, make_batch
from launch import launch
from test_beside_deepspeed import block, use_this_cpu

pytestmark = pytest.mark.full

FUSED = block("AdamW", **ADAM)
STOCK = block("AdamW", **ADAM, torch_adam=True)
MOMENTUM = block("SGD", lr=0.05, momentum=0.9)
BF16 = {"bf16": {"enabled": True}}
# The scale grows before the save.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}}


def file(stage, optimizer=FUSED, zero=None, **keys):
    warmup = {"warmup_num_steps": 5, "total_num_steps": 9, "warmup_min_ratio": 0.3}
    return keys | {
        "train_batch_size": ROWS,
        "zero_optimization": {"stage": stage} | (zero or {}),
        "zero_allow_untested_optimizer": True,
        "optimizer": optimizer,
        "scheduler": block("WarmupCosineLR", **warmup),
    }


FILES = {
    "0": file(0),
    "1": file(1, STOCK),
    "2": file(2),
    "3": file(3),
    "1 with SGD": file(1, MOMENTUM),
    "2 round robin": file(2, zero={"round_robin_gradients": True}),
    "2 aligned": file(2, zero={"parameter_alignment": True}),
    "2 elastic": file(2, zero={"elastic_checkpoint": True}),
    "2 unzipped": file(2, checkpoint={"checkpoint_serialization": False}),
    "3 in subgroups": file(3, STOCK, {"sub_group_size": 20}),
    "0 bf16": file(0, **BF16),
    "0 bf16 unfused": file(0, MOMENTUM, **BF16),
    "1 bf16": file(1, **BF16, data_types={"grad_accum_dtype": "fp32"}),
    "2 bf16": file(2, **BF16),
    "3 bf16": file(3, **BF16),
    # At any other scale DeepSpeed's own gradients come out too small here.
    "0 fp16": file(0, fp16={"enabled": True, "initial_scale_power": 0}),
    "2 fp16": file(2, **FP16),
    "3 fp16": file(3, **FP16),
}
CLIENT = {"epoch": 7, "args": argparse.Namespace(seed=1), "best": np.float32(0.5)}


def start(package, config, seed):
    model = Network(seed)
    return package.initialize(
        model=model, model_parameters=list_groups(model), config=copy.deepcopy(config)
    )[0]


def train(engine, steps):
    losses = []
    for step in steps:
        loss = engine(make_batch(step))
        engine.backward(loss)
        engine.step()
        losses.append([loss.item(), *engine.get_lr()])
    return losses


def read_with_deepspeed(engine):
    """The masters and the first moments, where its own functions give them."""
    from deepspeed import utils

    trained = {n: p for n, p in engine.module.named_parameters() if p.requires_grad}
    # They misplace the parameters of a round robin.
    if not engine.zero_optimization() or engine.zero_round_robin_gradients():
        return {}
    # Without this it finds the state of the first group only.
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", list)()
    key = (
        "exp_avg" if "betas" in engine.optimizer.param_groups[0] else "momentum_buffer"
    )
    return {
        name: (
            utils.safe_get_full_fp32_param(p).clone(),
            {key: utils.safe_get_full_optimizer_state(p, key).clone()},
        )
        for name, p in trained.items()
    }


def save_runs(folder):
    use_this_cpu()
    deepspeed = importlib.import_module("deepspeed")
    deepspeed.init_distributed("gloo")
    # It would refuse on a CPU that only emulates fp16.
    kind = type(deepspeed.get_accelerator())
    runs = {}
    with mock.patch.object(kind, "is_fp16_supported", return_value=True):
        for name, config in FILES.items():
            engine = start(deepspeed, config, 0)
            train(engine, range(BEFORE))
            engine.save_checkpoint(folder / name, client_state=dict(CLIENT))
            scaler = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
            scale = scaler.cur_scale if "fp16" in name else None
            state = read_with_deepspeed(engine)
            runs[name] = train(engine, range(BEFORE, BEFORE + AFTER)), state, scale
    return runs


def continue_runs(folder, saved):
    warnings.simplefilter("ignore")
    sys.modules["deepspeed"] = None
    runs = {}
    for number, (name, config) in enumerate(FILES.items()):
        config = config | {"zero_optimization": {"stage": (number + 1) % 4}}
        config.pop("checkpoint", None)
        if "fp16" in config:
            config["fp16"] = config["fp16"] | {"initial_scale_power": 4}
        engine = start(dsx, config, 1)
        found = engine.load_checkpoint(folder / name)
        assert found == (str(folder / name / f"global_step{BEFORE}"), CLIENT), name
        assert (engine.global_steps, engine.global_samples) == (BEFORE, BEFORE * ROWS)
        with torch.no_grad():
            engine(make_batch(0))
        _, state, scale = saved[name]
        for key, (weight, moments) in state.items():
            parameter = engine.module.get_parameter(key)
            assert parameter.equal(weight), (name, key)
            for role, moment in moments.items():
                assert engine.optimizer.state[parameter][role].equal(moment), name
        if scale is not None:
            assert engine._compiled.parameters.loss_scale.value == scale, name
        runs[name] = train(engine, range(BEFORE, BEFORE + AFTER))
    return runs


def test_losses_and_rates_continue(tmp_path):
    theirs = launch(2, save_runs, tmp_path, timeout=900)
    ours = launch(3, continue_runs, tmp_path, theirs[0], timeout=900)
    for name in FILES:
        expected = np.mean([runs[name][0] for runs in theirs], 0)
        found = np.mean([runs[name] for runs in ours], 0)
        error = abs(found / expected - 1).max()
        print(f"{name}: {expected[:, 0].round(3)}, off by {error:.1e}")
        assert error < (2e-3 if "bf16" in name else 5e-4 if "fp16" in name else 1e-5)
