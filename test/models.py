"""Tiny, unmodified models from transformers, and batches for them."""

from __future__ import annotations

from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

VOCABULARY = 61
CLASSES = 5
MAIN = ("gpt2", "llama", "qwen3", "bert", "t5", "vit", "resnet")
OTHERS = ("gemma2", "phi3", "bloom")
MOE = ("mixtral", "deepseek_v3")

_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = {**_ENCODER, **_TOKENS, "vocab_size": VOCABULARY, "num_key_value_heads": 2}
_MAMBA = {**_TOKENS, "vocab_size": VOCABULARY, "hidden_size": 16, "state_size": 4}
_MAMBA |= {"num_hidden_layers": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 128}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        | {"vocab_size": VOCABULARY, **_TOKENS},
    ),
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 8}),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "head_dim": 8, "sliding_window": 4}),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 4}),
    "gemma3": (
        "Gemma3ForCausalLM",
        {**_DECODER, "head_dim": 8, "sliding_window": 4}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        {**_DECODER, "head_dim": 8, "sliding_window": 4}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "bloom": (
        "BloomForCausalLM",
        {"hidden_size": 16, "n_layer": 2, "n_head": 4, "vocab_size": VOCABULARY},
    ),
    "mixtral": (
        "MixtralForCausalLM",
        {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"output_router_logits": True},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {**_DECODER, "num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8}
        | {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
        | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
        | {"n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 8}
        | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        {**_DECODER, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2}
        | {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 4}
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    ),
    "mamba2": (
        "Mamba2ForCausalLM",
        {**_MAMBA, "num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 16},
    ),
    "mamba": ("MambaForCausalLM", _MAMBA),
    "bert": ("BertForMaskedLM", {**_ENCODER, **_NO_DROPOUT, "vocab_size": VOCABULARY}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0, "vocab_size": VOCABULARY},
    ),
    "vit": (
        "ViTForImageClassification",
        {**_ENCODER, **_NO_DROPOUT, "image_size": 16, "patch_size": 4}
        | {"num_labels": CLASSES},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
        | {"layer_type": "basic", "num_labels": CLASSES},
    ),
}


class _Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter beside it."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2.0 * self.up(self.down(x))


def _build_lora(**settings: Any) -> nn.Module:
    """Llama with a frozen, tied embedding, and adapters on queries and values."""
    model = build("llama", tie_word_embeddings=True, **settings).requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for attention in (layer.self_attn for layer in model.model.layers):
            attention.q_proj = _Adapted(attention.q_proj)
            attention.v_proj = _Adapted(attention.v_proj)
    return model


def _spread_scores(model: nn.Module) -> None:
    """Sets the routers' scores far enough apart that rounding picks no other expert."""
    for name, tensor in model.state_dict().items():
        if name.endswith("mlp.gate.weight"):
            tensor.normal_(std=0.3)
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.05)


def build(name: str, **settings: Any) -> nn.Module:
    """In training mode with dropout off. Equal on every call and every rank."""
    if name == "lora":
        return _build_lora(**settings)
    class_name, defaults = _MODELS[name]
    kind = getattr(hf, class_name)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model: nn.Module = kind(kind.config_class(**{**defaults, **settings}))
        if name in (*MOE, "qwen3_next"):
            _spread_scores(model)
    return model.train()


def batch(
    name: str, rows: int, length: int, seed: int = 0, *, padded: bool = False
) -> dict[str, Tensor]:
    """Keyword arguments, labels included. Images ignore `length` and `padded`."""
    generator = torch.Generator().manual_seed(seed)
    if name in ("vit", "resnet"):
        return {
            "pixel_values": torch.randn(rows, 3, 16, 16, generator=generator),
            "labels": torch.randint(CLASSES, (rows,), generator=generator),
        }
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    result = {"input_ids": tokens, "labels": tokens.clone()}
    if padded:
        shortest = min(2, length)
        ends = torch.randint(shortest, length + 1, (rows, 1), generator=generator)
        result["attention_mask"] = (torch.arange(length) < ends).long()
        result["labels"][result["attention_mask"] == 0] = -100
    if name == "t5":
        shape = (rows, length + 2)
        result["labels"] = torch.randint(3, VOCABULARY, shape, generator=generator)
    return result


def count_targets(name: str, batch: dict[str, Tensor]) -> int:
    """A decoder predicts no first token."""
    shifted = name not in ("bert", "t5", "vit", "resnet")
    return int((batch["labels"][..., shifted:] != -100).sum())


def enable_checkpointing(model, *args):
    """By the name that this release of transformers prefers."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)(*args)
