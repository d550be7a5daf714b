"""Prints the body of docs/api.md, from the signatures and docstrings of dsx."""

import inspect
from typing import Any

import dsx
import dsx.hf

NAMES = [
    *("compile", "data_shard", "no_sync", "forward_backward", "gathered", "offloaded"),
    *("save", "load", "iter_weights", "explain", "metrics", "export", "initialize"),
    "register_sharding",
    *(f"optim.{name}" for name in sorted(dsx.optim.__all__)),
    *("nn.MoE", "data.Sampler", "data.Loader", "hf.Trainer", "lightning.Strategy"),
    *("checkpoint.make_storage_reader", "GradientBucket", "Error", "AnomalyError"),
]


def format_signature(value: Any) -> str:
    """Without annotations, which name private modules."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return ""
    signature = inspect.signature(value)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def format_docstring(text: str) -> str:
    """An indented `name: meaning` becomes an item of a list."""
    lines = []
    for line in inspect.cleandoc(text).splitlines():
        if line.startswith(" " * 8):
            line = f"  {line.strip()}"
        elif line.startswith(" " * 4):
            name, _, meaning = line.strip().partition(": ")
            line = f"- `{name}`: {meaning}"
        lines.append(line)
    return "\n".join(lines)


for name in NAMES:
    value: Any = dsx
    for part in name.split("."):
        value = getattr(value, part)
    print(f"\n## dsx.{name}\n\n```text\ndsx.{name}{format_signature(value)}\n```\n")
    text, has_options, _ = value.__doc__.partition("Options:")
    print(
        format_docstring(text) + "\nSee [the options](options.md)." * bool(has_options)
    )
