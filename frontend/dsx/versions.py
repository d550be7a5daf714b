"""Which releases of other libraries dsx can hook, and what differs between them."""

import importlib.metadata
from typing import Any

from torch._vendor.packaging.version import Version

from dsx.errors import Error

OLDEST = {
    "accelerate": "1.12",
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "safetensors": "0.8",
    "transformers": "5.3",
    "trl": "1.21",
}
"""Hooks rely on private names. So they take a library from the oldest release that is
tested, until its next major one."""


def require_version(distribution: str) -> None:
    oldest = OLDEST[distribution]
    found, least = Version(importlib.metadata.version(distribution)), Version(oldest)
    if found.major != least.major or found.release < least.release:
        raise Error(
            f"dsx cannot take over {distribution} {found}; install "
            f"'{distribution}>={oldest},<{least.major + 1}'"
        )


def get_loss_is_scaled(trainer: Any, stock: type) -> bool | None:
    """transformers heeds a Trainer's attribute from about 5.20 on."""
    name = "loss_is_scaled_for_ga"
    return getattr(trainer, name) if hasattr(stock, name) else None


def has_post_expert_norm(experts: Any) -> bool:
    """The early releases of transformers 5 have no such experts."""
    return getattr(experts, "has_post_expert_norm", False)


def may_map_files(load_config: Any) -> bool:
    """`from_pretrained` takes `disable_mmap` from transformers 5.6 on."""
    return not getattr(load_config, "disable_mmap", False)
