"""Checks, as those of checks.py are, of what spares a step its passes over memory."""

import torch
from torch import nn

import dsx
from batch_checks import assert_close_in_16_bits
from checks import compile_on, move
from decoder import Decoder, make_batch

# The options of check_accumulation, on two ranks.
LAYOUTS = [{"zero": 3}, {"zero": 1}, {"pp": 2, "schedule": "zb"}]


def check_accumulation(device, options):
    """Matmuls write and add to fp32 gradients, and reductions to the slices. The update
    writes the 16-bit weights that the next step reads."""
    oracle = Decoder()
    model = compile_on(device, oracle, precision="bf16", **options)
    optimizer = dsx.optim.SGD(model.parameters(), 1.0)
    index, ranks = dsx.data_shard(model)
    for count in (1, 3):
        batches = [make_batch(2, 6, seed) for seed in range(count * ranks)]
        dsx.forward_backward(model, [move(b, device) for b in batches[index::ranks]])
        for batch in batches:
            (oracle(**batch) / len(batches)).backward()
        assert_close_in_16_bits(model, oracle, f"{count} micro-batches")
        optimizer.step()
        with dsx.gathered(model):
            oracle.load_state_dict(model.state_dict())
        for either in (model, oracle):
            either.zero_grad()


class Classifier(nn.Linear):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


def check_fp8_output_layer(device, rows):
    """The backward takes the scale of the sharded weight from the forward, and logits
    come in chunks of 8,192 rows. The CPU rounds the operands in the same way."""
    layer, options = Classifier(32, 2048), {"zero": 3, "fp8_matmul": True}
    model, on_cpu = (compile_on(d, layer, **options) for d in (device, "cpu"))
    torch.manual_seed(dsx.data_shard(model)[0])
    x, labels = torch.randn(rows, 32), torch.randint(2048, (rows,))
    model(x.to(device), labels.to(device)).backward()
    on_cpu(x, labels).backward()
    with dsx.gathered(on_cpu, grads=True):
        assert_close_in_16_bits(model, on_cpu, f"{rows} rows")


def check_results_in_place(device):
    """libtorch's attention writes where the program wants its results."""
    model = compile_on(device, Decoder(width=128, heads=2, layers=1), precision="bf16")
    for length in (24, 512):
        batch = move(make_batch(2, length, 0), device)
        model(**batch).backward()
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
        ) as profile:
            model(**batch).backward()
        events = profile.events()
        assert sum("_scaled_dot_product" in event.name for event in events) >= 2
        copies = [
            event.input_shapes[0]
            for event in events
            if event.name == "aten::copy_"
            and len(event.input_shapes[0]) == 4
            and not _is_inside_attention(event)
        ]
        assert not copies, copies


def _is_inside_attention(event):
    while event is not None and "_scaled_dot_product" not in event.name:
        event = event.cpu_parent
    return event is not None


def check_growing_lengths(device, count_cached):
    """`count_cached()` is what PyTorch's allocator holds beyond what is in use."""
    model = compile_on(device, Decoder(width=256), precision="bf16")
    for length in range(1024, 4097, 256):
        model(**move(make_batch(8, length, 0), device)).backward()
    report = dsx.explain(model)
    assert count_cached() < 2 * report.arena_bytes, count_cached()
