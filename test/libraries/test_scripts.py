"""Scripts that never mention dsx give under `dsx run` what they give without it."""

import json
import shutil

import pytest

from running import (
    assert_runs_and_resumes,
    assert_same_log,
    run_dsx,
    run_stock,
)

full = pytest.mark.full
ON_CPUS = {"DS_ACCELERATOR": "cpu"}
"""With this, a stock run really shards."""


def test_ddp(tmp_path):
    assert_runs_and_resumes("with_ddp.py", tmp_path)


@full
def test_ddp_around_torch_compile_with_ranks_that_share_a_batch(tmp_path):
    stock = "with_ddp.py", tmp_path / "stock", "--compile"
    expected = run_stock(*stock, ranks=1, TORCH_COMPILE_DISABLE="1")
    log, (model,) = run_dsx("--tp 2", "with_ddp.py", tmp_path / "dsx", "--compile")
    assert_same_log(log, expected)
    assert model["held"] < 0.75


@full
@pytest.mark.parametrize("script", ["with_torch_compile.py", "with_evaluation.py"])
@pytest.mark.parametrize(("flags", "ranks"), [("--zero 3", 2), ("--pp 2", 1)])
def test_torch_compile_and_evaluation(tmp_path, script, flags, ranks):
    size = f"--data_ranks={ranks}"
    stock = script, tmp_path / "stock", size
    expected = run_stock(*stock, ranks=ranks, TORCH_COMPILE_DISABLE="1")
    log, models = run_dsx(flags, script, tmp_path / "dsx", size)
    assert_same_log(log, expected)
    assert all("graph breaks: 0" in model["report"] for model in models)


@full
@pytest.mark.parametrize(
    "command",
    [
        "with_accelerate.py",
        "with_trainer.py",
        "with_lightning.py",
        "with_lightning.py --fabric",
        "with_sentence_transformers.py",
        "with_diffusers.py",
    ],
)
def test_it_runs_saves_and_resumes(tmp_path, command):
    script, *arguments = command.split()
    assert_runs_and_resumes(script, tmp_path, *arguments)


@full
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("with_accelerate.py", "--tp 2"),
        ("with_trainer.py", "--pp 2"),
        ("with_lightning.py", "--pp 2"),
    ],
)
def test_ranks_that_share_a_batch_count_as_one(tmp_path, script, flags):
    expected = run_stock(script, tmp_path / "stock", "--data_ranks=1", ranks=1)
    log, (model,) = run_dsx(flags, script, tmp_path / "dsx", "--data_ranks=1")
    assert_same_log(log, expected)
    assert model["in_waves"] == 2 * (script == "with_trainer.py")


@full
def test_lightning_tests_on_one_device_after_training(tmp_path):
    command = "with_lightning.py", tmp_path, "--test_alone"
    expected = run_stock(*command)
    assert expected["ranks"] == 1
    assert_same_log(run_dsx("--zero 3", *command)[0], expected)


@full
def test_lightnings_own_strategy_and_precision_are_followed(tmp_path):
    expected = run_stock("with_lightning.py", tmp_path / "stock")
    own = "--strategy=deepspeed_stage_3", "--precision=bf16-mixed"
    log, (model,) = run_dsx("", "with_lightning.py", tmp_path / "dsx", *own)
    assert_same_log(log, expected, 0.03)
    assert log != pytest.approx(expected, rel=1e-5)
    assert model["held"] < 0.75


@full
@pytest.mark.parametrize(
    "command",
    [
        "with_accelerate.py --deepspeed",
        "with_trainer.py --deepspeed FILE",
        "with_trainer.py --fsdp",
    ],
)
def test_a_scripts_own_sharding_is_followed_and_its_run_goes_on(tmp_path, command):
    automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = dict.fromkeys((*automatic, "gradient_clipping"), "auto")
    file = tmp_path / "zero3.json"
    file.write_text(json.dumps(config | {"zero_optimization": {"stage": 3}}))
    script, *arguments = command.replace("FILE", str(file)).split()
    expected = run_stock(script, tmp_path / "stock", *arguments, **ON_CPUS)
    log, (model,) = run_dsx("", script, tmp_path / "dsx", *arguments)
    assert_same_log(log, expected)
    assert model["held"] < 0.75
    shutil.copytree(tmp_path / "stock", tmp_path / "moved")
    later, _ = run_dsx("", script, tmp_path / "moved", *arguments, "--resume")
    assert_same_log(later, {key: expected[key] for key in later})
