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
    pipelined: bool = False
    """All ranks then get the same batch, and each row is a micro-batch."""

    def build(self) -> Any:
        """The same model on every call."""
        import transformers

        torch.manual_seed(0)
        config = self.configure(transformers)
        config.use_cache = False
        return transformers.AutoModelForCausalLM.from_config(config).train()

    def batch(self, model: Any, step: int, rank: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(
            1000 * step + (0 if self.pipelined else rank)
        )
        # A part of the vocabulary, so that there is something to learn and
        # agreeing losses say that the updates agree.
        words = model.config.vocab_size // 8
        tokens = torch.randint(words, (self.rows, self.length), generator=generator)
        return {"input_ids": tokens, "labels": tokens}

    def count_matmul_flops(self, model: Any, ranks: int) -> int:
        """Of one rank's step: two for each weight and token, in three products."""
        tokens = self.rows * self.length // (ranks if self.pipelined else 1)
        weights = sum(
            module.weight.numel()
            for module in model.modules()
            if type(module).__name__ in ("Linear", "Conv1D")
        )
        config = model.config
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


def _gpt2(transformers: Any) -> Any:
    return transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


WORKLOADS = {
    "wide": Workload(_llama(512, 1408, 8, 8, 8192), rows=2, length=256),
    "wide-pp": Workload(
        _llama(512, 1408, 8, 8, 8192), rows=8, length=256, pipelined=True
    ),
    "gpt2": Workload(_gpt2, rows=1, length=128),
    "deep": Workload(_llama(128, 352, 24, 4, 2048), rows=2, length=64),
}
