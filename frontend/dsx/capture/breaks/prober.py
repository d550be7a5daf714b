"""Learns what an eager module returns, by running it on made-up tensors.

The real weights may be sharded or still in a file, and the real arguments are known
only when the graph runs. So what is learnt here is checked at every call.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from dsx.capture import randomness
from dsx.capture.breaks.quarantine import Quarantine
from dsx.capture.breaks.site import Site
from dsx.capture.degrees import Basis
from dsx.capture.inference import Inference
from dsx.capture.log import find_order
from dsx.capture.observer import Observer
from dsx.capture.recorder import Abilities
from dsx.capture.request import Request
from dsx.capture.structure import Outline
from dsx.capture.tracked import Owner
from dsx.native.memory import find_storage

Result = TypeVar("Result")

# How to fill floating-point tensors, and others. Zeros and ones are valid as
# indices and as masks, and the signs take the usual branches both ways.
_FILLS: list[tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = [
    (Tensor.normal_, lambda x: x.random_(2)),
    (Tensor.uniform_, lambda x: x.fill_(1)),
    (lambda x: x.uniform_(-3, 0), Tensor.zero_),
]
FILLS = len(_FILLS)


class Blank(NamedTuple):
    """A tensor to make up. `value` is that of a number."""

    shape: Sequence[int]
    dtype: torch.dtype
    value: float | None = None


class Seen(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]
    requires_grad: bool
    is_dense: bool
    # For a term of a loss: whether rows are the wrong weight, and what its means count.
    needs_weight: bool = False
    elements: tuple[int, ...] = ()


class Sample(NamedTuple):
    outline: Outline
    tensors: list[Seen]


def run_aside(device: torch.device, function: Callable[[], Result]) -> Result:
    """On another thread, where none of a trace's modes and hooks act."""

    def run() -> Result:
        on_gpu = device.type == "cuda"
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            return function()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()


def _fill(tensor: Tensor, fill: int) -> Tensor:
    is_continuous = tensor.is_floating_point() or tensor.is_complex()
    return _FILLS[fill][not is_continuous](tensor)


class Prober:
    """`quarantine` tells what else the module did. With `weighs`, it looks at the terms
    of the module's scalar results."""

    def __init__(self, site: Site, weighs: bool = False) -> None:
        self._weighs = weighs
        self._site = site
        self._weights: list[Tensor] = []
        self.quarantine = Quarantine(site.module, site.device)

    def probe(self, blanks: Sequence[Blank], fill: int) -> Sample:
        return run_aside(self._site.device, lambda: self._probe(blanks, fill))

    def has_changed_weights(self) -> bool:
        return not self.quarantine.written.isdisjoint(map(find_storage, self._weights))

    def _make_weight(self, like: Tensor) -> Tensor:
        weight = torch.zeros(like.shape, dtype=like.dtype, device=self._site.device)
        if weight.is_floating_point() or weight.is_complex():
            weight.normal_(std=max(like.shape[-1:].numel(), 1) ** -0.5)
        return nn.Parameter(weight, like.requires_grad)

    def _make_operands(self, blanks: Sequence[Blank], fill: int) -> list[Tensor]:
        return [
            _fill(
                torch.empty(shape, dtype=dtype, device=each.device), fill
            ).requires_grad_(each.requires_grad)
            if value is None
            else torch.tensor(value, dtype=dtype)
            for (shape, dtype, value), each in zip(
                blanks, self._site.operands, strict=True
            )
        ]

    def _probe(self, blanks: Sequence[Blank], fill: int) -> Sample:
        site = self._site
        go_back = randomness.bookmark(site.device)
        try:
            # All ranks must learn the same.
            randomness.seed_all(fill, site.device)
            if not self._weights:
                self._weights = list(map(self._make_weight, site.slots.parameters))
                site.slots.dress(self._weights)
            operands = self._make_operands(blanks, fill)
            request = Request(site.call, operands, {}, loss_only=True)
            owner = Owner()
            observer = Observer(site.module, request, owner, Inference(Abilities()))
            owner.listen(observer.note_length)
            with (
                self.quarantine.entered(),
                observer if self._weighs else contextlib.nullcontext(),
            ):
                outline, tensors = site.call(self._weights, operands)
        finally:
            go_back()
        return Sample(
            outline, [_describe(x, observer if self._weighs else None) for x in tensors]
        )


def _describe(tensor: Tensor, observer: Observer | None) -> Seen:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    seen = Seen(
        tuple(tensor.shape) if is_dense else (),
        tensor.dtype,
        tensor.device,
        find_order(tensor.stride()) if is_dense else (),
        tensor.requires_grad,
        is_dense,
    )
    if observer is None or seen.shape or not tensor.is_floating_point():
        return seen
    terms = observer.find_terms(tensor).items
    counts = [term.count for term in terms if term.count]
    means = [count for count in counts if count.basis is Basis.ELEMENTS]
    return seen._replace(
        needs_weight=any(term.is_sum for term in terms) or len(means) < len(counts),
        elements=tuple(observer.count_elements(count.number) for count in means),
    )
