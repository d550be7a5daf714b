"""A loaded program.dsx, as much of it as Python needs to call its functions."""

import copy
import dataclasses
import functools
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsx.native import devices, runtime

DTYPES = {
    "F32": torch.float32,
    "F64": torch.float64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "C64": torch.complex64,
    "C128": torch.complex128,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


# Program.proto explains the fields of these.
class Binding(NamedTuple):
    role: str
    number: int
    dtype: torch.dtype
    written: bool
    measured: bool


class Condition(NamedTuple):
    kind: str
    bucket: int


class Split(NamedTuple):
    axis: int
    dim: int
    repeats: int
    counts: tuple[int, ...]
    granules: tuple[int, ...]


class Axis(NamedTuple):
    name: str
    ranks: int
    among: Sequence[int] = ()
    parts: Sequence[int] = ()
    host_ranks: int = 0
    across_hosts: bool = False


class Schedule(NamedTuple):
    stages: str
    timeline: str
    idle_percent: int


class Inspection(NamedTuple):
    op: str
    name: str
    # JSON has 64-bit integers as strings.
    sources: Sequence[str]
    axis: str
    elementwise: bool
    moves: bool
    flattened: bool
    text: str
    module: str
    file: str
    line: int
    backward: bool
    batch_dim: str | None = None


class MemoryUsage(NamedTuple):
    """Bytes on the device; see MemoryUsage.h."""

    state: int
    saved: int
    temporaries: int
    passing: int


@dataclasses.dataclass(frozen=True)
class BucketLayout:
    starts: dict[str, int]
    dtype: torch.dtype
    elements: int
    axis: int | None
    resident: bool
    copy_dtype: torch.dtype | None = None
    holders: tuple[int, ...] = ()
    accumulated: bool = False
    splits: Mapping[str, tuple[Split, ...]] = dataclasses.field(default_factory=dict)
    trained: bool = True
    offloaded: tuple[str, ...] = ()
    declaration: str = ""
    narrowed_dtype: torch.dtype | None = None


_OF_BUCKETS = ("WEIGHTS", "WEIGHT_COPY", "NARROWED", "GRADIENTS", "DEFERRED")


class Placement(NamedTuple):
    """For a program that was compiled with only some of the model's buckets."""

    # The model's number for each of the program's, and name for each parameter.
    buckets: Sequence[int]
    names: Mapping[str, str]
    # Added to the numbers of what it carries from call to call.
    carried: int

    def translate(self, head: dict[str, Any]) -> dict[str, Any]:
        def number(role: str, index: int) -> int:
            if role in _OF_BUCKETS:
                return self.buckets[index]
            return index + self.carried * (role == "CARRIED")

        return head | {
            "gradients": [self.names[name] for name in head["gradients"]],
            "bindings": [
                each | {"index": number(each["role"], each["index"])}
                for each in head["bindings"]
            ],
            "conditions": [
                each | {"bucket": self.buckets[each["bucket"]]}
                for each in head["conditions"]
            ],
        }


class Function:
    def __init__(self, executable: runtime.Executable, head: dict[str, Any]) -> None:
        self.executable = executable
        self.name: str = head["name"]
        self.pipeline_rank: int | None = head.get("pipeline_rank")
        self.sends: list[int] = head["sends"]
        self.random: bool = head["random"]
        self.gradients = frozenset[str](head["gradients"])
        self.bindings = [
            Binding(
                b["role"], b["index"], DTYPES[b["type"]], b["written"], b["measured"]
            )
            for b in head["bindings"]
        ]
        self.offloads_activations = any(
            b["role"] == "ACTIVATIONS" and b["offloaded"] for b in head["bindings"]
        )
        self.positions = {(b.role, b.number): i for i, b in enumerate(self.bindings)}
        self.conditions = [
            Condition(c["kind"], c["bucket"]) for c in head["conditions"]
        ]
        self.shapes = functools.lru_cache(maxsize=64)(
            functools.partial(executable.shapes, self.name)
        )
        self._numbers: dict[str, list[int]] = {}
        for binding in self.bindings:
            self._numbers.setdefault(binding.role, []).append(binding.number)

    def numbers(self, role: str) -> list[int]:
        """Which inputs, outputs or buckets the function binds in `role`."""
        return self._numbers.get(role, [])


def _read_split(split: dict[str, Any]) -> Split:
    counts, granules = (tuple(map(int, split[key])) for key in ("counts", "granules"))
    return Split(split["axis"], split["dim"], int(split["repeats"]), counts, granules)


def _count_memory(
    executable: runtime.Executable, symbols: tuple[int, ...], accumulates: bool
) -> list[MemoryUsage]:
    return [MemoryUsage(*row) for row in executable.memory_usage(symbols, accumulates)]


class Program:
    def __init__(self, file: bytes, device: torch.device = devices.CPU) -> None:
        executable = self.executable = devices.load(file, device)
        outline = json.loads(executable.describe())
        interface = outline["interface"]
        self._heads = outline["functions"]
        self.mesh = [Axis(**axis) for axis in interface["mesh"]]
        self.is_replicated: bool = interface["replicated"]
        self.pipeline: str = interface["pipeline"]
        self.schedules = [
            Schedule(*map(schedule.get, Schedule._fields))
            for schedule in interface["schedules"]
        ]
        self.layout: str = interface["layout"]
        self.keeps_deferred: bool = interface["keeps_deferred"]
        self.memory_plan = tuple(map(int, interface["memory_plan"]))
        self.memory_usage = functools.lru_cache(maxsize=64)(
            functools.partial(_count_memory, executable)
        )
        self.remarks: list[str] = interface["remarks"]
        self.inspections = {
            int(index): Inspection(**each)
            for index, each in interface["inspections"].items()
        }
        self.buckets = [
            BucketLayout(
                {member["name"]: int(member["start"]) for member in bucket["members"]},
                DTYPES[bucket["type"]],
                int(bucket["elements"]),
                bucket.get("axis"),
                bucket["resident"],
                DTYPES.get(bucket.get("copy_type")),
                tuple(bucket["holders"]),
                bucket["accumulated"],
                {
                    member["name"]: tuple(map(_read_split, member["splits"]))
                    for member in bucket["members"]
                    if member["splits"]
                },
                bucket["trained"],
                tuple(bucket["offloaded"]),
                bucket["declaration"],
                DTYPES.get(bucket.get("narrowed_type")),
            )
            for bucket in interface["buckets"]
        ]
        self._set_functions(self._heads, range(len(self.buckets)))

    def get_signature(self, symbols: Sequence[int], finishes: bool = False) -> int:
        """Data ranks can run two programs side by side if this is the same for both.
        With `finishes`, a pipeline's last backward is to reduce too."""
        if finishes not in self._signatures:
            own = self.executable.signature(symbols, finishes)
            trained = zlib.crc32(str(sorted(self.gradients)).encode())
            self._signatures[finishes] = hash((own, trained, *self.bucket_numbers))
        return self._signatures[finishes]

    def place(self, placement: Placement) -> "Program":
        """The same code, for other buckets."""
        placed = copy.copy(self)
        placed._set_functions(map(placement.translate, self._heads), placement.buckets)
        return placed

    def _set_functions(
        self, heads: Iterable[dict[str, Any]], buckets: Sequence[int]
    ) -> None:
        self.functions = {
            head["name"]: Function(self.executable, head) for head in heads
        }
        # The model's number for each of `buckets`.
        self.bucket_numbers = buckets
        self._signatures: dict[bool, int] = {}
        self.forwards = self._select("forward")
        self.backwards = self._select("backward", "weight_grad")
        self.reductions = self._select("reduce")
        self.gradients = frozenset[str]().union(*(f.gradients for f in self.backwards))

    def _select(self, *kinds: str) -> list[Function]:
        return [
            each
            for each in self.functions.values()
            if each.name.rstrip("0123456789") in kinds
        ]
