"""safetensors reads the memory of tensors, and takes those in one storage for ties."""

import functools
import sys
from typing import Any

from dsx.model.state_dicts import bring_to_host, show_ties
from dsx.versions import require_version


def take_over() -> None:
    require_version("safetensors")
    library: Any = sys.modules["safetensors.torch"]
    flatten, find_ties = library._flatten_as_ptr, library._remove_duplicate_names

    @functools.wraps(flatten)
    def flatten_whole(tensors: Any, kept_alive: list[Any]) -> Any:
        if isinstance(tensors, dict):
            kept_alive.append(tensors := bring_to_host(tensors))
        return flatten(tensors, kept_alive)

    library._flatten_as_ptr = flatten_whole
    library._remove_duplicate_names = lambda state, **keywords: find_ties(
        show_ties(state), **keywords
    )
