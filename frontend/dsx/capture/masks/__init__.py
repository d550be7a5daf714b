"""Puts flash, flex and variable-length attention in terms of masks. So they are
captured, and run on any device."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from dsx.capture.masks.formulas import BreakHere
from dsx.capture.masks.pytorch import patch_block_masks, patch_flex, patch_varlen
from dsx.capture.masks.transformers import patch_transformers


def list_attention_patches(
    is_active: Callable[[], bool], break_here: BreakHere, reads_values: bool
) -> Iterator[Any]:
    """For the libraries that have been imported."""
    if flex := sys.modules.get("torch.nn.attention.flex_attention"):
        yield from patch_block_masks(flex)
        yield from patch_flex(flex, break_here)
    if "torch.nn.attention.varlen" in sys.modules:
        yield patch_varlen(break_here)
    modeling = sys.modules.get("transformers.modeling_utils")
    masking = sys.modules.get("transformers.masking_utils")
    if modeling and masking:
        yield from patch_transformers(modeling, masking, is_active, reads_values)
