"""The `dsx` command, as far as it can go without a runtime."""

import importlib
import sys


def main() -> None:
    try:
        cli = importlib.import_module("dsx.cli")
    except Exception as error:
        if type(error).__module__ != "dsx.errors":
            raise
        sys.exit(f"dsx: {error}")
    cli.main()
