"""transformers: its Trainer is dsx's, and so is the base of each subclass."""

import functools
import sys
from typing import Any

from dsx.distributed.connections import count_ranks
from dsx.options.flags import find_launch_layout
from dsx.versions import require_version


def take_over_arguments() -> None:
    """In place, so that saved arguments open without dsx."""
    require_version("transformers")
    from dsx.hf import arguments

    stock: Any = sys.modules["transformers.training_args"].TrainingArguments
    finish = stock.__post_init__

    @functools.wraps(finish)
    def post_init(args: Any) -> None:
        with arguments.leaving_ranks_to_dsx(args):
            finish(args)

    def count_data_ranks(args: Any) -> int:
        return int(find_launch_layout({}, count_ranks()).dp)

    stock.__post_init__ = post_init
    stock.world_size = property(count_data_ranks)


def take_over_trainer() -> None:
    from dsx.hf.trainer import Trainer

    for name in ("transformers", "transformers.trainer"):
        vars(sys.modules[name])["Trainer"] = Trainer
