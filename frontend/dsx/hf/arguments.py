"""What the Trainer's arguments ask of `dsx.compile`, and those that dsx refuses."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers

from dsx.accelerate.plugins import read_fsdp
from dsx.capture.inertness import plain_state
from dsx.capture.monkeypatch import assigned
from dsx.distributed.connections import count_ranks, start_distributed
from dsx.errors import Error
from dsx.options import Options
from dsx.options.flags import add_launch_flags


@contextlib.contextmanager
def leaving_ranks_to_dsx(args: Any) -> Iterator[None]:
    """Around the `__post_init__` of transformers' arguments."""
    args.use_cpu = args.use_cpu or not torch.cuda.is_available()
    if args.ddp_backend is None:
        # dsx's start is safe under `torchrun --max-restarts`.
        start_distributed(args.ddp_timeout, on_cuda=not args.use_cpu)
    with assigned(args, "deepspeed", None):
        yield


@plain_state
@dataclasses.dataclass(repr=False)
class TrainingArguments(transformers.TrainingArguments):  # type: ignore[misc]
    """transformers' own, but `deepspeed` is left for dsx to read, so DeepSpeed need
    not be installed. A host without a GPU needs no `use_cpu`."""

    def __post_init__(self) -> None:
        with leaving_ranks_to_dsx(self):
            super().__post_init__()


_EVALUATES_AS_IT_TRAINS = "pass bf16=True or fp16=True, which evaluation follows too"
# Whether the arguments ask for it, and what to do instead.
_REFUSED: dict[str, tuple[Callable[[Any], Any], str]] = {
    "parallelism_config": (
        lambda args: args.parallelism_config is not None,
        "pass the degrees as in dsx={'tp': 2}",
    ),
    "auto_find_batch_size": (
        lambda args: args.auto_find_batch_size,
        "pass a budget, as in dsx={'memory_budget': '40GiB'}",
    ),
    "bf16_full_eval": (lambda args: args.bf16_full_eval, _EVALUATES_AS_IT_TRAINS),
    "fp16_full_eval": (lambda args: args.fp16_full_eval, _EVALUATES_AS_IT_TRAINS),
    "save_on_each_node": (
        lambda args: args.save_on_each_node,
        "save to a file system that all hosts share",
    ),
}


def check(args: Any) -> None:
    """Raises if `args` asks for what dsx does in another way."""
    for name, (is_asked, remedy) in _REFUSED.items():
        if is_asked(args):
            raise Error(
                f"dsx.hf.Trainer cannot honour {name}={getattr(args, name)!r}. "
                f"Leave it out: {remedy}"
            )
    if args.deepspeed_plugin is not None:
        raise Error(
            "these arguments have started DeepSpeed itself. Build them with "
            "dsx.hf.TrainingArguments, which leaves the file to dsx, and launch with "
            "torchrun"
        )
    if args.n_gpu > 1:
        raise Error(
            f"this process would use {args.n_gpu} GPUs, and a rank of dsx has one; "
            f"launch with torchrun --nproc-per-node {args.n_gpu}"
        )
    if (counted := args.distributed_state.num_processes) != count_ranks():
        raise Error(
            f"the job has {count_ranks()} ranks, but the arguments count "
            f"{counted}; pass use_cpu=True, or use dsx.hf.TrainingArguments"
        )


def _list_asked(args: Any) -> dict[str, tuple[str, Any]]:
    """By the option of dsx: the argument that sets it, and the option's value."""
    asked: dict[str, tuple[str, Any]] = {}
    if args.mixed_precision != "no":
        asked["precision"] = f"{args.mixed_precision}=True", args.mixed_precision
    if (size := args.ddp_bucket_cap_mb) is not None:
        asked["bucket_mb"] = f"ddp_bucket_cap_mb={size}", size
    if (follows := args.ddp_broadcast_buffers) is not None:
        asked["broadcast_buffers"] = f"ddp_broadcast_buffers={follows}", follows
    if (seconds := args.ddp_timeout) != transformers.TrainingArguments.ddp_timeout:
        asked["timeout"] = f"ddp_timeout={seconds}", seconds
    return asked


def add_options(args: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for `dsx.compile`. `check_options` finds those that disagree."""
    asked = {name: value for name, (_, value) in _list_asked(args).items()}
    asked = read_fsdp(args.fsdp_plugin_args) | asked
    return asked | {name: value for name, value in options.items() if value is not None}


def check_options(args: Any, options: Options) -> None:
    """Raises unless a model with these `options` does what `args` asks."""
    for name, (argument, value) in _list_asked(args).items():
        found = getattr(options, name)
        if found != value and name not in add_launch_flags({}):
            raise Error(
                f"the Trainer has {argument}, but the model is compiled with "
                f"{name}={found!r}; make them agree, or leave the argument out"
            )
    if options.pp * options.sp * options.tp == 1:
        return
    if hasattr(args, "generation_batch_size") and args.world_size != options.dp:
        raise Error(
            "these arguments have sized their generations for all ranks, and under pp, "
            "sp or tp several share a batch; launch with dsx run, and its flags"
        )
    by_rank = {
        "train_sampling_strategy='batch_rebalance'": (
            args.train_sampling_strategy == "batch_rebalance"
        ),
        "dispatch_batches=True": args.accelerator_config.dispatch_batches,
    }
    for argument, is_asked in by_rank.items():
        if is_asked:
            raise Error(
                f"{argument} gives each rank another batch, and under pp, sp or tp "
                "several share one; leave it out"
            )
