"""The options of one compiled model. The runtime judges those that reach the
compiler."""

import json
import math
import numbers
import os
import types
from collections.abc import Mapping
from typing import Any

from dsx.errors import Error
from dsx.native import runtime
from dsx.options.keywords import COMPILER_OPTIONS, DEFAULTS, KEYWORDS, check_keyword
from dsx.options.scale_schedule import parse_schedule


def _encode(value: Any) -> Any:
    """As the JSON of an Options message has it."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        # Protobuf wants infinities and NaN in quotes.
        return number if math.isfinite(number) else json.dumps(number)
    return callable(value) or value


class Options(types.SimpleNamespace):
    """It has an attribute for each keyword and each field of Options.proto, and `given`
    has the keywords that were passed. It is replaced, and never changed."""

    def __init__(self, given: frozenset[str] = frozenset(), **values: Any) -> None:
        super().__init__(given=given, **DEFAULTS | values)

    def replace(self, **changes: Any) -> "Options":
        return Options(**vars(self) | changes)

    def for_update(self) -> "Options":
        """Those that a module without a model needs: the mesh and the device."""
        mesh = ("dp", "zero", "shard_size", "pp", "sp", "tp", "ep")
        kept = (*mesh, "target", "reproducible")
        return Options(**{name: getattr(self, name) for name in kept})

    def to_message(self, *stated: str) -> dict[str, Any]:
        """Without what is at its default, unless that is to be `stated`."""
        message = {
            name: _encode(value)
            for name in COMPILER_OPTIONS
            if (value := getattr(self, name)) is not None
            and (value != DEFAULTS[name] or name in ("dp", "target", *stated))
        }
        if self.cuda_graphs:
            message["fixed_sizes"] = True
        if self.memory_budget is not None:
            message["memory_budget"] = str(self.memory_budget)
        if self.offload_dir is not None:
            # Ranks may have disks of their own, and no program depends on the name.
            message["offload_dir"] = os.fspath(self.offload_dir) and "."
        return message

    def to_native(self) -> runtime.Options:
        return runtime.Options(json.dumps(self.to_message()))

    def to_json(self) -> str:
        """The message that dsx-opt takes, less what no pass would read."""
        return self.to_native().print_used()

    def check(self) -> None:
        if problem := self.to_native().find_error():
            raise Error(problem)


def parse_options(keywords: Mapping[str, Any], ranks: int) -> Options:
    """Checks `keywords` for a job of `ranks` processes. None asks for the default."""
    for name, value in keywords.items():
        check_keyword(name, value)
    given = {k: v for k, v in keywords.items() if v is not None}
    has_example = given.pop("example", None) is not None
    if has_example and not given.get("auto"):
        raise Error("`example` has no effect without auto=True; drop it")
    given["given"] = frozenset(given)
    degrees = {n: int(given[n]) for n in ("pp", "sp", "tp") if given.get(n, 1) > 1}
    sharing = math.prod(degrees.values())
    if ranks % sharing != 0:
        asked = " x ".join(f"{name}={degree}" for name, degree in degrees.items())
        raise Error(
            f"{asked} does not divide the {ranks} rank{'s' * (ranks > 1)} of this "
            f"job; launch a multiple of {' x '.join(degrees)} ranks with torchrun"
        )
    given |= degrees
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
    if not 0 < options.timeout < 1e9:
        raise Error(
            f"timeout={options.timeout} must be a positive, finite number of seconds"
        )
    # The planner checks the options that depend on its choices.
    needs_zero = options.given & {"shard_size", "compress_weights", "host_copy"}
    if options.auto and needs_zero and "zero" not in given:
        options = options.replace(zero=3)
    open_mesh = {
        name: KEYWORDS[name].default for name in ("schedule", "cut_at", "sp_mode")
    }
    (options.replace(**open_mesh) if has_example else options).check()
    return options
