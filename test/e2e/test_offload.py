"""State and activations on a disk give the same steps, in little resident memory."""

import contextlib
import copy
import functools
import resource

import pytest
import torch
import transformers

import dsx
import models
from budgets import find_least_budget, read_status
from dsx.native import memory
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    clipped_step_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from launch import launch

full = pytest.mark.full
ALL = ["optimizer", "parameters", "activations"]


def train(folder, name, options, kind):
    model, oracle = compile_beside_eager(
        models.build(name), **{"offload": ALL, **options}, offload_dir=folder
    )
    settings = {"lr": 0.1, "momentum": 0.9}
    limit = {"max_grad_norm": 0.5} if kind is dsx.optim.SGD else {}
    optimizer = kind(model.parameters(), **settings, **limit)
    reference = torch.optim.SGD(oracle.parameters(), **settings)

    def compute_loss(module, rank):
        return module(**models.batch(name, 2, 9 + rank, rank)).loss

    def list_batches(rank):
        return [models.batch(name, 2, 7 + n, 3 * rank + n) for n in range(3)]

    for step in range(3):
        if step == 1 and name != "mixtral":
            forward_backward_on_both(
                model, oracle, list_batches, lambda b: models.count_targets(name, b)
            )
        else:
            with dsx.no_sync(model) if step else contextlib.nullcontext():
                backward_on_both(model, oracle, compute_loss)
            backward_on_both(model, oracle, compute_loss)
        clipped_step_on_both(model, oracle, optimizer, reference, 0.5)
        optimizer.zero_grad(set_to_none=step > 0)
        reference.zero_grad()
    assert not list(folder.iterdir())
    return dsx.explain(model)


def _matrix():
    yield "gpt2", 2, {"zero": 3}, dsx.optim.SGD
    yield pytest.param("gpt2", 1, {}, torch.optim.SGD, marks=full)
    splits = [{"tp": 2}, {"sp": 2}, {"pp": 2}, {"pp": 2, "schedule": "zbv"}]
    for options in ({}, {"zero": 1}, {"zero": 2}, *splits):
        yield pytest.param("gpt2", 2, options, dsx.optim.SGD, marks=full)
    for part in ALL:
        options = {"zero": 3, "offload": part, "recompute": "full"}
        yield pytest.param("lora", 2, options, torch.optim.SGD, marks=full)
    yield pytest.param("llama", 4, {"pp": 2, "zero": 3}, dsx.optim.SGD, marks=full)
    yield pytest.param("mixtral", 2, {"ep": 2, "zero": 3}, dsx.optim.SGD, marks=full)


@pytest.mark.parametrize(("name", "ranks", "options", "kind"), list(_matrix()), ids=str)
def test_offloaded_training_matches_eager(tmp_path, name, ranks, options, kind):
    for report in launch(ranks, train, tmp_path, name, options, kind):
        assert f"Offloaded to {tmp_path}" in str(report)
        if "offload" not in options:
            assert report.offloaded_bytes > 10 * report.weight_bytes


def take_steps(model, optimizer, steps):
    losses = []
    for step in steps:
        batch = models.batch("llama", 2, 9, 2 * step + get_rank())
        losses.append(float(dsx.forward_backward(model, [batch])))
        optimizer.step()
        optimizer.zero_grad()
    return losses


def compare_with_memory(folder, options, kind):
    """With a save and a load on the way."""
    runs = []
    for offload in ({}, {"offload": ALL, "offload_dir": folder}):
        losses = []
        for steps in (range(2), range(2, 4)):
            model = dsx.compile(models.build("llama"), **options, **offload)
            optimizer = getattr(dsx.optim, kind)(model.parameters(), lr=0.01)
            if losses:
                dsx.load(folder / "saved", model, optimizer)
            losses += take_steps(model, optimizer, steps)
            dsx.save(folder / "saved", model, optimizer, wait=False).result()
        runs.append(losses)
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        pytest.param({"zero": 1, "precision": "bf16"}, "AdamW", marks=full),
        pytest.param({"zero": 3, "precision": "fp16"}, "AdamW", marks=full),
        pytest.param({"zero": 3, "fp8_comm": True}, "Lamb", marks=full),
        pytest.param({"zero": 3, "fp8_matmul": True}, "AdamW", marks=full),
        pytest.param({"zero": 2, "compress_grads": "loco"}, "Adam", marks=full),
        pytest.param({"averaging": "decentralized"}, "AdamW", marks=full),
    ],
    ids=str,
)
def test_offloading_changes_no_bit(tmp_path, options, kind):
    launch(2, compare_with_memory, tmp_path, options, kind)


def test_a_budget_offloads_only_as_a_last_resort(tmp_path):
    plain = models.build("llama", hidden_size=128, num_hidden_layers=8)
    batch = models.batch("llama", 1, 8)
    least = find_least_budget(plain, lambda model: model(**batch))
    for budget in (least, least // 2):
        model = copy.deepcopy(plain)
        dsx.compile(model, memory_budget=budget, offload_dir=tmp_path)(**batch)
        report = str(dsx.explain(model))
        assert (f"{tmp_path}: optimizer" in report) == (budget < least)


def test_empty_activations_are_offloaded(tmp_path):
    """In eval mode, a batch norm saves two statistics of no elements."""
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    model, oracle = compile_beside_eager(
        torch.nn.Sequential(*layers).eval(), offload="activations", offload_dir=tmp_path
    )
    x = torch.randn(3, 4)
    backward_on_both(model, oracle, lambda either, _: either(x).square().sum())
    assert_gradients_match(model, oracle)


def test_the_cpu_needs_a_disk_to_offload_to(tmp_path):
    model = dsx.compile(torch.nn.Linear(2, 2), offload="optimizer")
    model(torch.ones(2))
    assert "Offloaded: nothing" in str(dsx.explain(model))
    (tmp_path / "file").touch()
    with pytest.raises(dsx.Error, match=r"cannot offload to .*file"):
        dsx.compile(torch.nn.Linear(2, 2), offload=ALL, offload_dir=tmp_path / "file")


def fill_the_disk(folder):
    """Rank 1's files cannot grow: first at its step, then at its first call."""
    build = functools.partial(
        models.build, "llama", hidden_size=256, intermediate_size=512
    )
    options = {"zero": 3, "offload": ALL[:2], "offload_dir": folder}
    model, oracle = compile_beside_eager(build(), **options)
    optimizer = dsx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    other = dsx.compile(build(), **options)
    batch = models.batch("llama", 2, 5)
    model(**batch).loss.backward()
    dsx.save(folder / "saved", model, optimizer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    for action in (optimizer.step, lambda: other(**batch)):
        with pytest.raises(dsx.Error, match="The disk is full"):
            action()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_weights_match(model, oracle)
    optimizer.step()
    dsx.load(folder / "saved", model, optimizer)
    assert_weights_match(model, oracle)


def test_a_full_disk_is_named_and_harms_nothing(tmp_path):
    launch(2, fill_the_disk, tmp_path)


def park(options, kind):
    settings = {"hidden_size": 256, "intermediate_size": 2048}
    runs, freed = [], []
    for parks in (False, True):
        model = dsx.compile(models.build("llama", **settings), **options)
        optimizer = kind(model.parameters())
        losses = []
        for step in range(4):
            losses += take_steps(model, optimizer, [step])
            memory.release_freed()
            before = read_status("VmRSS")
            with dsx.offloaded(model, optimizer) if parks else contextlib.nullcontext():
                freed.append(before - read_status("VmRSS"))
                if step == 2:
                    losses += take_steps(model, optimizer, [9])
        runs.append(losses)
    assert runs[0] == runs[1]
    report = dsx.explain(model)
    assert report.offloaded_bytes == 0
    assert min(freed[4:]) > 3.5 * report.weight_bytes


@pytest.mark.parametrize(
    ("ranks", "options", "kind"),
    [
        pytest.param(1, {}, torch.optim.AdamW, marks=full),
        (2, {"zero": 3}, dsx.optim.AdamW),
    ],
    ids=str,
)
def test_offloaded_frees_memory_and_brings_all_back(ranks, options, kind):
    launch(ranks, park, options, kind)


def build_large(layers):
    """TinyLlama, if it has 22 layers."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def train_large(folder, layers):
    torch.manual_seed(0)
    model = dsx.compile(build_large(layers), zero=3, offload=ALL, offload_dir=folder)
    optimizer = dsx.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for step in range(3):
        loss = model(**models.batch("llama", 1, 128, 2 * step + get_rank())).loss
        if step == 0:
            dsx.save(folder / "start", model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, read_status("VmHWM")


def train_large_eagerly(folder, layers):
    model = build_large(layers).to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    dsx.load(folder / "start", model)
    torch.set_num_threads(2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses = [[], []]
    for step in range(3):
        for rank, own in enumerate(losses):
            loss = model(**models.batch("llama", 1, 128, 2 * step + rank)).loss
            (loss / 2).backward()
            own.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


@full
@pytest.mark.alone
def test_tinyllama_trains_in_two_gigabytes(tmp_path):
    """It needs 22 GB of disk, and the oracle 19 GB of memory."""
    results = launch(2, train_large, tmp_path, 22, timeout=1500, fork=False)
    (expected,) = launch(1, train_large_eagerly, tmp_path, 22, timeout=1500)
    for (losses, peak), wanted in zip(results, expected, strict=True):
        assert peak < 2e9
        assert losses == pytest.approx(wanted, rel=1e-4)
