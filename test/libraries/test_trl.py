"""TRL's trainers under `dsx run`, and as subclasses of dsx's."""

import sys

import pytest

import dsx
from launch import launch
from running import HERE, assert_runs_and_resumes, assert_same_log, run_dsx, run_stock
from trainers import alone, read_log

pytestmark = pytest.mark.full
SCRIPT = "with_trl.py"


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_it_runs_saves_and_resumes_with_all_models_sharded(tmp_path, kind):
    models = assert_runs_and_resumes(SCRIPT, tmp_path, f"--kind={kind}")
    assert len(models) == {"sft": 1, "dpo": 2, "grpo": 3}[kind]


@pytest.mark.parametrize(
    "switches", ["--packing", "--padding_free --lora", "--kind=dpo --lora"]
)
def test_other_batches_and_adapters(tmp_path, switches):
    expected = run_stock(SCRIPT, tmp_path / "stock", *switches.split())
    log, (model,) = run_dsx("--zero 3", SCRIPT, tmp_path / "dsx", *switches.split())
    assert_same_log(log, expected)
    assert model["compiles"] <= 3


@pytest.mark.parametrize(
    ("flags", "switches", "held"),
    [
        ("--zero 3", "--kind=kto", [0.5, 0.5]),
        ("--ep 2", "--kind=grpo --mixture", [0.8, 0.8, 1]),
    ],
    ids=["kto", "a mixture with a dense reward model"],
)
def test_other_trainers_and_models(tmp_path, flags, switches, held):
    arguments = *switches.split(), "--steps=2"
    expected = run_stock(SCRIPT, tmp_path / "stock", *arguments)
    log, models = run_dsx(flags, SCRIPT, tmp_path / "dsx", *arguments)
    assert_same_log(log, expected)
    assert [model["held"] for model in models] == pytest.approx(held, abs=0.02)


@pytest.mark.parametrize("branch", [[], ["--triton"]], ids=["cpu", "gpu"])
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_changing_lengths_cost_no_compiles(tmp_path, kind, branch):
    arguments = f"--kind={kind}", "--steps=30", *branch
    _, models = run_dsx("--zero 3", SCRIPT, tmp_path, *arguments)
    assert sum(model["compiles"] for model in models) <= 3
    assert all("graph breaks: 0" in model["report"] for model in models)
    assert "padding is left out" in models[0]["report"]


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_ranks_that_share_a_batch(tmp_path, kind):
    arguments = f"--kind={kind}", "--data_ranks=1", "--accumulation=4"
    expected = run_stock(SCRIPT, tmp_path / "stock", *arguments, ranks=1)
    for axis in ("tp", "sp", "pp"):
        log, models = run_dsx(f"--{axis} 2", SCRIPT, tmp_path / axis, *arguments)
        assert_same_log(log, expected)
    assert models[0]["in_waves"] == (0 if kind == "grpo" else 4)


def train_as_subclasses(folder):
    sys.path.insert(0, str(HERE / "scripts"))
    import common
    import trl
    from datasets import Dataset

    class First(dsx.hf.Trainer, trl.DPOTrainer):
        pass

    def train(kind, rows, **options):
        parts = "prompt", "chosen", "rejected"
        data = [{p: " " + common.draw_text(p * n) for p in parts} for n in range(1, 13)]
        config = trl.DPOConfig(
            str(folder / str(id(kind))),
            per_device_train_batch_size=rows,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
        )
        trainer = kind(
            common.make_llama(),
            common.make_llama(1),
            config,
            train_dataset=Dataset.from_list(data),
            processing_class=common.make_tokenizer(),
            **options,
        )
        trainer.train()
        return trainer

    with alone():
        expected = read_log(train(trl.DPOTrainer, 4))
    trainer = train(First, 2, dsx={"zero": 3})
    assert read_log(trainer) == pytest.approx(expected, rel=2e-4)
    assert all(
        p.piece.numel() < p.numel() for p in trainer.ref_model.lm_head.parameters()
    )


def test_a_subclass_of_both_trainers(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    launch(2, train_as_subclasses, tmp_path)
