"""Finds what a call of PyTorch gives, at the present sizes, without computing it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from dsx.capture import collectives
from dsx.capture.log import Meta, Step, Use
from dsx.capture.modes import restoring_modes
from dsx.capture.recorder import Abilities, Recorder, Recording
from dsx.capture.settings import recording
from dsx.capture.signals import NEEDS_LENGTH, UntraceableError
from dsx.capture.sizes import Sizes
from dsx.capture.structure import describe_leaves, map_leaves
from dsx.capture.tracked import Expression

_MOST_KEPT = 1 << 13
_RANDOM = torch.Tag.nondeterministic_seeded


class Inferred(NamedTuple):
    """Tensors are numbered from the step's `reads` on."""

    result: Any
    metas: list[Meta]
    # For each, the first that shares its memory.
    roots: list[int]
    writes: list[int]
    is_random: bool
    selects: bool = False
    communicates: bool = False


class _Computed(torch.autograd.Function):
    """A tensor that takes a gradient and, being no leaf, may be changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()


def _refuse(tensor: Tensor) -> Tensor:
    raise UntraceableError("a custom function uses a tensor that it was not given")


@contextlib.contextmanager
def outside_modes(device: str) -> Iterator[None]:
    """Where PyTorch's functions run as they are, whoever is listening."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        restoring_modes(device),
    ):
        yield


class Inference:
    """Remembers its answers, so a repeated layer costs no more than its Python."""

    def __init__(self, abilities: Abilities) -> None:
        self.abilities = abilities
        self._known: dict[Any, Inferred] = {}
        self._recorder: Recorder | None = None
        self._surplus = 0

    def infer(
        self,
        step: Step,
        metas: Sequence[Meta],
        size: Callable[[Expression], Any],
        device: str,
        surplus: int = 0,
    ) -> Inferred:
        """`metas` are those of the step's `reads`. A selection is made up to have all
        of its mask's elements, and `surplus` more."""
        local = {number: Use(index) for index, number in enumerate(step.reads)}
        arguments = step.fill(local.__getitem__, size)
        key = (step.function, step.modes, step.extra, surplus, *metas)
        key += describe_leaves(arguments)
        if key not in self._known:
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            self._surplus, record = surplus, Recording()
            try:
                with outside_modes(device):
                    self._known[key] = self._run(step, arguments, metas, device, record)
            except Exception as error:
                if record.selections:
                    raise UntraceableError(NEEDS_LENGTH) from error
                raise
        return self._known[key]

    def _measure(self, elements: int) -> int:
        return max(elements, 2) + self._surplus

    def _make(self, recorder: Recorder, meta: Meta) -> Tensor:
        def make() -> Tensor:
            return recorder.blank(*meta[:4])

        if not meta.requires_grad or meta.is_leaf:
            return make().requires_grad_(meta.requires_grad)
        anchor = recorder.blank((), None, torch.float32, meta.device).requires_grad_()
        with torch.enable_grad():
            return _Computed.apply(anchor, make)

    def _run(
        self,
        step: Step,
        arguments: Any,
        metas: Sequence[Meta],
        device: str,
        record: Recording,
    ) -> Inferred:
        if self._recorder is None:
            mode = FakeTensorMode(shape_env=Sizes(), allow_fallback_kernels=False)
            self._recorder = Recorder(mode, _refuse, self.abilities, self._measure)
        recorder = self._recorder
        with recording(recorder), recorder.into(record):
            tensors = [self._make(recorder, meta) for meta in metas]
            for tensor in tensors:
                record.define(tensor)
            args, kwargs = map_leaves(
                lambda x: tensors[x.number] if type(x) is Use else x, arguments
            )
            step.modes.apply(device)
            result = map_leaves(
                lambda x: _number(x, tensors), step.function(*args, **kwargs)
            )
            storages = [recorder.slot(tensor).storage for tensor in tensors]
            found = list(map(Meta.of, tensors))
        writes = [
            index
            for index, meta in enumerate(metas)
            if storages[index].writes or found[index][:5] != meta[:5]
        ]
        return Inferred(
            result,
            found,
            [storages.index(storage) for storage in storages],
            writes,
            any(_is_random(node.op, node.args) for node in record.nodes),
            bool(record.selections),
            any(node.op is collectives.OP for node in record.nodes),
        )


def _number(leaf: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    for index, known in enumerate(tensors):
        if known is leaf:
            return Use(index)
    tensors.append(leaf)
    return Use(len(tensors) - 1)


def _is_random(op: Any, args: list[Any]) -> bool:
    return (
        bool(args[-1]) if op == "dsx.attention" else _RANDOM in getattr(op, "tags", ())
    )


def find_own_fault(
    step: Step, metas: Sequence[Meta], size: Callable[[Expression], Any], device: str
) -> Exception | None:
    """What eager PyTorch raises for the step, if its shapes and types are at fault."""

    def make(meta: Meta) -> Tensor:
        extent = 1 + sum(max(n - 1, 0) * s for n, s in zip(*meta[:2], strict=True))
        tensor = (
            torch.zeros(extent, dtype=meta.dtype, device="cpu")
            .as_strided(*meta[:2])
            .detach()
        )
        return tensor.requires_grad_(meta.requires_grad and meta.is_leaf)

    # On the host, since a GPU's asserts are fatal. Zeros are a fault for some ops.
    with outside_modes(device), torch.random.fork_rng([], device_type="cpu"):
        tensors = dict(zip(step.reads, map(make, metas), strict=True))
        args, kwargs = step.fill(tensors.__getitem__, size)
        step.modes.apply(device)
        try:
            step.function(*args, **kwargs)
        except (NotImplementedError, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            return None
        except Exception as error:
            return error.with_traceback(None)
    return None
