"""Batches with images for tiny vision-language models.

Their processors need packages that dsx does not depend on. So a model is tried on each
of the forms that images are passed in, with each number of placeholder tokens.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

SIDE, PATCH, TOKEN = 16, 4, 48
# How many tokens of a row come before its image.
PLACE = 2
_MOST_TOKENS = 150
# Of patches, for the models that take any size.
GRIDS = ((4, 4), (4, 8))
Batch = dict[str, Any]
Loss = Callable[[Batch], Tensor]


class Form(NamedTuple):
    """An index into `_list_forms`, and the tokens for an image of each of `GRIDS`."""

    number: int
    tokens: tuple[int, ...]


def _list_forms(rows: int, columns: int) -> Iterator[Batch]:
    """Two images. A tuple stands for random values of that shape. A form is for the
    models that take all of its arguments."""
    count, area = rows * columns, 3 * PATCH * PATCH
    height, width = PATCH * rows, PATCH * columns

    def twice(*values: Any) -> Tensor:
        return torch.tensor([values] * 2)

    grid = {"image_grid_thw": twice(1, rows, columns)}
    for shape in ((2 * area,), (area,), (3, PATCH, PATCH), (2, PATCH, PATCH, 3)):
        yield {"pixel_values": (2 * count, *shape), **grid}
    yield {"pixel_values": (2 * count, 2 * PATCH, 2 * PATCH, 3), **grid}
    yield {"pixel_values": (2 * count, area), "image_grid_hw": twice(rows, columns)}
    places = torch.cartesian_prod(torch.arange(columns), torch.arange(rows))
    for size in (area, 4 * area):
        pixels = {"pixel_values": (2, count, size)}
        yield {**pixels, "image_position_ids": places.repeat(2, 1, 1)}
    yield {
        "pixel_values": (2, count, area),
        "spatial_shapes": twice(rows, columns),
        "pixel_attention_mask": torch.ones(2, count, dtype=torch.long),
    }
    yield {
        "pixel_values": (1, 3, PATCH, 2 * count * PATCH),
        "target_sizes": twice(rows, columns),
    }
    # Square crops side by side. A token pools four patches.
    crops = count // 16
    pooled = {
        "pixel_values": (2 * crops, 16, area),
        "image_token_pooling": torch.arange(count).view(-1, 4).repeat(2, 1),
        "image_grids": twice(rows // 2, columns // 2, 0, 0),
        "image_num_crops": torch.tensor([crops] * 2),
    }
    yield pooled
    in_frame = torch.cartesian_prod(*map(torch.arange, (1, rows, columns)))
    yield {**pooled, "image_position_ids": in_frame.view(crops, 16, 3).repeat(2, 1, 1)}
    yield {"image_patches": (2, count, area)}
    yield {"flattened_patches": (2, count, area)}
    yield {"pixel_values": (2, 3, height, width), "image_sizes": twice(height, width)}
    square = (3, SIDE, SIDE)
    yield {"pixel_values_images": (2, *square)}
    yield {"pixel_values": (2, *square), "high_res_pixel_values": (2, *square)}
    yield {"pixel_values": (2, 2, *square), "image_sizes": twice(SIDE, SIDE)}
    yield {
        "pixel_values": (2, 1, 1, *square),
        "aspect_ratio_ids": twice(1),
        "aspect_ratio_mask": twice([1]),
    }
    yield {"pixel_values": (2, 1, *square), "pixel_attention_mask": twice(True)}
    for leading in ((2,), (2, 1), (2, 4)):
        yield {"pixel_values": (*leading, *square)}
    yield {"pixel_values": (2 * count, 2, PATCH, PATCH, 3)}


def add_images(model: Any, text: Batch, form: Form, seed: int) -> Batch:
    """One in each of the two rows."""
    generator = torch.Generator().manual_seed(seed)
    size = (seed + seed // 2) % len(GRIDS)
    images = list(_list_forms(*GRIDS[size]))[form.number]
    extra = {
        name: torch.rand(x, generator=generator) if isinstance(x, tuple) else x
        for name, x in images.items()
    }
    if "flattened_patches" in extra:
        places = torch.cartesian_prod(*map(torch.arange, GRIDS[size]))
        extra["flattened_patches"][..., :2] = places + 1
    batch = dict(text)
    if count := form.tokens[size]:
        start = getattr(model.config, "vision_start_token_id", None) or 3
        rows = {"input_ids": [start, *[TOKEN] * count], "attention_mask": [1]}
        for name, values in batch.items():
            middle = torch.tensor(rows.get(name, [-100])).expand(2, count + 1)
            batch[name] = torch.cat([values[:, :PLACE], middle, values[:, PLACE:]], 1)
    ids = batch["input_ids"]
    kinds, ones = (ids == TOKEN).long(), torch.ones_like(ids)
    extra |= dict.fromkeys(
        ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"), kinds
    )
    extra |= {
        "image_embeds_position_mask": kinds,
        "image_attention_mask": ones[..., None],
        "cross_attention_mask": ones[..., None, None],
        "image_merge_sizes": torch.tensor([2, 2]),
        "qformer_input_ids": text["input_ids"],
        "bbox": torch.rand(*ids.shape, 4, generator=generator),
    }
    names = inspect.signature(model.forward).parameters
    if "input_ids" not in names:
        batch = {"labels": batch["labels"]}
    return batch | {name: x for name, x in extra.items() if name in names}


def _count_tokens(model: Any, text: Batch, loss: Loss, index: int, size: int) -> int:
    """The fewest with which the loss depends on the image."""
    last = odd = None
    for count in range(_MOST_TOKENS):
        form = Form(index, (count,) * len(GRIDS))
        try:
            losses = [
                loss(add_images(model, text, form, seed))
                for seed in (size, size + 4 * len(GRIDS))
            ]
        except Exception as error:
            if str(error) == last and count > 2:
                raise
            last = str(error)
            # Most count the tokens first, and then get further with the right number.
            odd = odd if "tokens" in last or count < 2 else last
            continue
        if (losses[0] - losses[1]).abs() > 0:
            return count
        if count > 2:
            break
    raise ValueError(odd or last or "the images do not change the loss")


@torch.no_grad()
def find_form(model: Any, text: Batch, loss: Loss) -> Form:
    """`model` is the module whose arguments name the images. Raises the errors of
    `loss` if it takes no form."""
    errors: dict[str, None] = {}
    names = inspect.signature(model.forward).parameters.keys()
    for index, images in enumerate(_list_forms(*GRIDS[0])):
        if not images.keys() <= names:
            continue
        try:
            sizes = range(len(GRIDS))
            return Form(
                index, tuple(_count_tokens(model, text, loss, index, n) for n in sizes)
            )
        except Exception as error:
            errors[" ".join(str(error).split())[:160]] = None
    raise ValueError(f"it takes no form of image: {'; '.join(errors)}")
