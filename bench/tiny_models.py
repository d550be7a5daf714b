"""Tiny models of the families in transformers, made by shrinking each default
configuration. The layers that are kept include one of each kind."""

import copy
import dataclasses
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

VOCABULARY = 96
CLASSES = 3
WIDTH, HEADS, HEAD, LAYERS = 32, 4, 8, 2
Batch = dict[str, Tensor]

# For the integer settings whose whole names match. The first match counts.
_SIZES: list[tuple[str, int]] = [
    (r"(.*_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab", VOCABULARY),
    (r"ngram_vocab_size_base", VOCABULARY),
    (r"(.*_)?(hidden_size|embed_dim|embedding_size)|d_model|n_embd|emb_dim", WIDTH),
    (r"embedding_dim|word_embed_proj_dim|lru_width|dim|hidden_size_global", WIDTH),
    (r"adapter_(in|out)(_dim|put_size)", WIDTH),
    (r"(swa_)?num_key_value_heads|num_kv_heads|linear_num_key_heads", 2),
    (r"(.*_)?attention_heads|n_heads?|(.*_)?num_heads|linear_num_value_heads", HEADS),
    (r"index(er)?_n_heads", HEADS),
    (r"qk_(nope|rope)_head_dim|rotary_dim", HEAD // 2),
    (r"(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size", HEAD),
    (r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|d_ff|dff|dim_ff|mlp_dim", 48),
    (r"d_inner|feed_forward_size|hidden_dim", 48),
    (r".*_(lora_)?rank|hc_lowrank|hidden_size_per_layer_input", 8),
    (r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num", 4),
    (r"num_experts_per_tok|moe_topk|moe_k|top_k_experts|n_group", 2),
    (r"topk_group", 1),
    (r"(.*_)?state_size|mamba_d_state|(mamba_)?chunk_size", 4),
    (r"sliding_window(_size)?|attention_window_size|window_size|index_topk", 4),
    (r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length", 64),
    (r"(conf_)?num_hidden_layers|depth|num_blocks|(en|de)coder_layers", LAYERS),
    (r"n_layers?|num_layers|num_(en|de)coder_layers", LAYERS),
]
_CHANCE = re.compile(
    r"drop(out|_path|_rate)|layerdrop|pdrop|jitter|mask_(time|feature)_prob"
)

_COUNT = "num_hidden_layers"
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_IMAGE = {"image_size": 16, "patch_size": 4}
_SOUND = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
_SOUND |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}  # type: ignore[dict-item]
# What the rules above leave too large or inconsistent, by the configuration's type.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4}
            | {"mrope_section": [2, 1, 1]}
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": None, "use_cache": False},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "sliding_window": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 48},
    "git_vision_model": {"image_size": 16, "patch_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD, "num_experts": 4, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": HEAD // 2},
    "ministral": {"head_dim": HEAD},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 4}
    | {"indexer_head_dim": HEAD, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    "xlstm": {"use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
    },
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 6},
    "vit": _IMAGE,
    "deit": _IMAGE,
    "beit": _IMAGE,
    "dinov2": _IMAGE,
    "swin": {**_IMAGE, "depths": [2, 1], "num_heads": [2, 4], "window_size": 2},
    "resnet": {"hidden_sizes": [8, 16], "depths": [1, 1]},
    "regnet": {"hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4},
    "convnext": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "patch_size": 2},
    "wav2vec2": _SOUND,
    "hubert": _SOUND,
    "wavlm": _SOUND,
    "audio-spectrogram-transformer": {"num_mel_bins": 16, "max_length": 36},
}


# The other families, by the class of their task.
OTHERS = {
    "MaskedLM": "albert bert deberta-v2 distilbert electra modernbert mpnet roberta",
    "Seq2SeqLM": "bart marian mt5 pegasus t5 t5gemma",
    "ImageClassification": "beit convnext deit dinov2 regnet resnet swin vit",
    "AudioClassification": "audio-spectrogram-transformer hubert wav2vec2 wavlm",
    "SpeechSeq2Seq": "whisper",
}


def find_size(rules: list[tuple[str, int]], name: str) -> int | None:
    return next((size for pattern, size in rules if re.fullmatch(pattern, name)), None)


def _choose_layers(values: dict[str, Any], count: int) -> dict[str, Any]:
    """Shortens the lists that have an item for each layer."""
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == count > LAYERS
    }
    if not lists:
        return {}
    kinds = [repr([each[i] for each in lists.values()]) for i in range(count)]
    kept = sorted({0, *(kinds.index(kind) for kind in kinds)})[:4]
    kept = kept if len(kept) > 1 else [0, 1]
    shortened = {name: [value[i] for i in kept] for name, value in lists.items()}
    return {**shortened, _COUNT: len(kept)}


@dataclasses.dataclass(frozen=True)
class Family:
    """A task, as in `AutoModelFor...`, and the type of a configuration."""

    task: str
    name: str

    def shrink_value(self, name: str, value: Any) -> Any:
        if type(value) is float and _CHANCE.search(name):
            return 0.0
        if re.search(r"token_(id|index)$", name):
            is_inside = type(value) is int and value < 3
            return value if value is None or is_inside else 2
        if type(value) is int and (size := find_size(_SIZES, name)) is not None:
            return min(size, value)
        return value

    def is_default(self, shrunk: Any, value: Any, declared: Any) -> bool:
        """Whether a setting can be left out. `declared` is its class's default."""
        return shrunk == value

    def find_settings(self, model_type: str) -> dict[str, Any]:
        return _SETTINGS.get(model_type, {})

    def shrink(self, default: Any) -> Any:
        kind = type(default)
        fields = {n: f.default for n, f in kind.__dataclass_fields__.items() if f.init}
        values = {
            name: vars(default).get(kind.attribute_map.get(name, name))
            for name in fields
        }
        settings = {}
        for name, value in values.items():
            if isinstance(value, transformers.PreTrainedConfig):
                settings[name] = self.shrink(value)
            # What the configuration derives is left for it to derive anew.
            elif fields[name] is not None:
                shrunk = self.shrink_value(name, value)
                if not self.is_default(shrunk, value, fields[name]):
                    settings[name] = shrunk
        if "kv_lora_rank" in fields:
            heads = (name for name in fields if name.endswith("num_key_value_heads"))
            settings |= dict.fromkeys(heads, HEADS)
        settings |= _choose_layers(
            values, vars(default).get(kind.attribute_map.get(_COUNT, _COUNT)) or 0
        )
        # A model may change its settings in place.
        return kind(**settings | copy.deepcopy(self.find_settings(kind.model_type)))

    def configure(self) -> Any:
        config = self.shrink(transformers.CONFIG_MAPPING[self.name]())
        if self.task == "CausalLM" and hasattr(config, "is_decoder"):
            config.is_decoder = True
        if self.name == "deit":
            config.architectures = ["DeiTForImageClassification"]
        if self.task == "Seq2SeqLM":
            config.decoder_start_token_id = 0
        if self.task.endswith("Classification"):
            config.num_labels = CLASSES
        return config

    def construct(self) -> Any:
        config = self.configure()
        if self.name.startswith("musicgen"):
            name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self.name]
            return getattr(transformers, name)(config.decoder)
        auto = getattr(transformers, f"AutoModelFor{self.task}")
        return auto.from_config(config, dtype=torch.float32)

    def build(self) -> nn.Module:
        """Seeded, in training mode, and with no parameter that is all zeros or ones."""
        with torch.device("meta"):
            count = self.construct().num_parameters()
        if count > 20_000_000:
            raise ValueError(f"it still has {count} parameters")
        torch.manual_seed(0)
        model: nn.Module = self.construct()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
        return model.train()

    def make_batch(self, seed: int, length: int) -> Batch:
        """Of two rows. The second row of a text is padded."""
        generator = torch.Generator().manual_seed(seed)
        tokens, targets = torch.randint(
            3, VOCABULARY // 2, (2, 2, length), generator=generator
        )
        classes = torch.randint(CLASSES, (2,), generator=generator)
        if self.task == "ImageClassification":
            return {
                "pixel_values": torch.randn(2, 3, 16, 16, generator=generator),
                "labels": classes,
            }
        if self.task == "AudioClassification":
            shape = (2, 36, 16) if self.name.startswith("audio-") else (2, 16 * length)
            return {
                "input_values": torch.randn(shape, generator=generator),
                "labels": classes,
            }
        if self.task == "SpeechSeq2Seq":
            return {
                "input_features": torch.randn(2, 8, 12, generator=generator),
                "labels": targets,
            }
        mask = torch.ones_like(tokens)
        mask[1, -2:] = 0
        labels = (tokens if self.task == "CausalLM" else targets).masked_fill(
            mask == 0, -100
        )
        batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
        if self.name.startswith("musicgen"):
            # Each row has four codebooks.
            batch["input_ids"] = tokens.repeat_interleave(4, 0)
            batch["labels"] = labels[..., None].repeat(1, 1, 4)
        if self.name == "git":
            batch["pixel_values"] = torch.randn(2, 3, 16, 16, generator=generator)
        return batch

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss


def list_families() -> list[Family]:
    listed = {
        "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **{task: names.split() for task, names in OTHERS.items()},
    }
    return [Family(task, name) for task, names in listed.items() for name in names]
