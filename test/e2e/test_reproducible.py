"""`reproducible=True`: one checksum under any layout, and the refusal of the rest."""

import hashlib
import os
import random
import signal
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
from torch import nn

import dsx
import models
from eager import (
    assert_gradients_match,
    clipped_step_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
)
from launch import launch

# Neither two, three nor four ranks share these out evenly.
MICRO_BATCHES = 7
_WIDE = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 4}
SETTINGS = {
    "llama": _WIDE,
    "gpt2": {"n_embd": 48, "n_layer": 4}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1),
    "mixtral": _WIDE,
}
OFFLOADED = {"offload": "optimizer,parameters,activations"}
LAYOUTS = {
    1: [{}, {"recompute": "full", "bucket_mb": 1e-5}],
    2: [
        {"zero": 0},
        {"zero": 2, "transport": "gloo", "recompute": "none"},
        {"zero": 3, "bucket_mb": 0.03, **OFFLOADED},
        {"pp": 2, "schedule": "zbv"},
    ],
    3: [
        {"zero": 1, "bucket_mb": 1},
        {"zero": 3, "recompute": "full"},
        {"pp": 3, "schedule": "gpipe", "transport": "gloo"},
    ],
    4: [
        {"zero": 3, "shard_size": 2},
        {"pp": 2, "zero": 1, "schedule": "zb"},
        {"pp": 2, "zero": 3, "schedule": "interleaved", "memory_budget": "64MiB"},
        {"pp": 4, "recompute": "full"},
    ],
}


def take_run(model, items):
    index, count = dsx.data_shard(model)
    run = torch.arange(len(items)).tensor_split(count)[index]
    return [items[number] for number in run]


def checksum(model, *others):
    found = hashlib.sha256(repr(others).encode())
    for name, tensor in sorted(dict(dsx.iter_weights(model)).items()):
        found.update(name.encode() + tensor.flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()[:16]


def draw_batches(name, step):
    draw = random.Random(step)
    shapes = [(draw.randint(1, 3), draw.randint(3, 40)) for _ in range(MICRO_BATCHES)]
    return [
        models.batch(name, *shape, seed=100 * step + number, padded=True)
        for number, shape in enumerate(shapes)
    ]


def train(build, draw, steps, options, make_optimizer=None, loss_fn=None):
    """The checksum of the weights, the losses and the norms."""
    # Only rank 0's seed counts, and no draw of the script's.
    torch.manual_seed(5 + get_rank())
    with tempfile.TemporaryDirectory() as folder:
        options = options | ({"offload_dir": folder} if "offload" in options else {})
        model = dsx.compile(build(), reproducible=True, **options)
        make_optimizer = make_optimizer or dsx.optim.AdamW
        optimizer = make_optimizer(model.parameters(), lr=1e-2, max_grad_norm=0.5)
        figures = []
        for step in range(steps):
            torch.rand(get_rank())
            loss = dsx.forward_backward(model, take_run(model, draw(step)), loss_fn)
            optimizer.step()
            optimizer.zero_grad()
            figures += [loss.item(), optimizer.grad_norm.item()]
        assert all(0 < each < 1e4 for each in figures)
        assert max(figures[1::2]) > 0.5, "nothing was clipped"
        return checksum(model, figures)


def _train_under(name, precision, steps, layouts):
    return [
        train(
            lambda: models.build(name, **SETTINGS[name]),
            lambda step: draw_batches(name, step),
            steps,
            {"precision": precision, **options},
        )
        for options in layouts
    ]


def assert_one_checksum(function, *args, layouts):
    found = {}
    for ranks, each in layouts.items():
        first, *others = launch(ranks, function, *args, each, timeout=900)
        assert all(other == first for other in others)
        found |= {f"{ranks} x {o}": sums for o, sums in zip(each, first, strict=True)}
    assert len({str(each) for each in found.values()}) == 1, found


@pytest.mark.full
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", SETTINGS)
def test_twenty_steps_end_with_one_checksum(name, precision):
    assert_one_checksum(_train_under, name, precision, 20, layouts=LAYOUTS)


class _Noise(nn.Module):
    """Runs eagerly, and draws from PyTorch's generator."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(24, 24)

    def forward(self, x):
        scale = 1 + x.detach().abs().max().item()
        return x + F.dropout(self.linear(x), 0.2) / scale


class _Tied(nn.Module):
    """With a layer that two stages share, and random numbers of each kind."""

    def __init__(self):
        super().__init__()
        self.embed, self.noise = nn.Embedding(40, 24), _Noise()
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(3))
        self.norm = nn.LayerNorm(24)

    def forward(self, tokens):
        x = self.noise(F.dropout(self.embed(tokens), 0.1))
        for layer in (*self.layers, self.layers[0]):
            x = x + layer(x).tanh() * torch.poisson(torch.full_like(x, 2.0).detach())
        return F.linear(self.norm(x), self.embed.weight)


def _build_tied():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return _Tied()


def _draw_pairs(step):
    generator = torch.Generator().manual_seed(step)
    shapes = [(1 + n % 3, 1 + (step + 2 * n) % 9) for n in range(MICRO_BATCHES)]
    tokens = [torch.randint(40, shape, generator=generator) for shape in shapes]
    return [(each, each.roll(1)) for each in tokens]


def _weigh_classes(logits, targets):
    weights = torch.linspace(0.3, 1.7, 40)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), weights)
    # A Python number that changes.
    return loss + logits.square().sum() / len(targets) / 700


def _make_muon(parameters, **settings):
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if (p.dim() == 2) == is_matrix]}
        | {"use_muon": is_matrix}
        for is_matrix in (True, False)
    ]
    return dsx.optim.Muon(groups, **settings)


def _train_tied(optimizers, layouts):
    return [
        [
            train(_build_tied, _draw_pairs, 3, options, each, _weigh_classes)
            for each in optimizers
        ]
        for options in layouts
    ]


def test_tied_weights_and_all_random_numbers_give_one_checksum():
    layouts = {1: [{}], 2: [{"zero": 3}, {"pp": 2}]}
    assert_one_checksum(_train_tied, [dsx.optim.AdamW], layouts=layouts)


@pytest.mark.full
def test_each_optimizer_gives_one_checksum():
    optimizers = [dsx.optim.SGD, dsx.optim.Lamb, _make_muon]
    layouts = {1: [{}], 3: [{"zero": 3}, {"zero": 0}], 4: [{"pp": 2, "zero": 2}]}
    assert_one_checksum(_train_tied, optimizers, layouts=layouts)


@pytest.mark.full
def test_fp16_gives_one_checksum():
    layouts = {1: [{}], 2: [{"zero": 3}, {"pp": 2}]}
    assert_one_checksum(_train_under, "llama", "fp16", 4, layouts=layouts)


def _train_large(layouts):
    """Its matmuls are large enough for threads, and for oneDNN."""

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2048, 384), nn.GELU(), nn.Linear(384, 2048))

    def draw(step):
        generator = torch.Generator().manual_seed(step)
        rows = [torch.randn(n, 2048, generator=generator) for n in (300, 64, 129)]
        return [(each, 40 * each) for each in rows]

    torch.set_num_threads(1 if "zero" in layouts[0] else 3)
    threads = torch.get_num_threads()
    found = [train(build, draw, 2, each, loss_fn=F.mse_loss) for each in layouts]
    assert torch.get_num_threads() == threads
    assert not torch.are_deterministic_algorithms_enabled()
    return found


@pytest.mark.full
def test_the_number_of_threads_changes_nothing():
    assert_one_checksum(_train_large, layouts={1: [{}], 2: [{"zero": 3}]})


def _beside_the_oracle(layouts):
    for options in layouts:
        plain = models.build("llama", tie_word_embeddings=True)
        model, oracle = compile_beside_eager(plain, reproducible=True, **options)
        optimizer = dsx.optim.SGD(model.parameters(), lr=0.1, max_grad_norm=0.3)
        reference = torch.optim.SGD(oracle.parameters(), lr=0.1)
        # The second call adds to the first, and holds nothing back.
        for seed in (0, 50):
            with dsx.no_sync(model):
                forward_backward_on_both(
                    model,
                    oracle,
                    lambda rank, seed=seed: [
                        models.batch("llama", 2, 5 + n, seed + 9 * rank + n)
                        for n in range(1 + rank)
                    ],
                    lambda batch: models.count_targets("llama", batch),
                )
            assert_gradients_match(model, oracle)
        clipped_step_on_both(model, oracle, optimizer, reference, 0.3)


def test_the_step_is_the_oracle_s():
    launch(2, _beside_the_oracle, [{"zero": 3}])


@pytest.mark.full
def test_the_step_is_the_oracle_s_under_other_layouts():
    layouts = [{"zero": 0}, {"zero": 2, "shard_size": 2}, {"pp": 2, "zero": 1}]
    launch(4, _beside_the_oracle, layouts)


class _Balanced(dsx.nn.MoE):
    def forward(self, x):
        return super().forward(x)[0]


def _train_balanced(layouts):
    def build():
        experts = _Balanced(8, 8, 4, balance="bias", bias_rate=0.05)
        return nn.Sequential(nn.Linear(8, 8), experts, nn.Linear(8, 8))

    def draw(step):
        torch.manual_seed(step)
        return [(torch.randn(n, 8), 9 * torch.randn(n, 8)) for n in (3, 5, 7)]

    return [train(build, draw, 3, each, loss_fn=F.mse_loss) for each in layouts]


@pytest.mark.full
def test_balanced_experts_give_one_checksum_on_uneven_runs_and_under_auto():
    layouts = {1: [{}], 2: [{"zero": 3}, {"auto": True}]}
    assert_one_checksum(_train_balanced, layouts=layouts)


class _Terms(nn.Module):
    """Each micro-batch is its gradient."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, terms):
        return {"loss": (self.weight * terms).sum()}


def _add_terms(model, terms):
    model.zero_grad()
    dsx.forward_backward(model, [{"terms": each[None]} for each in terms])
    return model.weight.grad.clone()


def _sum_in_any_order():
    generator, size = torch.Generator().manual_seed(0), 4096
    model = dsx.compile(_Terms(size), reproducible=True)
    for count, spread in ((1, 120), (2, 3), (7, 30), (15, 1), (40, 120), (130, 8)):
        powers = torch.randint(-spread, spread, (count, size), generator=generator)
        powers += torch.randint(-100, 115, (size,), generator=generator)
        terms = torch.randn(count, size, generator=generator).clamp(-1.9, 1.9)
        terms = (terms * 2.0 ** powers.clamp(-100, 115)).float()
        # The most that a bin can hold, in all terms at once.
        terms[:, :230] = (2.0 ** torch.arange(-115, 115)).nextafter(torch.zeros(()))
        terms[:, 230:460] = -terms[:, :230]
        found = _add_terms(model, terms)
        shuffled = terms[torch.randperm(count, generator=generator)]
        assert found.equal(_add_terms(model, shuffled))
        exact, width = terms.double().sum(0), min(29 - (2 * count).bit_length(), 24)
        bound = count * terms.abs().amax(0) * 2.0**-width + exact.abs() * 2.0**-24
        assert ((found - exact).abs() <= bound).all()
        assert count > 1 or found.equal(terms[0])

    terms = torch.ones(3, size)
    terms[1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    found = _add_terms(model, terms)
    assert found[:3].isnan().all()
    assert found[3:].eq(3).all()
    assert _add_terms(model, terms[:1]).eq(1).all()

    optimizer = dsx.optim.SGD(model.parameters(), lr=0.0, max_grad_norm=1.0)
    for power in (-50, -20, 0, 30, 100):
        values = torch.randn(size, generator=generator) ** 5 * 2.0**power
        _add_terms(model, values[None])
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(
            values.double().norm().item(), rel=3e-7, abs=0
        )
    for value, expected in ((0.0, "0.0"), (torch.nan, "nan")):
        _add_terms(model, torch.full((1, size), value))
        optimizer.step()
        assert str(optimizer.grad_norm.item()) == expected


def test_sums_are_near_exact_and_the_same_in_any_order():
    launch(1, _sum_in_any_order)


def _draw_masks():
    def draw(seed, steps):
        torch.manual_seed(seed)
        model = dsx.compile(_Dropping(), reproducible=True)
        state, found = torch.get_rng_state(), []
        for _ in range(steps):
            model.zero_grad()
            # Each micro-batch leaves its mask in a bit of the gradient.
            items = [{"terms": torch.full((1, 512), 2.0**n)} for n in range(2)]
            dsx.forward_backward(model, items)
            bits = (model.weight.grad / 2).long()
            found += [tuple((bits >> n & 1).tolist()) for n in range(2)]
        assert state.equal(torch.get_rng_state())
        return found

    masks = draw(0, 2)
    assert all(200 < sum(mask) < 312 for mask in masks)
    assert draw(0, 2) == masks
    assert len({*masks, *draw(1, 1)}) == 6


class _Dropping(_Terms):
    def __init__(self):
        super().__init__(512)

    def forward(self, terms):
        return super().forward(F.dropout(terms, 0.5))


def test_masks_differ_by_seed_step_and_micro_batch():
    launch(1, _draw_masks)


def _clip_by_hand(layouts):
    found = []
    for options in layouts:
        torch.manual_seed(0)
        model = dsx.compile(_build_tied(), reproducible=True, **options)
        optimizer = dsx.optim.SGD(model.parameters(), lr=0.1)
        dsx.forward_backward(model, take_run(model, _draw_pairs(1)), _weigh_classes)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        total = model.embed.weight.grad.sum()
        optimizer.step()
        found.append(checksum(model, norm.item(), total.item()))
    return found


@pytest.mark.full
def test_the_script_s_own_norms_give_one_checksum():
    assert_one_checksum(_clip_by_hand, layouts={1: [{}], 3: [{"zero": 3}]})


def _collate(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": labels,
    }


def _run_job(folder, dies_at, options):
    """Twenty steps over three epochs, with a checkpoint after each fourth."""
    generator = torch.Generator().manual_seed(0)
    rows = [
        torch.randint(3, 61, (4 + n % 17,), generator=generator) for n in range(120)
    ]
    resumes = os.path.exists(folder)
    # The checkpoint has the seed.
    torch.manual_seed(1 if resumes else 0)
    model = models.build("gpt2", **SETTINGS["gpt2"])
    model = dsx.compile(model, reproducible=True, timeout=20, **options)
    optimizer = dsx.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=0.5)
    lengths = list(map(len, rows))
    sampler = dsx.data.Sampler(rows, model, 2, micro_batches=8, lengths=lengths)
    loader, step = dsx.data.Loader(rows, sampler, collate_fn=_collate), 0
    if resumes:
        step, place = dsx.load(folder, model, optimizer)
        sampler.load_state_dict(place)
        assert step == 8
    while True:
        for micro_batches in loader:
            if step == dies_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            dsx.forward_backward(model, micro_batches)
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) == 20:
                return checksum(model)
            if dies_at and step % 4 == 0:
                dsx.save(folder, model, optimizer, extra=(step, sampler.state_dict()))


@pytest.mark.full
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_run_killed_on_four_ranks_resumes_on_three(tmp_path, precision):
    folder, common = str(tmp_path / "run"), {"precision": precision}
    (unbroken,) = launch(1, _run_job, folder, None, common)
    options = {"pp": 2, "zero": 1, **common}
    assert launch(4, _run_job, folder, 10, options, may_die=range(4)) == [None] * 4
    assert launch(3, _run_job, folder, None, {"zero": 3, **common}) == [unbroken] * 3


class _Scheduled(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


class _Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum().item() > 0 else -y


class _Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        return self.layers[get_rank()](x)


class _Centring(nn.Linear):
    """It keeps a running mean, in one of the ways that models do."""

    def __init__(self, way):
        super().__init__(4, 4)
        self.way, self.mean = way, torch.zeros(4)
        if "buffer" in way:
            del self.mean
            self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if "eager" in self.way:
            x = x / x.max().item()
        if "in place" in self.way:
            self.mean.lerp_(x.detach().mean(0), 0.1)
        else:
            self.mean = self.mean.lerp(x.detach().mean(0), 0.1)
        return super().forward(x - self.mean)


class _Caching(nn.Linear):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0).cos()
        self.last_mean = x.mean()
        return super().forward(x * self.table)


def _be_refused():
    def step(model, inputs=None, loss_fn=F.mse_loss):
        x = torch.ones(3, 4, dtype=next(model.parameters()).dtype)
        dsx.forward_backward(model, [(x if inputs is None else inputs, x)], loss_fn)

    def compile(model=None, **options):
        model = model or nn.Linear(4, 4)
        return dsx.compile(model, reproducible=True, timeout=20, **options)

    def refused(words):
        return pytest.raises(dsx.Error, match=words)

    rivals = {"tp": 2, "sp": 2, "ep": 2, "fp8_comm": True, "fp8_matmul": True}
    rivals |= {"compress_grads": "int8", "compress_weights": "int8", "comm_hook": abs}
    rivals |= {"reduce_dtype": "bf16", "averaging": "decentralized"}
    for name, value in rivals.items():
        with refused(f"^{name} .* drop it, or reproducible=True"):
            compile(**{name: value})
    with refused("`weight` is 'f64'; train it in float32"):
        step(compile(nn.Linear(4, 4).double()))
    with refused("updates the buffer `num_batches_tracked`.*eval"):
        step(model := compile(nn.BatchNorm1d(4)))
    step(model.eval())
    ways = ["assigned", "in place", "assigned buffer"]
    for way in (*ways, "eager, assigned buffer", "eager, buffer in place"):
        model = compile(nn.Sequential(nn.Linear(4, 4), _Centring(way)))
        with refused("updates the buffer `1.mean`" if "buffer" in way else "it keeps"):
            step(model)
            step(model)
    model = compile(_Caching(4, 4))
    for _ in range(3):
        step(model)
    with refused(r"forward runs eagerly, as .*item.*submodule"):
        step(compile(_Branching(4, 4)))
    step(compile(nn.Sequential(nn.Linear(4, 4), _Branching(4, 4))))
    with refused("use different parameters"):
        step(compile(_Choosing(), zero=3))

    step(model := compile(_Scheduled(4, 4)))
    model.temperature = 0.7
    with refused("self.temperature`: a Python number has changed.*as a tensor"):
        step(model)
    for value in (0.5, 0.3):
        model.temperature = torch.tensor(value)
        step(model)

    model = compile()
    with refused("only through dsx.forward_backward"):
        model(torch.ones(3, 4)).sum().backward()
    with refused("only through dsx.forward_backward"):
        model.weight.sum().backward()
    with refused("gradient for a tensor that is no parameter.*detach"):
        step(model, torch.ones(3, 4, requires_grad=True))
    with refused("at most 16384 micro-batches over all ranks, not 16386"):
        dsx.forward_backward(model, [(torch.ones(4), None)] * 8193, F.mse_loss)
    with refused("micro_batches="):
        dsx.data.Sampler(range(9), model, 1)
    model.zero_grad()
    step(model)
    with refused("AdamW may round.*dsx.optim"):
        torch.optim.AdamW(model.parameters()).step()
    dsx.optim.AdamW(model.parameters()).step()
    model = compile(nn.Linear(4, 2048))
    step(model, loss_fn=lambda y, _: y.mean())
    with refused("state_bits=8"):
        dsx.optim.AdamW(model.parameters(), state_bits=8).step()


def test_what_would_break_the_promise_is_refused_by_name():
    launch(2, _be_refused)
