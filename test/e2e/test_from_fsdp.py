"""Runs that FSDP saved on two ranks continue under dsx on three."""

import functools
import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import dsx
import models
from eager import assert_weights_match, get_rank
from foreign_runs import ADAM, AFTER, BEFORE, Network, list_groups, train, train_eagerly
from launch import launch

LATER = range(BEFORE, BEFORE + AFTER)


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    return model


def save_runs(folder):
    dist.init_process_group("gloo")
    model = shard(Network())
    optimizer = torch.optim.AdamW(list_groups(model), **ADAM)
    train(model, optimizer, range(BEFORE))
    weights, state = get_state_dict(model, optimizer)
    flattening = StateDictOptions(flatten_optimizer_state_dict=True)
    _, flat = get_state_dict(model, optimizer, options=flattening)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    trees = {
        "usual": {"model": weights, "optim": state, "step": BEFORE},
        "nested": {"app": {"ema": zeros, "model": weights, "optimizer": state}},
        "flat": {**weights, "optimizer": flat, "progress": {"step": torch.tensor(3)}},
        "numbered": {"model": model.state_dict(), "optim": optimizer.state_dict()},
        "accelerate/pytorch_model_fsdp_0": {"model": weights},
        "accelerate/optimizer_0": {"optimizer": state},
    }
    for name, tree in trees.items():
        dcp.save(tree, checkpoint_id=folder / name)
    return train(model, optimizer, LATER)


def continue_runs(folder, layouts):
    oracle, _, _ = train_eagerly(BEFORE + AFTER)
    runs = {}
    for name, (zero, kind, is_early) in layouts.items():
        with torch.device("meta" if is_early else "cpu"):
            model = Network(seed=1)
        dsx.compile(model, zero=zero)
        optimizer = kind(list_groups(model), lr=9, betas=(0.1, 0.1))
        if not is_early:
            train(model, optimizer, [0])
        extra = dsx.load(folder / name, model, optimizer)
        runs[name] = train(model, optimizer, LATER), extra
        assert_weights_match(model, oracle)
    return runs


def assert_losses_continue(theirs, ours):
    for name in ours[0]:
        found = np.mean([runs[name][0] for runs in ours], 0)
        assert found == pytest.approx(np.mean(theirs, 0), rel=1e-5), name


def test_fsdp2(tmp_path):
    layouts = {
        "usual": (3, dsx.optim.AdamW, True),
        "nested": (3, torch.optim.AdamW, False),
        "flat": (1, dsx.optim.AdamW, False),
        "numbered": (0, torch.optim.AdamW, True),
        "accelerate": (3, torch.optim.AdamW, True),
    }
    theirs = launch(2, save_runs, tmp_path)
    ours = launch(3, continue_runs, tmp_path, layouts)
    assert_losses_continue(theirs, ours)
    extras = {name: extra for name, (_, extra) in ours[2].items()}
    assert extras.pop("nested")["app"]["ema"]["up.weight"].equal(torch.zeros(13, 7))
    assert extras == {
        "usual": {"step": BEFORE},
        "flat": {"progress": {"step": 3}},
        "numbered": {},
        "accelerate": {},
    }


def save_with_accelerate(folder):
    """By Accelerate's own functions, which an Accelerator calls only on GPUs."""
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    warnings.simplefilter("ignore")
    os.environ["ACCELERATE_USE_CPU"] = "true"
    dist.init_process_group("gloo")
    state = PartialState(cpu=True)
    wrap = functools.partial(
        FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True
    )
    for version in (1, 2):
        model = Network()
        if version == 2:
            optimizer = torch.optim.AdamW(list_groups(shard(model)), **ADAM)
        else:
            # Its parameters are flat once it is wrapped.
            groups = list_groups(model)
            model.up, model.down = wrap(model.up), wrap(model.down)
            model, optimizer = wrap(model), torch.optim.AdamW(groups, **ADAM)
        train(model, optimizer, range(BEFORE))
        for kind in ("SHARDED", "FULL"):
            plugin = FullyShardedDataParallelPlugin(
                fsdp_version=version, state_dict_type=f"{kind}_STATE_DICT"
            )
            path = str(folder / f"{kind}{version}")
            save_fsdp_model(plugin, state, model, path)
            save_fsdp_optimizer(plugin, state, optimizer, model, path)
    return train(model, optimizer, LATER)


@pytest.mark.full
def test_fsdp1_and_accelerate(tmp_path):
    # On a CPU, FSDP1's full state dict has one tensor for both of Adam's moments.
    names = ("SHARDED1", "SHARDED2", "FULL2")
    layouts = {
        name: (zero, dsx.optim.AdamW, False) for zero, name in enumerate(names, 1)
    }
    theirs = launch(2, save_with_accelerate, tmp_path)
    assert_losses_continue(theirs, launch(3, continue_runs, tmp_path, layouts))


def step_on(model, optimizer, name, step):
    batch = models.batch(name, 2, 6, step)
    if dsx.model.engine.find_engine(model):
        dsx.forward_backward(model, [batch])
    else:
        model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def build(name, seed=None):
    model = models.build(
        name, **{"output_router_logits": False} if name == "mixtral" else {}
    )
    if seed is not None:
        for parameter in model.parameters():
            parameter.data.add_(seed)
    return model, torch.optim.AdamW(model.parameters(), **ADAM)


def continue_split(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    cases = [
        ("llama", {"tp": 2}),
        ("gpt2", {"pp": 2}),
        ("mixtral", {"ep": 2}),
        ("llama", {"zero": 3, "offload": ("optimizer", "parameters")}),
    ]
    for number, (name, options) in enumerate(cases):
        oracle, reference = build(name)
        theirs = fully_shard(build(name)[0], mesh=mesh)
        optimizer = torch.optim.AdamW(theirs.parameters(), **ADAM)
        step_on(theirs, optimizer, name, 0)
        weights, state = get_state_dict(theirs, optimizer)
        path = folder / str(number)
        dcp.save({"model": weights, "optim": state}, checkpoint_id=path)
        model, optimizer = build(name, seed=1)
        if "offload" in options:
            options["offload_dir"] = str(folder / f"offload{get_rank()}")
        dsx.load(path, dsx.compile(model, **options), optimizer)
        step_on(model, optimizer, name, 1)
        for step in range(2):
            step_on(oracle, reference, name, step)
        assert_weights_match(model, oracle)


@pytest.mark.full
def test_split_and_offloaded_models(tmp_path):
    launch(2, continue_split, tmp_path)
