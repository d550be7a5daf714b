"""`deepspeed.moe.utils`. dsx knows an expert's parameters by their layout, so its
optimizers need no groups of their own for them."""

from collections.abc import Iterable
from typing import Any

__all__ = ["split_params_into_different_moe_groups_for_optimizer"]


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Iterable[dict[str, Any]], max_group_size: Any = None
) -> list[dict[str, Any]]:
    groups = [param_groups] if isinstance(param_groups, dict) else param_groups
    return [group | {"params": list(group["params"])} for group in groups]
