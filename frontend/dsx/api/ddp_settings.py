"""The settings of DDP that dsx refuses, whichever library passes them on."""

from typing import NoReturn

from dsx.errors import Error


def refuse_comm_hook() -> NoReturn:
    raise Error(
        "under dsx run, DDP's communication hooks do not apply; leave this one out, "
        "and pass --reduce-dtype bf16 or --compress-grads in its place"
    )
