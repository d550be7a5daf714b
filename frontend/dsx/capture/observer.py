"""Listens to a call that runs eagerly, to keep the log in which its loss's terms
are."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dsx.capture.degrees import MOST_TERMS, is_loss_function
from dsx.capture.doubled_batch import READS
from dsx.capture.inference import Inference
from dsx.capture.locations import locate
from dsx.capture.log import (
    SIZE_QUERIES,
    Kind,
    Log,
    Meta,
    Source,
    Step,
    Symbolic,
    Use,
    Value,
    freeze,
    list_uses,
    make_template,
    name_function,
)
from dsx.capture.modes import Modes
from dsx.capture.request import Request
from dsx.capture.structure import list_leaves, map_leaves
from dsx.capture.terms import Terms, find_terms
from dsx.capture.tracked import Expression, Owner, track

IN_PLACE = frozenset(
    getattr(Tensor, name)
    for stem in ("add", "sub", "mul", "div")
    for name in (f"{stem}_", f"__i{stem}__", "__itruediv__", "true_divide_", "neg_")
)
_AUTOGRAD = {"register_hook", "retain_grad", "grad", "backward"}


def needs_copy(function: Any, args: Any) -> bool:
    """Whether the call may overwrite a term of the loss, as `loss += aux` does."""
    if function in IN_PLACE:
        return bool(args[0].numel() == 1)
    return (
        function is Tensor.__setitem__
        and args[0].dim() == 1
        and args[0].is_floating_point()
        and len(args[0]) <= MOST_TERMS
    )


def _is_small(value: Value) -> bool:
    return math.prod(value.meta.shape) <= MOST_TERMS


def list_kept(log: Log) -> list[int]:
    """The tensors that weighting may need: small ones, and the targets of losses."""
    targets = (
        n for step in log.steps if is_loss_function(step) for n in step.reads[1:]
    )
    return [*(n for n, value in enumerate(log.values) if _is_small(value)), *targets]


def _set_lengths(log: Log, tensors: dict[int, Tensor]) -> None:
    """Those of selections, in the place of made-up ones."""
    for number, tensor in tensors.items():
        if (value := log.values[number]).longer:
            value.meta = value.first_meta = Meta.of(tensor)


def _shift(expression: Expression, start: int) -> Expression:
    if not isinstance(expression, tuple):
        return expression
    if expression[0] in ("size", "value"):
        return expression[0], expression[1] + start, *expression[2:]
    return expression[0], *(_shift(each, start) for each in expression[1:])


class Observer(TorchFunctionMode):
    """It keeps a log only if the request is for a loss."""

    def __init__(
        self, model: nn.Module, request: Request, owner: Owner, inference: Inference
    ) -> None:
        super().__init__()
        self._request, self._owner, self._inference = request, owner, inference
        self._device = next(
            (t.device.type for t in (*model.parameters(), *request.tensors.values())),
            "cpu",
        )
        self._parameters = {id(parameter) for parameter in model.parameters()}
        self._arguments = {id(tensor): name for name, tensor in request.tensors.items()}
        self._log = Log()
        self._numbers = WeakIdKeyDictionary()
        self._kept: dict[int, Tensor] = {}
        # The tensors that were there before the call, but for the model's parameters.
        self.held: list[Tensor] = []
        # Whether the call has asked more of autograd than to record it.
        self.uses_autograd = False

    def take_over(self, log: Log, tensors: dict[int, Tensor]) -> None:
        """From a call that began on stand-ins."""
        self._log = log
        _set_lengths(log, tensors)
        if self._request.loss_only:
            self.held = [
                t for n, t in tensors.items() if log.values[n].source is Source.HELD
            ]
            self._numbers.update({tensor: number for number, tensor in tensors.items()})
            self._kept = {
                number: tensors[number]
                for number in list_kept(log)
                if number in tensors
            }

    def absorb(self, log: Log, tensors: dict[int, Tensor]) -> None:
        """The same for a child's call, whose steps follow those so far."""
        _set_lengths(log, tensors)
        own, start, numbers = self._log, len(self._log.steps), list[int]()
        for number, value in enumerate(log.values):
            if value.source is not Source.COMPUTED:
                numbers.append(self._number(tensors[number]))
                continue
            numbers.append(len(own.values))
            own.values.append(moved := copy.copy(value))
            moved.root, moved.maker = numbers[value.root], start + value.maker
        self._numbers.update({x: numbers[n] for n, x in tensors.items()})
        self._kept |= {numbers[n]: tensors[n] for n in list_kept(log) if n in tensors}

        def move(leaf: Any) -> Any:
            if type(leaf) is Symbolic:
                return Symbolic(_shift(leaf.expression, start))
            return Use(numbers[leaf.number]) if type(leaf) is Use else leaf

        for step in log.steps:
            changes = {
                name: map_leaves(move, getattr(step, name))
                for name in ("args", "kwargs", "result")
            }
            for name in ("reads", "made", "writes"):
                changes[name] = tuple(numbers[n] for n in getattr(step, name))
            own.steps.append(step.copy(**changes))
            self.uses_autograd |= step.name in _AUTOGRAD
        own.sizes |= {start + at: sizes for at, sizes in log.sizes.items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._request.loss_only:
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            is_changed = needs_copy(function, args)
        if is_changed:
            self.call(Tensor.clone, args[:1], {})
        result = function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._note(function, args, kwargs, result)

    def _number(self, tensor: Tensor, maker: int = -1) -> int:
        if (number := self._numbers.get(tensor)) is None:
            values, name = self._log.values, self._arguments.get(id(tensor))
            number = self._numbers[tensor] = len(values)
            if maker >= 0:
                source = Source.COMPUTED
            elif name:
                source = Source.ARGUMENT
            elif id(tensor) in self._parameters:
                source = Source.PARAMETER
            else:
                source = Source.HELD
                self.held.append(tensor)
            values.append(Value(Meta.of(tensor), source, number, name, maker))
            if _is_small(values[number]):
                self._kept[number] = tensor
        return number

    def _start_step(self, function: Any, args: Any, kwargs: Any) -> Step:
        own = make_template((tuple(args), kwargs), self._number, self._owner)
        step = Step(
            function,
            own[0],
            own[1],
            Modes.current(self._device),
            locate(""),
            reads=list_uses(own),
        )
        self._log.steps.append(step)
        return step

    def _note(self, function: Any, args: Any, kwargs: Any, result: Any) -> Any:
        name, log = name_function(function), self._log
        position = len(log.steps)
        leaves = list_leaves(result)
        self.uses_autograd |= name in _AUTOGRAD
        if (name in SIZE_QUERIES or name in READS) and all(
            type(x) in (int, float) for x in leaves
        ):
            self._start_step(function, args, kwargs).kind = Kind.SIZE
            log.sizes[position] = (sum(leaves),) if name == "tolist" else tuple(leaves)
            if name.startswith(("__", "tolist")) or not args:
                return result
            tracked = [
                track(
                    x,
                    self._owner,
                    ("value", position) if name == "item" else ("size", position, i),
                )
                for i, x in enumerate(leaves)
            ]
            return type(result)(tracked) if isinstance(result, tuple) else tracked[0]
        writes = (
            name == "__setitem__"
            or function in IN_PLACE
            or (name.endswith("_") and not name.endswith("__"))
        )
        writes = writes and bool(args) and isinstance(args[0], Tensor)
        if not writes and not any(isinstance(leaf, Tensor) for leaf in leaves):
            return result
        step = self._start_step(function, args, kwargs)
        count = len(log.values)
        step.result = make_template(
            result, lambda t: self._number(t, position), self._owner
        )
        step.made = tuple(range(count, len(log.values)))
        step.writes = step.reads[:1] if writes else ()
        if is_loss_function(step):
            tensors = (
                x for x in list_leaves((args[1:], kwargs)) if isinstance(x, Tensor)
            )
            self._kept.update({self._number(x): x for x in tensors})
        # What a custom function does inside says nothing of its gradient.
        if (
            not torch._C._is_fwd_grad_enabled()
            and not torch.is_inference_mode_enabled()
        ):
            step.function = None
        return result

    def note_call(self, given: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        """Of a compiled module, whose results are no terms or counts."""
        position, values = len(self._log.steps), self._log.values
        step = self._start_step(None, given, {})
        count = len(values)
        step.result = make_template(
            tuple(made), lambda t: self._number(t, position), self._owner
        )
        step.kind, step.made = Kind.EAGER, tuple(range(count, len(values)))

    def note_length(self, size: Any) -> None:
        """A size has been turned into a plain number."""
        if self._request.loss_only:
            self._log.sizes[len(self._log.steps)] = (0,)
            self._start_step(freeze, (size,), {}).kind = Kind.SIZE

    def find_terms(self, loss: Tensor) -> Terms:
        return find_terms(
            self._log,
            self._number(loss),
            self._request,
            self._device,
            self._inference,
        )

    def get_step(self, position: int) -> Step:
        return self._log.steps[position]

    def read_size(self, leaf: Expression) -> Any:
        return self._log.read_size(leaf)

    def get_tensor(self, number: int) -> Tensor:
        if number in self._kept:
            return self._kept[number]
        meta = self._log.values[number].meta
        return torch.empty((), dtype=meta.dtype, device=meta.device)

    def fetch(self, number: int, end: int) -> Tensor:
        return self._kept[number]

    def count_elements(self, number: int) -> int:
        return torch.Size(self._log.values[number].first_meta.shape).numel()
