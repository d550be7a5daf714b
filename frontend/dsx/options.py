"""The keywords of `dsx.compile`. The runtime judges those that reach the compiler."""

import dataclasses
import difflib
import json
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dsx.errors import Error
from dsx.native import runtime

_WHOLE = ((numbers.Integral,), "a whole number")
_NUMBER = ((numbers.Real,), "a number")
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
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
    "bucket_mb": _NUMBER,
    "memory_budget": ((str, numbers.Real), 'a size such as "40GiB"'),
    "fullgraph": ((bool,), "True or False"),
    "transport": ((str,), "a string"),
    "timeout": _NUMBER,
    "dump_dir": ((str, os.PathLike), "a path"),
}

# Options of the interface that are not built yet, and the value that asks nothing.
_UNAVAILABLE: dict[str, object] = {
    "config": None,
    "fp8_comm": False,
    "fp8_matmul": False,
    "compress_grads": None,
    "compress_weights": None,
    "recompute": "auto",
    "offload": None,
    "offload_dir": None,
    "auto": False,
    "averaging": "gradients",
    "comm_hook": None,
    "weights": None,
}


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
    bucket_mb: float | None = None
    memory_budget: str | int | None = None
    # A graph break is always an error for now, so either value is honoured.
    fullgraph: bool = True
    transport: str = "auto"
    timeout: float = 1800.0
    dump_dir: str | Path | None = None
    # The model's device sets this.
    target: str = "cpu"
    # And the transport this.
    background_transport: bool = False

    @property
    def judges_sizes(self) -> bool:
        """Whether the sizes of a batch sway what ranks send each other."""
        hides = self.background_transport or self.target != "cpu"
        return self.pp > 1 or (self.tp > 1 and hides)

    def to_json(
        self,
        size_hints: Sequence[int] = (),
        cotangents: Sequence[int] | None = None,
        micro_batches: int | None = None,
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
        if self.precision is not None:
            message["precision"] = self.precision
        if self.bucket_mb is not None:
            # Protobuf wants infinities and NaN in quotes.
            size = float(self.bucket_mb)
            message["bucket_mb"] = size if math.isfinite(size) else json.dumps(size)
        if self.memory_budget is not None:
            message["memory_budget"] = str(self.memory_budget)
            if self.pp > 1 and micro_batches:
                message["microbatches"] = micro_batches
        if self.memory_budget is not None or self.judges_sizes:
            message["size_hints"] = list(size_hints)
        if cotangents is not None:
            message["cotangents"] = {"indices": list(cotangents)}
        return json.dumps(message)


def _check_keyword(name: str, value: object) -> None:
    if name in _UNAVAILABLE:
        if value is not None and value != _UNAVAILABLE[name]:
            raise Error(
                f"{name}={value!r} is not available in this release of dsx; "
                f"leave `{name}` out"
            )
        return
    if name not in _KINDS:
        close = difflib.get_close_matches(name, [*_KINDS, *_UNAVAILABLE], n=1)
        hint = f"did you mean `{close[0]}`? " if close else ""
        raise Error(
            f"dsx.compile has no option `{name}`; {hint}"
            f"The options are {', '.join(_KINDS)}"
        )
    kinds, description = _KINDS[name]
    fits = isinstance(value, kinds) and isinstance(value, bool) == (bool in kinds)
    if value is not None and not fits:
        raise Error(f"{name}={value!r} must be {description}")


def parse_options(keywords: Mapping[str, Any], ranks: int) -> Options:
    """Checks `keywords` for a job of `ranks` processes. None asks for the default."""
    for name, value in keywords.items():
        _check_keyword(name, value)
    given = {k: v for k, v in keywords.items() if k in _KINDS and v is not None}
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
    options = Options(dp=ranks // sharing, **given)
    if options.transport not in ("auto", "shm", "gloo", "nccl"):
        raise Error(
            f"transport={options.transport!r} is unknown; "
            "use 'auto', 'shm', 'gloo' or 'nccl'"
        )
    if not 0 < options.timeout < 1e9:
        raise Error(
            f"timeout={options.timeout} must be a positive, finite number of seconds"
        )
    if problem := runtime.find_options_error(options.to_json()):
        raise Error(problem)
    return options
