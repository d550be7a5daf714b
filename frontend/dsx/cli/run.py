"""`dsx run`: torchrun, with DSX_OPTIONS for the ranks."""

import argparse
import os
import site
from pathlib import Path
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from dsx.cli import deepspeed_launcher
from dsx.errors import Error
from dsx.options import flags
from dsx.options.keywords import check_keyword


def declare(commands: Any) -> None:
    summary = "run a script that never mentions dsx, as torchrun would"
    parser = commands.add_parser(
        "run",
        help=summary,
        description=summary,
        parents=[torchrun.get_args_parser()],
        add_help=False,
        allow_abbrev=False,
    )
    group = parser.add_argument_group("the options of dsx.compile")
    flags.declare_flags(group, flags.LAUNCH_OPTIONS)
    deepspeed_launcher.declare(parser.add_argument_group("DeepSpeed's flags"))
    parser.set_defaults(run=_run)


def is_hook_installed() -> bool:
    """Python runs no .pth file that is merely on PYTHONPATH."""
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(os.path.exists(Path(folder, "dsx_hook.pth")) for folder in folders)


def _run(arguments: argparse.Namespace) -> None:
    if not is_hook_installed():
        raise Error("dsx_hook.pth is not in site-packages; install dsx with pip")
    given = {name: getattr(arguments, name) for name in flags.LAUNCH_OPTIONS}
    text = f"{os.environ.get(flags.VARIABLE, '')} {flags.print_flags(given)}".strip()
    for name, value in flags.read_flags(text).items():
        check_keyword(name, value)
    deepspeed_launcher.translate(arguments)
    os.environ[flags.VARIABLE] = text
    try:
        torchrun.run(arguments)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise Error(f"rank {rank} has ended with status {failure.exitcode}") from None
