"""Holds a configuration against a table of keys, so that none goes unnoticed."""

import contextlib
import difflib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dsx.api.deepspeed_config.keys import KEYS, Block, Refused, Unneeded
from dsx.api.deepspeed_config.values import FLAG, NUMBER, Kind, is_auto
from dsx.errors import Error

# Where an "auto" that nothing fills stands for the default.
_DEFAULTING = ("zero_optimization.", "fp16.", "bf16.", "pipeline.", "torch_autocast.")
# A key this near to one of its block's is a slip, even if another block has it.
_SURELY_MISSPELT = 0.82


def _list_leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _list_leaves(f"{key}.{name}" if key else name, item)
    else:
        yield key


def _list_paths(block: Block, prefix: str = "") -> Iterator[str]:
    for name, treatment in block.items():
        yield prefix + name
        if isinstance(treatment, dict):
            yield from _list_paths(treatment, f"{prefix}{name}.")


def find_nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    known = {each.lower(): each for each in names}
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=cutoff)
    return known[close[0]] if close else None


def _equals(value: Any, neutral: Any) -> bool:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if isinstance(neutral, bool):
            return bool(FLAG.parse(value) == neutral)
        if isinstance(neutral, int | float):
            return bool(NUMBER.parse(value) == neutral)
    return bool(value == neutral)


def _is_off(value: Any) -> bool:
    return isinstance(value, dict) and _equals(value.get("enabled", bool(value)), False)


class Checked:
    """The values of the honoured keys, by dotted name, and why others are not used."""

    def __init__(self, auto: Mapping[str, Any] | None) -> None:
        self._auto = auto
        self.values: dict[str, Any] = {}
        self._unneeded: dict[str, list[str]] = {}

    def add(self, given: Any, table: Block, block: str = "") -> dict[str, Any]:
        """Takes in a block. Returns its own honoured values, by their short names."""
        if not isinstance(given, dict):
            example = next(iter(table), "key")
            raise Error(
                f'`{block}` is {given!r}; write a block, such as {{"{example}": ...}}'
            )
        found = {}
        for name, value in given.items():
            key = f"{block}.{name}" if block else name
            treatment = table.get(name)
            if treatment is None:
                self._add_unknown(key, name, table)
            elif value is None:
                continue
            elif isinstance(treatment, dict):
                self.values[key] = self.add(value, treatment, key)
            elif not isinstance(treatment, Kind):
                self._add_unused(key, value, treatment)
            elif (value := self._fill(key, value)) is not None:
                self.values[key] = found[name] = treatment.convert(key, value)
        return found

    def _fill(self, key: str, value: Any) -> Any:
        if not is_auto(value):
            return value
        if self._auto is not None and key in self._auto:
            return self._auto[key]
        if key.startswith(_DEFAULTING):
            return None
        if self._auto is not None:
            raise Error(f'`{key}` is "auto", but nothing fills it; write its value')
        raise Error(
            f'`{key}` is "auto", which only a Trainer\'s arguments fill; write its '
            "value, or pass the file to dsx.hf.Trainer"
        )

    def _add_unused(self, key: str, value: Any, treatment: Unneeded | Refused) -> None:
        if _is_off(value) or _equals(value, treatment.neutral):
            return
        if isinstance(treatment, Refused):
            state = "set" if isinstance(value, dict) else repr(value)
            raise Error(
                f"`{key}` is {state}, which dsx cannot honour: {treatment.remedy}"
            )
        for leaf in _list_leaves(key, value):
            self.leave_out(leaf, treatment.reason)

    def _add_unknown(self, key: str, name: str, table: Block) -> None:
        prefix = key.removesuffix(name)
        elsewhere = [p for p in _list_paths(KEYS) if f".{p}".endswith(f".{name}")]
        slip = find_nearest(name, table, _SURELY_MISSPELT)
        near = slip or (None if elsewhere else find_nearest(name, table))
        meant = prefix + near if near else next(iter(elsewhere), None)
        hint = f"did you mean `{meant}`?" if meant else None
        if name.startswith(("_comment", "//", "#")):
            self.leave_out(key, "a comment")
        elif prefix:
            hint = hint or f"the keys there are {', '.join(table)}"
            raise Error(f"`{key}` is not a key that dsx knows; {hint}")
        else:
            # DeepSpeed ignores it, and scripts keep keys of their own there.
            self.leave_out(key, "unknown to dsx" + (f"; {hint}" if hint else ""))

    def leave_out(self, key: str, reason: str) -> None:
        """Notes that `key` is not used, even if the table honours it."""
        self.values.pop(key, None)
        self._unneeded.setdefault(reason, []).append(key)

    def warn(self, source: str) -> None:
        """One warning for the whole job."""
        if self._unneeded and os.environ.get("RANK", "0") == "0":
            lines = (f"  {', '.join(k)}: {why}" for why, k in self._unneeded.items())
            text = "\n".join([f"dsx does not need these keys of {source}:", *lines])
            warnings.warn(text, stacklevel=4)
