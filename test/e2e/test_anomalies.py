"""`detect_anomaly=True`: planted faults are traced, and spoil no weight."""

import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
from torch import nn

import dsx
import models
import planted
from dsx.cli import main
from dsx.execution import journal
from dsx.model.engine import get_engine
from dsx.state.sharded import get_held
from eager import compile_beside_eager, count_ranks, get_rank, train_on_both
from launch import launch

FORMATS = Path(__file__).parents[1] / "formats"


def list_ranks(is_own):
    found = [None] * count_ranks()
    dist.all_gather_object(found, bool(is_own))
    return [rank for rank, each in enumerate(found) if each]


def fail_to_step(model, optimizer):
    """The error, which must be the same on all ranks and leave all as it was."""
    before = [get_held(p).detach().clone() for p in model.parameters()]
    with pytest.raises(dsx.AnomalyError) as caught:
        optimizer.step()
    after = [get_held(p).detach() for p in model.parameters()]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
    if count_ranks() > 1:
        messages = [None] * count_ranks()
        dist.all_gather_object(messages, str(caught.value))
        assert len(set(messages)) == 1, messages
    optimizer.zero_grad()
    return caught.value


def _find_workers(model, fault, options):
    """The ranks that compute the token where the fault is."""
    ranks = get_engine(model, "").ranks
    is_own = ranks.data_index == fault.data_rank
    if options.get("pp"):
        is_own &= ranks.pipeline_index == fault.module.startswith("layers.1")
    if options.get("sp") or options.get("tp"):
        # Each has half the tokens, or under tp at some places half the features of all.
        has_half = fault.token // (planted.LENGTH // 2) == ranks.index % 2
        is_own &= has_half or ("tp" in options and fault.place != "in log")
    return list_ranks(is_own)


def _trace(model, optimizer, fault, options):
    index, _ = dsx.data_shard(model)
    batches = [planted.make_batch(10 * index + n) for n in range(planted.MICRO_BATCHES)]
    if index == fault.data_rank:
        fault.plant(batches)
    if fault.kind == "weight":
        weight = model.get_parameter(fault.weight)
        element = int(fault.share * weight.numel())
        with dsx.gathered(model), torch.no_grad():
            flat = model.get_parameter(fault.weight).view(-1)
            good, flat[element] = flat[element].item(), fault.value
        holders = list_ranks(not get_held(weight).isfinite().all())
    dsx.forward_backward(model, batches)
    error = fail_to_step(model, optimizer)
    found = f"{fault}\n{error}"
    assert (error.file, error.line) == (
        planted.__file__,
        planted.find_line(fault.place),
    ), found
    assert error.module == fault.module, found
    if fault.kind == "weight":
        assert error.ranks == holders, found
        assert f"the weight `{fault.weight}`" in str(error)
        with dsx.gathered(model), torch.no_grad():
            model.get_parameter(fault.weight).view(-1)[element] = good
    else:
        assert error.is_backward == (fault.kind == "backward"), found
        assert error.ranks[0] in _find_workers(model, fault, options), found
        assert (error.micro_batch, error.row) == (fault.micro_batch, fault.row), found
        assert ("the input `features`" in str(error)) == (fault.kind == "input")
    return error.path


def _trace_each(folder, options, seeds):
    os.chdir(folder)
    torch.manual_seed(0)
    model = planted.Model()
    stages = {"cut_at": ["layers.1"]} if "pp" in options else {}
    model = dsx.compile(model, detect_anomaly=True, timeout=60, **options, **stages)
    optimizer = dsx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    index, count = dsx.data_shard(model)
    paths = []
    for seed in seeds:
        # A good step, also after a bad one.
        loss = dsx.forward_backward(model, [planted.make_batch(seed + index)])
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()
        fault = planted.draw_fault(seed, model, count)
        paths.append(_trace(model, optimizer, fault, options))
    return paths


def assert_repeats(path, capsys):
    main(["replay", str(path)])
    printed = capsys.readouterr().out
    assert printed.endswith("The fault repeats on cpu.\n"), printed
    return printed


LAYOUTS = [{"zero": 3}, {"pp": 2}, {"tp": 2}, {"sp": 2}, {"ep": 2}]


@pytest.mark.full
@pytest.mark.parametrize("number", range(len(LAYOUTS)), ids=map(str, LAYOUTS))
def test_a_hundred_planted_faults_are_traced(number, tmp_path, capsys):
    seeds = range(20 * number, 20 * number + 20)
    for path in launch(2, _trace_each, tmp_path, LAYOUTS[number], seeds)[0]:
        assert_repeats(path, capsys)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"pp": 2, "zero": 3, "schedule": "zb", "reproducible": True},
        {"tp": 2, "zero": 3, "recompute": "full", "precision": "bf16"},
        {"sp": 2, "ep": 2, "zero": 1},
    ],
    ids=str,
)
def test_faults_are_traced_on_mixed_meshes(options, tmp_path):
    launch(4, _trace_each, tmp_path, options, range(100, 108))


def test_each_kind_of_fault_is_traced_and_repeated(tmp_path, capsys):
    paths = launch(2, _trace_each, tmp_path, {"zero": 3}, range(4))[0]
    for path in paths:
        assert planted.__file__ in assert_repeats(path, capsys)
    batch = torch.load(paths[0])["batch"]
    assert batch.keys() == planted.make_batch(0).keys()
    assert batch["features"].isfinite().logical_not().sum() == 1


_glitch = {"in": None}


def _spoil(x, phase):
    """Once, as a flipped bit would."""
    if _glitch["in"] != phase:
        return x.clone()
    _glitch["in"] = None
    return x * torch.nan


@torch.library.custom_op("anomalies::glitch", mutates_args=())
def glitch(x: torch.Tensor, phase: str) -> torch.Tensor:
    return _spoil(x, phase)


glitch.register_fake(lambda x, phase: torch.empty_like(x))
glitch.register_autograd(lambda ctx, grad: (glitch(grad, "backward"), None))


class _Glitch(nn.Linear):
    def forward(self, x):
        return super().forward(glitch(x, "forward")).tanh()


def _glitch_once(folder, options):
    os.chdir(folder)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), *(_Glitch(8, 8) for _ in range(3)))
    model = dsx.compile(model, detect_anomaly=True, timeout=60, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    pairs = [(torch.ones(2, 8), torch.zeros(2, 8))] * 2
    for rank in range(count_ranks()):
        for phase in ("forward", "backward"):
            _glitch["in"] = phase if rank == get_rank() else None
            dsx.forward_backward(model, pairs, F.mse_loss)
            error = fail_to_step(model, optimizer)
            assert (error.ranks, error.line) == ([rank], None), (phase, str(error))
            assert f"the hardware of rank {rank} is suspect" in str(error)

    dsx.forward_backward(model, pairs, F.mse_loss)
    if get_rank() == 1:
        get_held(model[3].weight.grad).view(-1)[-1:] = torch.inf
    error = fail_to_step(model, optimizer)
    assert "the script has spoilt the gradients outside the model" in str(error)
    assert error.ranks == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 3, "bucket_mb": 1},
        *(pytest.param(x, marks=pytest.mark.full) for x in ({"zero": 0}, {"pp": 2})),
    ],
    ids=str,
)
def test_a_clean_replay_points_to_the_rank_s_hardware(options, tmp_path):
    launch(2, _glitch_once, tmp_path, options)


class _Root(nn.Linear):
    def forward(self, x):
        y = super().forward(x).exp()
        return (y * F.dropout(torch.ones_like(y), 0.5)).sqrt()


class _Asking(nn.Linear):
    def forward(self, x):
        return super().forward(x) / x.min().item()


class _Parent(nn.Module):
    """Its own forward runs eagerly."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), _Logarithm(4, 4)

    def forward(self, x, y):
        return self.second(self.first(x) / x.max().item(), y)


class _Logarithm(nn.Linear):
    def forward(self, x, y):
        return super().forward(x) * y.log()


def _start(model, **options):
    model = dsx.compile(model, detect_anomaly=True, timeout=60, **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def _in_plain_loops(folder):
    os.chdir(folder)
    torch.manual_seed(0)
    ones, is_second = torch.ones(3, 4), get_rank() == 1
    model, optimizer = _start(_Logarithm(4, 4), zero=3)
    # The script fills one tensor with each batch, and clipping smears the NaN.
    y = ones.clone()
    for number in range(3):
        y.fill_(1)[2, 0] = -1 if is_second and number == 1 else 2
        model(ones, y).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    error = fail_to_step(model, optimizer)
    assert (error.op, error.ranks, error.micro_batch, error.row) == ("log", [1], 1, 2)
    assert "`return super().forward(x) * y.log()`" in str(error)
    assert pickle.loads(pickle.dumps(error)).line == error.line

    # A step that the script drops by itself is forgotten.
    model(ones, -ones).mean().backward()
    optimizer.zero_grad()
    model(ones, ones).mean().backward()
    optimizer.step()

    model(ones, ones).sqrt().mean().backward()
    error = fail_to_step(model, optimizer)
    assert "came from the script's own code" in str(error)
    (model(ones, ones).mean() + (torch.inf if is_second else 0)).backward()
    error = fail_to_step(model, optimizer)
    assert "the script has spoilt the loss outside the model" in str(error)
    assert error.ranks == [1]

    # Cotangents that there is no room for, which leave a forward's fault as it was.
    journal.MOST_BYTES = 0
    for number in range(3):
        model(ones, ones * (-1 if number == 0 else 2)).mean().backward()
    assert fail_to_step(model, optimizer).op == "log"
    journal.MOST_BYTES = 1 << 20

    # The same mask must be drawn again.
    model, optimizer = _start(_Root(4, 1))
    for _ in range(3):
        output = model(torch.randn(9, 4))
        output.sum().backward()
        rows = [None] * 2
        dist.all_gather_object(rows, output.flatten().eq(0).nonzero()[0].item())
        error = fail_to_step(model, optimizer)
        assert (error.is_backward, error.ranks, error.row) == (True, [0], rows[0])

    model, optimizer = _start(
        nn.Sequential(nn.Linear(4, 4).eval(), nn.ReLU(), _Asking(4, 4))
    )
    for _ in range(2):
        model(ones).sum().backward()
        error = fail_to_step(model, optimizer)
        assert error.module == "2", str(error)
        assert "the module's eager code made" in str(error)

    model, optimizer = _start(_Parent(), zero=3)
    model(ones, ones * (-1 if is_second else 2)).sum().backward()
    error = fail_to_step(model, optimizer)
    assert (error.op, error.module, error.ranks) == ("log", "second", [1]), str(error)
    model(ones * 0, ones * 2).sum().backward()
    assert "the input `args.0` of `second` holds" in str(fail_to_step(model, optimizer))


def test_plain_loops_stock_optimizers_and_eager_code(tmp_path):
    launch(2, _in_plain_loops, tmp_path)


class _Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        return super().forward(x) / self.scale


def _go_on_after_faults(folder, options):
    os.chdir(folder)
    torch.manual_seed(0)
    good = torch.randn(3, 4)
    bad = good.clone().fill_diagonal_(torch.nan)
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), _Scaled()
    model, optimizer = _start(nn.Sequential(*layers), **options)

    def run(*inputs, loss_fn=F.mse_loss):
        dsx.forward_backward(model, [(x, good) for x in inputs], loss_fn)

    for steps_anyway in (True, False):
        run(good)
        statistics = model[1].running_mean.clone()
        run(bad)
        if steps_anyway:
            for _ in range(2):
                with pytest.raises(dsx.AnomalyError):
                    optimizer.step()
            assert model[1].running_mean.equal(statistics)
        optimizer.zero_grad(set_to_none=False)
        run(good)
        optimizer.step()
    model[1].reset_running_stats()

    model(bad).sum().backward()
    error = fail_to_step(model, optimizer)
    assert (error.is_backward, error.row) == (False, 0), str(error)

    for scale in (0, 1):
        model[2].scale.fill_(scale)
        run(good)
    assert "in what has changed since" in str(fail_to_step(model, optimizer))

    temperature = nn.Parameter(torch.zeros(()))
    optimizer.add_param_group({"params": [temperature]})
    run(good, loss_fn=lambda y, x: F.mse_loss(y, x) + temperature.sqrt())
    assert "temperature.sqrt()" in str(fail_to_step(model, optimizer))
    assert temperature == 0

    if "pp" not in options:
        second, _ = _start(_Logarithm(4, 4), **options)
        optimizer.add_param_group({"params": second.parameters()})
        F.mse_loss(second(model(good), -good.abs()), good).backward()
        assert fail_to_step(model, optimizer).op == "log"


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 3},
        *(pytest.param(x, marks=pytest.mark.full) for x in ({"pp": 2}, {"zero": 0})),
    ],
    ids=str,
)
def test_a_script_can_go_on_and_is_not_misled(options, tmp_path):
    launch(2, _go_on_after_faults, tmp_path, options)


def _overflow(folder):
    os.chdir(folder)
    schedule = {"initial": 2.0**30}
    model, optimizer = _start(_Logarithm(4, 4), precision="fp16", loss_scale=schedule)
    ones, before = torch.ones(3, 4), model.weight.detach().clone()
    for _ in range(24):
        model(ones, 2 * ones).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert dsx.metrics(model)["loss_scale"] < 2**24
    assert not model.weight.equal(before)

    model(1e6 * ones, 2 * ones).mean().backward()
    assert fail_to_step(model, optimizer).op == "cast"

    # No scale helps this one, which shows once the scale has given up.
    model, optimizer = _start(_Root(4, 4), precision="fp16")
    for _ in range(1000):
        model(ones.repeat(9, 1)).sum().backward()
        if get_engine(model, "").parameters.loss_scale.is_at_last_skip():
            break
        optimizer.step()
        optimizer.zero_grad()
    assert dsx.metrics(model)["step"] > 10
    assert fail_to_step(model, optimizer).is_backward


def test_an_overflow_that_the_loss_scale_handles_is_no_anomaly(tmp_path):
    launch(1, _overflow, tmp_path)


def _train_llama(folder, options):
    os.chdir(folder)
    model, oracle = compile_beside_eager(
        models.build("llama"), detect_anomaly=True, **options
    )

    def compute_loss(model, rank, step):
        return model(**models.batch("llama", 3, 9, 10 * step + rank, padded=True)).loss

    train_on_both(model, oracle, compute_loss)
    optimizer = dsx.optim.AdamW(model.parameters())
    # A micro-batch without targets has a NaN for its loss, and counts for nothing.
    batches = [models.batch("llama", 3, 9, seed, padded=True) for seed in range(3)]
    batches[0]["labels"].fill_(-100)
    for batch in batches:
        batch["input_ids"].clamp_(max=59)
    with dsx.gathered(model), torch.no_grad():
        model.model.embed_tokens.weight[60, 3] = torch.nan
    batches[2]["input_ids"][1, 0] = 60
    dsx.forward_backward(model, batches)
    error = fail_to_step(model, optimizer)
    found = error.op, error.module, error.micro_batch, error.row
    assert found == ("embedding", "model.embed_tokens", 2, 1), str(error)
    assert error.file.endswith("modeling_llama.py")


@pytest.mark.full
@pytest.mark.parametrize("options", [{"zero": 3}, {"pp": 2}, {"sp": 2}], ids=str)
def test_llama_trains_as_without_it_until_a_rare_token_comes(options, tmp_path):
    launch(2, _train_llama, tmp_path, options)


def test_a_file_of_the_first_format_repeats_its_fault(capsys, tmp_path):
    printed = assert_repeats(FORMATS / "anomaly-1.pt", capsys)
    assert "result 0: float32[3, 4], from 0 to 0, 1 NaN" in printed

    # What another machine would find, had the first one's hardware been at fault.
    file = torch.load(FORMATS / "anomaly-1.pt")
    torch.save(file | {"operands": [torch.ones(3, 4)]}, tmp_path / "clean.pt")
    main(["replay", str(tmp_path / "clean.pt")])
    assert "the hardware of rank 0 is suspect." in capsys.readouterr().out


def test_a_bad_file_gets_its_cause(tmp_path):
    whole = (FORMATS / "anomaly-1.pt").read_bytes()
    file = torch.load(FORMATS / "anomaly-1.pt")
    for name, contents in (("cut", whole[:-99]), ("empty", b""), ("text", b"hello")):
        (tmp_path / name).write_bytes(contents)
    torch.save(torch.ones(3), tmp_path / "tensor")
    torch.save(file | {"format": 2}, tmp_path / "later")
    torch.save(file | {"module": ""}, tmp_path / "eager")
    causes = dict.fromkeys(("cut", "empty", "text", "tensor"), "or it is damaged")
    causes |= {"later": "has format 2", "eager": "torch.load", "none": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(SystemExit, match=cause):
            main(["replay", str(tmp_path / name)])
    for flag, cause in (("--device", "cannot use"), ("--import", "cannot import")):
        with pytest.raises(SystemExit, match=cause):
            main(["replay", str(FORMATS / "anomaly-1.pt"), flag, "nothing"])
