"""The options as the flags of a command, and of DSX_OPTIONS."""

import argparse
import functools
import numbers
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from dsx.errors import Error
from dsx.options import Options, parse_options
from dsx.options.keywords import COMPILER_OPTIONS, KEYWORDS

VARIABLE = "DSX_OPTIONS"
# The others take Python objects, or belong to one model of a script's several.
LAUNCH_OPTIONS = [n for n in KEYWORDS if n not in ("comm_hook", "example", "weights")]

_READERS: dict[Any, type] = {numbers.Integral: int, numbers.Real: float}


def declare_flags(parser: Any, names: Iterable[str]) -> None:
    """`parser` may be a group. A flag that is not given is None."""
    for name in names:
        (kinds, _), help, *_ = KEYWORDS.get(name) or COMPILER_OPTIONS[name]
        reading: dict[str, Any] = {"type": _READERS.get(kinds[0], str)}
        if list in kinds:
            reading = {"type": lambda items: items.split(",")}
        elif bool in kinds:
            reading = {"action": argparse.BooleanOptionalAction}
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, help=help.replace("%", "%%"), **reading)
        for stage in (1, 2, 3) if name == "zero" else ():
            parser.add_argument(
                f"--zero{stage}", dest="zero", action="store_const", const=stage
            )


def print_flags(values: Mapping[str, Any]) -> str:
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            text = ",".join(value) if isinstance(value, list) else value
            words.append(f"--{flag}={text}")
    return shlex.join(words)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{VARIABLE}: {message}; `dsx run --help` lists the flags")


@functools.cache
def read_flags(text: str) -> Mapping[str, Any]:
    parser = _Parser(add_help=False, allow_abbrev=False)
    declare_flags(parser, LAUNCH_OPTIONS)
    try:
        words = shlex.split(text)
    except ValueError as error:
        parser.error(str(error).lower())
    given = {k: v for k, v in vars(parser.parse_args(words)).items() if v is not None}
    return given | ({"precision": None} if given.get("precision") == "fp32" else {})


def add_launch_flags(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What the user launched with beats what the script asks for."""
    return {**keywords, **read_flags(os.environ.get(VARIABLE, ""))}


def find_launch_layout(keywords: Mapping[str, Any], ranks: int) -> Options:
    """Just the options that say which ranks share a batch, for use before a compile."""
    given = add_launch_flags(keywords)
    return parse_options({name: given.get(name) for name in ("pp", "sp", "tp")}, ranks)
