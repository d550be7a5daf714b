"""Tiny models of the families in transformers, made by shrinking each default
configuration. The layers that are kept include one of each kind."""

import functools
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

import tiny_images

VOCABULARY = 96
CLASSES = 3
_WIDTH, _HEADS, _HEAD, _LAYERS = 32, 4, 8, 2

# For the integer settings whose whole names match. The first match counts.
_SIZES: list[tuple[str, int]] = [
    (r"(.*_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab", VOCABULARY),
    (r"ngram_vocab_size_base", VOCABULARY),
    (r"(.*_)?(hidden_size|embed_dim|embedding_size)|d_model|n_embd|emb_dim", _WIDTH),
    (r"embedding_dim|word_embed_proj_dim|lru_width|dim|hidden_size_global", _WIDTH),
    (r"adapter_(in|out)(_dim|put_size)", _WIDTH),
    (r"(swa_)?num_key_value_heads|num_kv_heads|linear_num_key_heads", 2),
    (r"(.*_)?attention_heads|n_heads?|(.*_)?num_heads|linear_num_value_heads", _HEADS),
    (r"index(er)?_n_heads", _HEADS),
    (r"qk_(nope|rope)_head_dim|rotary_dim", _HEAD // 2),
    (r"(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size", _HEAD),
    (r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|d_ff|dff|dim_ff|mlp_dim", 48),
    (r"d_inner|feed_forward_size|hidden_dim", 48),
    (r".*_(lora_)?rank|hc_lowrank|hidden_size_per_layer_input", 8),
    (r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num", 4),
    (r"num_experts_per_tok|moe_topk|moe_k|top_k_experts|n_group", 2),
    (r"topk_group", 1),
    (r"(.*_)?state_size|mamba_d_state|(mamba_)?chunk_size", 4),
    (r"sliding_window(_size)?|attention_window_size|window_size|index_topk", 4),
    (r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length", 64),
    (r"(conf_)?num_hidden_layers|depth|num_blocks|(en|de)coder_layers", _LAYERS),
    (r"n_layers?|num_layers|num_(en|de)coder_layers", _LAYERS),
]
# The same for a vision-language model, ahead of those.
_VISION_SIZES: list[tuple[str, int]] = [
    (r"image_size|resolution|max_img_size", tiny_images.SIDE),
    (r"patch_size", tiny_images.PATCH),
    (r"patch_embed_hidden_size", 3 * tiny_images.PATCH**2 - 2),
    (r"num_position_embeddings|num_patches", 16),
    (r"mm_tokens_per_image|num_query_tokens|latent_query_num|pos_emb_.*", 4),
    (r"pooling_kernel_size|resampler_depth", 2),
    (r"projection_dim|(.*_)?hidden_dim|(.*_)?(in|out)put_dim|.*_channels", _WIDTH),
    (r"mm_embed_dim|output_proj_dims|latent_dim", _WIDTH),
    (r"codebook_size|num_embeddings|position_embedding_size", 16),
    (r"max_position_embeddings|n_positions|max_seq_len", 256),
    (r"window_size", 2 * tiny_images.PATCH),
    (r"num_res_blocks|num_global_layers|max_num_tiles", 1),
    (r"insert_layer_id", 0),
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
        "ffn_config": {"hidden_size": _WIDTH, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": None, "use_cache": False},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "sliding_window": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 48},
    "git_vision_model": {"image_size": 16, "patch_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": _HEAD},
    "hunyuan_v1_moe": {"head_dim": _HEAD, "num_experts": 4, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": _HEAD // 2},
    "ministral": {"head_dim": _HEAD},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 4}
    | {"indexer_head_dim": _HEAD, "indexer_compress_ratio": 2},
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


def _rotate(*sections: int, **others: Any) -> dict[str, Any]:
    """For a model that splits a head among time, height and width."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | others}


_CODES = {"channel_multiplier": (1, 1, 1), "attn_resolutions": []}
_TILES = {"image_grid_pinpoints": [[16, 16]]}
_PLACEHOLDER = {"<image>": tiny_images.TOKEN}
_WIDE_CLIP = {"model_type": "clip_vision_model", "hidden_size": 64, **_IMAGE}
_WIDE_CLIP |= {
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
}
_SAM = {"downsample_channels": [_WIDTH, _WIDTH]}
# The same for the parts of vision-language models, by a pattern of types.
_VISION_SETTINGS: dict[str, dict[str, Any]] = {
    "(qwen2_vl|qwen2_5_vl|qwen2_5_omni|qwen3_omni_moe|glm4v|glm_ocr|paddleocr_vl"
    "|cosmos3_edge|hunyuan_vl)_text": _rotate(2, 1, 1),
    "glm4v_moe_text": _rotate(2, 1, 1, partial_rotary_factor=1.0),
    "hy_v4_vl_text": _rotate(2, 1, 1) | {"qk_rope_head_dim": _HEAD},
    "ernie4_5_vl_moe_text": _rotate(1, 1, 2) | {"moe_intermediate_size": [48, 16]},
    "hunyuan_vl_text": {"head_dim": _HEAD},
    "qwen2_5_omni_thinker|qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "blip-2|instructblip|minicpm.*[^n]|nemotron_h_omni": {
        "image_token_id": tiny_images.TOKEN
    },
    "instructblipvideo": {"video_token_id": tiny_images.TOKEN},
    "molmo[23]": {"image_patch_id": tiny_images.TOKEN},
    "vision-encoder-decoder": {"pad_token_id": 0, "decoder_start_token_id": 0},
    "molmo[23]_vision": {"image_size": [tiny_images.SIDE] * 2},
    "molmo2_text": {"rope_scaling_layers": [0, 1]},
    "molmo[23]_adapter": {"vision_feature_layer": [0, 1]},
    "wavtokenizer_encoder": {"codebook_dim": _WIDTH, "num_filters": 2},
    "apertus1p5": {"image_token_offset": 56, "audio_token_offset": 72},
    "apertus1p5_vision_tokenizer|chameleon_vqgan|emu3_vqgan": _CODES,
    "chameleon": {
        "vocabulary_map": _PLACEHOLDER
        | {f"IMGIMG{'AB'[n // 10]}{chr(65 + n % 10)}Z": 56 + n for n in range(16)}
    },
    "emu3": {
        "vocabulary_map": _PLACEHOLDER
        | {"<|extra_200|>": 2}
        | {f"<|visual token {n:06}|>": 56 + n for n in range(16)}
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "n_group": 1}
    | {"topk_group": 1, "num_experts_per_tok": 2},
    "deepseek_ocr2_sam_vision_model|unlimited_ocr_sam_vision_model": _SAM,
    "unlimited_ocr_vision_encoder": {"patch_size": tiny_images.SIDE},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 48},
    "florence_vision": {"depths": [1], "patch_size": [7], "patch_stride": [4]}
    | {"patch_padding": [3], "patch_prenorm": [False], "embed_dim": [_WIDTH]}
    | {"num_heads": [2], "num_groups": [2], "window_size": 2},
    "glm5_next_text": {"index_kpool": 2},
    "llava_next|llava_next_video|llava_onevision": _TILES,
    "granite4_vision": _TILES
    | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]}
    | {"spatial_target_layers": [1], "vision_config": _WIDE_CLIP},
    "llama4_vision_model": {"intermediate_size": 4 * _WIDTH},
    "llama4_text": {"intermediate_size_mlp": 48, "moe_layers": [1]},
    "mllama_vision_model": {"supported_aspect_ratios": [[1, 1]]}
    | {"vision_output_dim": 2 * _WIDTH, "intermediate_layers_indices": [0]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "muse_glimmer|muse_spark": {"out_hidden_size": 4 * _WIDTH},
    "muse_spark_audio": {"hidden_sizes": (8, 8, 8, 8), "depths": (1, 1, 1, 1)},
    "radio": {"video_temporal_patch_size": 2},
    "step3p5": {"sliding_window": 4},
    "udop": {"decoder_start_token_id": 0},
    "vipllava": {"vision_feature_layer": [-2, -1]},
}

VISION_LANGUAGE = "ImageTextToText"
# The other families, by the class of their task.
OTHERS = {
    "MaskedLM": "albert bert deberta-v2 distilbert electra modernbert mpnet roberta",
    "Seq2SeqLM": "bart marian mt5 pegasus t5 t5gemma",
    "ImageClassification": "beit convnext deit dinov2 regnet resnet swin vit",
    "AudioClassification": "audio-spectrogram-transformer hubert wav2vec2 wavlm",
    "SpeechSeq2Seq": "whisper",
}


def list_families() -> list[tuple[str, str]]:
    """Pairs of a task and the type of a configuration."""
    listed = {
        "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        VISION_LANGUAGE: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        **{task: names.split() for task, names in OTHERS.items()},
    }
    return [(task, name) for task, names in listed.items() for name in names]


def _shrink_value(name: str, value: Any, has_images: bool) -> Any:
    if type(value) is float and _CHANCE.search(name):
        return 0.0
    if has_images and re.fullmatch(r"image_token_(id|index)", name):
        return tiny_images.TOKEN
    if re.search(r"token_(id|index)$", name):
        is_inside = type(value) is int and value < 3
        if value is None or is_inside:
            return value
        return 1 if has_images and name == "vision_start_token_id" else 2
    if has_images and isinstance(value, list | tuple):
        if name in ("image_size", "patch_size") and len(value) == 2:
            return [_shrink_value(name, each, True) for each in value]
        if name.endswith(("_indexes", "_layers_indices")):
            return [_LAYERS - 1]
    if type(value) is int:
        rules = _VISION_SIZES * has_images + _SIZES
        sizes = (size for pattern, size in rules if re.fullmatch(pattern, name))
        return min(next(sizes, value), value)
    return value


def _choose_layers(values: dict[str, Any], count: int) -> dict[str, Any]:
    """Shortens the lists that have an item for each layer."""
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == count > _LAYERS
    }
    if not lists:
        return {}
    kinds = [repr([each[i] for each in lists.values()]) for i in range(count)]
    kept = sorted({0, *(kinds.index(kind) for kind in kinds)})[:4]
    kept = kept if len(kept) > 1 else [0, 1]
    shortened = {name: [value[i] for i in kept] for name, value in lists.items()}
    return {**shortened, _COUNT: len(kept)}


def _shrink(default: Any, has_images: bool) -> Any:
    kind = type(default)
    fields = {n: f.default for n, f in kind.__dataclass_fields__.items() if f.init}
    values = {
        name: vars(default).get(kind.attribute_map.get(name, name)) for name in fields
    }
    settings = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrink(value, has_images)
        # What the configuration derives is left for it to derive anew.
        elif fields[name] is not None:
            # A part of a vision-language model may have other defaults than its class.
            usual = fields[name] if has_images and type(value) is int else value
            if (shrunk := _shrink_value(name, value, has_images)) != usual:
                settings[name] = shrunk
    if "kv_lora_rank" in fields:
        heads = (name for name in fields if name.endswith("num_key_value_heads"))
        settings |= dict.fromkeys(heads, _HEADS)
    settings |= _choose_layers(
        values, vars(default).get(kind.attribute_map.get(_COUNT, _COUNT)) or 0
    )
    settings |= _SETTINGS.get(kind.model_type, {})
    for pattern, own in _VISION_SETTINGS.items() if has_images else ():
        settings |= own if re.fullmatch(pattern, kind.model_type) else {}
    return kind(**settings)


def configure(task: str, family: str) -> Any:
    kinds = transformers.CONFIG_MAPPING
    # The default has no images.
    is_blind = task == VISION_LANGUAGE and family.startswith("gemma4")
    parts = {"vision_config": kinds[f"{family}_vision"]()} if is_blind else {}
    config = _shrink(kinds[family](**parts), task == VISION_LANGUAGE)
    if task == "CausalLM" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if family == "deit":
        config.architectures = ["DeiTForImageClassification"]
    if task == "Seq2SeqLM":
        config.decoder_start_token_id = 0
    if task.endswith("Classification"):
        config.num_labels = CLASSES
    return config


def _construct(task: str, family: str) -> Any:
    config = configure(task, family)
    if family.startswith("musicgen"):
        name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]
        return getattr(transformers, name)(config.decoder)
    auto = getattr(transformers, f"AutoModelFor{task}")
    return auto.from_config(config, dtype=torch.float32)


def build(task: str, family: str) -> nn.Module:
    """Seeded, in training mode, and with no parameter that is all zeros or ones."""
    with torch.device("meta"):
        count = _construct(task, family).num_parameters()
    if count > 20_000_000:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model: nn.Module = _construct(task, family)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.train()


@functools.cache
def _find_form(family: str) -> tuple[nn.Module, tiny_images.Form]:
    model = build(VISION_LANGUAGE, family)
    return model, tiny_images.find_form(model, make_batch("CausalLM", "", 0, 8))


def make_batch(
    task: str, family: str, seed: int, length: int
) -> dict[str, torch.Tensor]:
    """Of two rows. The second row of a text is padded."""
    if task == VISION_LANGUAGE:
        model, form = _find_form(family)
        text = make_batch("CausalLM", "", seed, length)
        return tiny_images.add_images(model, text, form, seed)
    generator = torch.Generator().manual_seed(seed)
    tokens, targets = torch.randint(
        3, VOCABULARY // 2, (2, 2, length), generator=generator
    )
    classes = torch.randint(CLASSES, (2,), generator=generator)
    if task == "ImageClassification":
        return {
            "pixel_values": torch.randn(2, 3, 16, 16, generator=generator),
            "labels": classes,
        }
    if task == "AudioClassification":
        shape = (2, 36, 16) if family.startswith("audio-") else (2, 16 * length)
        return {
            "input_values": torch.randn(shape, generator=generator),
            "labels": classes,
        }
    if task == "SpeechSeq2Seq":
        return {
            "input_features": torch.randn(2, 8, 12, generator=generator),
            "labels": targets,
        }
    mask = torch.ones_like(tokens)
    mask[1, -2:] = 0
    labels = (tokens if task == "CausalLM" else targets).masked_fill(mask == 0, -100)
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    if family.startswith("musicgen"):
        # Each row has four codebooks.
        batch["input_ids"] = tokens.repeat_interleave(4, 0)
        batch["labels"] = labels[..., None].repeat(1, 1, 4)
    if family == "git":
        batch["pixel_values"] = torch.randn(2, 3, 16, 16, generator=generator)
    return batch
