"""Tiny vision-language models of transformers, and batches with any images for them."""

import torch
import transformers

IMAGE, START, WORDS = 60, 61, 64
_TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_cache": False,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def _configure(family):
    if family == "llava":
        return transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**_VISION),
            text_config=transformers.LlamaConfig(**_TEXT),
            image_token_index=IMAGE,
        )
    if family == "gemma3":
        text = _TEXT | {
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        }
        return transformers.Gemma3Config(
            text_config=text,
            vision_config=_VISION,
            mm_tokens_per_image=4,
            image_token_index=IMAGE,
        )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 2,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    }
    return transformers.Qwen3VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config=vision,
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )


def build(family):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(_configure(family))
    # Gemma's projection starts as zeros, which would hide the tower's gradients.
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return model.train()


def _draw_image(family, generator):
    """Its pixels, its number of tokens, and for Qwen its grid of patches."""
    if family != "qwen3_vl":
        tokens = 16 if family == "llava" else 4
        return torch.randn(1, 3, 16, 16, generator=generator), tokens, None
    rows, columns = (2 * torch.randint(1, 4, (2,), generator=generator)).tolist()
    patches = torch.randn(rows * columns, 3 * 2 * 2 * 2, generator=generator)
    return patches, rows * columns // 4, [1, rows, columns]


def make_batch(family, seed, images):
    """Two padded rows, among which the `images` are dealt."""
    generator = torch.Generator().manual_seed(seed)

    def write():
        length = int(torch.randint(3, 7, (), generator=generator))
        return torch.randint(1, IMAGE, (length,), generator=generator).tolist()

    rows, pixels, grids = [write(), write()], [], []
    for number in range(images):
        image, tokens, grid = _draw_image(family, generator)
        rows[2 * number // images] += [START, *[IMAGE] * tokens, *write()]
        pixels.append(image)
        grids.append(grid)
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True)
    batch = {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill((ids == 0) | (ids == IMAGE), -100),
    }
    if family != "llava":
        kinds = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        batch[kinds] = (ids == IMAGE).long()
    if images:
        batch["pixel_values"] = torch.cat(pixels)
    if images and family == "qwen3_vl":
        batch["image_grid_thw"] = torch.tensor(grids)
    return batch
