"""bf16 and fp16 training follows fp32, keeps fp32 state, and survives overflow."""

import itertools

import pytest
import torch
from torch import nn

import dsx
import models
from eager import compile_beside_eager, count_ranks, get_rank
from launch import launch

# Of a gradient's norm: a few roundings to 8 bits, or to 11.
TOLERANCES = {"bf16": 2e-2, "fp16": 2.5e-3}


def smooth(model):
    """Rounding flips ReLUs and maxima, which changes a gradient far more than it
    changes their inputs."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.GELU())
            elif isinstance(child, nn.MaxPool2d):
                setattr(module, name, nn.AvgPool2d(2))
    return model


def copy_whole(model, what="data"):
    with dsx.gathered(model, grads=True):
        return torch.cat([getattr(p, what).flatten() for p in model.parameters()])


def follow_fp32(name, options):
    model, oracle = compile_beside_eager(smooth(models.build(name)), **options)
    tolerance = TOLERANCES[options["precision"]]
    optimizer = dsx.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        batches = [
            models.batch(name, 8, 9 + rank, seed=10 * step + rank, padded=True)
            for rank in range(count_ranks())
        ]
        model(**batches[get_rank()]).loss.backward()
        # The oracle gets the weights as they are read.
        narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}[options["precision"]]
        read = copy_whole(model).to(narrow).float()
        nn.utils.vector_to_parameters(read, oracle.parameters())
        for batch in batches:
            (oracle(**batch).loss / len(batches)).backward()
        found = copy_whole(model, "grad")
        expected = torch.cat([p.grad.flatten() for p in oracle.parameters()])
        assert found.dtype == torch.float32
        error = (found - expected).norm() / expected.norm()
        # Some error there must be, or nothing was computed in 16 bits.
        assert 1e-5 < error < tolerance, error
        optimizer.step()
        for either in (model, oracle):
            either.zero_grad()
    assert dsx.explain(model).skipped_steps == 0


def _matrix():
    quick = {
        ("llama", "bf16", 3),
        ("gpt2", "fp16", 2),
        ("t5", "fp16", 3),
        ("resnet", "bf16", 0),
    }
    for case in itertools.product(models.MAIN, TOLERANCES, (0, 2, 3)):
        yield pytest.param(*case, marks=() if case in quick else pytest.mark.full)


@pytest.mark.parametrize(("name", "precision", "zero"), list(_matrix()))
def test_gradients_follow_fp32(name, precision, zero):
    launch(2, follow_fp32, name, {"precision": precision, "zero": zero})


def take_steps(choices):
    """For each set of options: the weights, and bytes sent and held over fp32's."""
    results = []
    for options in choices:
        model = models.build("llama", hidden_size=64, intermediate_size=128)
        size = sum(parameter.nbytes for parameter in model.parameters())
        dsx.compile(model, precision="bf16", **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            before = dsx.explain(model).bytes_sent
            model(**models.batch("llama", 2, 6, step + get_rank())).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            report = dsx.explain(model)
        counts = [(report.bytes_sent - before) / size, report.weight_bytes / size]
        results.append((copy_whole(model), counts))
    return results


@pytest.mark.full
def test_gathers_move_16_bits_and_change_nothing():
    choices = [{"zero": z} for z in (0, 1, 3)] + [{"zero": 3, "memory_budget": "1GiB"}]
    weights, counts = zip(*launch(2, take_steps, choices)[0], strict=True)
    for other in weights[1:]:
        torch.testing.assert_close(other, weights[0], rtol=0, atol=0)
    expected = [[1.0, 1.0], [0.75, 1.0], [1.0, 0.75], [0.75, 1.0]]
    for found, wanted in zip(counts, expected, strict=True):
        assert found == pytest.approx(wanted, abs=0.03)


def train_with_an_overflow(make_optimizer, zero, closure):
    """The weights after three good steps, with a bad one among them and without."""
    results = []
    for seeds in ([0, None, 1, 2], [0, 1, 2]):
        model = dsx.compile(models.build("llama"), precision="fp16", zero=zero)
        optimizer = make_optimizer(model.parameters(), lr=1e-2)
        for seed in seeds:

            def compute(model=model, seed=seed):
                loss = model(**models.batch("llama", 2, 6, seed or 0)).loss
                # Finite in fp32, and on one rank only.
                (loss * (1e9 if seed is None and get_rank() == 1 else 1)).backward()

            before = copy_whole(model)
            optimizer.step(compute) if closure else (compute(), optimizer.step())
            assert all(p.grad is not None for p in model.parameters())
            optimizer.zero_grad()
            assert copy_whole(model).equal(before) == (seed is None)
        report = dsx.explain(model)
        assert report.skipped_steps == seeds.count(None)
        assert report.loss_scale == 2.0 ** (10 - seeds.count(None))
        results.append(copy_whole(model))
    # Neither the moments nor the count of steps saw the bad one.
    assert (results[0] - results[1]).abs().mean() < 1e-5


@pytest.mark.parametrize(
    ("make_optimizer", "zero", "closure"),
    [
        (dsx.optim.AdamW, 3, False),
        (torch.optim.AdamW, 2, False),
        (torch.optim.AdamW, 0, True),
    ],
)
def test_an_overflow_skips_one_step_on_all_ranks(make_optimizer, zero, closure):
    launch(2, train_with_an_overflow, make_optimizer, zero, closure)


def test_the_loss_scale_saves_small_gradients_and_adapts():
    torch.manual_seed(0)
    model, oracle = compile_beside_eager(nn.Linear(8, 8), precision="fp16")
    optimizer, x = dsx.optim.SGD(model.parameters(), lr=0), torch.randn(4, 8)

    def step(factor):
        optimizer.zero_grad()
        (model(x).sum() * factor).backward()
        optimizer.step()

    for _ in range(60):
        step(1e-8)  # Below fp16's smallest number.
    (oracle(x).sum() * 1e-8).backward()
    torch.testing.assert_close(
        model.weight.grad, oracle.weight.grad, rtol=0, atol=1e-10
    )
    assert dsx.explain(model).loss_scale == 2.0**16

    for _ in range(29):
        step(float("nan"))
    with pytest.raises(dsx.Error, match="not finite in 30 steps in a row"):
        step(float("nan"))


def overflow_in_the_first_closure():
    model = dsx.compile(nn.Linear(8, 8), precision="fp16")
    before, optimizer = model.weight.clone(), torch.optim.AdamW(model.parameters())
    optimizer.step(lambda: (model(torch.ones(4, 8)).sum() * 100).backward())
    assert model.weight.equal(before)
    assert dsx.explain(model).skipped_steps == 1


def test_the_first_call_may_be_in_a_closure():
    launch(1, overflow_in_the_first_closure)


@pytest.mark.parametrize("kind", [torch.optim.SGD, dsx.optim.SGD])
def test_an_overflow_that_reaches_a_parameter_before_the_model(kind):
    model = dsx.compile(nn.Linear(8, 8).requires_grad_(False), precision="fp16")
    prompt = nn.Parameter(torch.ones(4, 8))
    optimizer = kind([prompt], lr=0.1)
    # The scale lets 100 through once it has halved.
    for skips in (True, False):
        optimizer.zero_grad()
        (model(prompt)[:, 0].sum() * 100).backward()
        optimizer.step()
        assert prompt.isfinite().all()
        assert prompt.eq(1).all() == skips
    assert dsx.explain(model).skipped_steps == 1


class Attends(nn.Linear):
    def __init__(self, learned):
        super().__init__(8, 8)
        self.learned = learned

    def forward(self, x, mask):
        x = super().forward(x) if self.learned else 4 * x
        return super().forward(
            nn.functional.scaled_dot_product_attention(x, x, x, mask)
        )


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_query_whose_keys_are_all_hidden(learned, precision):
    torch.manual_seed(0)
    model, oracle = compile_beside_eager(Attends(learned), precision=precision)
    mask = torch.zeros(5, 5)
    mask[0] = torch.finfo(torch.float32).min
    x = torch.randn(2, 3, 5, 8, requires_grad=True)
    outputs = [either(x, mask) for either in (model, oracle)]
    grads = [torch.autograd.grad(output.square().sum(), x)[0] for output in outputs]
    for found, expected in (outputs, grads):
        assert (found - expected).norm() < TOLERANCES[precision] * expected.norm()


class Autocasts(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.float16):
            return super().forward(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Autocasts(2, 2), "remove the autocast"),
        (nn.Linear(2, 2, dtype=torch.float64), "acts on f32 parameters"),
    ],
)
def test_a_precision_that_would_not_act_is_refused(model, message):
    dsx.compile(model, precision="fp16")
    with pytest.raises(dsx.Error, match=message):
        model(torch.ones(2, 2, dtype=model.weight.dtype))


def test_state_and_inputs_follow_a_16_bit_model_into_fp32():
    model, x = nn.Linear(4, 4).bfloat16(), torch.ones(2, 4).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    for compiles in (False, True):
        if compiles:
            dsx.compile(model, precision="bf16")
        model(x).sum().backward()
        optimizer.step()
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.float32
    with dsx.gathered(model):
        assert model(x).dtype == torch.float32


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.tensor(257.0))

    def forward(self, x):
        return super().forward(x), x + self.shift


def test_buffers_and_master_weights_keep_their_digits():
    model = dsx.compile(Shifted(), precision="bf16")
    nn.init.ones_(model.weight)
    optimizer = dsx.optim.SGD(model.parameters(), lr=1e-4)
    product, shifted = model(torch.ones(1, 4))
    assert shifted.eq(258).all()
    assert model.shift.item() == 257
    product.sum().backward()
    optimizer.step()
    # bf16 has nothing between 1 and 0.996.
    torch.testing.assert_close(model.weight.data, torch.full((4, 4), 1 - 1e-4))


def load_late():
    model = dsx.compile(nn.Linear(8, 8, bias=False), precision="bf16", zero=2)
    optimizer, x = dsx.optim.AdamW(model.parameters(), lr=0), torch.eye(8)
    model(x).sum().backward()
    model.load_state_dict({"weight": 3 * x})
    optimizer.step()
    assert model(x).equal(3 * x)


def test_weights_loaded_late_replace_the_16_bit_copy():
    launch(2, load_late)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_model_that_is_already_bf16(precision):
    model, oracle = compile_beside_eager(
        models.build("vit").bfloat16(), precision=precision
    )
    batch = models.batch("vit", 4, 0)
    batch["pixel_values"] = batch["pixel_values"].bfloat16()
    for either in (model, oracle):
        either(**batch).loss.backward()
    found = copy_whole(model, "grad")
    assert found.dtype == (torch.float32 if precision else torch.bfloat16)
    expected = torch.cat([p.grad.flatten() for p in oracle.parameters()]).float()
    assert (found - expected).norm() < TOLERANCES["bf16"] * expected.norm()


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_under_autocast(precision):
    model, oracle = compile_beside_eager(models.build("llama"), precision=precision)
    batch = models.batch("llama", 4, 9)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    oracle(**batch).loss.backward()
    expected = torch.cat([p.grad.flatten() for p in oracle.parameters()])
    error = (copy_whole(model, "grad") - expected).norm() / expected.norm()
    assert 1e-5 < error < TOLERANCES[precision or "bf16"]
