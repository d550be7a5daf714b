"""Other libraries' checkpoints that are hostile, damaged or of another model. Those of
DeepSpeed are made here, in its format, so that it need not be installed."""

import argparse
import copy
import os
import pickle
import re
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.functional import pad

import dsx
from eager import assert_weights_match
from foreign_runs import ADAM, Network, Trap, list_groups, train, train_eagerly
from launch import launch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RANKS, STEPS = 3, 2
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def split(tensors, stage):
    """Each rank's partition."""
    flats = [tensor.detach().flatten() for tensor in tensors]
    if stage == 3:
        rows = [pad(flat, (0, -len(flat) % RANKS)).view(RANKS, -1) for flat in flats]
        return [row.clone() for row in torch.cat(rows, 1)]
    flat = torch.cat(flats)
    return [x.clone() for x in pad(flat, (0, -len(flat) % (2 * RANKS))).chunk(RANKS)]


def write_as_deepspeed(folder, stage=3, **client):
    """A run in bf16, whose `state_dict` is therefore rounded."""
    model, optimizer, _ = train_eagerly(STEPS)
    names = {p: name for name, p in model.named_parameters()}
    groups = [[p for p in g["params"] if p.requires_grad] for g in list_groups(model)]
    frozen = {name: p for p, name in names.items() if not p.requires_grad}
    module = {name: x.detach() for name, x in model.state_dict(keep_vars=True).items()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        rounded = parameter.bfloat16() if parameter.requires_grad else parameter
        module[name] = rounded.detach() if stage < 3 else torch.empty(0)
    library = types.ModuleType("deepspeed")
    library.LossScaler = type("LossScaler", (), {"__module__": "deepspeed"})
    (path := folder / "tag").mkdir(parents=True)
    (folder / "latest").write_text("tag")
    for rank in range(RANKS):
        inner = {"state": {}, "param_groups": []}
        for number, group in enumerate(groups):
            inner["state"][number] = {"step": STEPS} | {
                key: split([optimizer.state[p][key] for p in group], stage)[rank]
                for key in ("exp_avg", "exp_avg_sq")
            }
            settings = {key: optimizer.param_groups[number][key] for key in ADAM}
            settings |= {"bias_correction": True, "step": 0, "params": [number]}
            inner["param_groups"].append(settings)
        masters = [split(group, stage)[rank] for group in groups]
        state = {"partition_count": RANKS, "loss_scaler": library.LossScaler()}
        if stage == 3:
            state |= {"fp32_flat_groups": masters, "optimizer_state_dict": inner}
        else:
            state["single_partition_of_fp32_groups"] = masters
            state["base_optimizer_state"] = inner
        with mock.patch.dict(sys.modules, deepspeed=library):
            torch.save({"optimizer_state_dict": state}, path / OPTIMIZER.format(rank))
        states = {
            "module": module,
            "param_shapes": [{names[p]: p.shape for p in group} for group in groups],
            "shared_params": {"head.weight": "embed.weight"},
            "frozen_param_shapes": {name: p.shape for name, p in frozen.items()},
            "frozen_param_fragments": {
                n: split([p], 3)[rank] for n, p in frozen.items()
            },
            "lr_scheduler": None,
            "global_steps": STEPS,
            "global_samples": 12,
            "skipped_steps": 0,
            "mp_world_size": 1,
            "ds_config": {"optimizer": {"type": "Adam"}},
        }
        name = MODEL.format(rank) if stage == 3 else "mp_rank_00_model_states.pt"
        torch.save(states | client, path / name)
    return path


def write_as_fsdp(folder, **further):
    model, optimizer, _ = train_eagerly(STEPS)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": state} | further, checkpoint_id=folder)
    return folder


def start(kind=torch.optim.AdamW, **sizes):
    model = Network(seed=1, **sizes)
    return model, kind(list_groups(model), lr=9)


def resume(folder):
    sys.modules["deepspeed"] = None
    oracle, _, _ = train_eagerly(STEPS + 1)
    for stage, zero in ((3, 1), (2, 3)):
        model, optimizer = start(dsx.optim.AdamW)
        config = {"train_batch_size": 6, "zero_optimization": {"stage": zero}}
        config["gradient_clipping"] = 0
        engine, *_ = dsx.initialize(model=model, optimizer=optimizer, config=config)
        path, client = engine.load_checkpoint(folder / str(stage))
        assert (path, client) == (str(folder / str(stage) / "tag"), {"epoch": 7})
        assert (engine.global_steps, engine.global_samples) == (STEPS, 12)
        train(model, optimizer, [STEPS])
        assert_weights_match(model, oracle)


def test_an_engine_resumes_without_deepspeed(tmp_path):
    for stage in (2, 3):
        write_as_deepspeed(tmp_path / str(stage), stage, epoch=7)
    launch(2, resume, tmp_path)


@pytest.mark.parametrize("write", [write_as_deepspeed, write_as_fsdp])
def test_no_code_runs_and_plain_values_come_back(write, tmp_path):
    plain = {"flags": argparse.Namespace(out=Path("a/b")), "data": (b"\xff", b"", {1})}
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    trap = Trap(tmp_path / "ran")
    write(tmp_path / "run", **plain, array=array, trap=trap, pair=(1, trap))
    model, optimizer = start()
    with pytest.warns(UserWarning, match=r"leaves out .* `trap: posix\.mkdir`"):
        extra = dsx.load(tmp_path / "run", model, optimizer)
    assert not (tmp_path / "ran").exists()
    assert_weights_match(dsx.compile(model), train_eagerly(STEPS)[0])
    assert {key: extra[key] for key in plain} == plain
    assert extra["array"].tolist() == array.tolist()
    assert ("trap" in extra, extra["pair"]) == (False, (1, None))
    pickle.loads(pickle.dumps(trap))
    assert (tmp_path / "ran").exists()


def test_no_code_runs_from_the_metadata(tmp_path):
    path = write_as_fsdp(tmp_path / "run")
    (path / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert_refused(path, r"\.metadata cannot be parsed")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cannot_patch_the_classes_that_it_names(tmp_path):
    path = write_as_fsdp(tmp_path)
    patch = b"ccollections\nCounter\n(N}Vpatched\nI1\nstb."
    (path / ".metadata").write_bytes(patch)
    assert_refused(path, r"\.metadata cannot be parsed")
    assert not hasattr(sys.modules["collections"].Counter, "patched")


def assert_refused(path, message, model=None, optimizer=None):
    if model is None:
        model, optimizer = start()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(dsx.Error, match=message):
        dsx.load(path, model, optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 9


def truncate(file):
    os.truncate(file, file.stat().st_size - 100)


def flip(file, tensor):
    data = bytearray(file.read_bytes())
    data[data.index(tensor.detach().numpy().tobytes())] ^= 1
    file.write_bytes(data)


def edit(file, change):
    library = types.SimpleNamespace(LossScaler=argparse.Namespace)
    with mock.patch.dict(sys.modules, deepspeed=library):
        contents = torch.load(file, weights_only=False)
    change(contents)
    torch.save(contents, file)


def shorten(contents):
    masters = contents["optimizer_state_dict"]["fp32_flat_groups"]
    masters[0] = masters[0][1:]


def step_on(contents):
    contents["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"] += 1


DAMAGES = {
    "rank_2_mp_rank_00_optim_states.pt is missing": lambda p: os.remove(
        p / OPTIMIZER.format(2)
    ),
    "rank_1_mp_rank_00_model_states.pt is missing": lambda p: os.remove(
        p / MODEL.format(1)
    ),
    "optim_states.pt is truncated": lambda p: truncate(p / OPTIMIZER.format(1)),
    "does not match its checksums": lambda p: flip(
        p / MODEL.format(0), Network().shift
    ),
    "do not fit `embed.weight`": lambda p: edit(p / OPTIMIZER.format(1), shorten),
    "of different saves": lambda p: edit(p / OPTIMIZER.format(1), step_on),
    "with tensor parallelism": lambda p: (p / "mp_rank_01_model_states.pt").touch(),
    "with tensor parallelism or": lambda p: edit(
        p / MODEL.format(0), lambda x: x.update(mp_world_size=2)
    ),
    "with a pipeline": lambda p: (p / "layer_01-model_states.pt").touch(),
    "with a mixture of experts": lambda p: (
        p / "layer_0_expert_1_mp_rank_00_model_states.pt"
    ).touch(),
    "with state on NVMe": lambda p: (p / "offloaded_tensors").mkdir(),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_what_cannot_be_read_of_deepspeed_changes_nothing(message, tmp_path):
    DAMAGES[message](write_as_deepspeed(tmp_path))
    assert_refused(tmp_path, re.escape(message))


def test_stage_2_has_its_weights_without_the_optimizer_files(tmp_path):
    path = write_as_deepspeed(tmp_path, stage=2)
    for rank in range(RANKS):
        os.remove(path / OPTIMIZER.format(rank))
    assert_refused(path, r"optim_states\.pt is missing")
    dsx.load(path, model := Network(seed=1))
    assert model.up.weight.equal(train_eagerly(STEPS)[0].up.weight.bfloat16().float())
    (path / "zero").mkdir()
    assert_refused(path, "is a universal checkpoint")


def point_outside(path):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    for address in metadata.storage_data.values():
        address.relative_path = f"../{path.name}/{address.relative_path}"
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


DCP_DAMAGES = {
    "__0_0.distcp is missing": lambda p: os.remove(p / "__0_0.distcp"),
    "__0_0.distcp is truncated": lambda p: truncate(p / "__0_0.distcp"),
    "it has no .metadata": lambda p: os.remove(p / ".metadata"),
    ".metadata cannot be parsed": lambda p: truncate(p / ".metadata"),
    "does not match its checksums": lambda p: flip(p / "__0_0.distcp", Network().shift),
    "names a file outside it": point_outside,
}


@pytest.mark.parametrize("message", DCP_DAMAGES)
def test_what_cannot_be_read_of_fsdp_changes_nothing(message, tmp_path):
    DCP_DAMAGES[message](write_as_fsdp(tmp_path))
    assert_refused(tmp_path, re.escape(message))


@pytest.mark.parametrize("write", [write_as_deepspeed, write_as_fsdp])
def test_another_model_or_optimizer_changes_nothing(write, tmp_path):
    write(tmp_path)
    assert_refused(tmp_path, r"is \[7\] in the checkpoint and \[8\]", *start(width=8))
    assert_refused(tmp_path, "is not this SGD: only one", *start(torch.optim.SGD))
    assert_refused(tmp_path, "decay is decoupled", *start(torch.optim.Adam))
    model = Network(seed=1)
    optimizer = torch.optim.AdamW(model.parameters(), 9)
    assert_refused(tmp_path, "has 2 parameter groups, not 1", model, optimizer)
    optimizer = torch.optim.AdamW(
        [{"params": g["params"]} for g in list_groups(model)[::-1]], 9
    )
    assert_refused(tmp_path, "group 0 of the optimizer differs", model, optimizer)
    model.register_state_dict_post_hook(
        lambda _, state, *rest: state.update(shift=-state["shift"])
    )
    assert_refused(tmp_path, "state_dict hooks change `shift`", model, optimizer)
    # The remedy for the optimizers.
    dsx.load(tmp_path, model := Network(seed=1))
    assert_weights_match(dsx.compile(model), train_eagerly(STEPS)[0])


def test_a_tie_needs_equal_values(tmp_path):
    weights = Network().state_dict() | {"head.weight": torch.zeros(11, 7)}
    write_as_fsdp(tmp_path, model=weights)
    assert_refused(tmp_path, "are tied in the model, but differ in the checkpoint")


def test_two_models_need_a_name(tmp_path):
    weights = Network().state_dict()
    dcp.save({"actor": weights, "critic": weights}, checkpoint_id=tmp_path)
    assert_refused(tmp_path, "several that fit the model: `actor`, `critic`")


def test_masters_without_names_need_the_same_order(tmp_path):
    """As stage 0 saves them in 16 bits."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    inner = torch.optim.AdamW([flat]).state_dict()
    saved = {"fp32_groups_flat": [flat], "optimizer_state_dict": inner}
    states = {"module": model.bfloat16().state_dict(), "optimizer": saved}
    torch.save(states, tmp_path / "mp_rank_00_model_states.pt")
    parameters = list(model.float().parameters())
    optimizer = torch.optim.AdamW(parameters[::-1], 9)
    assert_refused(tmp_path, "its order was different", model, optimizer)
    dsx.load(tmp_path, model, torch.optim.AdamW(parameters))
    assert nn.utils.parameters_to_vector(parameters).equal(flat)


def test_a_frozen_weight_is_quantized(tmp_path):
    model = dsx.compile(Network(seed=1), frozen_weights="int8")
    dsx.load(write_as_deepspeed(tmp_path), model)
    expected = dsx.compile(Network(), frozen_weights="int8").frozen.weight
    assert model.state_dict()["frozen.weight"].equal(expected)


def test_adapters_alone_keep_the_base(tmp_path):
    def build(seed):
        config = peft.LoraConfig(target_modules=["up"], init_lora_weights=False)
        return peft.get_peft_model(Network(seed), config)

    theirs, ours = build(0), build(1)
    saved = peft.get_peft_model_state_dict(theirs)
    dcp.save({"model": saved}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0")
    with pytest.warns(UserWarning, match="lacks the frozen .* keep their values"):
        dsx.load(tmp_path, ours)
    assert ours.up.lora_A["default"].weight.equal(theirs.up.lora_A["default"].weight)
    assert ours.up.base_layer.weight.equal(Network(1).up.weight)


def test_files_that_change_before_the_first_call_raise(tmp_path):
    path = write_as_deepspeed(tmp_path)
    with torch.device("meta"):
        model = Network()
    dsx.load(path, dsx.compile(model))
    truncate(path / OPTIMIZER.format(0))
    with pytest.raises(dsx.Error, match=r"overwritten after dsx\.load"):
        model(torch.arange(4))


def read_peak():
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def build_wide():
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24)))


def measure_load(folder):
    warnings.simplefilter("ignore")
    model, rises = build_wide(), []
    for name in ("deepspeed", "fsdp"):
        nn.init.zeros_(model[23].weight)
        Path("/proc/self/clear_refs").write_text("5")
        before = read_peak()
        dsx.load(folder / name, model)
        rises.append(read_peak() - before)
        assert model[23].weight.all()
    return rises


@pytest.mark.full
def test_a_load_holds_little_of_the_files(tmp_path):
    weights = {name: x.fill_(1) for name, x in build_wide().state_dict().items()}
    dcp.save({"model": weights, "ema": weights}, checkpoint_id=tmp_path / "fsdp")
    (path := tmp_path / "deepspeed").mkdir()
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    states = {"module": weights, "param_shapes": [shapes], "global_steps": 0}
    torch.save(states, path / "mp_rank_00_model_states.pt")
    for rank, part in enumerate(split(weights.values(), 2)):
        state = {"partition_count": RANKS, "single_partition_of_fp32_groups": [part]}
        torch.save({"optimizer_state_dict": state}, path / OPTIMIZER.format(rank))
    # The weights have 96 MiB.
    assert max(launch(1, measure_load, tmp_path)[0]) < 24 << 20
