"""The models and batches that are timed: fp32, random weights, no dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Workload:
    configure: Callable[[Any], Any]
    """Makes the configuration, given the transformers module."""
    rows: int
    length: int
    shares_batch: bool = False
    """All ranks then get the same batch. In a pipeline each row is a micro-batch."""

    def build(self) -> Any:
        """The same model on every call."""
        import transformers

        torch.manual_seed(0)
        config = self.configure(transformers)
        config.use_cache = False
        return transformers.AutoModelForCausalLM.from_config(config).train()

    def batch(self, model: Any, step: int, shard: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(1000 * step + shard)
        # A part of the vocabulary, so that there is something to learn and
        # agreeing losses say that the updates agree.
        words = model.config.vocab_size // 8
        tokens = torch.randint(words, (self.rows, self.length), generator=generator)
        return {"input_ids": tokens, "labels": tokens}

    def count_matmul_flops(self, model: Any, ranks: int) -> int:
        """Of one rank's step: two for each weight and token, in three matmuls."""
        tokens = self.rows * self.length // (ranks if self.shares_batch else 1)
        weights = sum(
            module.weight.numel()
            for module in model.modules()
            if type(module).__name__ in ("Linear", "Conv1D")
        )
        config = model.config
        for stack in (p for p in model.parameters() if p.dim() == 3):
            weights += config.num_experts_per_tok * stack[0].numel()
        # Scores and their product with the values, of which causality needs half.
        attention = config.num_hidden_layers * config.hidden_size * self.length
        return int(6 * tokens * (weights + attention))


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


_WIDE = _llama(512, 1408, 8, 8, 8192)
WORKLOADS = {
    "wide": Workload(_WIDE, rows=2, length=256),
    "wide-masked": Workload(_WIDE, rows=2, length=256),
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
