"""DeepSpeed's scripts under dsx, beside one eager process."""

import argparse
import contextlib
import copy
import csv
import io
import os
import re
import runpy
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DistributedSampler, TensorDataset

import dsx
import dsx as deepspeed
import models
from dsx.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from eager import assert_weights_match, count_ranks, get_rank
from launch import launch
from test_examples import EXAMPLES, run_script

SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.5, "momentum": 0.5}}}
HALVING = {"scheduler": {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}}
ROWS = {"train_micro_batch_size_per_gpu": 4}
TWICE = ROWS | {"gradient_accumulation_steps": 2}


def stage(number):
    return {"zero_optimization": {"stage": number}}


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def make_batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(4, 12, generator=generator).split([8, 4], 1)


def compute_loss(model, step, rank):
    x, y = make_batch(step, rank)
    return mse_loss(model(x), 3 * y)


def train(engine, steps, backward=None):
    index, _ = dsx.data_shard(engine.module)
    for step in steps:
        (backward or engine.backward)(compute_loss(engine, step, index))
        engine.step()


def train_eagerly(steps, accumulation, limit, ranks=None):
    """As SGD | HALVING asks. Returns the model and the last norm."""
    model, ranks = build(), ranks or count_ranks()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for step in range(steps):
        for rank in range(ranks):
            (compute_loss(model, step, rank) / ranks / accumulation).backward()
        if (step + 1) % accumulation == 0:
            norm = nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] /= 2
    return model, float(norm)


def check_loop(zero, limit, direct=False, stock=False, **options):
    config = SGD | HALVING | TWICE | stage(zero)
    config |= {} if limit is None else {"gradient_clipping": limit}
    own = {
        "optimizer": lambda held: torch.optim.SGD(held, lr=0.5, momentum=0.5),
        "lr_scheduler": lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5),
    }
    engine, optimizer, loader, _ = deepspeed.initialize(
        model=build(get_rank()), config=config, **own if stock else {}, **options
    )
    assert loader is None
    assert engine.config is config
    assert (type(optimizer) is torch.optim.SGD) == stock
    train(engine, range(7), torch.Tensor.backward if direct else None)
    assert not engine.was_step_applied()
    assert engine.is_gradient_accumulation_boundary()
    train(engine, [7], torch.Tensor.backward if direct else None)
    ranks = engine.dp_world_size
    oracle, norm = train_eagerly(8, 2, {None: 1, 0: 1e9}.get(limit, limit), ranks)
    assert_weights_match(engine.module, oracle)
    assert engine.get_global_grad_norm() == (
        pytest.approx(norm) if limit != 0 else None
    )
    assert (engine.global_steps, engine.global_samples) == (4, 32 * ranks)
    assert engine.get_lr() == [0.5 / 16]


def check_boundaries():
    config = SGD | HALVING | ROWS | {"gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=build(), config=config)
    for step in range(6):
        engine.set_gradient_accumulation_boundary(step % 3 == 2)
        train(engine, [step], lambda loss: engine.backward(loss / 3))
    assert_weights_match(engine.module, train_eagerly(6, 3, 1e9)[0])


def check_checkpoints(folder):
    def start(zero, seed):
        config = SGD | HALVING | TWICE | stage(zero)
        return deepspeed.initialize(model=build(seed), config=config)[0]

    engine, state = start(3, 0), {"epoch": 7, "args": argparse.Namespace(seed=1)}
    assert engine.load_checkpoint(folder) == (None, None)
    train(engine, range(4))
    engine.save_checkpoint(folder, client_state=state)
    train(engine, range(4, 6))
    engine.save_checkpoint(folder, "aside", save_latest=False)
    engine.save_16bit_model(folder)
    torch.testing.assert_close(
        torch.load(folder / "pytorch_model.bin"), train_eagerly(6, 2, 1)[0].state_dict()
    )

    engine = start(0, 1)
    engine.load_checkpoint(folder, "aside", load_module_only=True)
    assert_weights_match(engine.module, train_eagerly(6, 2, 1)[0])
    assert (engine.global_steps, engine.get_lr()) == (0, [0.5])
    found = engine.load_checkpoint(folder)
    assert found == (str(folder / "global_step2"), state)
    train(engine, range(4, 8))
    assert_weights_match(engine.module, train_eagerly(8, 2, 1)[0])
    assert engine.global_steps == 4

    (folder / "theirs").mkdir(exist_ok=True)
    (folder / "theirs" / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(dsx.Error, match=r"model_states\.pt is not what torch\.save"):
        engine.load_checkpoint(folder, "theirs")


def check_loader():
    args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args([])
    args.local_rank = -1
    config = {"train_batch_size": 6, "dataloader_drop_last": True}
    engine, optimizer, loader, scheduler = deepspeed.initialize(
        args, build(), training_data=range(15), collate_fn=list, config=config
    )
    assert args.local_rank == engine.local_rank == deepspeed.comm.get_rank()
    assert str(engine.device) == deepspeed.get_accelerator().device_name(get_rank())
    order = list(DistributedSampler(range(15)))
    assert list(loader) == [order[:3], order[3:6]]
    assert optimizer is scheduler is None
    with pytest.raises(dsx.Error, match=r"engine\.step needs an optimizer"):
        engine.step()
    with pytest.raises(dsx.Error, match=r"pass its `\.module`"):
        dsx.metrics(engine)


def check_gathering():
    engine, *_ = deepspeed.initialize(model=build(), config=SGD | TWICE | stage(3))
    train(engine, range(2))
    oracle, layer = train_eagerly(2, 2, 1)[0], engine.module[0]
    held = layer.weight
    with deepspeed.zero.GatheredParameters(layer.parameters(), modifier_rank=0):
        torch.testing.assert_close(layer.weight, oracle[0].weight)
        if get_rank() == 0:
            layer.weight.data[0] = 1
    oracle[0].weight.data[0] = 1
    assert_weights_match(engine.module, oracle)

    def gathering():
        return deepspeed.zero.GatheredParameters(held, modifier_rank=0)

    inputs = torch.ones(1, layer.in_features)
    with gathering(), torch.no_grad():
        torch.testing.assert_close(layer(inputs), oracle[0](inputs))
        with gathering():
            if get_rank() == 0:
                held[1] = 2
    oracle[0].weight.data[1] = 2
    assert_weights_match(engine.module, oracle)
    with gathering():
        held.data = held.data * (2 + get_rank())
    oracle[0].weight.data *= 2
    assert_weights_match(engine.module, oracle)
    with pytest.raises(dsx.Error, match="cannot step inside"), gathering():
        engine.optimizer.step()
    with pytest.raises(dsx.Error, match="gradient cannot reach"), gathering():
        held.sum().backward()
    assert layer.weight is held
    assert engine.tput_timer.avg_samples_per_sec() < 0
    train(engine, range(4))
    seconds = engine.tput_timer.total_elapsed_time
    assert (
        engine.tput_timer.avg_samples_per_sec() == engine.train_batch_size() / seconds
    )


def read_column(folder, name):
    with (folder / "job" / f"Train_Samples_{name}.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["step", name]
    return {int(samples): float(value) for samples, value in rows}


def check_monitors(folder):
    config = SGD | HALVING | TWICE | stage(3)
    config["csv_monitor"] = {"enabled": True, "output_path": folder, "job_name": "job"}
    config["wandb"] = {"enabled": True, "project": "p", "team": "t"}
    config["comet"] = {"enabled": True, "samples_log_interval": 20, "project": "p"}
    wandb = sys.modules["wandb"] = mock.Mock(["init", "log"])
    comet = sys.modules["comet_ml"] = mock.Mock(["start"])
    engine, *_ = deepspeed.initialize(model=build(), config=config)
    train(engine, range(6))
    if get_rank() == 0:
        assert read_column(folder, "lr") == {16: 0.5, 32: 0.25, 48: 0.125}
        loss = sum(compute_loss(build(), step, 0).item() for step in range(2)) / 2
        assert read_column(folder, "train_loss")[16] == pytest.approx(loss)
        norms = read_column(folder, "grad_norm")
        assert norms[48] == pytest.approx(train_eagerly(6, 2, 1)[1])
        wandb.init.assert_called_once_with(project="p", group=None, entity="t")
        name = "Train/Samples/grad_norm"
        for log, steps in (wandb.log, norms), (comet.start().log_metrics, [16, 48]):
            found = {c.kwargs["step"]: c.args[0][name] for c in log.call_args_list}
            assert found == {samples: norms[samples] for samples in steps}
    else:
        assert not wandb.mock_calls + comet.mock_calls

    sys.modules["wandb"] = None
    with pytest.raises(dsx.Error, match="pip install wandb"):
        deepspeed.initialize(model=build(), config=config)
    engine, *_ = deepspeed.initialize(model=build(), config=SGD | TWICE | stage(3))
    with mock.patch("dsx.api.metrics.measure_memory", side_effect=AssertionError):
        train(engine, range(2))


def check_metrics():
    model = dsx.compile(nn.Embedding(32, 16), zero=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert dsx.metrics(model).keys() == {"step", "memory_bytes", "peak_memory_bytes"}
    ids = torch.zeros(3, 5, dtype=torch.int64)
    with mock.patch("time.perf_counter", return_value=0.0) as clock:
        for _ in range(3):
            with torch.no_grad():
                model(ids)
            clock.return_value += 1
            sent = dsx.explain(model).bytes_sent
            for _ in range(2):
                model(ids).sum().backward()
            clock.return_value += 2
            optimizer.step()
    found = dsx.metrics(model)
    assert found["step"] == 3
    assert found["step_time"] == 2
    assert found["samples_per_second"] * found["step_time"] == pytest.approx(6)
    assert found["tokens_per_second"] * found["step_time"] == pytest.approx(30)
    assert found["bytes_sent"] == dsx.explain(model).bytes_sent - sent > 0
    ballast = torch.ones(2**24)
    grown = dsx.metrics(model)["memory_bytes"] - found["memory_bytes"]
    assert grown == pytest.approx(ballast.nbytes, rel=0.1)


def check_overflow():
    scale = {"initial_scale_power": 8, "loss_scale_window": 2, "hysteresis": 2}
    config = SGD | HALVING | ROWS | {"fp16": {"enabled": True, **scale}}
    engine, *_ = deepspeed.initialize(model=build(), config=config)
    found = []
    for factor in (1, 1e9, 1e9, 1e9, 1, 1):
        engine.backward(compute_loss(engine, 0, 0) * (factor if get_rank() else 1))
        engine.step()
        found.append((dsx.metrics(engine.module)["loss_scale"], *engine.get_lr()))
    scales, rates = zip(*found, strict=True)
    assert scales == (256, 256, 128, 64, 64, 128)
    assert rates == (0.25, 0.25, 0.25, 0.25, 0.125, 0.0625)
    assert (engine.global_steps, engine.skipped_steps) == (6, 3)


def check_pipeline():
    def project(embedding, x):
        return x @ embedding.weight.T

    pipe = deepspeed.pipe
    torch.manual_seed(0)
    layers = [pipe.TiedLayerSpec("words", nn.Embedding, 9, 8), nn.Linear(8, 8)]
    layers += [torch.tanh, pipe.LayerSpec(nn.Linear, 8, 8)]
    layers += [pipe.TiedLayerSpec("words", nn.Embedding, 9, 8, forward_fn=project)]
    model = pipe.PipelineModule(layers, num_stages=2, loss_fn=nn.CrossEntropyLoss())
    oracle = copy.deepcopy(model)
    dataset = TensorDataset(*torch.randint(9, (2, 8)))
    engine, *_ = deepspeed.initialize(
        model=model, training_data=dataset, config=SGD | TWICE
    )
    assert engine.dp_world_size == 1
    words, first, second, _ = oracle.children()
    optimizer = torch.optim.SGD(oracle.parameters(), lr=0.5, momentum=0.5)
    for _ in range(2):
        x, y = dataset.tensors
        expected = cross_entropy(project(words, second(first(words(x)).tanh())), y)
        torch.testing.assert_close(engine.eval_batch(iter([(x, y)] * 2)), expected)
        torch.testing.assert_close(engine.train_batch(), expected)
        expected.backward()
        nn.utils.clip_grad_norm_(oracle.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert_weights_match(model, oracle)


def check_a_transformer(config, **options):
    """With a split output, a direct backward, and dsx's sampler on the same mesh."""
    model, oracle = models.build("llama"), models.build("llama")
    config = config | SGD | TWICE | {"gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, config=config, **options)
    assert engine.generation_config is model.generation_config
    rows = models.batch("llama", 8 * engine.dp_world_size, 8)["input_ids"]
    for ids in dsx.data.Loader(rows, dsx.data.Sampler(rows, model, 4)):
        output = engine(input_ids=ids, labels=ids)
        (output.loss.mul_(2) + output["logits"].square().mean()).backward()
        engine.step()
    output = oracle(input_ids=rows, labels=rows)
    (2 * output.loss + output.logits.square().mean()).backward()
    torch.optim.SGD(oracle.parameters(), lr=0.5).step()
    assert_weights_match(model, oracle)


class Chained(nn.Sequential):
    """One output follows from another, past a graph break."""

    def forward(self, x):
        hidden = self[0](x)
        return hidden, self[2](hidden / hidden.abs().max().item())


def check_a_direct_backward_divides_once():
    model, oracle = Chained(*build()), Chained(*build())
    config = SGD | TWICE | {"gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, config=config)
    x, y = make_batch(0, 0)
    for each in (engine, engine, oracle):
        hidden, output = each(x)
        (mse_loss(output, y) + hidden.square().mean()).backward()
        if each is engine:
            engine.step()
    torch.optim.SGD(oracle.parameters(), lr=0.5).step()
    assert_weights_match(model, oracle)


def check_adams():
    for kind, keywords, stock in (
        (FusedAdam, {}, torch.optim.AdamW),
        (DeepSpeedCPUAdam, {"adamw_mode": False}, torch.optim.Adam),
    ):
        model, oracle = build(), build()
        for each, optimizer in (
            (model, kind(model.parameters(), 0.1, weight_decay=0.5, **keywords)),
            (oracle, stock(oracle.parameters(), 0.1, weight_decay=0.5)),
        ):
            compute_loss(each, 0, 0).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), oracle.state_dict())


def check_lion():
    params = {"lr": 0.01, "betas": [0.5, 0.75], "weight_decay": 2}
    config = ROWS | stage(3) | {"optimizer": {"type": "lion", "params": params}}
    engine, *_ = deepspeed.initialize(
        model=build(), config=config | {"gradient_clipping": 0}
    )
    train(engine, range(3))
    oracle, means = build(), {}
    for step in range(3):
        sum(compute_loss(oracle, step, rank) for rank in range(2)).backward()
        for weight in oracle.parameters():
            mean = means.get(weight, 0)
            weight.data = 0.98 * weight.data - 0.01 * (mean + weight.grad).sign()
            means[weight], weight.grad = 0.75 * mean + 0.25 * weight.grad, None
    assert_weights_match(engine.module, oracle)


def check_a_fixed_scale():
    config = SGD | ROWS | {"fp16": {"enabled": True, "loss_scale": 32}}
    engine, *_ = deepspeed.initialize(model=build(), config=config)
    train(engine, range(9))
    train(engine, [0], lambda loss: engine.backward(loss * 1e9))
    assert (dsx.metrics(engine.module)["loss_scale"], engine.skipped_steps) == (32, 1)


def check_refusals():
    model = build()
    clipping = dsx.optim.SGD(model.parameters(), max_grad_norm=2)
    for keywords, message in (
        ({"config": None}, "needs a configuration"),
        ({"config_params": TWICE}, "both config= and config_params="),
        ({"model": None}, "needs model="),
        ({"mpu": object()}, "takes no `mpu`"),
        ({"config": SGD}, "needs `train_batch_size`"),
        ({"config": {"train_batch_size": 3}}, "is 3, which is not .* x 2"),
        ({"config": ROWS | HALVING}, "a scheduler but no optimizer"),
        ({"optimizer": "Adam"}, "`optimizer` gives a str"),
        ({"training_data": iter([])}, "not a dataset"),
        ({"zeroo": 3}, "did you mean `zero`"),
        (
            {"optimizer": clipping, "config": ROWS | {"gradient_clipping": 1}},
            "max_grad_norm=2, but `gradient_clipping` is 1",
        ),
    ):
        with pytest.raises(dsx.Error, match=message):
            deepspeed.initialize(**{"model": model, "config": ROWS} | keywords)
    with pytest.raises(dsx.Error, match=r"no `deepspeed\.moe.*; use dsx\.nn\.MoE"):
        deepspeed.moe.layer.MoE(8)


def run_checks(checks):
    warnings.simplefilter("ignore")
    for check, *args in checks:
        keywords = args.pop() if args and isinstance(args[-1], dict) else {}
        check(*args, **keywords)


def test_scripts(tmp_path):
    checks = [
        (check_loop, 0, None),
        (check_loop, 3, 0, {"direct": True}),
        (check_checkpoints, tmp_path),
        (check_loader,),
        (check_gathering,),
        (check_monitors, tmp_path),
        (check_metrics,),
        (check_overflow,),
        (check_refusals,),
    ]
    launch(2, run_checks, checks)


@pytest.mark.full
def test_scripts_under_other_strategies():
    checks = [
        *((check_loop, zero, 0.1) for zero in (1, 2)),
        (check_loop, 1, 0.1, {"pp": 2}),
        (check_loop, 3, 0.1, {"stock": True}),
        (check_boundaries,),
        (check_pipeline,),
        (check_a_transformer, stage(2), {}),
        (check_a_transformer, {"tensor_parallel": {"autotp_size": 2}}, {}),
        (check_a_transformer, {"sequence_parallel_size": 2}, {}),
        (check_a_direct_backward_divides_once,),
        (check_adams,),
        (check_lion,),
        (check_a_fixed_scale,),
    ]
    launch(2, run_checks, checks)


def log_to_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    block = {"enabled": True, "output_path": folder, "job_name": "job"}
    config = SGD | HALVING | ROWS | {"tensorboard": block}
    train(deepspeed.initialize(model=build(), config=config)[0], range(2))
    events = EventAccumulator(str(folder / "job")).Reload()
    return {event.step: event.value for event in events.Scalars("Train/Samples/lr")}


@pytest.mark.full
def test_tensorboard_reads_the_log(tmp_path):
    assert launch(1, log_to_tensorboard, tmp_path) == [{4: 0.5, 8: 0.25}]


EXAMPLE = EXAMPLES / "from_deepspeed.py"
EXAMPLE_FLAG = f"--deepspeed_config={EXAMPLES / 'deepspeed_config.json'}"


def read_losses(output):
    return list(map(float, re.findall(r"loss (\S+)", output)))


def run_example_here(folder):
    sys.argv = [EXAMPLE.name, EXAMPLE_FLAG]
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE))
    return read_losses(output.getvalue())


def test_the_example_learns(tmp_path):
    (first, *_, last), _ = launch(2, run_example_here, tmp_path)
    assert last < min(first, 0.3)
    assert (tmp_path / "logs" / "example" / "Train_Samples_step_time.csv").exists()


@pytest.mark.full
def test_the_example_resumes_under_torchrun_and_runs_without(tmp_path):
    def run(folder, *flags):
        done = run_script(EXAMPLE, folder, EXAMPLE_FLAG, *flags)
        assert done.returncode == 0, done.stderr
        return read_losses(done.stdout)

    (whole := tmp_path / "whole").mkdir()
    expected = launch(2, run_example_here, whole)[0]
    parts = run(tmp_path, "--epochs=2") + run(tmp_path)
    assert parts == pytest.approx(expected, abs=1e-4)
    alone = subprocess.check_output(
        [sys.executable, EXAMPLE, EXAMPLE_FLAG, "--epochs=5"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        text=True,
    )
    assert re.findall(r"epoch (\d)", alone) == ["5"]
