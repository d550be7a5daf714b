"""`dsx.hf.Trainer` on several ranks gives what the stock Trainer gives on one."""

import copy
import functools
import shutil

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import dsx
import models
from eager import assert_tensors_match, get_rank
from launch import launch
from splitting import naming
from trainers import (
    alone,
    assert_same_run,
    collate,
    make_samples,
    make_trainer,
    read_log,
    stock_trainer,
    train_stock,
)

full = pytest.mark.full
# A large epsilon keeps Adam from magnifying the rounding of tiny gradients.
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4}
ADAM |= {"weight_decay": 0.1, "warmup_steps": 2}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def build(name="llama"):
    settings = {"output_router_logits": False} if name == "mixtral" else {}
    return models.build(name, **settings)


def build_another(name="llama"):
    """A resumed run must not depend on the weights that it starts with."""
    model = build(name)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    return model


def train_and_resume(folder, name, arguments, layouts):
    """Each run is resumed within an epoch, under the next layout."""
    arguments = arguments | EVALUATING | SAVING
    with stock_trainer(build(name), folder, arguments) as stock:
        stock.train()
        expected = stock.predict(make_samples(7, 200))
    disk = {"offload_dir": folder}
    layouts = [each | disk if "offload" in each else each for each in layouts]
    for number, options in enumerate(layouts):
        with naming(options):
            output = folder / str(number)
            trainer = make_trainer(build(name), output, options, arguments)
            trainer.train()
            assert_same_run(trainer, stock)
            assert trainer.state.total_flos > 0

            found = trainer.predict(make_samples(7, 200))
            np.testing.assert_array_equal(found.label_ids, expected.label_ids)
            real = expected.label_ids != -100
            logits = found.predictions[real], expected.predictions[real]
            np.testing.assert_allclose(*logits, atol=1e-4)

            trainer.save_model()
            opened = type(stock.model).from_pretrained(output)
            assert_tensors_match(opened.state_dict(), stock.model.state_dict())

            following = layouts[(number + 1) % len(layouts)]
            resumed = make_trainer(build_another(name), output, following, arguments)
            resumed.train(str(output / "checkpoint-4"))
            assert_same_run(resumed, stock)


def test_two_ranks_match_the_stock_trainer_also_after_a_resume(tmp_path):
    launch(2, train_and_resume, tmp_path, "llama", ADAM, [{"zero": 3}])


@full
@pytest.mark.parametrize(
    ("ranks", "name", "layouts"),
    [
        (1, "llama", [{}]),
        (2, "llama", [{"zero": zero} for zero in range(4)]),
        (2, "llama", [{"pp": 2}, {"tp": 2}, {"sp": 2}]),
        (2, "llama", [{"zero": 3, "offload": "optimizer"}, {"recompute": "full"}]),
        (2, "gpt2", [{"pp": 2, "schedule": "zb"}, {"zero": 3}]),
        (2, "mixtral", [{"ep": 2}, {"ep": 2, "zero": 3}]),
        (4, "llama", [{"pp": 2, "zero": 3}, {"tp": 2, "zero": 1}, {"sp": 2}]),
    ],
    ids=str,
)
def test_each_strategy_matches_with_checkpointing(tmp_path, ranks, name, layouts):
    arguments = {"activation_checkpointing": True}
    launch(ranks, train_and_resume, tmp_path, name, arguments, layouts, timeout=600)


def train_in_16_bits(folder):
    expected = read_log(train_stock(build(), folder, EVALUATING))
    for precision in ("bf16", "fp16"):
        arguments = EVALUATING | {precision: True}
        trainer = make_trainer(build(), folder, {"zero": 3}, arguments)
        trainer.train()
        assert read_log(trainer) == pytest.approx(expected, rel=0.05)
        assert read_log(trainer) != pytest.approx(expected, rel=1e-6)

    class Overflowing(dsx.hf.Trainer):
        def compute_loss(self, *args, **keywords):
            factor = 1e30 if self.state.global_step == 1 else 1
            return factor * super().compute_loss(*args, **keywords)

    trainer = make_trainer(build(), folder, {"zero": 3}, {"fp16": True}, Overflowing)
    trainer.train()
    assert dsx.explain(trainer.model).skipped_steps == 1
    # As in the stock Trainer, the schedule waits for a skipped step.
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step - 1


@full
def test_16_bits_stay_close_and_an_overflow_skips_a_step(tmp_path):
    launch(2, train_in_16_bits, tmp_path)


def sum_over_targets(output, labels, num_items_in_batch):
    logits, labels = output.logits[:, :-1].mT, labels[:, 1:]
    loss = functional.cross_entropy(logits, labels, reduction="sum")
    return loss / num_items_in_batch


def train_with_other_losses(folder):
    images = [models.batch("vit", 1, 0, seed) for seed in range(12)]
    images = [{key: rows[0] for key, rows in image.items()} for image in images]
    data = {"train_dataset": images, "eval_dataset": images, "data_collator": None}

    def build_vit():
        model = build("vit")
        # The Trainer then divides each micro-batch's mean by their number.
        model.accepts_loss_kwargs = False
        return model

    unclipped = {"max_grad_norm": 0, "learning_rate": 0.05}
    vit = train_stock(build_vit(), folder, unclipped, **data)
    own_loss = train_stock(build(), folder, compute_loss_func=sum_over_targets)
    for options in ({"zero": 3}, {"pp": 2}):
        trainer = make_trainer(build_vit(), folder, options, unclipped, **data)
        trainer.train()
        assert_same_run(trainer, vit)
    trainer = make_trainer(
        build(), folder, {"pp": 2}, compute_loss_func=sum_over_targets
    )
    trainer.train()
    assert_same_run(trainer, own_loss)


@full
def test_a_mean_for_each_micro_batch_and_a_loss_outside_the_model(tmp_path):
    launch(2, train_with_other_losses, tmp_path)


class Counting:
    """Has effects before and after its call of the model."""

    def compute_loss(
        self, model, inputs, return_outputs=False, num_items_in_batch=None
    ):
        self.calls.append(len(self.calls))
        # In the second step, a rehearsal cannot foresee the arguments.
        shift = len(self.seen) if self.state.global_step == 1 else 0
        tokens = inputs["input_ids"].roll(shift, 1)
        logits = model(input_ids=tokens).logits
        self.seen.append(logits.detach().mean().item())
        return functional.cross_entropy(logits.mT, tokens.flip(1))


def train_in_waves(folder):
    class Ours(Counting, dsx.hf.Trainer):
        pass

    class Stock(Counting, transformers.Trainer):
        pass

    arguments = {"gradient_accumulation_steps": 5, "num_train_epochs": 3}
    with stock_trainer(build(), folder, arguments) as stock:
        stock.__class__, stock.calls, stock.seen = Stock, [], []
        stock.train()
    trainer = make_trainer(build(), folder, {"pp": 2}, arguments, Ours)
    trainer.calls, trainer.seen = [], []
    trainer.train()
    assert_same_run(trainer, stock)
    assert trainer.calls == stock.calls
    assert trainer.seen == pytest.approx(stock.seen, abs=1e-5)
    assert "4 of the last 5 micro-batches" in str(dsx.explain(trainer.model))


def test_the_loss_of_a_subclass_is_pipelined_and_has_its_effects_once(tmp_path):
    launch(2, train_in_waves, tmp_path)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(make_samples(24))


def pass_things_in_other_ways(folder):
    stock = train_stock(build(), folder)
    streaming = {"train_dataset": Stream(), "arguments": {"max_steps": 3}}
    streamed = train_stock(build(), folder, **streaming)
    build().save_pretrained(weights := folder / f"weights{get_rank()}")

    def check(trainer, expected=stock):
        trainer.train()
        assert_same_run(trainer, expected)

    model = dsx.compile(build(), zero=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    # Others' optimizers may have this attribute, and need the Trainer's clipping still.
    optimizer.max_grad_norm = stock.args.max_grad_norm
    check(make_trainer(model, folder, None, optimizers=(optimizer, None)))
    check(make_trainer(None, folder, {"zero": 3}, model_init=lambda: build()))
    with torch.device("meta"):
        blank = type(stock.model)(copy.deepcopy(stock.model.config))
    check(make_trainer(blank, folder, {"zero": 3, "weights": weights}))
    check(make_trainer(build(), folder, {"tp": 2}, **streaming), streamed)


@full
def test_a_compiled_model_a_factory_a_meta_model_and_a_stream(tmp_path):
    launch(2, pass_things_in_other_ways, tmp_path)


def resume_with_random_numbers(folder):
    def run(options, arguments, checkpoint=None):
        model = models.build("llama", attention_dropout=0.3)
        trainer = make_trainer(model, folder, options, SAVING | arguments)
        trainer.train(checkpoint)
        return read_log(trainer)

    noisy = {"neftune_noise_alpha": 5.0}
    expected = run({"tp": 2}, noisy)
    assert run({"tp": 2}, noisy, str(folder / "checkpoint-4")) == expected
    assert run({"tp": 2}, {}) != expected


@full
def test_a_resumed_run_draws_the_same_masks_and_noise(tmp_path):
    launch(2, resume_with_random_numbers, tmp_path)


def use_other_checkpoints(folder):
    # The worst counts as the best, so that it is not the last.
    best = ADAM | EVALUATING | SAVING | {"load_best_model_at_end": True}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    stock = train_stock(build(), folder, ADAM | SAVING)
    stock_best = train_stock(build(), folder / "best", best)
    assert not stock_best.state.best_model_checkpoint.endswith("-6")

    trainer = make_trainer(build_another(), folder / "a", {"zero": 3}, ADAM)
    trainer.train(str(folder / "stock0" / "checkpoint-2"))
    assert_same_run(trainer, stock)

    # The last run saves over the checkpoints of this one.
    make_trainer(build_another(), folder / "True", {"zero": 3}, ADAM | SAVING).train()
    for only in (False, True):
        arguments = best | {
            "save_only_model": only,
            "save_total_limit": None if only else 1,
        }
        trainer = make_trainer(build(), folder / str(only), {"zero": 3}, arguments)
        trainer.train()
        assert_same_run(trainer, stock_best)


@full
def test_a_stock_checkpoint_resumes_and_the_best_model_comes_back(tmp_path):
    launch(2, use_other_checkpoints, tmp_path)


def resume_past_a_broken_save(folder):
    stock = train_stock(build(), folder)
    make = functools.partial(make_trainer, folder=folder / "run", options={"zero": 3})
    trainer = make(build(), arguments=SAVING)
    with pytest.raises(dsx.Error, match="has no complete checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    trainer.train()
    # What a kill leaves before the optimizer is saved, and within the last file.
    if get_rank() == 0:
        (folder / "run/checkpoint-6/trainer_state.json").unlink()
        shutil.rmtree(folder / "run/checkpoint-6/dsx")
        (folder / "run/checkpoint-4/trainer_state.json").write_text('{"epoch"')
    resumed = make(build_another())
    resumed.train(resume_from_checkpoint=True)
    assert resumed._initial_global_step == 2
    assert_same_run(resumed, stock)


@full
def test_a_resume_passes_over_half_written_checkpoints(tmp_path):
    launch(2, resume_past_a_broken_save, tmp_path)


def evaluate_by_generating(folder):
    class Generating(dsx.hf.Trainer, transformers.Seq2SeqTrainer):
        pass

    def run(make, rows):
        model = build("t5")
        args = transformers.Seq2SeqTrainingArguments(
            str(folder / str(rows) / str(get_rank())),
            per_device_eval_batch_size=rows,
            predict_with_generate=True,
            use_cpu=True,
        )
        trainer = make(model, args, collate)
        return trainer.predict(make_samples(8), no_repeat_ngram_size=1).predictions

    with alone():
        expected = run(transformers.Seq2SeqTrainer, 4)
    found = run(functools.partial(Generating, dsx={"zero": 3}), 2)
    np.testing.assert_array_equal(found, expected)
    assert len(np.unique(expected, axis=0)) > 1


@full
def test_it_mixes_with_the_trainer_that_generates(tmp_path):
    launch(2, evaluate_by_generating, tmp_path)


def make_mistakes(folder):
    def check(message, options=None, arguments=None, model=None):
        with pytest.raises(dsx.Error, match=message):
            make_trainer(model or build(), folder, options, arguments)

    arguments = transformers.TrainingArguments(str(folder))
    if not torch.cuda.is_available():
        with pytest.raises(dsx.Error, match="2 ranks, but the arguments count 1"):
            dsx.hf.Trainer(build(), arguments)
    with pytest.raises(dsx.Error, match="must be a dict"):
        dsx.hf.Trainer(build(), arguments, dsx="zero3.json")
    check("did you mean `zero`", {"zeor": 3})
    check("auto_find_batch_size.*memory_budget", {}, {"auto_find_batch_size": True})
    check("bf16=True, but .* precision='fp16'", {"precision": "fp16"}, {"bf16": True})
    rebalancing = {"train_sampling_strategy": "batch_rebalance"}
    check("batch_rebalance.*several share one", {"tp": 2}, rebalancing)
    compiled = dsx.compile(build())
    check("compiled already", {"zero": 3}, model=compiled)
    check("a part of the model is compiled", model=torch.nn.Sequential(compiled))
    check("bf16=True, but .* precision=None", None, {"bf16": True}, compiled)


@full
def test_what_cannot_be_honoured_is_refused(tmp_path):
    launch(2, make_mistakes, tmp_path)
