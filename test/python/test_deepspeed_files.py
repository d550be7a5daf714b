"""Reading DeepSpeed's configurations, and what becomes of each key."""

import base64
import json
import math
import re
import warnings

import hjson
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsx
from dsx.api.deepspeed_config.keys import KEYS
from dsx.api.deepspeed_config.reader import read
from dsx.api.deepspeed_config.settings import interpret
from dsx.model.engine import get_engine

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

PLAIN = {
    "train_batch_size": 8,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}
TEXT = json.dumps(PLAIN, indent=2)
HJSON = """# Comments, bare words, and commas or none.
train_batch_size: 8e0 // all ranks
bfloat16: {enabled: "True",},
/* older */ zero_optimization: {
  stage: "2"
  offload_optimizer: {
    device: cpu
  }
}
"""


def interpret_quietly(source, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return interpret(source, **keywords)


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16")),
        HJSON.encode(),
        HJSON.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=range(5),
)
def test_forms_of_one_file(data, tmp_path):
    (path := tmp_path / "config.json").write_bytes(data)
    expected = {"zero": 2, "offload": ["optimizer"], "precision": "bf16"}
    for source in (path, str(path), base64.urlsafe_b64encode(data).decode()):
        found = interpret(source)
        assert (found.batch, found.options) == (8, expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b'{"train_batch_size": 8', "neither JSON nor Hjson"),
        (b'{"a": 1 /* ', "config.json: it"),
        (b"[1, 2]", "not an object"),
        (b'{\n"a": "caf\xe9"}', "line 2 is not UTF-8"),
        (b'{"fp16": {"enabled": 1, "enabled": 0}}', "`fp16.enabled` is given twice"),
        (None, "No such file"),
    ],
)
def test_bad_file(data, message, tmp_path):
    if data is not None:
        (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(dsx.Error, match=message):
        read(tmp_path / "config.json")


def zero(**keys):
    return {"zero_optimization": keys}


def fp16(**keys):
    return {"fp16": {"enabled": True, **keys}}


def block(name, kind, **params):
    return {name: {"type": kind, "params": params}}


NVME = {"device": "nvme", "nvme_path": "/disk"}
SCALE = {"initial": 256, "window": 1000, "hysteresis": 2}
SCALE |= {"consecutive": False, "minimum": 1}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"zero_optimization": True, "allgather_size": 5e8}, {"zero": 1}),
        (zero(stage=2, cpu_offload=True), {"zero": 2, "offload": ["optimizer"]}),
        (zero(stage=2, offload_param={"device": "cpu"}), {"zero": 2}),
        (zero(stage=3, prefetch_bucket_size=15099494.4), {"zero": 3}),
        (zero(stage="auto", reduce_bucket_size="auto"), {}),
        (
            zero(stage=3, offload_param=NVME),
            {"zero": 3, "offload": ["parameters"], "offload_dir": "/disk"},
        ),
        (zero(stage=3, mics_shard_size=2), {"zero": 3, "shard_size": 2}),
        (
            zero(stage=3, zero_quantized_gradients=True, zero_hpz_partition_size=8),
            {"zero": 3, "host_copy": True, "compress_grads": "int4"},
        ),
        (
            zero(stage=3, zero_quantized_nontrainable_weights=True),
            {"zero": 3, "frozen_weights": "int8"},
        ),
        (fp16(loss_scale=0), {"precision": "fp16"}),
        (fp16(loss_scale=128), {"precision": "fp16", "loss_scale": 128}),
        (fp16(initial_scale_power=8), {"precision": "fp16", "loss_scale": SCALE}),
        ({"fp16": {"enabled": "false", "loss_scale": 8}}, {}),
        (
            {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
            {"precision": "bf16"},
        ),
        (
            {"tensor_parallel": {"autotp_size": 2}, "pipeline": {"stages": 4}},
            {"tp": 2, "pp": 4},
        ),
        ({"sequence_parallel_size": 2, "amp": {"enabled": False}}, {"sp": 2}),
        ({"expert_parallel": {"enabled": True, "autoep_size": 2}}, {"ep": 2}),
    ],
)
def test_options(config, options):
    assert interpret_quietly(config).options == options


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (zero(stge=3), "did you mean `zero_optimization.stage`?"),
        (zero(gradient_clipping=1), "did you mean `gradient_clipping`?"),
        (zero(stage=4), "`zero_optimization.stage` is 4; write a whole number, 0 to 3"),
        (zero(cpu_offload=True, offload_optimizer={}), "both are given"),
        (zero(stage=2, offload_optimizer={"device": "nvme"}), "an `nvme_path`"),
        ({"train_batch_size": 1.5}, "write a whole number"),
        ({"train_batch_size": "auto"}, "pass the file to dsx.hf.Trainer"),
        ({"fp16": True}, "`fp16` is True; write a block"),
        ({"fp16": {"enabled": "maybe"}}, "write true or false"),
        (fp16() | {"bf16": {"enabled": True}}, "ask for different precisions"),
        ({"amp": {"enabled": True}}, "`amp` is set, which dsx cannot honour"),
        ({"curriculum_learning": {"enabled": True}}, "no such feature"),
        (block("optimizer", "Adamw8"), "Did you mean AdamW?"),
        (block("optimizer", "Adam", weight_decy=0), "`optimizer.params.weight_decay`?"),
        (block("optimizer", "Adam", betas=[0.9]), "a list of two numbers"),
        ({"optimizer": {"params": {"lr": 1}}}, "has no `type`"),
        (block("scheduler", "WarmupDecayLR"), "`scheduler.params.total_num_steps`"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(dsx.Error, match=re.escape(message)):
        interpret(config)


def test_one_warning_names_all_that_is_not_needed():
    config = zero(stage=2, overlap_comm=True, offload_param={"device": "cpu"})
    config |= {"my_own": 1, "wall_clock_breakdown": False, "aio": {"block_size": 8}}
    config |= {"stage": 3, "_comment": "", "fp16": {"enabled": False}}
    config |= {"train_batchsize": 8}
    with pytest.warns(UserWarning, match="does not need") as caught:
        interpret(config)
    (text,) = (str(warning.message) for warning in caught)
    named = {
        key for keys in re.findall(r"(?m)^  (.*?): ", text) for key in keys.split(", ")
    }
    inner = {"zero_optimization.overlap_comm", "zero_optimization.offload_param"}
    unknown = {"my_own", "stage", "train_batchsize"}
    assert named == {"aio.block_size", "_comment", *unknown, *inner}
    assert "did you mean `train_batch_size`" in text
    assert "did you mean `zero_optimization.stage`" in text


scalars = st.none() | st.booleans() | st.integers(-2, 9) | st.floats()
scalars |= st.sampled_from(["auto", "true", "cpu", "nvme", "", "Adam", "WarmupLR", [1]])


def make_blocks(table):
    def fill(name):
        inner = table[name]
        if name == "params":
            inner = dict.fromkeys(["lr", "betas", "warmup_num_steps", "warmup_type"])
        nested = make_blocks(inner) if isinstance(inner, dict) else st.just({})
        return st.tuples(st.just(name), nested | scalars)

    blocks = [name for name in table if isinstance(table[name], dict)]
    names = st.sampled_from([*blocks * 4, *table])
    return st.lists(names.flatmap(fill), max_size=3).map(dict)


@seeded
@given(make_blocks(KEYS))
def test_any_values_are_understood_or_refused_alike_in_any_form(config):
    def attempt(source):
        try:
            return interpret_quietly(source).options
        except dsx.Error as error:
            assert "`" in str(error)  # noqa: PT017
            return None

    expected = attempt(config)
    if config and not re.search("NaN|Infinity", json.dumps(config)):
        for text in (json.dumps(config), hjson.dumps(config)):
            assert attempt(base64.urlsafe_b64encode(text.encode()).decode()) == expected


@seeded
@given(*[st.integers(1, 6)] * 3, st.sets(st.integers(0, 2), min_size=2))
def test_any_two_batch_sizes_give_the_third(micro, steps, ranks, kept):
    sizes = (micro * steps * ranks, micro, steps)
    names = "train_batch_size", "train_micro_batch_size_per_gpu"
    names += ("gradient_accumulation_steps",)
    config = {names[index]: sizes[index] for index in kept}
    assert interpret(config).settle_batch(ranks) == sizes
    if ranks > 1:
        with pytest.raises(dsx.Error, match="`train_batch_size` is"):
            interpret(config | {names[0]: sizes[0] + 1}).settle_batch(ranks)


WARM = {"warmup_num_steps": 4}
LINE = WARM | {"warmup_type": "linear", "total_num_steps": 6}
CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}
RANGE = {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}


@pytest.mark.parametrize(
    ("kind", "params", "rates"),
    [
        ("WarmupLR", WARM, [0, 0, 1, math.log2(3), 2, 2]),
        ("warmupdecaylr", LINE | {"warmup_max_lr": 4}, [0, 0, 1, 2, 3, 4, 2, 0, 0]),
        ("WarmupCosineLR", LINE | {"cos_min_ratio": 0}, [0, 0, 0.5, 1, 1.5, 1, 0, 0]),
        ("OneCycle", CYCLE, [1, 2, 3, 2, 1, 1]),
        ("LRRangeTest", RANGE, [1, 1.5, 2, 2.5]),
        ("StepLR", {"step_size": 2, "gamma": 0.5}, [2, 2, 1, 1, 0.5]),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedules(kind, params, rates):
    optimizer = torch.optim.Adam([torch.ones(1)], lr=2)
    scheduler = interpret(block("scheduler", kind, **params)).make_scheduler(optimizer)
    for rate in rates:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        scheduler.step()


def test_compile_takes_the_strategy_and_leaves_the_loop():
    config = zero(stage=3) | fp16(loss_scale=8)
    model = dsx.compile(torch.nn.Linear(1, 1), config, recompute="none", zero=3)
    options = get_engine(model, "").options
    assert (options.zero, options.precision, options.recompute) == (3, "fp16", "none")
    assert options.loss_scale.initial == 8

    with pytest.raises(dsx.Error, match=r"zero=1 is passed, but .* asks for zero=3"):
        dsx.compile(torch.nn.Linear(1, 1), config, zero=1)
    for keys in (
        block("optimizer", "Adam"),
        block("scheduler", "WarmupLR"),
        {"gradient_clipping": 1},
        {"gradient_accumulation_steps": 2},
        {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2},
        {"csv_monitor": {"enabled": True}},
    ):
        message = rf"`{next(iter(keys))}`.* Use dsx\.initialize"
        quiet = warnings.catch_warnings(action="ignore")
        with quiet, pytest.raises(dsx.Error, match=message):
            dsx.compile(torch.nn.Linear(1, 1), config | keys)
