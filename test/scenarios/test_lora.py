"""peft's adapters train on a sharded, frozen base, and open in peft without dsx."""

import functools

import pytest
import safetensors.torch
import torch

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    get_rank,
)
from launch import launch
from ranked import check_layouts, on_ranks, step_all
from trainers import assert_same_run, make_trainer, read_log, train_stock

BATCH = models.batch("llama", 2, 7, seed=9)


def build():
    import peft

    torch.manual_seed(0)
    # Adapters that start from zero would leave half of them without a gradient.
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, modules_to_save=["lm_head"], init_lora_weights=False
    )
    return peft.get_peft_model(models.build("llama"), config).train()


def assert_base_is_untouched(model, optimizer):
    before = dict(build().named_parameters())
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    assert 0 < len(frozen) < len(before)
    assert all(p.grad is None and p not in optimizer.state for p in frozen.values())
    assert len(optimizer.state) == len(before) - len(frozen)
    with dsx.gathered(model):
        for name, parameter in model.named_parameters():
            assert parameter.equal(before[name]) == (name in frozen), name


def assert_peft_opens(folder, oracle):
    import peft

    assert not (folder / "model.safetensors").exists()
    opened = peft.PeftModel.from_pretrained(models.build("llama"), folder)
    found, expected, untrained = (m(**BATCH).logits for m in (opened, oracle, build()))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert (found - untrained).abs().max() > 0.01


def train_in_a_loop(folder, model, oracle):
    for either in (model, oracle):
        models.enable_checkpointing(either)
    # Both are given the frozen weights too.
    optimizer = dsx.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    reference = torch.optim.SGD(oracle.parameters(), lr=0.5, momentum=0.9)
    for step in range(2):
        batches = [models.batch("llama", 2, 6, 2 * step + rank) for rank in range(2)]
        backward_on_both(model, oracle, lambda m, r, b=batches: m(**b[r]).loss)
        assert_gradients_match(model, oracle)
        step_all(optimizer, reference)
    assert_weights_match(model, oracle)
    assert_base_is_untouched(model, optimizer)

    with dsx.gathered(model, rank0_only=True):
        if get_rank() == 0:
            model.save_pretrained(folder)
            assert_peft_opens(folder, oracle)


@on_ranks(2)
def test_adapters_train_under_zero_3_with_checkpointing_and_reload_in_peft(tmp_path):
    check_layouts(build, [{"zero": 3}], lambda *pair: train_in_a_loop(tmp_path, *pair))


@pytest.mark.full
@on_ranks(2)
def test_adapters_train_under_the_other_strategies(tmp_path):
    layouts = [{"zero": 0}, {"zero": 2}, {"pp": 2}, {"tp": 2}, {"sp": 2}]
    check_layouts(build, layouts, lambda *pair: train_in_a_loop(tmp_path, *pair))


@pytest.mark.full
@on_ranks(2)
def test_the_trainer_saves_adapters_alone_and_resumes_from_them(tmp_path):
    arguments = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4}
    arguments |= {"activation_checkpointing": True}
    arguments |= {"save_strategy": "steps", "save_steps": 4}
    stock = train_stock(build(), tmp_path, arguments)
    for number, options in enumerate([{"zero": 3}, {"pp": 2}]):
        folder = tmp_path / str(number)
        trainer = make_trainer(build(), folder, options, arguments)
        trainer.train()
        assert_same_run(trainer, stock)
        assert_base_is_untouched(trainer.model, trainer.optimizer)
        trainer.save_model()
        assert_peft_opens(folder, stock.model)

        resumed = make_trainer(build(), folder, options, arguments)
        resumed.train(str(folder / "checkpoint-4"))
        assert_same_run(resumed, stock)

        # The checkpoint has no base, so a changed one stays changed.
        model = build()
        torch.nn.init.zeros_(model.get_input_embeddings().weight)
        dsx.load(folder / "checkpoint-4/dsx", model)
        assert not model.get_input_embeddings().weight.any()

    resumed = make_trainer(build(), tmp_path / "again", {"zero": 3}, arguments)
    resumed.train(str(tmp_path / "stock0/checkpoint-4"))
    assert_same_run(resumed, stock)


@pytest.mark.full
@on_ranks(2)
def test_the_base_serves_as_the_reference_and_the_adapted_model_generates():
    def compute_loss(step, model, rank):
        tokens = models.batch("llama", 2, 6, 2 * step + rank)["input_ids"]
        with torch.no_grad(), model.disable_adapter():
            reference = model(input_ids=tokens).logits
        return (model(input_ids=tokens).logits - reference).square().sum()

    def check(model, oracle):
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, oracle)]
        for step in range(3):
            backward_on_both(model, oracle, functools.partial(compute_loss, step))
            assert_gradients_match(model, oracle)
            step_all(*optimizers)
            found, expected = (
                either.generate(BATCH["input_ids"], max_new_tokens=2 + get_rank())
                for either in (model, oracle)
            )
            assert found.equal(expected)
        assert dsx.explain(model).compiles <= 3

    check_layouts(build, [{"zero": 3}, {"pp": 2}], check)


@pytest.mark.full
@on_ranks(2)
def test_the_trainer_saves_and_resumes_adapters_on_a_base_in_int8(tmp_path):
    def train(checkpoint=None):
        options = {"zero": 3, "frozen_weights": "int8"}
        arguments = {"save_strategy": "steps", "save_steps": 4}
        trainer = make_trainer(build(), tmp_path, options, arguments)
        trainer.train(checkpoint)
        return trainer

    unbroken, resumed = train(), train(str(tmp_path / "checkpoint-4"))
    assert read_log(resumed) == read_log(unbroken)
    resumed.save_model()
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    with dsx.gathered(resumed.model):
        expected = resumed.model.get_output_embeddings().weight
        assert saved["base_model.model.lm_head.weight"].equal(expected)


def _add_adapter_late():
    torch.manual_seed(0)
    model = dsx.compile(torch.nn.Sequential(torch.nn.Linear(4, 4)))
    torch.manual_seed(torch.distributed.get_rank())
    model.append(torch.nn.Linear(4, 1))
    return model(torch.ones(1, 4)).item()


def test_a_layer_added_before_the_first_call_follows_rank_0():
    first, second = launch(2, _add_adapter_late)
    assert first == second


@pytest.mark.full
@on_ranks(2)
def test_adapters_on_stacked_experts():
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=["q_proj"],
        target_parameters=["mlp.experts.down_proj"],
        init_lora_weights=False,
    )
    base = models.build("mixtral", output_router_logits=False)
    model, oracle = compile_beside_eager(peft.get_peft_model(base, config), zero=3)
    for step in range(2):
        batches = [models.batch("mixtral", 2, 6, rank + step) for rank in (0, 1)]
        backward_on_both(model, oracle, lambda m, r, b=batches: m(**b[r]).loss)
        assert_gradients_match(model, oracle)
