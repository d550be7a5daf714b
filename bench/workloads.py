"""The models and batches that are timed: fp32, random weights, no dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Batch = dict[str, torch.Tensor]
IGNORED = -100


def _draw(low: int, high: int, generator: torch.Generator) -> int:
    return int(torch.randint(low, high + 1, (), generator=generator))


def _whole_rows(tokens: torch.Tensor, generator: torch.Generator) -> Batch:
    return {"input_ids": tokens, "labels": tokens}


def _pack(tokens: torch.Tensor, generator: torch.Generator) -> Batch:
    """Documents end to end. None predicts the first token of the next."""
    positions: list[int] = []
    while len(positions) < tokens.numel():
        positions += range(_draw(32, 768, generator))
    places = torch.tensor(positions[: tokens.numel()]).view_as(tokens)
    labels = tokens.masked_fill(places == 0, IGNORED)
    return {"input_ids": tokens, "position_ids": places, "labels": labels}


def _pad(tokens: torch.Tensor, generator: torch.Generator) -> Batch:
    """The first third of each row is a prompt, which has no labels."""
    lengths = torch.tensor([[_draw(48, tokens.shape[1], generator)] for _ in tokens])
    places = torch.arange(int(lengths.max()))
    is_real = places < lengths
    tokens = tokens[:, : len(places)] * is_real
    labels = tokens.masked_fill(~is_real | (places < lengths // 3), IGNORED)
    return {"input_ids": tokens, "attention_mask": is_real.long(), "labels": labels}


@dataclass(frozen=True)
class Workload:
    configure: Callable[[Any], Any]
    """Makes the configuration, given the transformers module."""
    rows: int
    length: int
    shares_batch: bool = False
    """All ranks then get the same batch. In a pipeline each row is a micro-batch."""
    arrange: Callable[[torch.Tensor, torch.Generator], Batch] = _whole_rows

    def build(self) -> Any:
        """The same model on every call."""
        import transformers

        torch.manual_seed(0)
        config = self.configure(transformers)
        config.use_cache = False
        return transformers.AutoModelForCausalLM.from_config(config).train()

    def batch(self, model: Any, step: int, shard: int) -> Batch:
        generator = torch.Generator().manual_seed(1000 * step + shard)
        # A part of the vocabulary, so that there is something to learn and
        # agreeing losses say that the updates agree.
        words = model.config.vocab_size // 8
        tokens = torch.randint(words, (self.rows, self.length), generator=generator)
        return self.arrange(tokens, generator)

    def count_matmul_flops(self, model: Any, batch: Batch, ranks: int) -> int:
        """What one rank's step needs: two for each weight and token, in three matmuls,
        with no padding, no logits without a label and no keys that are not seen."""
        config, tokens = model.config, batch["input_ids"]
        is_real = batch.get("attention_mask", torch.ones_like(tokens)) > 0
        seen = batch.get("position_ids", torch.arange(tokens.shape[1])) + 1
        seen = seen.clamp(max=getattr(config, "sliding_window", None) or 2**31)
        head = model.get_output_embeddings().weight.numel()
        weights = -head + sum(
            module.weight.numel()
            for module in model.modules()
            if type(module).__name__ in ("Linear", "Conv1D")
        )
        for stack in (p for p in model.parameters() if p.dim() == 3):
            weights += config.num_experts_per_tok * stack[0].numel()
        # The scores, and their product with the values.
        each_key = 2 * config.num_hidden_layers * config.hidden_size
        terms = (is_real * (weights + each_key * seen)).sum()
        terms += head * (batch["labels"][:, 1:] != IGNORED).sum()
        return 6 * int(terms) // (ranks if self.shares_batch else 1)


def _small(kind: str, words: int, **more: Any) -> Callable[[Any], Any]:
    return lambda transformers: transformers.AutoConfig.for_model(
        kind,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=words,
        max_position_embeddings=4096,
        **more,
    )


def _llama(
    hidden: int, mlp: int, layers: int, heads: int, words: int
) -> Callable[[Any], Any]:
    return lambda transformers: transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        vocab_size=words,
    )


def _mixtral(transformers: Any) -> Any:
    """Without the load-balancing loss, which each system computes in its own way."""
    return transformers.MixtralConfig(
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=3,
        num_attention_heads=8,
        num_key_value_heads=8,
        vocab_size=8192,
        num_local_experts=8,
        num_experts_per_tok=2,
    )


def _gpt2(transformers: Any) -> Any:
    return transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def _qwen3_next(transformers: Any) -> Any:
    """Three layers with the gated delta rule, then one with attention."""
    return transformers.Qwen3NextConfig(
        hidden_size=512,
        num_hidden_layers=4,
        num_attention_heads=8,
        head_dim=64,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        shared_expert_intermediate_size=256,
        vocab_size=8192,
    )


def _mamba2(transformers: Any) -> Any:
    """Its chunks are as long as dsx's, in the place of the default 256."""
    return transformers.Mamba2Config(
        hidden_size=512,
        num_hidden_layers=4,
        num_heads=16,
        n_groups=2,
        chunk_size=64,
        vocab_size=8192,
    )


_WIDE = _llama(512, 1408, 8, 8, 8192)
WORKLOADS = {
    "packed": Workload(_small("llama", 8192), rows=1, length=4096, arrange=_pack),
    "window": Workload(_small("mistral", 8192, sliding_window=256), 1, length=4096),
    "padded": Workload(_small("llama", 32000), rows=8, length=384, arrange=_pad),
    "experts": Workload(
        _small(
            "qwen3_moe",
            8192,
            num_experts=64,
            num_experts_per_tok=8,
            moe_intermediate_size=128,
        ),
        rows=2,
        length=256,
    ),
    "wide": Workload(_WIDE, rows=2, length=256),
    "wide-masked": Workload(_WIDE, rows=2, length=256),
    "wide-muon": Workload(_WIDE, rows=2, length=256),
    "wide-pp": Workload(_WIDE, rows=8, length=256, shares_batch=True),
    "wide-tp": Workload(_WIDE, rows=2, length=256, shares_batch=True),
    "wide-sp": Workload(_WIDE, rows=1, length=2048, shares_batch=True),
    "moe-ep": Workload(_mixtral, rows=2, length=256),
    "gpt2": Workload(_gpt2, rows=1, length=128),
    "deep": Workload(_llama(128, 352, 24, 4, 2048), rows=2, length=64),
}
WORKLOADS |= {f"{name}-link": WORKLOADS[name] for name in ("gpt2", "wide")}
SHORT = Workload(_llama(512, 1408, 4, 8, 4096), rows=1, length=256)
LONG = Workload(_llama(512, 1408, 8, 8, 32000), rows=1, length=8192)
RECURRENT = {
    "qwen3-next": Workload(_qwen3_next, rows=1, length=1024),
    "mamba2": Workload(_mamba2, rows=1, length=1024),
}
