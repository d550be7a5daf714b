"""The keywords of `dsx.compile`. The runtime judges those that reach the compiler."""

import dataclasses
import difflib
import json
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dsx.errors import Error
from dsx.native import runtime
from dsx.options.scale_schedule import Schedule, parse_schedule

_WHOLE = ((numbers.Integral,), "a whole number")
_NUMBER = ((numbers.Real,), "a number")
_TRUTH = ((bool,), "True or False")
KEYWORDS: dict[str, tuple[tuple[Any, ...], str]] = {
    "zero": _WHOLE,
    "shard_size": _WHOLE,
    "pp": _WHOLE,
    "schedule": ((str,), "a string"),
    "cut_at": ((list, tuple), "a list of module names"),
    "sp": _WHOLE,
    "sp_mode": ((str,), '"ulysses" or "ring"'),
    "tp": _WHOLE,
    "ep": _WHOLE,
    "precision": ((str,), '"bf16" or "fp16"'),
    "loss_scale": ((numbers.Real, Mapping), "a number, or a dict of its schedule"),
    "frozen_weights": ((str,), '"int8"'),
    "fp8_comm": _TRUTH,
    "fp8_matmul": _TRUTH,
    "compress_grads": ((str,), '"int8", "int4" or "loco"'),
    "compress_weights": ((str,), '"int8"'),
    "host_copy": _TRUTH,
    "averaging": ((str,), '"gradients", "decentralized" or "shift_one"'),
    "broadcast_buffers": _TRUTH,
    "comm_hook": ((Callable,), "a function of one bucket"),
    "bucket_mb": _NUMBER,
    "memory_budget": ((str, numbers.Real), 'a size such as "40GiB"'),
    "recompute": ((str,), '"auto", "none" or "full"'),
    "offload": (
        (str, list, tuple, set, frozenset),
        'any of "optimizer", "parameters" and "activations"',
    ),
    "offload_dir": ((str, os.PathLike), "a path"),
    "auto": _TRUTH,
    "cluster": ((str, os.PathLike), 'a preset such as "h100", or a path'),
    "example": ((Mapping, list, tuple), "a step's batch, or a list of micro-batches"),
    "weights": ((str, os.PathLike, list, tuple), "a path, or a list of paths"),
    "fullgraph": _TRUTH,
    "cuda_graphs": _TRUTH,
    "transport": ((str,), "a string"),
    "timeout": _NUMBER,
    "dump_dir": ((str, os.PathLike), "a path"),
}

_SENT_IF_SET = (
    "precision",
    "fp8_comm",
    "fp8_matmul",
    "compress_grads",
    "compress_weights",
    "host_copy",
    "averaging",
    "host_ranks",
    "link_bytes",
    "local_gradients",
    "recompute",
    "offload",
)


class Batch(NamedTuple):
    """What memory is planned for, and the plan itself if it is to be followed."""

    sizes: tuple[int, ...]
    micro_batches: int = 1
    plan: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Options:
    dp: int = 1
    zero: int = 0
    shard_size: int | None = None
    pp: int = 1
    schedule: str = "1f1b"
    cut_at: Sequence[str] = ()
    sp: int = 1
    sp_mode: str = "ulysses"
    tp: int = 1
    ep: int = 1
    precision: str | None = None
    loss_scale: Schedule | None = None
    frozen_weights: str | None = None
    fp8_comm: bool = False
    fp8_matmul: bool = False
    compress_grads: str | None = None
    compress_weights: str | None = None
    host_copy: bool | None = None
    averaging: str = "gradients"
    broadcast_buffers: bool = True
    comm_hook: Callable[[Any], Any] | None = None
    bucket_mb: float | None = None
    memory_budget: str | int | None = None
    recompute: str = "auto"
    offload: Sequence[str] = ()
    offload_dir: str | Path | None = None
    auto: bool = False
    cluster: str | Path | None = None
    weights: str | Path | Sequence[str | Path] | None = None
    fullgraph: bool = False
    cuda_graphs: bool = False
    transport: str = "auto"
    timeout: float = 1800.0
    dump_dir: str | Path | None = None
    # The keywords that were passed, which `auto` keeps.
    given: frozenset[str] = frozenset()
    # The model's device sets this.
    target: str = "cpu"
    # And the transport this.
    background_transport: bool = False
    # The ranks find these two together.
    host_ranks: int = 0
    link_bytes: int = 0
    # And an optimizer asks for this.
    local_gradients: bool = False

    @property
    def judges_sizes(self) -> bool:
        """Whether the sizes of a batch sway what ranks send each other."""
        hides = self.background_transport or self.target != "cpu"
        return self.pp > 1 or (self.tp > 1 and hides) or self.plans_together

    @property
    def plans_memory(self) -> bool:
        return self.memory_budget is not None or self.recompute == "full"

    @property
    def plans_together(self) -> bool:
        """Whether a memory plan moves gathers among the messages of experts."""
        return self.plans_memory and self.ep > 1 and self.zero == 3

    def check(self) -> None:
        if problem := runtime.find_options_error(self.to_json()):
            raise Error(problem)

    def for_update(self) -> "Options":
        """Those that a module without a model needs: the mesh and the device."""
        kept = ("dp", "zero", "shard_size", "pp", "sp", "tp", "ep", "target")
        return Options(**{name: getattr(self, name) for name in kept})

    def to_json(
        self,
        size_hints: Sequence[int] = (),
        cotangents: Sequence[int] | None = None,
        batch: Batch | None = None,
    ) -> str:
        """The Options message that dsx-opt takes."""
        message: dict[str, Any] = {"zero": int(self.zero), "dp": self.dp}
        message["target"] = self.target
        message |= {"pp": int(self.pp), "schedule": self.schedule}
        message["cut_at"] = list(self.cut_at)
        message |= {name: int(getattr(self, name)) for name in ("sp", "tp", "ep")}
        message["sp_mode"] = self.sp_mode
        message["background_transport"] = self.background_transport
        if self.shard_size is not None:
            message["shard_size"] = int(self.shard_size)
        for name in _SENT_IF_SET:
            if getattr(self, name) != getattr(Options, name):
                message[name] = getattr(self, name)
        if self.comm_hook is not None:
            message["comm_hook"] = True
        if self.bucket_mb is not None:
            # Protobuf wants infinities and NaN in quotes.
            size = float(self.bucket_mb)
            message["bucket_mb"] = size if math.isfinite(size) else json.dumps(size)
        if self.memory_budget is not None:
            message["memory_budget"] = str(self.memory_budget)
            if batch is not None:
                message["microbatches"] = batch.micro_batches
        if self.offload_dir is not None:
            # Ranks may have disks of their own, and no program depends on the name.
            message["offload_dir"] = os.fspath(self.offload_dir) and "."
        if self.plans_memory and batch is not None:
            message |= {"batch_sizes": batch.sizes, "memory_plan": batch.plan}
        if self.judges_sizes:
            message["size_hints"] = list(size_hints)
        if cotangents is not None:
            message["cotangents"] = {"indices": list(cotangents)}
        return json.dumps(message)


def _check_keyword(name: str, value: object) -> None:
    if name not in KEYWORDS:
        close = difflib.get_close_matches(name, KEYWORDS, n=1)
        hint = f"did you mean `{close[0]}`? " if close else ""
        raise Error(
            f"dsx.compile has no option `{name}`; {hint}"
            f"The options are {', '.join(KEYWORDS)}"
        )
    kinds, description = KEYWORDS[name]
    fits = isinstance(value, kinds) and isinstance(value, bool) == (bool in kinds)
    if value is not None and not fits:
        raise Error(f"{name}={value!r} must be {description}")


def parse_options(keywords: Mapping[str, Any], ranks: int) -> Options:
    """Checks `keywords` for a job of `ranks` processes. None asks for the default."""
    for name, value in keywords.items():
        _check_keyword(name, value)
    given = {k: v for k, v in keywords.items() if v is not None}
    for name in {"cluster", "example"} & given.keys():
        if not given.get("auto"):
            raise Error(f"`{name}` has no effect without auto=True; drop it")
    has_example = given.pop("example", None) is not None
    given["given"] = frozenset(given)
    degrees = {n: int(given[n]) for n in ("pp", "sp", "tp") if given.get(n, 1) > 1}
    sharing = math.prod(degrees.values())
    if ranks % sharing != 0:
        asked = " x ".join(f"{name}={degree}" for name, degree in degrees.items())
        raise Error(
            f"{asked} does not divide the {ranks} rank{'s' * (ranks > 1)} of this "
            f"job; launch a multiple of {' x '.join(degrees)} ranks with torchrun"
        )
    given["cut_at"] = names = tuple(given.get("cut_at", ()))
    if not all(isinstance(name, str) for name in names):
        raise Error(
            f"cut_at must hold the names of modules, as model.named_modules() gives "
            f"them, not {next(type(n).__name__ for n in names if type(n) is not str)}"
        )
    parts = given.get("offload", ())
    parts = parts.split(",") if isinstance(parts, str) else parts
    given["offload"] = tuple(sorted({str(part).strip() for part in parts}))
    if "loss_scale" in given:
        if given.get("precision") != "fp16":
            raise Error('loss_scale has no effect without precision="fp16"; drop it')
        given["loss_scale"] = parse_schedule(given["loss_scale"])
    options = Options(dp=ranks // sharing, **given)
    if options.frozen_weights not in (None, "int8"):
        raise Error(f'frozen_weights must be "int8", not {options.frozen_weights!r}')
    if options.transport not in ("auto", "shm", "gloo", "nccl"):
        raise Error(
            f"transport={options.transport!r} is unknown; "
            "use 'auto', 'shm', 'gloo' or 'nccl'"
        )
    if not 0 < options.timeout < 1e9:
        raise Error(
            f"timeout={options.timeout} must be a positive, finite number of seconds"
        )
    # The planner checks the options that depend on its choices.
    needs_zero = options.given & {"shard_size", "compress_weights", "host_copy"}
    if options.auto and needs_zero and "zero" not in given:
        options = dataclasses.replace(options, zero=3)
    open_mesh: dict[str, Any] = {"schedule": "1f1b", "cut_at": (), "sp_mode": "ulysses"}
    (dataclasses.replace(options, **open_mesh) if has_example else options).check()
    return options
