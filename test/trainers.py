"""dsx's Trainer beside its oracle, which is the stock one in a single process."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import dsx
import models
from eager import assert_tensors_match, get_rank

ROWS = 4
"""In a micro-batch, over all data ranks."""

# With SGD, since Adam would hide a wrong scale. An epoch ends with a short step.
ARGUMENTS = {
    "optim": "sgd",
    "learning_rate": 0.5,
    "max_grad_norm": 0.8,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}


def make_samples(count, seed=0):
    """Of different lengths, so that a mean of means would show."""
    batches = (models.batch("llama", 1, 3 + 5 * n % 8, seed + n) for n in range(count))
    return [{key: rows[0] for key, rows in batch.items()} for batch in batches]


def collate(samples):
    rows = [sample["input_ids"] for sample in samples]
    tokens = pad_sequence(rows, batch_first=True)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != 0).long(),
        "labels": pad_sequence(rows, batch_first=True, padding_value=-100),
    }


def _gather_keywords(model, keywords):
    data = {"train_dataset": make_samples(20), "eval_dataset": make_samples(8, 100)}
    return {"model": model, "data_collator": collate} | data | keywords


def _gather_arguments(folder, rows, arguments):
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    return ARGUMENTS | sizes | {"output_dir": str(folder)} | (arguments or {})


def make_trainer(model, folder, options, arguments=None, kind=None, **keywords):
    sharers = 1
    for name in ("pp", "sp", "tp"):
        sharers *= (options or {}).get(name, 1)
    rows = ROWS * sharers // int(os.environ.get("WORLD_SIZE", 1))
    args = dsx.hf.TrainingArguments(**_gather_arguments(folder, rows, arguments))
    kind = kind or dsx.hf.Trainer
    return kind(args=args, dsx=options, **_gather_keywords(model, keywords))


@contextlib.contextmanager
def alone():
    """Hides the other ranks, which this one must not have joined yet."""
    assert not torch.distributed.is_initialized()
    with mock.patch.dict(os.environ):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
        yield


@contextlib.contextmanager
def stock_trainer(model, folder, arguments=None, **keywords):
    """Each rank runs its own."""
    arguments = _gather_arguments(folder / f"stock{get_rank()}", ROWS, arguments)
    with alone():
        args = transformers.TrainingArguments(**arguments)
        yield transformers.Trainer(args=args, **_gather_keywords(model, keywords))


def train_stock(*args, **keywords):
    with stock_trainer(*args, **keywords) as trainer:
        trainer.train()
    return trainer


def read_log(trainer):
    return {
        (entry["step"], key): entry[key]
        for entry in trainer.state.log_history
        for key in ("loss", "grad_norm", "learning_rate", "eval_loss")
        if key in entry
    }


def assert_same_run(trainer, stock):
    expected = read_log(stock)
    assert expected
    assert read_log(trainer) == pytest.approx(expected, rel=1e-4)
    with dsx.gathered(trainer.model):
        assert_tensors_match(trainer.model.state_dict(), stock.model.state_dict())
