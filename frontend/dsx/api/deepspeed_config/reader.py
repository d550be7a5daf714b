"""A configuration from a dict, a file or base64 text, with today's names for keys."""

import base64
import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hjson

from dsx import limits
from dsx.api.deepspeed_config.keys import ZERO
from dsx.api.deepspeed_config.values import FLAG, is_auto
from dsx.errors import Error

Source = Mapping[str, Any] | str | os.PathLike[str]

_PREFIX = "stage3_"
_ZERO_NAMES = {key.removeprefix(_PREFIX): key for key in ZERO if _PREFIX in key} | {
    "stage3_gather_fp16_weights_on_model_save": (
        "stage3_gather_16bit_weights_on_model_save"
    )
}
_OFFLOAD_FLAGS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}
_TOO_DEEP = (
    f"nests deeper than the limit of {limits.CONFIGURATION_NESTING} levels; flatten it"
)


class _Pairs(list[tuple[str, Any]]):
    """An object as the file has it, where a key may come twice."""


def _copy(value: Any, prefix: str = "", depth: int = 1) -> Any:
    if not isinstance(value, Mapping | _Pairs) and type(value) is not list:
        return value
    if depth > limits.CONFIGURATION_NESTING:
        place = f"`{prefix.partition('.')[0]}`" if prefix else "it"
        raise Error(f"{place} {_TOO_DEEP}")
    if type(value) is list:
        return [_copy(item, prefix, depth + 1) for item in value]
    block: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, Mapping) else value:
        if str(key) in block:
            raise Error(f"`{prefix}{key}` is given twice; keep one")
        block[str(key)] = _copy(item, f"{prefix}{key}.", depth + 1)
    return block


def _parse(data: bytes) -> Any:
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            raise Error("it is empty")
        return hjson.loads(text, object_pairs_hook=_Pairs)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"line {line} is not UTF-8; save the file as that") from None
    except (hjson.HjsonDecodeError, OverflowError) as error:
        raise Error(f"it is neither JSON nor Hjson: {error}") from None
    except IndexError:
        raise Error("it ends in the middle of a comment or a value") from None
    except RecursionError:
        raise Error(f"it {_TOO_DEEP}") from None


def _load(source: str | os.PathLike[str]) -> Any:
    most, remedy = limits.CONFIGURATION_BYTES, "name the file with DeepSpeed's settings"
    try:
        return _parse(limits.read_file(Path(source), most, remedy))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
    # Few missing paths are base64, and next to none decode to an object.
    try:
        data = base64.urlsafe_b64decode(os.fspath(source))
        if len(data) > most:
            cause = f"as base64 it has {len(data)} bytes, and the limit is {most}"
        elif isinstance(parsed := _parse(data), _Pairs) and parsed:
            return parsed
    except (ValueError, Error):
        pass
    raise Error(f"{cause}. Pass a dict, the path of a file, or a file's text in base64")


def _rename(block: dict[str, Any], old: str, new: str, prefix: str = "") -> None:
    if old not in block:
        return
    if new in block:
        raise Error(
            f"`{prefix}{old}` is an older name of `{prefix}{new}`, and both are "
            "given; keep the second"
        )
    block[new] = block.pop(old)


def _modernize_zero(zero: dict[str, Any]) -> None:
    prefix = "zero_optimization."

    def is_set(key: str, value: Any) -> bool:
        return not (value is None or is_auto(value)) and FLAG.convert(
            prefix + key, value
        )

    for old, new in _ZERO_NAMES.items():
        _rename(zero, old, new, prefix)
    for old, new in _OFFLOAD_FLAGS.items():
        if old in zero:
            zero[old] = {"device": "cpu" if is_set(old, zero[old]) else "none"}
            _rename(zero, old, new, prefix)


def _modernize(config: dict[str, Any]) -> dict[str, Any]:
    _rename(config, "bfloat16", "bf16")
    zero = config.get("zero_optimization")
    if isinstance(zero, dict):
        _modernize_zero(zero)
    elif isinstance(zero, bool) or str(zero).lower() in ("true", "false"):
        zero = config["zero_optimization"] = {"stage": int(FLAG.parse(zero))}
        if "allgather_size" in config:
            zero["allgather_bucket_size"] = config.pop("allgather_size")
    return config


def describe(source: Source) -> str:
    """What a message calls it."""
    if not isinstance(source, str | os.PathLike):
        return "the DeepSpeed configuration"
    name = os.fspath(source)
    return name if len(name) < 200 or os.path.exists(name) else f"{name[:40]}..."


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{describe(source)}: {error}") from None


def read(source: Source) -> dict[str, Any]:
    """A new dict of what `source` holds, with legacy keys renamed. Values are as
    they were written, "auto" among them."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise Error(
            "a DeepSpeed configuration is a dict, a path or base64 text, not "
            f"{type(source).__name__}"
        )
    with naming(source):
        config = _copy(source if isinstance(source, Mapping) else _load(source))
        if not isinstance(config, dict):
            raise Error("it is not an object of keys and values; put those in braces")
        return _modernize(config)
