"""Tiny vision-language models: how their configurations shrink, beyond the rules in
tiny_models.py, and what their batches hold."""

import functools
import re
from typing import Any

import transformers
from torch import nn
from transformers.models.auto import modeling_auto

import tiny_images
from tiny_images import PATCH, SIDE, TOKEN
from tiny_models import HEAD, LAYERS, WIDTH, Batch, Family, find_size

# For the integer settings whose whole names match, ahead of the general rules.
_SIZES: list[tuple[str, int]] = [
    (r"image_size|resolution|max_img_size", SIDE),
    (r"patch_size", PATCH),
    (r"patch_embed_hidden_size", 3 * PATCH**2 - 2),
    (r"num_position_embeddings|num_patches", 16),
    (r"mm_tokens_per_image|num_query_tokens|latent_query_num|pos_emb_.*", 4),
    (r"pooling_kernel_size|resampler_depth", 2),
    (r"projection_dim|(.*_)?hidden_dim|(.*_)?(in|out)put_dim|.*_channels", WIDTH),
    (r"mm_embed_dim|output_proj_dims|latent_dim", WIDTH),
    (r"codebook_size|num_embeddings|position_embedding_size", 16),
    (r"max_position_embeddings|n_positions|max_seq_len", 256),
    (r"window_size", 2 * PATCH),
    (r"num_res_blocks|num_global_layers|max_num_tiles", 1),
    (r"insert_layer_id", 0),
]


def _rotate(*sections: int, **others: Any) -> dict[str, Any]:
    """For a model that splits a head among time, height and width."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | others}


_CODES = {"channel_multiplier": (1, 1, 1), "attn_resolutions": []}
_TILES = {"image_grid_pinpoints": [[16, 16]]}
_PLACEHOLDER = {"<image>": TOKEN}
_WIDE_CLIP = {"model_type": "clip_vision_model", "hidden_size": 64, "image_size": SIDE}
_WIDE_CLIP |= {
    "patch_size": PATCH,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
}
_SAM = {"downsample_channels": [WIDTH, WIDTH]}
# What the rules leave too large or inconsistent, by a pattern of configuration types.
_SETTINGS: dict[str, dict[str, Any]] = {
    "(qwen2_vl|qwen2_5_vl|qwen2_5_omni|qwen3_omni_moe|glm4v|glm_ocr|paddleocr_vl"
    "|cosmos3_edge|hunyuan_vl)_text": _rotate(2, 1, 1),
    "glm4v_moe_text": _rotate(2, 1, 1, partial_rotary_factor=1.0),
    "hy_v4_vl_text": _rotate(2, 1, 1) | {"qk_rope_head_dim": HEAD},
    "ernie4_5_vl_moe_text": _rotate(1, 1, 2) | {"moe_intermediate_size": [48, 16]},
    "hunyuan_vl_text": {"head_dim": HEAD},
    "qwen2_5_omni_thinker|qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "blip-2|instructblip|minicpm.*[^n]|nemotron_h_omni": {"image_token_id": TOKEN},
    "instructblipvideo": {"video_token_id": TOKEN},
    "molmo[23]": {"image_patch_id": TOKEN},
    "vision-encoder-decoder": {"pad_token_id": 0, "decoder_start_token_id": 0},
    "molmo[23]_vision": {"image_size": [SIDE] * 2},
    "molmo2_text": {"rope_scaling_layers": [0, 1]},
    "molmo[23]_adapter": {"vision_feature_layer": [0, 1]},
    "wavtokenizer_encoder": {"codebook_dim": WIDTH, "num_filters": 2},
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
    "unlimited_ocr_vision_encoder": {"patch_size": SIDE},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 48},
    "florence_vision": {"depths": [1], "patch_size": [7], "patch_stride": [4]}
    | {"patch_padding": [3], "patch_prenorm": [False], "embed_dim": [WIDTH]}
    | {"num_heads": [2], "num_groups": [2], "window_size": 2},
    "glm5_next_text": {"index_kpool": 2},
    "llava_next|llava_next_video|llava_onevision": _TILES,
    "granite4_vision": _TILES
    | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]}
    | {"spatial_target_layers": [1], "vision_config": _WIDE_CLIP},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "llama4_text": {"intermediate_size_mlp": 48, "moe_layers": [1]},
    "mllama_vision_model": {"supported_aspect_ratios": [[1, 1]]}
    | {"vision_output_dim": 2 * WIDTH, "intermediate_layers_indices": [0]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "muse_glimmer|muse_spark": {"out_hidden_size": 4 * WIDTH},
    "muse_spark_audio": {"hidden_sizes": (8, 8, 8, 8), "depths": (1, 1, 1, 1)},
    "radio": {"video_temporal_patch_size": 2},
    "step3p5": {"sliding_window": 4},
    "udop": {"decoder_start_token_id": 0},
    "vipllava": {"vision_feature_layer": [-2, -1]},
}


def _make_text(seed: int, length: int) -> Batch:
    return Family("CausalLM", "").make_batch(seed, length)


class VisionFamily(Family):
    """Each row of its batches has an image."""

    def shrink_value(self, name: str, value: Any) -> Any:
        if re.fullmatch(r"image_token_(id|index)", name):
            return TOKEN
        if name == "vision_start_token_id" and type(value) is int and value >= 3:
            return 1
        if isinstance(value, list | tuple):
            if name in ("image_size", "patch_size") and len(value) == 2:
                return [self.shrink_value(name, each) for each in value]
            if name.endswith(("_indexes", "_layers_indices")):
                return [LAYERS - 1]
        if type(value) is int and (size := find_size(_SIZES, name)) is not None:
            return min(size, value)
        return super().shrink_value(name, value)

    def is_default(self, shrunk: Any, value: Any, declared: Any) -> bool:
        # A part of the model may have other sizes than its class declares.
        return shrunk == (declared if type(value) is int else value)

    def find_settings(self, model_type: str) -> dict[str, Any]:
        settings = dict(super().find_settings(model_type))
        for pattern, own in _SETTINGS.items():
            if re.fullmatch(pattern, model_type):
                settings |= own
        return settings

    def configure(self) -> Any:
        kinds, parts = transformers.CONFIG_MAPPING, {}
        if self.name.startswith("gemma4"):
            # The default has no vision encoder.
            parts["vision_config"] = kinds[f"{self.name}_vision"]()
        return self.shrink(kinds[self.name](**parts))

    @functools.cached_property
    def _probe(self) -> tuple[nn.Module, tiny_images.Form]:
        model = self.build()
        return model, tiny_images.find_form(model, _make_text(0, 8))

    def make_batch(self, seed: int, length: int) -> Batch:
        model, form = self._probe
        return tiny_images.add_images(model, _make_text(seed, length), form, seed)


def list_families() -> list[Family]:
    names = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return [VisionFamily("ImageTextToText", name) for name in names]
