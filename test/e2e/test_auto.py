"""`auto=True` trains as one device does, and predictions are those of the real run."""

import copy
import itertools
import warnings

import pytest
import torch

import dsx
from budgets import count_held_bytes
from dsx.native import devices
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from launch import launch
from planning import build_llama, draw_batch, write_cluster

STEP = [draw_batch(seed) for seed in range(4)]


def train_on_step(model, oracle):
    count = dsx.data_shard(model)[1]
    forward_backward_on_both(model, oracle, lambda r: STEP[r::count], lambda batch: 1)
    assert_gradients_match(model, oracle)


def train_plainly(model, oracle):
    backward_on_both(model, oracle, lambda each, r: each(**STEP[r]).loss)
    assert_gradients_match(model, oracle)


def choose_for_a_slow_link(fast, slow):
    model, oracle = compile_beside_eager(
        build_llama(), auto=True, example=STEP, cluster=slow
    )
    # Gradients are far more to send than the activations at one cut.
    assert dsx.data_shard(model) == (0, 1)
    train_on_step(model, oracle)
    report = dsx.explain(model)
    assert report.options["pp"] == 2
    assert "Chosen by auto=True" in str(report)
    assert "dsx.compile(model, pp=2" in str(report)


def keep_the_data_ranks_without_an_example(fast, slow):
    model, oracle = compile_beside_eager(build_llama(layers=2), auto=True, cluster=slow)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.no_grad():
            model(**STEP[get_rank()])
    assert any("pp=2" in str(each.message) for each in caught) == (get_rank() == 0)
    assert dsx.data_shard(model) == (get_rank(), 2)
    train_plainly(model, oracle)


def shard_to_meet_a_budget(fast, slow):
    plain = build_llama(layers=2, hidden=128, mlp=512)
    state = 16 * sum(p.numel() for p in plain.parameters())
    options = {"auto": True, "cluster": fast, "tp": 1, "pp": 1, "sp": 1}
    with pytest.raises(dsx.Error, match=r"no layout fits .* Any of these should"):
        dsx.compile(plain, memory_budget=state // 4, example=STEP, **options)
    model, oracle = compile_beside_eager(plain, memory_budget=state, **options)
    train_on_step(model, oracle)
    assert dsx.explain(model).options["zero"] >= 1


def calibrate_and_keep_given_options(fast, slow):
    example = draw_batch(0, rows=4)
    model, oracle = compile_beside_eager(
        build_llama(layers=1), auto=True, example=example, zero=3, pp=1, tp=1
    )
    train_plainly(model, oracle)
    assert dsx.explain(model).options["zero"] == 3


def suit_a_compressing_optimizer(fast, slow):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
    dsx.compile(model, auto=True, cluster=fast, pp=1, tp=1, fullgraph=True)
    optimizer = dsx.optim.OneBitAdam(model.parameters(), freeze_step=1)
    for _ in range(2):
        model(torch.ones(4, 256)).sum().backward()
        optimizer.step()
    assert "dsx.compile(model, ...)" in str(dsx.explain(model))


def cut_stages_by_the_cluster_without_auto(fast, slow):
    """Over the slow link, the narrow tensor travels."""
    for cluster, first_layer in ((fast, 1), (slow, 3)):
        torch.manual_seed(0)
        widths = itertools.pairwise((256, 256, 256, 2, 2))
        layers = torch.nn.Sequential(*(torch.nn.Linear(*each) for each in widths))
        model, oracle = compile_beside_eager(layers, pp=2, cluster=cluster)
        backward_on_both(model, oracle, lambda each, r: each(torch.ones(64, 256)).sum())
        assert_gradients_match(model, oracle)
        assert f"stage 1 from {first_layer};" in str(dsx.explain(model))


def run_choices(fast, slow):
    for case in (
        choose_for_a_slow_link,
        keep_the_data_ranks_without_an_example,
        shard_to_meet_a_budget,
        calibrate_and_keep_given_options,
        suit_a_compressing_optimizer,
        cut_stages_by_the_cluster_without_auto,
    ):
        case(fast, slow)


def test_auto(tmp_path):
    launch(2, run_choices, write_cluster(tmp_path), write_cluster(tmp_path, "10 MB/s"))


@pytest.mark.parametrize("has_example", [False, True])
def test_the_largest_micro_batch_is_planned_for(tmp_path, has_example):
    cluster = write_cluster(tmp_path)
    cluster.write_text(cluster.read_text().replace("1 GiB", "2 MiB"))
    step = [(torch.ones(rows, 64), torch.ones(rows, 64)) for rows in (2, 1 << 15)]
    options = {"auto": True, "cluster": cluster}
    if has_example:
        options["example"] = [{"input": pair[0], "target": pair[1]} for pair in step]

    def train():
        if has_example:
            return dsx.compile(torch.nn.MSELoss(), **options)
        model = dsx.compile(torch.nn.Linear(64, 64), **options)
        return dsx.forward_backward(model, step, torch.nn.functional.mse_loss)

    with pytest.raises(dsx.Error, match="no layout fits in 2 MiB"):
        train()


def test_a_budget_may_still_offload(tmp_path):
    layers = [torch.nn.Linear(256, 256) for _ in range(12)]
    options = {
        "auto": True,
        "cluster": write_cluster(tmp_path),
        "offload_dir": tmp_path,
    }
    model, oracle = compile_beside_eager(
        torch.nn.Sequential(*layers), memory_budget=3 * 12 * 4 * 256**2, **options
    )
    backward_on_both(model, oracle, lambda each, _: each(torch.ones(4, 256)).sum())
    assert_gradients_match(model, oracle)
    assert dsx.explain(model).offloaded_bytes


def compare_with_a_run(cluster, layouts):
    plain = build_llama(layers=2, hidden=128, mlp=256)
    for options in layouts:
        devices.release_arena(devices.CPU)
        model = dsx.compile(copy.deepcopy(plain), **options)
        optimizer = dsx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
        index, count = dsx.data_shard(model)

        def step(model=model, optimizer=optimizer, batches=STEP[index::count]):
            dsx.forward_backward(model, batches)
            optimizer.step()
            optimizer.zero_grad()

        step()
        with torch.profiler.profile() as profile:
            step()
            step()
        page = cluster.with_name(f"{get_rank()}.html")
        report = dsx.explain(model, profile, cluster, html=page)
        held = count_held_bytes(model, optimizer)
        assert held <= report.predicted_memory_bytes <= 1.08 * held, options
        assert "LlamaForCausalLM" in page.read_text()

        names = {event.name for event in profile.events()}
        layer = f"model.layers.{get_rank() if 'pp' in options else 0}.mlp.up_proj"
        assert f"{layer}: matmul" in names
        if options.get("zero") == 3:
            assert any(n.endswith("_proj: all_gather of bucket3") for n in names)
        for name in (layer, "(update)"):
            measured, predicted = report.module_times[name]
            assert measured > 0 < predicted
        assert str(report).count(layer) >= 2
        own = sum(time.predicted or 0 for time in report.module_times.values())
        assert (
            0.5 * report.predicted_step_time < own <= 1.001 * report.predicted_step_time
        )


@pytest.mark.parametrize(
    "layouts",
    [
        [{"zero": 3}, {"pp": 2, "schedule": "zb"}],
        pytest.param([{}, {"zero": 1}, {"tp": 2}, {"sp": 2}], marks=pytest.mark.full),
    ],
)
def test_predictions_beside_a_run(tmp_path, layouts):
    launch(2, compare_with_a_run, write_cluster(tmp_path), layouts)


def test_explain_says_what_it_lacks():
    model = dsx.compile(torch.nn.Linear(2, 2))
    with pytest.raises(dsx.Error, match="call the model first"):
        dsx.explain(model, cluster="h100")
    with torch.profiler.profile() as empty:
        torch.ones(1).neg()
    model(torch.ones(3, 2))
    for keywords, message in (
        ({"profile": "trace.json"}, "must be a torch.profiler.profile"),
        ({"profile": empty}, "holds no call of a compiled model"),
        ({"html": "plan.html"}, "need a cluster"),
        ({"cluster": "h100"}, "the target is cpu, but that of the cluster h100"),
    ):
        with pytest.raises(dsx.Error, match=message):
            dsx.explain(model, **keywords)
