"""Tiny vision-language models: how their configurations shrink, beyond the rules in
tiny_models.py, and what their batches hold."""

import functools
import importlib
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

import tiny_images
from tiny_images import PATCH, SIDE, TOKEN
from tiny_models import HEAD, HEADS, LAYERS, VOCABULARY, WIDTH, Batch, Family, find_size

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
# Models of timm, whose sizes are not in the configuration.
_FASTVIT = {
    "model_type": "timm_wrapper",
    "architecture": "fastvit_mci3",
    "hidden_size": WIDTH,
    "initializer_range": 0.5,
    "model_args": {"inference_mode": True, "cls_ratio": 1, "layers": [1] * 4}
    | {"embed_dims": [16, WIDTH, WIDTH, WIDTH]}
    | {"downsamples": [False, True, False, False]},
}
_PERCEPTION_ENCODER = {
    "model_type": "timm_wrapper",
    "architecture": "vit_pe_core_large_patch14_336",
    "model_args": {"embed_dim": WIDTH, "depth": LAYERS, "num_heads": HEADS}
    | {"img_size": SIDE, "patch_size": PATCH, "ref_feat_shape": (4, 4)}
    | {"global_pool": "", "use_post_transformer_norm": False, "init_values": 0.1},
}
# A block of each kind, in timm's notation.
_MOBILENET_STAGES = [
    ["er_r1_k3_s2_e2_c16"],
    ["uir_r1_a3_k5_s2_e2_c16", "mqa_r1_k3_h2_v2_s1_d8_c16", "uir_r1_a0_k0_s1_e2_c16"],
]
_SAM = {"downsample_channels": [WIDTH, WIDTH]}
# What the rules leave too large or inconsistent, by a pattern of configuration types.
# `initializer_range` is raised where an image would change the loss too little to show.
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
    "molmo[23]_adapter": {"vision_feature_layer": [0, 1], "initializer_range": 0.2},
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
    "fast_vlm": {"vision_config": _FASTVIT},
    "perception_lm": {
        "vision_config": _PERCEPTION_ENCODER,
        "projector_pooling_ratio": 2,
    },
    # The encoder's width is fixed. Its tokens follow the text's, then the audio's.
    "gemma3n_vision": {"hidden_size": 2048, "vocab_offset": TOKEN, "vocab_size": 4},
    "gemma3n_audio": {"vocab_offset": TOKEN + 4, "vocab_size": 4},
    "gemma3n": {"vision_soft_tokens_per_image": 4},
    "evolla": {"aligner_num_add_layers": 1, "resampler_num_latents": 4}
    | {"resampler_heads": HEADS, "resampler_dim_head": HEAD},
    "ovis2_5": {"vision_start_token_id": 1, "image_start_token_id": 1},
    "bert": {"is_decoder": True, "add_cross_attention": True},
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


class VisionFamily(Family):
    """Each row of its batches has an image, unless a subclass says otherwise."""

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

    def make_text(self, seed: int, length: int) -> Batch:
        """What the images are added to."""
        return Family("CausalLM", "").make_batch(seed, length)

    def find_image_reader(self, model: Any) -> nn.Module:
        """The module whose `forward` names the arguments for images."""
        return model

    @functools.cached_property
    def _probe(self) -> tuple[nn.Module, tiny_images.Form]:
        model = self.build()
        reader = self.find_image_reader(model)
        loss = functools.partial(self.compute_loss, model)
        return reader, tiny_images.find_form(reader, self.make_text(0, 8), loss)

    def make_batch(self, seed: int, length: int) -> Batch:
        reader, form = self._probe
        return tiny_images.add_images(reader, self.make_text(seed, length), form, seed)


class _Gemma3n(VisionFamily):
    def configure(self) -> Any:
        # The other families run without timm.
        blocks = importlib.import_module("timm.models._efficientnet_builder")
        config = super().configure()
        config.vision_config.model_args = {
            "block_args": blocks.decode_arch_def(_MOBILENET_STAGES),
            "stem_size": 8,
            "msfa_output_resolution": 2,
            "layer_scale_init_value": 0.1,
        }
        return config


class _Ovis(VisionFamily):
    """A token must end each image."""

    def make_text(self, seed: int, length: int) -> Batch:
        text = super().make_text(seed, length)
        text["input_ids"][:, tiny_images.PLACE] = self.configure().image_end_token_id
        return text


class _DiffusionGemma(VisionFamily):
    """It denoises a block of tokens that follows the prompt, and computes no loss."""

    def find_image_reader(self, model: Any) -> nn.Module:
        return model.model.encoder

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        prompt = {name: x for name, x in batch.items() if name != "labels"}
        clean = batch["labels"][:, -6:-2]
        noisy = clean.index_fill(1, torch.tensor([1, 3]), VOCABULARY - 1)
        mask = torch.cat([batch["attention_mask"], torch.ones_like(clean)], 1)
        output = model(**prompt, decoder_input_ids=noisy, decoder_attention_mask=mask)
        return nn.functional.cross_entropy(output.logits.mT, clean)


class _RobotPolicy(VisionFamily):
    """It learns actions by flow matching. The batch holds the noise and the time step,
    which each copy of the model would otherwise draw for itself."""

    def make_batch(self, seed: int, length: int) -> Batch:
        config, tokens = self.configure(), (SIDE // PATCH) ** 2
        actions = (2, config.chunk_size, config.max_action_dim)
        shapes = {"actions": actions, "noise": actions, "timestep": (2,)}
        shapes["pixel_values"] = (2, 1, 3, SIDE, SIDE)
        if hasattr(config, "max_state_dim"):
            shapes["state"] = (2, config.max_state_dim)
        generator = torch.Generator().manual_seed(seed)
        batch = {n: torch.rand(x, generator=generator) for n, x in shapes.items()}
        batch["pixel_attention_mask"] = torch.ones(2, 1, dtype=torch.bool)
        text = self.make_text(seed, tokens + length)
        text["input_ids"][:, :tokens] = TOKEN
        del text["labels"]
        return text | batch


class _Evolla(VisionFamily):
    """It reads a protein where the others read an image."""

    def construct(self) -> Any:
        # The auto class lists it, but does not recognize its configuration.
        return transformers.EvollaForProteinText2Text(self.configure())

    def make_batch(self, seed: int, length: int) -> Batch:
        protein = self.make_text(seed + 100, length + 3)
        return self.make_text(seed, length) | {
            f"protein_{name}": protein[name] for name in ("input_ids", "attention_mask")
        }


class _TextOnly(VisionFamily):
    """It is listed with the others, but has no vision encoder."""

    def make_batch(self, seed: int, length: int) -> Batch:
        return self.make_text(seed, length)


_SPECIAL: dict[str, type[VisionFamily]] = {
    "diffusion_gemma": _DiffusionGemma,
    "evolla": _Evolla,
    "gemma3n": _Gemma3n,
    "mistral4": _TextOnly,
    "ovis2_5": _Ovis,
    "pi0": _RobotPolicy,
    "pi05": _RobotPolicy,
}


def list_families() -> list[Family]:
    names = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return [_SPECIAL.get(name, VisionFamily)("ImageTextToText", name) for name in names]
