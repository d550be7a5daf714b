"""The `dsx` command."""

import argparse
import sys
from collections.abc import Sequence

from dsx.cli import calibrate, doctor, export, merge, plan, replay, run
from dsx.errors import Error


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dsx", description="A compiler for distributed PyTorch training."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, doctor, export, plan, calibrate, merge, replay):
        command.declare(commands)
    chosen = parser.parse_args(arguments)
    try:
        chosen.run(chosen)
    except Error as error:
        sys.exit(f"dsx: {error}")
