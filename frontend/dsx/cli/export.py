"""`dsx export`: a Hugging Face model's `model.mlir`, from its configuration alone."""

import argparse
from pathlib import Path
from typing import Any

from dsx.api.export import export
from dsx.cli.hub_models import build_model, make_batch


def declare(commands: Any) -> None:
    summary = "write a Hugging Face model's training step as the input of dsx-opt"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument(
        "model", help="a name, a folder or a config.json; no weights are read"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("model.mlir"),
        help="default: model.mlir",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    model = build_model(arguments.model)
    export(model, make_batch(model), arguments.output)
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"Wrote {arguments.output}: {type(model).__name__}, {count:,} parameters")
