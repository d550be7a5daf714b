"""What DSX_OPTIONS sets off in each Python process, through dsx_hook.pth.

It stands outside `dsx`, which takes seconds to import and is loaded only with PyTorch.
"""

import argparse
import atexit
import functools
import importlib
import os
import sys
from typing import Any

from dsx_hook.deepspeed import DeepSpeedFinder
from dsx_hook.imports import ImportHooks

# A rank sets this, so that the processes which it starts know that they are none.
_CLAIM = "_DSX_HAS_RANK"
# By the module that they need, each hook's module in dsx.hooks and its function.
_HOOKS = {
    "torch": ["pytorch.take_over"],
    "accelerate": ["accelerate.take_over", "zero_stage.watch_plugins"],
    "transformers.integrations.deepspeed": ["zero_stage.watch_configurations"],
    "transformers.modeling_utils": ["pretrained.take_over_loading"],
    "transformers.training_args": [
        "transformers.take_over_arguments",
        "zero_stage.watch_arguments",
    ],
    "transformers.trainer": ["transformers.take_over_trainer"],
    "safetensors.torch": ["safetensors.take_over"],
    "lightning": ["lightning.take_over"],
    "lightning_fabric": ["lightning.take_over"],
    "pytorch_lightning": ["lightning.take_over"],
}


def _run_hook(name: str) -> None:
    file, function = name.split(".")
    getattr(importlib.import_module(f"dsx.hooks.{file}"), function)()


def install() -> None:
    if any(isinstance(finder, DeepSpeedFinder) for finder in sys.meta_path):
        return
    hooks = {
        module: [functools.partial(_run_hook, name) for name in names]
        for module, names in _HOOKS.items()
    }
    sys.meta_path[:0] = ImportHooks(hooks), DeepSpeedFinder()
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
    if engines is not None and engines.has_any_run():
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
