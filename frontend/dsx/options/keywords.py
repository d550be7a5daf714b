"""The keywords of `dsx.compile`. Those that reach the compiler are declared in
Options.proto, and the others here."""

import difflib
import json
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dsx.errors import Error
from dsx.native import runtime

Kind = tuple[tuple[Any, ...], str]
"""The types that a keyword takes, and how a message names them."""

_NUMBER: Kind = (numbers.Real,), "a number"
_TRUTH: Kind = (bool,), "True or False"
_STRING: Kind = (str,), "a string"
_PATH: Kind = (str, os.PathLike), "a path"
# By an option's name, or else by its type in Options.proto.
_KINDS: dict[str, Kind] = {
    "cut_at": ((list, tuple), "a list of module names"),
    "memory_budget": ((str, numbers.Real), 'a size such as "40GiB"'),
    "offload": ((str, list, tuple, set, frozenset), "a name, or a list of names"),
    "offload_dir": _PATH,
    "int32": ((numbers.Integral,), "a whole number"),
    "double": _NUMBER,
    "bool": _TRUTH,
}


class Keyword(NamedTuple):
    kind: Kind
    help: str
    # The page of docs/ that says more.
    page: str = ""
    default: Any = None
    choices: tuple[str, ...] = ()


def _find_kind(name: str, kind: str, choices: str) -> Kind:
    types, description = _KINDS.get(name) or _KINDS.get(kind, _STRING)
    return types, choices or description


def _read_default(kind: str, text: str | None, is_list: bool) -> Any:
    if text is None:
        return () if is_list else None
    return text if kind == "string" else json.loads(text)


COMPILER_OPTIONS = {
    name: Keyword(
        _find_kind(name, kind, choices),
        help,
        page,
        _read_default(kind, default, is_list),
    )
    for name, kind, is_list, default, help, page, choices, _ in runtime.declared_options
}
KEYWORDS = {
    name: COMPILER_OPTIONS[name]
    for name, *_, help, _, _, is_keyword in runtime.declared_options
    if help and is_keyword
} | {
    "loss_scale": Keyword(
        ((numbers.Real, Mapping), "a number, or a dict of its schedule"),
        "Under fp16, a fixed scale, or a dict of its schedule",
        "precision.md#the-loss-scale",
    ),
    "frozen_weights": Keyword(
        _STRING,
        "Holds the frozen weights of linear layers so, as for LoRA's base. Lossy",
        "precision.md#quantized-frozen-weights",
        choices=("int8", "nf4"),
    ),
    "broadcast_buffers": Keyword(
        _TRUTH,
        "As DDP's. With False, each data rank keeps its own buffers",
        "training.md#buffers",
        default=True,
    ),
    "comm_hook": Keyword(
        ((Callable,), "a function of one bucket"),
        "A function that averages each dsx.GradientBucket, in dsx's place",
        "compression.md#your-own-algorithm",
    ),
    "auto": Keyword(
        _TRUTH,
        "dsx chooses whichever of zero, shard_size, schedule, sp_mode, ep and "
        "recomputation are not given, by predicted time and memory",
        "planning.md#autotrue",
        default=False,
    ),
    "example": Keyword(
        ((Mapping, list, tuple), "a step's batch, or a list of micro-batches"),
        "The data of one whole step over all ranks, as a dict of the model's keywords "
        "or a list of those. With it, auto also chooses pp, sp and tp",
        "planning.md#autotrue",
    ),
    "cluster": Keyword(
        ((str, os.PathLike), 'a preset such as "h100", or a path'),
        "The rates that dsx judges costs by: a preset such as h100, or a file from dsx "
        "calibrate. By default auto measures them, and other compiles take the GPU's "
        "preset",
        "planning.md#clusters",
    ),
    "weights": Keyword(
        ((str, os.PathLike, list, tuple), "a path, or a list of paths"),
        "Safetensors files or a model's folder, for a model on the meta device",
        "checkpoints.md#starting-from-the-meta-device",
    ),
    "fullgraph": Keyword(
        _TRUTH, "A graph break is an error", "graph-breaks.md", default=False
    ),
    "cuda_graphs": Keyword(
        _TRUTH,
        "On a GPU, steps whose shape repeats are replayed as CUDA graphs",
        "gpu.md#cuda-graphs",
        default=False,
    ),
    "transport": Keyword(
        _STRING,
        "How ranks talk: auto, which is the default, nccl, shm or gloo",
        "runtime.md",
        default="auto",
        choices=("auto", "shm", "gloo", "nccl"),
    ),
    "timeout": Keyword(
        _NUMBER, "Seconds to wait for another rank, 1800 by default", default=1800.0
    ),
    "dump_dir": Keyword(_PATH, "A folder for the IR after each phase", "compiler.md"),
}
DEFAULTS = {name: each.default for name, each in (COMPILER_OPTIONS | KEYWORDS).items()}


def check_keyword(name: str, value: object) -> None:
    if name not in KEYWORDS:
        close = difflib.get_close_matches(name, KEYWORDS, n=1)
        hint = f"did you mean `{close[0]}`? " if close else ""
        raise Error(
            f"dsx.compile has no option `{name}`; {hint}"
            f"The options are {', '.join(KEYWORDS)}"
        )
    if value is None:
        return
    (kinds, description), choices = KEYWORDS[name].kind, KEYWORDS[name].choices
    if not isinstance(value, kinds) or isinstance(value, bool) != (bool in kinds):
        raise Error(f"{name}={value!r} must be {description}")
    if choices and value not in choices:
        raise Error(
            f"{name}={value!r} is unknown; use {' or '.join(map(repr, choices))}"
        )
