"""A model's Python runs at every call, once, and sees what eager PyTorch shows it."""

import concurrent.futures
import contextlib
import copy
import functools
import itertools
import logging
import types
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dsx
import models
from dsx.model.engine import get_engine
from eager import (
    assert_gradients_match,
    backward_on_both,
    compile_beside_eager,
    get_rank,
    train_on_both,
)
from ranked import WIDTH, check_layouts, draw, on_ranks, square_loss

pytestmark = pytest.mark.filterwarnings("ignore:dsx runs all of")


class Shell(nn.Module):
    """Its forward is `body(self, ...)`."""

    def __init__(self, body, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def _check_steps(model, oracle, steps=3, before=lambda step: None):
    for step in range(steps):
        before(step)
        backward_on_both(model, oracle, square_loss(step))
        assert_gradients_match(model, oracle)


class Schedule:
    rate = 1.0


class Reverses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -Schedule.rate * grad


class Ramp(nn.Module):
    def __init__(self, height):
        super().__init__()
        self.register_buffer("ramp", torch.arange(WIDTH) * height)

    def forward(self, x):
        return x + self.ramp


@pytest.mark.parametrize("uses_new_weights", [False, True])
def test_a_forward_builds_modules(uses_new_weights):
    def body(m, x):
        twin = nn.Sequential(nn.Linear(WIDTH, WIDTH), Ramp(next(m.counter) / 8))
        twin[0] = m.first
        y = m.second(twin(x))
        return nn.LayerNorm(WIDTH)(y).exp() if uses_new_weights else y

    model, oracle = compile_beside_eager(Shell(body, counter=itertools.count()))
    _check_steps(model, oracle)
    assert dsx.explain(model).graph_breaks == uses_new_weights


def test_a_break_stays_narrow_in_another_mode():
    reader = Shell(lambda m, x: m.first(x) / x.abs().max().item())
    model, oracle = compile_beside_eager(
        Shell(lambda m, x: m.second(m.reader(m.first(x))), reader=reader)
    )
    for training in (False, True):
        for either in (model, oracle):
            either.train(training)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "dsx runs all of")
            _check_steps(model, oracle, steps=1)


def test_whatever_python_reads_is_read_afresh():
    settings = types.ModuleType("settings")

    def body(m, x):
        shift = m.generator.normal() + next(m.counter) + m.table[0]
        return m.second(m.first(x + shift) * settings.rate) * Schedule.rate

    def before(step):
        settings.rate = Schedule.rate = model.table[0] = oracle.table[0] = 1 / (
            1 + step
        )

    state = {"generator": np.random.default_rng(0), "table": np.ones(1)}
    model, oracle = compile_beside_eager(Shell(body, **state), fullgraph=True)
    model.counter, oracle.counter = itertools.count(), itertools.count()
    _check_steps(model, oracle, 5, before)
    assert dsx.explain(model).compiles == 2


def test_a_scheduled_number_costs_two_compiles_in_a_hundred_steps():
    model, oracle = compile_beside_eager(Shell(lambda m, x: m.first(x) / Schedule.rate))
    _check_steps(
        model, oracle, 100, lambda step: setattr(Schedule, "rate", 1 + step / 9)
    )
    assert (dsx.explain(model).compiles, dsx.explain(model).graph_breaks) == (2, 0)


def test_a_custom_backward_reads_afresh_too():
    model, oracle = compile_beside_eager(Shell(lambda m, x: Reverses.apply(m.first(x))))
    _check_steps(model, oracle, 5, lambda step: setattr(Schedule, "rate", step + 0.5))
    assert dsx.explain(model).compiles == 3


def _straight_through(m, x):
    y = m.first(x)
    y.data = y.data.round()
    return m.second(y)


def _recovers(m, x):
    y = m.first(x)
    try:
        return y * y[x > 1].min()
    except Exception:
        return y


def _draws_twice(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return m.first(x * torch.rand_like(x))


def _penalises_its_slope(m, x):
    y = m.first(x := x.clone().requires_grad_()).tanh()
    return y * torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def _uses_a_weight_across_a_read(m, x):
    weight, y = m.second.weight, m.first(x)
    return (y / y.abs().max().item()) @ weight


def _makes_a_parameter(m, x):
    return m.first(x) * nn.Parameter(m.second(x))


def _saves_in_16_bits(m, x):
    with torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.half, torch.Tensor.float
    ):
        return m.first(x).sin()


def _reuses_an_array(m, x):
    scratch = np.ones(WIDTH, np.float32)
    y = m.first(x) + torch.from_numpy(scratch)
    torch.from_numpy(scratch).mul_(3)
    return y + torch.as_tensor(scratch) + float(scratch[0])


def _catches_an_assert(m, x):
    def check():
        assert (x > 0).all()

    with contextlib.suppress(AssertionError):
        check()
    return m.first(x)


def _uses_a_thread(m, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(m.second, m.first(x)).result()


_round = Reverses.apply


@pytest.mark.parametrize(
    "body",
    [
        _straight_through,
        _recovers,
        _draws_twice,
        _penalises_its_slope,
        _uses_a_weight_across_a_read,
        _makes_a_parameter,
        _saves_in_16_bits,
        _reuses_an_array,
        _catches_an_assert,
        _uses_a_thread,
        lambda m, x: m.first(x) * copy.deepcopy(x * 2),
        lambda m, x: m.first(x) * (2 if type(x.shape[0]) is int else 1),
        lambda m, x: _round(m.first(x)) * _round(m.second.bias),
    ],
)
def test_python_that_a_trace_would_get_wrong(body):
    _check_steps(*compile_beside_eager(Shell(body)), steps=2)


def test_a_first_call_inside_a_checkpoint():
    model, oracle = compile_beside_eager(Shell(lambda m, x: m.first(x).tanh()))
    for each in (model, oracle):
        checkpoint(each, draw(0).requires_grad_(), use_reentrant=False).sum().backward()
    assert_gradients_match(model, oracle)


def test_a_module_with_a_backward_hook_runs_eagerly():
    model, seen = Shell(lambda m, x: m.second(m.first(x))), []
    model.second.register_full_backward_hook(
        lambda m, grads, _: (seen.append(1) or grads[0] * 2,)
    )
    _check_steps(*compile_beside_eager(model), steps=2)
    assert len(seen) == 4


def test_a_backward_hook_may_come_after_the_first_call():
    pair = compile_beside_eager(Shell(lambda m, x: m.second(m.first(x))))
    _check_steps(*pair, steps=1)
    for each in pair:
        each.second.register_full_backward_hook(lambda m, grads, _: (grads[0] * 2,))
    _check_steps(*pair, steps=2)


class DoublesFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.tanh else result


class DoublesOps(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.ops.aten.tanh.default else result


def _squash(model, x):
    with model.mode():
        return model.second(torch.tanh(model.first(x)))


def _count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def _differentiate_forwards(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


@on_ranks(2)
def test_modes_and_transforms_around_the_call_see_its_ops():
    shell = Shell(_squash, mode=contextlib.nullcontext)
    model, oracle = compile_beside_eager(shell, zero=3)
    uses = [
        _count_flops,
        _differentiate_forwards,
        lambda m, x: torch.vmap(m)(x),
        lambda m, x: torch.func.grad(lambda x: m(x).sum())(x),
    ]
    _check_steps(model, oracle, steps=1)
    for use in uses:
        torch.testing.assert_close(use(model, draw(0)), use(oracle, draw(0)))
    for mode in (DoublesFunctions, DoublesOps):
        with mode():
            _check_steps(model, oracle, steps=1)
    _check_steps(model, oracle, steps=1)
    assert not get_engine(model, "").last.graph.captured.has_breaks


@pytest.mark.parametrize("mode", [DoublesFunctions, DoublesOps])
def test_a_mode_that_the_forward_enters_later_sees_its_ops(mode):
    pair = compile_beside_eager(Shell(_squash, mode=contextlib.nullcontext))
    _check_steps(*pair, steps=1)
    for each in pair:
        each.mode = mode
    _check_steps(*pair, steps=2)


def test_a_checkpoint_enters_its_context():
    def compute(model, x):
        contexts = DoublesFunctions(), DoublesFunctions()
        return checkpoint(
            _squash, model, x, use_reentrant=False, context_fn=lambda: contexts
        )

    _check_steps(*compile_beside_eager(Shell(compute, mode=contextlib.nullcontext)))


def test_batched_gradients_are_refused_and_work_one_at_a_time():
    model, oracle = compile_beside_eager(Shell(lambda m, x: m.first(x).tanh()))
    jacobian = torch.autograd.functional.jacobian
    with pytest.raises(dsx.Error, match="drop vectorize=True"):
        jacobian(model, draw(0), vectorize=True)
    torch.testing.assert_close(jacobian(model, draw(0)), jacobian(oracle, draw(0)))


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_data_that_becomes_another_view_of_itself():
    pair = compile_beside_eager(Shell(lambda m, x: m.first(x).tanh()))
    _check_steps(*pair, steps=1)
    for each in pair:
        each.first.weight.data = each.first.weight.data.t()
    _check_steps(*pair, steps=1)
    pair[0].first.bias.data = pair[0].first.bias.data[:1]
    with pytest.raises(dsx.Error, match=r"`first.bias` became torch.float32\[1\]"):
        pair[0](draw(0))


class Logs(nn.Linear):
    def forward(self, x):
        self.write(f"{x.sum().item():.3f}\n")
        return super().forward(x)


@pytest.mark.parametrize("inside", [True, False])
def test_effects_that_cannot_be_undone_happen_once_on_real_values(
    inside, tmp_path, capsys
):
    def run(wrap, file):
        def body(m, x):
            print("before", flush=True)
            if not inside:
                file.write("outside\n")
            return m.logs(m.first(x))

        model = Shell(body, logs=Logs(WIDTH, WIDTH))
        lines = []
        model.logs.write = file.write if inside else lines.append
        wrap(model)
        for step in range(3):
            model(draw(step)).sum().backward()
        file.seek(0)
        return file.read(), lines, capsys.readouterr().out

    with (tmp_path / "a").open("w+") as one, (tmp_path / "b").open("w+") as other:
        assert run(dsx.compile, one) == run(lambda model: model, other)


def test_a_call_that_is_tried_again_has_its_effects_once(capsys):
    registry = types.ModuleType("registry")
    registry.calls, Schedule.rate = [], 0

    def body(m, x):
        registry.calls.append(len(x))
        Schedule.rate += 1
        print("here")
        return m.logs(x)

    model = Shell(body, logs=Logs(WIDTH, WIDTH))
    model.logs.write = len
    dsx.compile(model)(draw(0))
    assert (registry.calls, Schedule.rate, capsys.readouterr().out) == (
        [4],
        1,
        "here\n",
    )
    assert "graph break: `logs`" in str(dsx.explain(model))


def test_an_alarm_about_the_input_needs_no_break(caplog):
    def body(m, x):
        if x.isinf().any():
            logging.getLogger("model").error(
                "infinite in %d rows", x.isinf().any(1).sum().item()
            )
        return m.first(x)

    model = dsx.compile(Shell(body), fullgraph=True)
    for x in (draw(0), draw(0) / 0, draw(1)):
        model(x)
    assert [r.getMessage() for r in caplog.records if r.name == "model"] == [
        "infinite in 4 rows"
    ]


def test_a_cache_keeps_real_tensors():
    @functools.cache
    def get_ramp(width):
        return torch.linspace(0, 1, width)

    model, oracle = compile_beside_eager(
        Shell(lambda m, x: m.first(x) * get_ramp(WIDTH))
    )
    _check_steps(model, oracle)
    assert get_ramp(WIDTH).equal(torch.linspace(0, 1, WIDTH))


def test_an_edit_of_a_copy_leaves_the_data_alone():
    def body(m, x):
        return m.first(x.contiguous().clamp_(min=0))

    model, data = dsx.compile(Shell(body)), torch.full((4, 2, WIDTH), -1.0)
    model(data[:, 0])
    assert (data == -1).all()
    model(whole := data[:, 0].clone())
    assert (whole == 0).all()


def test_a_batch_norm_refuses_one_row():
    model = dsx.compile(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
    model(draw(0))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(draw(1, rows=1))
    assert model.eval()(draw(2, rows=1)).isfinite().all()


def test_gradients_flow_through_a_key_value_cache():
    model, oracle = compile_beside_eager(models.build("llama"))
    tokens = models.batch("llama", 2, 9)["input_ids"]
    for each in (model, oracle):
        past = each(tokens[:, :5], use_cache=True).past_key_values
        each(tokens[:, 5:], past_key_values=past).logits.square().mean().backward()
    assert_gradients_match(model, oracle)
    assert dsx.explain(model).graph_breaks == 0


def test_copies_do_not_run_the_original():
    model = dsx.compile(Shell(lambda m, x: m.first(x) * m.gain, gain=1))
    expected = model(draw(0)) * 3
    for other in (copy.copy(model), copy.deepcopy(model)):
        other.gain = 3
        torch.testing.assert_close(other(draw(0)), expected)
    # The second is that of `first`, which the shallow copy shares.
    assert dsx.explain(model).compiles == 2


def test_a_compiled_model_may_call_another():
    inner, plain = compile_beside_eager(Shell(lambda m, x: m.first(x).tanh()))
    model = dsx.compile(Shell(lambda m, x: inner(m.first(x))))
    oracle = Shell(lambda m, x: plain(m.first(x)))
    _check_steps(model, oracle, steps=2)
    assert_gradients_match(inner, plain)


@on_ranks(2)
def test_a_forward_that_is_replaced_later_is_compiled_too():
    def replace(model):
        earlier = model.forward
        model.forward = lambda x: earlier(x) + model.second(x).sin()

    def check(model, oracle):
        _check_steps(model, oracle, 1)
        for each in (model, oracle):
            replace(each)
        _check_steps(model, oracle, 2)
        assert (dsx.explain(model).compiles, dsx.explain(model).graph_breaks) == (2, 0)

    check_layouts(lambda: Shell(lambda m, x: m.first(x)), [{"zero": 3}], check)


class Centres(nn.Module):
    def forward(self, x):
        total = x.detach().sum(0)
        if self.way == "plain":
            dist.all_reduce(total)
        else:
            total = functional.all_reduce(total, "sum", dist.group.WORLD)
        return x - total / 8


@on_ranks(2)
def test_collectives_in_a_forward():
    warnings.simplefilter("ignore")
    for way in ("plain", "functional"):
        model = Shell(
            lambda m, x: m.centres(m.first(x.view(len(x), -1))), centres=Centres()
        )
        model.centres.way = way
        oracle = copy.deepcopy(model.first)
        dsx.compile(model, zero=3, timeout=60)
        for step in range(3):
            # One rank meets a new size, while the other does not.
            rows = [draw(step, rank, rows=4 - step * rank) for rank in (0, 1)]
            total = oracle(torch.cat(rows)).sum(0)
            expected = oracle(rows[get_rank()]) - total / 8
            torch.testing.assert_close(model(rows[get_rank()]), expected)


def test_a_step_runs_under_a_profiler_that_records_shapes_and_memory():
    model, oracle = compile_beside_eager(nn.Linear(4, 4), zero=3)
    with torch.profiler.profile(record_shapes=True, profile_memory=True):
        train_on_both(
            model, oracle, lambda m, r, s: m(torch.ones(2, 4) * s).square().mean()
        )
