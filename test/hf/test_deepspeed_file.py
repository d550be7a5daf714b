"""The Trainer's arguments fill a DeepSpeed file's "auto", and agree with the rest."""

import csv
import math
import warnings

import pytest
import torch

import dsx
import models
from eager import get_rank
from launch import launch
from trainers import assert_same_run, make_trainer, read_log, train_stock

AUTOMATIC = """\ufeff{
  # Hjson, as DeepSpeed reads it.
  fp16: {enabled: "auto", loss_scale: 0}
  bf16: {enabled: "auto"}
  optimizer: {
    type: AdamW
    params: {lr: "auto", betas: "auto", eps: "auto", weight_decay: "auto"}
  }
  scheduler: {
    type: WarmupDecayLR
    params: {
      warmup_min_lr: "auto", warmup_max_lr: "auto",
      warmup_num_steps: "auto", total_num_steps: "auto",
    }
  }
  zero_optimization: {
    stage: 3, reduce_bucket_size: "auto", stage3_max_live_parameters: 1e9,
    stage3_gather_16bit_weights_on_model_save: "auto",
  }
  csv_monitor: {enabled: true, output_path: "FOLDER", job_name: "figures"}
  gradient_accumulation_steps: "auto"
  gradient_clipping: "auto"
  train_batch_size: "auto"
  train_micro_batch_size_per_gpu: "auto"
}"""
ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "warmup_steps": 3}
ADAM |= {"adam_epsilon": 1e-4, "adam_beta2": 0.9, "weight_decay": 0.1}
# A logarithmic warm-up that lags by a step, and a line down to step 6.
RATES = [0, 0, math.log(2, 3), 1, 1, 2 / 3]


def build():
    return models.build("llama")


def train_from_a_file(folder):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.9), 1e-4, 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [*RATES, 0].__getitem__)
    stock = train_stock(model, folder, optimizers=(optimizer, scheduler))

    arguments = ADAM | {"deepspeed": str(folder / "zero3.json")}
    arguments |= {"save_strategy": "steps", "save_steps": 4}
    for checkpoint in (None, str(folder / "checkpoint-4")):
        trainer = make_trainer(build(), folder, None, arguments)
        trainer.train(checkpoint)
        assert_same_run(trainer, stock)
        assert hasattr(trainer.model.lm_head.weight, "piece")
    return [loss for (_, key), loss in read_log(stock).items() if key == "loss"]


@pytest.mark.full
def test_a_file_of_autos_trains_as_the_arguments_say_and_resumes(tmp_path):
    (tmp_path / "zero3.json").write_text(AUTOMATIC.replace("FOLDER", str(tmp_path)))
    losses, _ = launch(2, train_from_a_file, tmp_path)
    with (tmp_path / "figures/Train_Samples_train_loss.csv").open() as file:
        rows = list(csv.reader(file))[1:7]
    assert [int(samples) for samples, _ in rows] == [8, 16, 24, 32, 40, 48]
    assert [float(loss) for _, loss in rows] == pytest.approx(losses, rel=1e-4)


def combine_with_arguments(folder):
    def make(config, arguments=None, **keywords):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            args = dsx.hf.TrainingArguments(str(folder), **arguments or {})
            trainer = dsx.hf.Trainer(build(), args, dsx={"config": config}, **keywords)
            trainer.create_optimizer_and_scheduler(10)
        return trainer, "\n".join(str(each.message) for each in caught)

    def assert_warned(text, said):
        assert (text in said) == (get_rank() == 0), said

    sizes = {"train_batch_size": 12, "gradient_accumulation_steps": 2}
    trainer, said = make(sizes | {"gradient_clipping": 0.5})
    assert trainer.get_total_train_batch_size(trainer.args) == 12
    assert trainer.optimizer.max_grad_norm == 0.5
    assert_warned("per_device_train_batch_size=3, gradient_accumulation_steps=2", said)

    own = {"optimizer": {"type": "SGD", "params": {"lr": 0.25}}}
    own["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}
    trainer, said = make(own, {"learning_rate": 0.5, "lr_scheduler_type": "cosine"})
    assert trainer.optimizer.defaults["lr"] == 0.25
    assert_warned("does not follow the Trainer's learning_rate", said)
    assert_warned("does not follow the Trainer's lr_scheduler_type", said)
    trainer, said = make(own, optimizer_cls_and_kwargs=(torch.optim.Adagrad, {}))
    assert type(trainer.optimizer) is torch.optim.Adagrad
    assert_warned("the script's optimizer takes the place", said)

    tokens = torch.ones(1, 2, dtype=torch.long)
    for enabled, arguments in (("auto", {"bf16": True}), (True, {})):
        trainer, _ = make({"bf16": {"enabled": enabled}}, arguments)
        logits = trainer.model(tokens).logits
        assert logits.equal(logits.bfloat16().float())

    for message, config, arguments in [
        (
            "max_grad_norm=2, but .* 0.5",
            {"gradient_clipping": 0.5},
            {"max_grad_norm": 2},
        ),
        ("bf16=True, but .* False", {"bf16": {"enabled": False}}, {"bf16": True}),
        ("`train_batch_size` is 12", sizes, {"per_device_train_batch_size": 4}),
        ("did you mean `zero_optimization.st", {"zero_optimization": {"stge": 3}}, {}),
        ("keep one", {}, {"deepspeed": sizes}),
    ]:
        with pytest.raises(dsx.Error, match=message):
            make(config, arguments)


def test_what_a_file_spells_out_is_followed_reported_or_refused(tmp_path):
    launch(2, combine_with_arguments, tmp_path)
