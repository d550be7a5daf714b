"""`dsx plan`: the best layouts of a model on a cluster, or a verdict on one."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from dsx.capture import capture
from dsx.cli.hub_models import add_adapters, build_model, make_batch
from dsx.errors import Error
from dsx.options.flags import declare_flags
from dsx.options.keywords import COMPILER_OPTIONS, KEYWORDS
from dsx.planning import page, planner_client, text
from dsx.state.quantized import quantize_frozen

_DEFAULT_TOKENS = 2048
# Any of these makes a layout.
_LAYOUT = ("zero", "shard_size", "dp", "pp", "schedule", "tp", "sp", "sp_mode", "ep")
_OPTIONS = ["dp", *(n for n in KEYWORDS if COMPILER_OPTIONS.get(n) is KEYWORDS[n])]
_OPTIONS.remove("precision")


def _read_count(word: str) -> int:
    if not word.isdecimal() or not 0 < int(word) <= 1 << 30:
        raise argparse.ArgumentTypeError(f"{word!r} is not a positive whole number")
    return int(word)


def declare(commands: Any) -> None:
    summary = "predict the speed and the memory of a model's layouts on a cluster"
    parser = commands.add_parser("plan", help=summary, description=summary)
    add = parser.add_argument
    add("model", help="a name, a folder, a config.json or a .mlir file")
    add(
        "--cluster",
        required=True,
        help="a count and a100, h100, h200, b200 or a file, as in 64xh100",
    )
    add(
        "--tokens",
        type=_read_count,
        help=f"in a row (default: up to {_DEFAULT_TOKENS})",
    )
    add("--global-batch", type=_read_count, help="rows a step (default: one a rank)")
    add("--micro-batch", type=_read_count, help="its rows (default: the fastest)")
    add(
        "--precision",
        choices=("bf16", "fp16", "fp32"),
        help="default: bf16 on GPUs, and the model's own on CPUs",
    )
    add(
        "--lora",
        type=_read_count,
        metavar="RANK",
        help="train only adapters of this rank, on all linear layers",
    )
    add(
        "--frozen-weights",
        choices=KEYWORDS["frozen_weights"].choices,
        help="how the base of --lora is held",
    )
    add("--auto", action="store_true", help="search even if part of a layout is given")
    add("--json", action="store_true", help="print JSON")
    add("--html", type=Path, metavar="FILE", help="write a page on the best layout")
    add("--dump-dir", type=Path, help="write that layout's IR after each phase")
    layout = parser.add_argument_group("a layout to judge, as dsx.compile takes it")
    settings = parser.add_argument_group("other options of dsx.compile")
    declare_flags(layout, (name for name in _OPTIONS if name in _LAYOUT))
    declare_flags(settings, (name for name in _OPTIONS if name not in _LAYOUT))
    parser.set_defaults(run=_run)


def _capture(arguments: argparse.Namespace) -> tuple[str, int | None]:
    """The module's text, and the length of its rows if they have one."""
    model, tokens = build_model(arguments.model), arguments.tokens
    if tokens is None and model.main_input_name == "input_ids":
        longest = getattr(model.config, "max_position_embeddings", None)
        tokens = min(longest or _DEFAULT_TOKENS, _DEFAULT_TOKENS)
    # At its real length, since a model may branch on that.
    batch = make_batch(model, max(tokens or _DEFAULT_TOKENS, 2))
    if arguments.lora:
        add_adapters(model, arguments.lora)
    if arguments.frozen_weights:
        quantize_frozen(model, arguments.frozen_weights)
    return capture(model, batch, loss_only="labels" in batch).mlir(), tokens


def _run(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in _OPTIONS}
    message = {name: value for name, value in given.items() if value is not None}
    on_gpus = planner_client.read_cluster(arguments.cluster)["target"] != "cpu"
    precision = arguments.precision or ("bf16" if on_gpus else "fp32")
    if precision != "fp32":
        message["precision"] = precision
    if arguments.html and not arguments.html.absolute().parent.is_dir():
        raise Error(f"cannot write {arguments.html}: its folder does not exist")
    source = arguments.model
    model: str | Path = Path(source)
    tokens = arguments.tokens
    if arguments.frozen_weights and not arguments.lora:
        raise Error("--frozen-weights has no effect without --lora; add a rank")
    if not source.endswith(".mlir"):
        model, tokens = _capture(arguments)
    elif arguments.lora:
        raise Error(
            f"--lora cannot change {source}; export the model with its adapters"
        )
    with tempfile.TemporaryDirectory() as folder:
        dump_dir = arguments.dump_dir or (Path(folder) if arguments.html else None)
        plans = planner_client.ask(
            model,
            arguments.cluster,
            message,
            searches=arguments.auto or message.keys().isdisjoint(_LAYOUT),
            tokens=tokens,
            global_batch=arguments.global_batch,
            micro_batch_rows=arguments.micro_batch,
            dump_dir=dump_dir,
        )
        for layout in plans["layouts"] if arguments.frozen_weights else ():
            layout["options"]["frozen_weights"] = arguments.frozen_weights
            layout["line"] = planner_client.format_line(layout["options"])
        if arguments.html and dump_dir and plans["layouts"]:
            page.write_page(arguments.html, Path(source).name, plans, dump_dir)
    plans.pop("details", None)
    if arguments.json:
        print(json.dumps(plans, indent=2))
    else:
        print(f"{source}:", "\n".join(text.describe_plans(plans)))
    if not plans["layouts"]:
        raise Error(plans["shortage"])
