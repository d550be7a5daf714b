"""What DSX_OPTIONS sets off in each Python process, through dsx_hook.pth.

It stands outside `dsx`, which takes seconds to import and is loaded only with PyTorch.
"""

import argparse
import atexit
import os
import sys
from typing import Any

from dsx_hook.imports import ImportHooks

# A rank sets this, so that the processes which it starts know that they are none.
_CLAIM = "_DSX_HAS_RANK"


def install() -> None:
    if any(isinstance(finder, ImportHooks) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, ImportHooks())
    if _CLAIM in os.environ:
        return
    if "RANK" in os.environ:
        os.environ[_CLAIM] = "1"
    _pass_local_rank()
    # The first to be registered is the last to run.
    atexit.register(_check_that_dsx_ran, os.getpid())


def _pass_local_rank() -> None:
    """To a script that has the flag, as DeepSpeed's launcher would."""
    parse: Any = argparse.ArgumentParser.parse_known_args

    def parse_known_args(parser: argparse.ArgumentParser, *args: Any, **kw: Any) -> Any:
        for flag in ("--local_rank", "--local-rank"):
            action = parser._option_string_actions.get(flag)
            if action is not None and "LOCAL_RANK" in os.environ:
                # argparse gives a default that is a string to the flag's `type`.
                action.default, action.required = os.environ["LOCAL_RANK"], False
        return parse(parser, *args, **kw)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[assignment]


def _check_that_dsx_ran(process: int) -> None:
    """Launchers and other tools have the variable too, but no rank."""
    has_raised = hasattr(sys, "last_value")
    if "RANK" not in os.environ or os.getpid() != process or has_raised:
        return
    engines = sys.modules.get("dsx.model.engine")
    if engines is not None and engines.Engine.any_has_run:
        return
    sys.stdout.flush()
    print(
        f"dsx: {sys.argv[0]} has ended, and dsx has run no model, so its options had "
        "no effect. It takes over transformers' Trainer, Accelerate, Lightning, "
        "DistributedDataParallel and deepspeed.initialize; in any other script, call "
        "dsx.compile(model)",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
