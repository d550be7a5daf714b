"""What must hold on any device, with eager PyTorch on the CPU as the oracle.

Each check takes the device first, and runs on every rank. The tests run them on the
doubles of a GPU, and scripts/gpu-check on a real one.
"""

import contextlib
import copy
import functools
import itertools

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils import clip_grad_norm_

import dsx
from decoder import Decoder, make_batch
from dsx.model.engine import get_engine
from dsx.native import devices, runtime
from eager import assert_gradients_match, assert_weights_match, backward_on_both
from kernel_checks import assert_same_results, sweep_every_way
from lossy import Probe
from op_cases import CASES, Function

MAX_NORM = 0.5
# The arguments of check_training for each way of splitting over two ranks.
SPLITS = [
    ("decoder", {"tp": 2}),
    ("decoder", {"sp": 2}),
    ("decoder", {"sp": 2, "sp_mode": "ring"}),
    ("experts", {"ep": 2}),
]
OFFLOAD = {"zero": 3, "offload": ["optimizer", "parameters", "activations"]}
# And those of check_compression.
LOSSY = [
    ({"zero": 3, "fp8_comm": True}, "SGD", {}),
    ({}, "OneBitLamb", {"freeze_step": 1}),
    ({"zero": 1, "compress_grads": "loco", "compress_weights": "int8"}, "Lamb", {}),
    ({"zero": 3, "reduce_dtype": "bf16"}, "SGD", {}),
    ({}, "QAdam", {"warmup_steps": 1}),
    ({"averaging": "shift_one"}, "SGD", {}),
]
# The ranks for check_graphs, and its arguments.
REPLAYS = [
    (2, "decoder", {"zero": 3}),
    (1, "decoder", {}),
    (1, "experts", {}),
    (1, "resnet", {}),
    (2, "decoder", {"pp": 2, "schedule": "zb"}),
    (2, "decoder", {"tp": 2}),
    (2, "decoder", OFFLOAD),
]


def compile_on(device, oracle, **options):
    return dsx.compile(copy.deepcopy(oracle).to(device), **options)


def move(batch, device):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def compute_loss(model, batch):
    result = model(**move(batch, next(model.parameters()).device))
    return getattr(result, "loss", result)


def check_ops(device, part=0, parts=1):
    failures = []
    for case in CASES[part::parts]:
        try:
            compiled = compile_on(device, case.module())
            for seed, shape in enumerate([(3, 5), (2, 20)]):
                inputs = case.inputs(*shape, seed)
                assert_same_results(
                    compiled, case.module(), inputs, case.tolerance, device
                )
        except (AssertionError, RuntimeError) as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)


def check_loop_nests(device):
    """At sizes that are no multiples of a warp or a vector, and some that are."""
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.float64, 1e-12)]:
        compiled, eager = (
            dsx.compile(Function(sweep_every_way)),
            Function(sweep_every_way),
        )
        for shape in [(3, 5, 37), (2, 3, 1028)]:
            x = torch.randn(shape, dtype=dtype, requires_grad=True)
            assert_same_results(compiled, eager, [x], tolerance, device)


def check_attention(device):
    """Each of the vendor's kernels, with heads and masks that it cannot take as is."""
    kinds = [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)]
    for (dtype, tolerance), masked, width in itertools.product(kinds, (0, 1), (6, 64)):

        def attend(query, key, value, mask=None):
            return scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, enable_gqa=True
            )

        shapes = [(2, 4, 37, width), *[(2, 2, 37, width)] * 2, *[(4, 37, 37)] * masked]
        inputs = [torch.randn(s, dtype=dtype, requires_grad=True) for s in shapes]
        compiled = dsx.compile(Function(attend))
        assert_same_results(compiled, Function(attend), inputs, tolerance, device)


def check_long_attention(device):
    """Lengths that cuDNN takes, with the heads apart and side by side."""
    for causal, order in itertools.product((True, False), (1, 2)):

        def attend(*operands, causal=causal, order=order):
            heads = (tensor.transpose(1, order) for tensor in operands)
            return scaled_dot_product_attention(
                *heads, is_causal=causal, enable_gqa=True
            )

        keys = 512 if causal else 640
        shapes = [(2, 4, 512, 64), *[(2, 2, keys, 64)] * 2]
        drawn = (
            torch.randn(s, dtype=torch.bfloat16).transpose(1, order) for s in shapes
        )
        inputs = [tensor.contiguous().requires_grad_() for tensor in drawn]
        compiled = dsx.compile(Function(attend))
        assert_same_results(compiled, Function(attend), inputs, 2e-2, device)


class Attends(nn.Linear):
    def __init__(self):
        super().__init__(128, 3 * 128)

    def forward(self, x, mask=None):
        heads = super().forward(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(*heads, mask, is_causal=mask is None)
        return (mixed.transpose(1, 2).flatten(2) * x).square().mean()


def check_masked_ring(device):
    """The least float hides whole blocks of keys, as in transformers' dense masks."""
    oracle = Attends()
    model = compile_on(device, oracle, sp=2, sp_mode="ring")
    mask = torch.full((12, 12), torch.finfo(torch.float32).min).triu(1)
    batch = {"x": torch.randn(2, 12, 128), "mask": mask}
    backward_on_both(model, oracle, lambda m, _: compute_loss(m, batch))
    assert_gradients_match(model, oracle)


def check_long_attention_in_graphs(device):
    oracle = Attends()
    model = compile_on(device, oracle, precision="bf16", cuda_graphs=True)
    for _ in range(5):
        batch = {"x": torch.randn(1, 512, 128)}
        for either in (model, oracle):
            either.zero_grad()
            compute_loss(either, batch).backward()
        error = model.weight.grad.cpu() - oracle.weight.grad
        assert error.norm() < 3e-2 * oracle.weight.grad.norm()
    assert dsx.explain(model).replayed > 0


def check_dropout(device):
    """The result is linear in the values, so their gradient shows its mask."""

    def drop(query, value):
        dropped = nn.functional.dropout(value, 0.25)
        return scaled_dot_product_attention(query, query, dropped, dropout_p=0.5)

    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)]:
        compiled = dsx.compile(Function(drop))
        query, value = torch.randn(2, 2, 2, 9, 8).to(device, dtype)
        first, second = (compiled(query, value.requires_grad_()) for _ in range(2))
        assert not first.equal(second)
        first.backward(first)
        product = (value.grad * value).float().sum() / first.float().square().sum()
        assert abs(product.item() - 1) < tolerance


def build(name):
    """The model, and what makes its batches."""
    if name in ("decoder", "experts"):
        return Decoder(experts=3 * (name == "experts")), make_batch
    import models

    return models.build(name), functools.partial(models.batch, name, padded=True)


def check_training(device, name, options):
    oracle, draw = build(name)
    model = compile_on(device, oracle, **options)
    settings = {"lr": 0.1, "momentum": 0.9, "dampening": 0.1}
    stock = torch.optim.SGD(model.parameters(), **settings)
    compiled = dsx.optim.SGD(model.parameters(), **settings, max_grad_norm=MAX_NORM)
    references = {
        o: torch.optim.SGD(oracle.parameters(), **settings) for o in (stock, compiled)
    }
    _, ranks = dsx.data_shard(model)
    for step, optimizer in enumerate([stock, compiled, compiled]):
        batches = [draw(3, 5 + r + step, 10 * step + r) for r in range(ranks)]
        backward_on_both(model, oracle, lambda m, r, b=batches: compute_loss(m, b[r]))
        assert_gradients_match(model, oracle)
        for either in [oracle] + [model] * (optimizer is stock):
            clip_grad_norm_(either.parameters(), MAX_NORM)
        for either in (optimizer, references[optimizer]):
            either.step()
            either.zero_grad()
        assert_weights_match(model, oracle)
    return str(dsx.explain(model))


def check_graphs(device, name, options):
    """Each step has new values and weights, and accumulates over two shapes."""
    oracle, draw = build(name)
    model = compile_on(device, oracle, cuda_graphs=True, **options)
    optimizers = [
        dsx.optim.SGD(model.parameters(), 0.01),
        torch.optim.SGD(oracle.parameters(), 0.01),
    ]
    _, ranks = dsx.data_shard(model)
    replayed = []
    for step in range(6):
        for length in (6, 5):
            batches = [draw(2, length, 10 * step + r) for r in range(ranks)]
            backward_on_both(
                model, oracle, lambda m, r, b=batches: compute_loss(m, b[r])
            )
        assert_gradients_match(model, oracle)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        replayed.append(dsx.explain(model).replayed)
    assert replayed[0] == 0 < replayed[-2] < replayed[-1], replayed


def check_dropout_in_graphs(device):
    """A replay draws the masks that the same call would draw without graphs."""
    layers = [nn.Linear(8, 8) if i % 2 else nn.Tanh() for i in range(12)]
    oracle = nn.Sequential(*layers[:6], nn.Dropout(0.5), *layers[6:])
    plain, replaying = (
        compile_on(device, oracle, cuda_graphs=b) for b in (False, True)
    )
    x = torch.randn(4, 8).to(device)
    for seed in range(7):
        for model in (plain, replaying):
            torch.manual_seed(seed)
            model(x).sum().backward()
        for one, other in zip(plain.parameters(), replaying.parameters(), strict=True):
            torch.testing.assert_close(other.grad.cpu(), one.grad.cpu())
    assert dsx.explain(plain).replayed == 0 < dsx.explain(replaying).replayed


def check_parking(device):
    oracle = Decoder()
    model, batch = compile_on(device, oracle, recompute="full"), make_batch(2, 6, 0)
    for _ in range(2):
        backward_on_both(model, oracle, lambda m, _: compute_loss(m, batch))
        with dsx.offloaded(model):
            parked = dsx.explain(model)
        assert parked.offloaded_bytes > 0 == parked.arena_bytes
        assert dsx.explain(model).offloaded_bytes == 0
    assert_gradients_match(model, oracle)


def check_micro_batches(device, options):
    """Targets are counted on the device, and some micro-batches have none."""
    oracle = Decoder()
    model = compile_on(device, oracle, **options)
    index, ranks = dsx.data_shard(model)
    count = 2 * ranks * options.get("pp", 1)
    batches = [make_batch(2, 6, seed) for seed in range(count)]
    batches[0]["labels"][:] = -100
    batches[-1]["labels"][:, :2] = -100
    own = [move(batch, device) for batch in batches[index::ranks]]
    loss = dsx.forward_backward(model, own)
    expected = oracle(**{k: torch.cat([b[k] for b in batches]) for k in batches[0]})
    expected.backward()
    torch.testing.assert_close(loss.cpu(), expected.detach(), rtol=1e-4, atol=0)
    assert_gradients_match(model, oracle)


def check_precision(device, options):
    """AdamW follows fp32. Under fp16, an overflow on one rank is no step on any."""
    oracle = Decoder()
    model = compile_on(device, oracle, **options)
    optimizer = dsx.optim.AdamW(model.parameters(), 1e-2, max_grad_norm=MAX_NORM)
    reference = torch.optim.AdamW(oracle.parameters(), 1e-2)
    batch, skips = make_batch(3, 8, 0), int(options["precision"] == "fp16")
    index, _ = dsx.data_shard(model)
    for step in range(3 + skips):
        loss = compute_loss(model, batch)
        expected = oracle(**batch)
        assert abs(loss.item() / expected.item() - 1) < 0.01, step
        overflows = skips and step == 1
        (loss * (1e9 if overflows and index == 0 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if not overflows:
            expected.backward()
            norm = clip_grad_norm_(oracle.parameters(), MAX_NORM)
            assert abs(optimizer.grad_norm.item() / norm - 1) < 0.03, step
            reference.step()
            reference.zero_grad()
    assert dsx.explain(model).skipped_steps == skips
    assert {int(state["step"]) for state in optimizer.state.values()} == {3}


def check_compression(device, options, kind, settings):
    """The weights go the way that they go on the CPU, which has references."""
    shapes, ways, decoded = [(37, 11), (1000,), (5,)], [], []
    for place in (torch.device("cpu"), device):
        model = compile_on(place, Probe(*shapes), **options)
        optimizer = getattr(dsx.optim, kind)(model.parameters(), 0.01, **settings)
        seeded = torch.Generator().manual_seed(dsx.data_shard(model)[0])
        for _ in range(3):
            gradients = [torch.randn(shape, generator=seeded) + 3 for shape in shapes]
            loss, seen = model([gradient.to(place) for gradient in gradients])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with dsx.gathered(model):
            pairs = zip(model.weights, Probe(*shapes).weights, strict=True)
            ways.append(torch.cat([(a.cpu() - b).flatten() for a, b in pairs]))
        decoded.append(torch.cat([weight.cpu().flatten() for weight in seen]))
    for expected, found in (ways, decoded):
        assert (found - expected).norm() < 2e-3 * expected.norm()


def check_fp8_matmul(device):
    """The CPU rounds the operands in the same way."""
    layer = nn.Linear(48, 32)
    model, on_cpu = (compile_on(d, layer, fp8_matmul=True) for d in (device, "cpu"))
    x = torch.randn(21, 48, requires_grad=True)
    assert_same_results(model, on_cpu, [x], 2e-3, device)


def check_no_waiting(device, options, forbid_waiting):
    """`forbid_waiting()` is a block that raises if the host waits for the device."""
    model = compile_on(device, Decoder(), **options)
    optimizer = dsx.optim.AdamW(model.parameters(), max_grad_norm=MAX_NORM)
    batches = [move(make_batch(2, 5 + seed, seed), device) for seed in range(4)]

    def take_steps(batch):
        model(**batch).backward()
        clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        optimizer.zero_grad()
        dsx.forward_backward(model, [batch, batch])
        optimizer.step()
        optimizer.zero_grad()

    for batch in batches[:2]:
        take_steps(batch)
    with forbid_waiting():
        for batch in batches[2:]:
            take_steps(batch)
    assert optimizer.grad_norm.item() > 0


def check_side_stream(device, options):
    """The forward runs on another stream than backward() and the rest of the step."""
    oracle = Decoder()
    model = compile_on(device, oracle, **options)
    batch = make_batch(2, 7, 0)
    main = torch.accelerator.current_stream(device)
    for stream in (main, torch.Stream(device), main):

        def run(either, _, stream=stream):
            if either is oracle:
                return oracle(**batch)
            stream.wait_stream(main)
            with stream:
                loss = compute_loss(either, batch)
            main.wait_stream(stream)
            return loss

        backward_on_both(model, oracle, run)
        assert_gradients_match(model, oracle)


class Commutes(nn.Linear):
    """Takes its input on the host, counts there, and answers there."""

    def __init__(self):
        super().__init__(4, 4)
        self.calls = torch.zeros(())

    def forward(self, x):
        self.calls += 1
        return (super().forward(x.to(self.weight.device)) * self.calls).cpu()


def check_host_tensors(device):
    oracle = Commutes()
    model = compile_on(device, oracle)
    for _ in range(2):
        x = torch.randn(3, 4, requires_grad=True)
        assert_same_results(model, oracle, [x], 1e-5)
    assert model(x).is_cpu
    assert model.calls.item() == 3


def check_default_device(device):
    model = compile_on(device, Function(lambda x: (x + 1, torch.ones(len(x)))))
    for default in (None, device, None):
        with default or contextlib.nullcontext():
            _, made = model(torch.ones(2, device=device))
        assert made.device == (default or torch.device("cpu"))


def check_nccl_joins(device):
    """With `transport="nccl"`, dsx raises where it would go through the host."""
    oracle, batches = nn.Linear(8, 8), torch.randn(2, 3, 8)
    model = compile_on(device, oracle, zero=3, transport="nccl", timeout=20)
    backward_on_both(model, oracle, lambda m, r: m(batches[r].to(m.bias.device)).sum())
    assert_gradients_match(model, oracle)


def check_abort(device):
    """Each GPU waits for a message that never comes, and behind it for a collective."""
    model = compile_on(device, Decoder(), pp=2, transport="nccl", timeout=10)
    batch = make_batch(2, 5, 0)
    compute_loss(model, batch).item()
    ranks, room = get_engine(model, "").ranks, torch.ones(2, device=device)
    try:
        ranks.mesh.start_messages(False, [1 - ranks.index], [room], "what never comes")
        for _ in range(2):
            compute_loss(model, batch).item()
    except dsx.Error as error:
        failure = str(error)
    else:
        failure = "nothing failed"
    assert "what never comes" in failure, failure
    torch.accelerator.synchronize(device)


def check_nccl_alone(device):
    """A job of one rank has no transport, but NCCL can run with one."""
    lane = runtime.Lane(devices.open_gpu(device), devices.LIBRARIES[device.type].nccl)
    nccl = runtime.NcclTransport(lane, 0, [0], torch.distributed.HashStore(), 60)
    segment = runtime.SharedSegment.create(1)
    hosts = runtime.Transport.shared(segment, 0, [0], lambda _: False, False, False)
    mesh = runtime.Mesh(hosts, 1, 60)
    mesh.set_axes([nccl])
    kinds = ("ALL_GATHER", "REDUCE_SCATTER", "ALL_REDUCE", "BROADCAST")
    dtypes = (torch.float32, torch.bfloat16, torch.complex64, torch.bool)
    for kind, dtype in itertools.product(kinds, dtypes):
        values = torch.randn(100_003).relu().to(device, dtype)
        result = torch.zeros_like(values)
        mesh.collective(kind, 0, values, result, "values", False)
        assert result.equal(values), (kind, dtype)
    nccl.close()
