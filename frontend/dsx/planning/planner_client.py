"""Runs the planner, which is part of dsx-opt. docs/planning.md lists its JSON."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsx.errors import Error
from dsx.native.compiler import run_compiler
from dsx.options.keywords import KEYWORDS

Json = dict[str, Any]


def _run(*arguments: str) -> Json:
    try:
        return json.loads(run_compiler(*arguments))
    except Error as error:
        raise Error(str(error).removeprefix("dsx-opt: error: ")) from None


def read_cluster(cluster: str) -> Json:
    return _run(f"--cluster={cluster}", "--show-cluster")


def resize_cluster(cluster: str, ranks: int) -> str:
    """That cluster with as many ranks as the job has. It may not state another."""
    found = read_cluster(cluster)
    if found["name"] != cluster and found["ranks"] != ranks:
        raise Error(
            f"cluster={cluster!r} has {found['ranks']} ranks, and this job has "
            f"{ranks}; pass {found['name']!r}"
        )
    return f"{ranks}x{found['name']}"


def _list_keywords(message: Mapping[str, Any]) -> Json:
    """Those of `dsx.compile` that an Options message amounts to."""
    asked = {name: message[name] for name in KEYWORDS if name in message}
    return {k: v for k, v in asked.items() if v != KEYWORDS[k].default}


def format_line(keywords: Mapping[str, Any], has_more: bool = False) -> str:
    def write(value: object) -> str:
        return repr(value) if isinstance(value, bool) else json.dumps(value)

    pairs = (f", {name}={write(value)}" for name, value in keywords.items())
    return f"dsx.compile(model{''.join(pairs)}{', ...' * has_more})"


def ask(
    model: str | Path,
    cluster: str,
    message: Mapping[str, Any],
    searches: bool,
    **flags: object,
) -> Json:
    """Plans a module's text, or its file. `flags` are dsx-opt's, unless None."""
    arguments = [f"--cluster={cluster}", f"--options={json.dumps(message)}"]
    arguments += ["--emit=plan"] + ["--auto"] * searches
    for name, value in flags.items():
        if value is not None:
            arguments.append(f"--{name.replace('_', '-')}={value}")
    with tempfile.TemporaryDirectory() as folder:
        path = model if isinstance(model, Path) else Path(folder, "model.mlir")
        if isinstance(model, str):
            path.write_text(model, encoding="utf-8")
        plans = _run(*arguments, str(path.absolute()))
    for layout in plans["layouts"]:
        layout["options"] = _list_keywords(layout["options"])
        layout["line"] = format_line(layout["options"])
    return plans
