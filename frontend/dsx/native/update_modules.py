"""The frame of the small modules that work on state and hold no model."""

from collections.abc import Sequence

import torch

from dsx.errors import Error

_ELEMENTS = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}


def format_element(dtype: torch.dtype) -> str:
    if dtype not in _ELEMENTS:
        raise Error(f"dsx.optim cannot update parameters of {dtype}; use torch.optim")
    return _ELEMENTS[dtype]


def write_module(lines: Sequence[str], mesh: Sequence[tuple[str, int]]) -> str:
    """A module whose one function, `@update`, is `lines`."""
    header = "dsx.format = 1 : i64"
    if mesh:
        axes = ", ".join(f"{name} = {size}" for name, size in mesh)
        header += f", dsx.mesh = #dsx.mesh<{axes}>"
    body = "".join(f"    {line}\n" for line in lines)
    return f"module attributes {{{header}}} {{\n  dsx.func @update {{\n{body}  }}\n}}\n"
