"""Checks, as those of checks.py are, of padded and packed batches."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import dsx
import masks
from checks import compile_on, compute_loss, move
from decoder import Decoder, make_batch
from dsx.hf.trl_head import score_tokens
from eager import assert_gradients_match
from op_cases import Function

# The ranks for check_batches, and its options.
LAYOUTS = [(1, {}), (2, {"sp": 2, "sp_mode": "ring"})]


def assert_close_in_16_bits(model, oracle, what):
    with dsx.gathered(model, grads=True):
        found, expected = (
            torch.cat(
                [p.grad.cpu().flatten() for p in m.parameters() if p.grad is not None]
            )
            for m in (model, oracle)
        )
    assert (found - expected).norm() <= 3e-2 * expected.norm(), what


def check_masks(device, seeds=range(10)):
    """The variable-length kernels in 16 bits, and tiles in 32."""
    for seed in seeds:
        oracle = masks.Masked(seed)
        model = compile_on(device, oracle, precision="bf16" if seed % 5 else None)
        for number, length in enumerate([70, 13]):
            batch = masks.draw_batch(2 * seed + number, length)
            for either in (model, oracle):
                either.zero_grad()
                compute_loss(either, batch).backward()
            assert_close_in_16_bits(model, oracle, f"batch {number} of {oracle}")


def check_dropout_in_documents(device):
    """The result is linear in the values, so their gradient shows its mask."""

    def attend(query, value, documents):
        seen = documents[:, None, :, None] == documents[:, None, None, :]
        return scaled_dot_product_attention(query, query, value, seen, dropout_p=0.5)

    compiled = dsx.compile(Function(attend))
    query, value = torch.randn(2, 2, 2, 19, 8).to(device, torch.bfloat16)
    documents = torch.arange(38, device=device).view(2, 19) // 7
    value.requires_grad_()
    first, second = (compiled(query, value, documents) for _ in range(2))
    assert not first.equal(second)
    first.backward(first)
    product = (value.grad * value).float().sum() / first.float().square().sum()
    assert abs(product.item() - 1) < 2e-2


def check_batches(device, options):
    """With a vocabulary so large that the logits go in chunks."""
    oracle = Decoder(words=2048)
    model = compile_on(device, oracle, precision="bf16", **options)
    for kind in ("padded", "packed"):
        batch = make_batch(3, 10, 0, 2048, kind)
        for either in (model, oracle):
            either.zero_grad()
        dsx.forward_backward(model, [move(batch, device)])
        oracle(**batch).backward()
        assert_close_in_16_bits(model, oracle, kind)
    assert "padding is left out" in str(dsx.explain(model))


class Scoring(torch.nn.Linear):
    """An output layer that gives what TRL's head does."""

    def __init__(self):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            super().__init__(8, 2048)

    def forward(self, x, labels):
        wanted = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
        return score_tokens(4 * super().forward(x), labels, wanted)


def check_token_scores(device, options):
    """Beside their definitions. One token has no label, and two have the likeliest."""
    oracle = Scoring()
    model = compile_on(device, oracle, **options)
    x = torch.randn(7, 8, generator=torch.Generator().manual_seed(0))
    logits = 4 * torch.nn.Linear.forward(oracle, x)
    labels, log_probs = torch.arange(7) * 300, logits.log_softmax(1)
    labels[:2], labels[3] = logits[:2].argmax(1), -100
    kept = labels >= 0
    expected = [
        log_probs[kept, labels[kept]],
        -(log_probs.exp() * log_probs).sum(1)[kept],
        (2 * log_probs).logsumexp(1)[kept],
        logits.mean(1)[kept],
        (logits.argmax(1) == labels)[kept],
    ]
    found = [each.cpu()[kept] for each in model(x.to(device), labels.to(device))]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    for scores in (found, expected):
        (scores[0] * scores[1]).sum().backward()
    assert_gradients_match(model, oracle)
    return str(dsx.explain(model))
