"""One script and its files under dsx and under DeepSpeed itself."""

import copy
import importlib
import logging
import os
import sys
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import models
from dsx.api.deepspeed_config.settings import interpret
from dsx.options.scale_schedule import parse_schedule
from dsx.state.loss_scale import LossScale
from launch import launch

pytestmark = pytest.mark.full

STEPS = 20


def block(kind, **params):
    return {"type": kind, "params": params}


def file(stage, optimizer, scheduler=None, **keys):
    config = {"train_batch_size": 8, "zero_optimization": {"stage": stage}}
    config |= {"optimizer": optimizer, "zero_allow_untested_optimizer": True}
    return config | ({"scheduler": scheduler} if scheduler else {}) | keys


WARM = {"warmup_num_steps": 5}
CYCLE = {"cycle_min_lr": 1e-3, "cycle_max_lr": 1e-2, "cycle_first_step_size": 4}
FILES = {
    "defaults": file(0, block("SGD", lr=0.5)),
    "unclipped": file(
        1,
        block("SGD", lr=0.3, momentum=0.9),
        block("WarmupLR", **WARM),
        gradient_clipping=0,
        gradient_accumulation_steps=2,
    ),
    "adam": file(
        2,
        block("Adam", lr=1e-2, weight_decay=0.3, betas=[0.8, 0.99]),
        block("WarmupDecayLR", **WARM, total_num_steps=18, warmup_max_lr=1e-2),
        gradient_clipping=0.5,
        train_micro_batch_size_per_gpu=1,
    ),
    "adamw": file(
        3,
        block("AdamW", lr=1e-2, torch_adam=True),
        block("WarmupCosineLR", **WARM, total_num_steps=20, warmup_type="linear"),
        gradient_accumulation_steps=2,
    ),
    "coupled": file(
        0,
        block("Adam", weight_decay=0.01, adam_w_mode=False, torch_adam=True),
        block("OneCycle", **CYCLE, decay_step_size=3, decay_lr_rate=0.5),
    ),
    "uncorrected": file(
        3,
        block("Adam", bias_correction=False),
        block("LRRangeTest", lr_range_test_step_size=4, lr_range_test_staircase=True),
    ),
    "bf16": file(2, block("AdamW", lr=3e-3), bf16={"enabled": True}),
}


def use_this_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    # For its ninja.
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def run_script(package):
    use_this_cpu()
    deepspeed = importlib.import_module(package)
    deepspeed.init_distributed("gloo")
    dataset = TensorDataset(models.batch("llama", 40, 12)["input_ids"] % 11)
    runs = {}
    for name, config in FILES.items():
        model = models.build("llama")
        engine, _, loader, _ = deepspeed.initialize(
            model=model,
            model_parameters=model.parameters(),
            training_data=dataset,
            config=copy.deepcopy(config),
        )
        losses, rates = runs[name] = [], []
        while engine.global_steps < STEPS:
            for (ids,) in loader:
                loss = engine(input_ids=ids, labels=ids).loss
                engine.backward(loss)
                losses.append(loss.item())
                rates.extend(engine.get_lr())
                engine.step()
    return runs


def test_losses_and_rates_are_the_same():
    ours, theirs = (launch(2, run_script, p, timeout=900) for p in ("dsx", "deepspeed"))
    for found, expected in zip(ours, theirs, strict=True):
        for name, (losses, rates) in expected.items():
            error = max(
                abs(a / b - 1) for a, b in zip(found[name][0], losses, strict=True)
            )
            print(f"{name}: {losses[0]:.3f} to {losses[-1]:.3f}, off by {error:.1e}")
            assert losses[-1] < 0.9 * losses[0], name
            assert error < (2e-3 if name == "bf16" else 2e-5), name
            assert found[name][1] == pytest.approx(rates, rel=1e-9), name


def compare_schedules():
    use_this_cpu()
    from deepspeed.runtime import lr_schedules

    counts, parts = st.integers(1, 9), st.sampled_from([0.0, 0.125, 0.5])
    warm = {
        "warmup_num_steps": counts,
        "warmup_type": st.sampled_from(["log", "linear"]),
    }
    ends = {"warmup_min_lr": parts, "warmup_max_lr": st.sampled_from([1.0, [1.0, 2.0]])}
    total = {"total_num_steps": st.integers(1, 20)}
    cycle = dict.fromkeys(["cycle_second_step_size", "decay_step_size"], counts)
    cycle |= dict.fromkeys(["decay_lr_rate", "decay_mom_rate", "cycle_min_mom"], parts)
    cycle |= {f"cycle_{n}_stair_count": st.integers(0, 3) for n in ("first", "second")}
    cycle |= {"cycle_first_step_size": counts, "cycle_momentum": st.booleans()}
    rising = {"lr_range_test_min_lr": parts, "lr_range_test_step_size": counts}
    rising |= {
        "lr_range_test_step_rate": parts,
        "lr_range_test_staircase": st.booleans(),
    }
    # What each needs, and what it may have.
    kinds = {
        "WarmupLR": ({}, warm | ends),
        "WarmupDecayLR": (total, warm | ends),
        "WarmupCosineLR": (
            total,
            warm | {"warmup_min_ratio": parts, "cos_min_ratio": parts},
        ),
        "OneCycle": ({"cycle_min_lr": parts, "cycle_max_lr": st.just(1.0)}, cycle),
        "LRRangeTest": ({}, rising),
    }

    def follow(make):
        groups = [{"params": [torch.ones(1)], "lr": rate} for rate in (0.25, 3)]
        scheduler, found = make(optimizer := torch.optim.Adam(groups)), []
        for _ in range(25):
            found += [x for g in optimizer.param_groups for x in (g["lr"], *g["betas"])]
            scheduler.step()
        return found

    @settings(derandomize=True, max_examples=600, deadline=None, database=None)
    @given(st.sampled_from(list(kinds)), st.data())
    def compare(kind, data):
        needed, optional = kinds[kind]
        params = data.draw(st.fixed_dictionaries(needed, optional=optional))
        found = follow(interpret({"scheduler": block(kind, **params)}).make_scheduler)
        expected = follow(lambda o: getattr(lr_schedules, kind)(o, **params))
        assert found == pytest.approx(expected, abs=1e-9)

    compare()


def compare_hystereses():
    use_this_cpu()
    from deepspeed.runtime.fp16 import loss_scaler

    # It asks for its rank, to log.
    loss_scaler.dist = mock.Mock()

    @settings(derandomize=True, max_examples=200, deadline=None, database=None)
    @given(st.integers(1, 3), st.booleans(), st.lists(st.booleans(), max_size=12))
    def compare(hysteresis, consecutive, overflows):
        fp16 = {"enabled": True, "initial_scale_power": 4, "min_loss_scale": 2}
        fp16 |= {"hysteresis": hysteresis, "consecutive_hysteresis": consecutive}
        ours = LossScale(torch.device("cpu"))
        ours.follow(parse_schedule(interpret({"fp16": fp16}).options["loss_scale"]))
        theirs = loss_scaler.DynamicLossScaler(
            16, 1000, 2, hysteresis, consecutive, raise_error_at_min_scale=False
        )
        for overflow in overflows:
            ours.start_backward()
            ours.note_step(torch.tensor(not overflow))
            theirs.update_scale(overflow)
            assert ours.value == theirs.cur_scale

    compare()


@pytest.mark.parametrize("compare", [compare_schedules, compare_hystereses])
def test_schedules_are_the_same(compare):
    launch(1, compare)
