"""The Trainer passes a compiled model the right columns, and divides its loss once."""

import inspect

import pytest

import models
from ranked import on_ranks
from trainers import (
    assert_same_run,
    collate,
    make_samples,
    make_trainer,
    read_log,
    train_stock,
)


@pytest.mark.full
@on_ranks(2)
def test_accumulation_changes_no_norm_even_in_a_short_last_step(tmp_path):
    """A step takes four samples on each rank, and the short one two."""

    def split(rows, accumulation):
        return {
            "per_device_train_batch_size": rows,
            "gradient_accumulation_steps": accumulation,
            "num_train_epochs": 1,
        }

    def train(run, count, *args):
        model, samples = models.build("llama"), make_samples(count)
        return run(model, tmp_path, *args, train_dataset=samples)

    whole, short = (train(train_stock, count, split(8, 1)) for count in (8, 12))
    assert [step for step, key in read_log(short) if key == "grad_norm"] == [1, 2]
    for stock, count, sizes in [
        (whole, 8, (1, 4)),
        (whole, 8, (4, 1)),
        (short, 12, (1, 4)),
    ]:
        trainer = train(make_trainer, count, {}, split(*sizes))
        trainer.train()
        assert_same_run(trainer, stock)


@pytest.mark.full
@on_ranks(2)
def test_only_the_spare_column_of_a_dataset_is_dropped(tmp_path):
    seen = set()

    def note_columns(samples):
        seen.update(*samples)
        return collate(samples)

    model = models.build("llama")
    signature = inspect.signature(model.forward)
    samples = [
        {**sample, "attention_mask": sample["labels"] > 0, "source": "a book"}
        for sample in make_samples(4)
    ]
    data = {"train_dataset": samples, "data_collator": note_columns}
    make_trainer(model, tmp_path, {"zero": 3}, **data).train()
    assert inspect.signature(model.forward) == signature
    assert seen == {"input_ids", "attention_mask", "labels"}
