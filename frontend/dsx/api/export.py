"""Writes a model's training step as `model.mlir`, the input of `dsx-opt`."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from dsx.capture import capture
from dsx.errors import Error


def export(
    model: nn.Module, batch: Mapping[str, Any], path: str | os.PathLike[str]
) -> None:
    """Captures `model(**batch)` and its backward. The model may be on `meta`."""
    if not isinstance(batch, Mapping):
        raise Error(
            f"the batch is a {type(batch).__name__}; "
            "pass a dict of the forward's keyword arguments"
        )
    graph = capture(model, batch)
    for remark in graph.remarks:
        warnings.warn(remark, stacklevel=2)
    try:
        Path(path).write_text(graph.mlir())
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
