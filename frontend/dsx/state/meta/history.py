"""What was done to a storage on the meta device, and how to do it again with values."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.native.devices import CPU
from dsx.state.meta.formula import Cell, Formula

_ATTRIBUTE = "_dsx_history"
_FEWEST_TILED = 4096
# What these ops make, written in place.
_FACTORIES: dict[str, Callable[[torch.Tensor], Any]] = {
    name + suffix: fill
    for name, fill in (
        ("randn", torch.Tensor.normal_),
        ("rand", torch.Tensor.uniform_),
        ("zeros", torch.Tensor.zero_),
        ("ones", lambda tensor: tensor.fill_(1)),
    )
    for suffix in ("", "_like")
}


@dataclasses.dataclass(eq=False)
class History:
    """It lives as long as its storage, or as another's that has read it.

    Attributes:
        was_blank: whether it is known to have had no values before the steps.
        is_default: whether no more than a module's initialiser has written it last.
        awaits_library: whether transformers has yet to pass it by.
    """

    nbytes: int
    steps: list["Step"] = dataclasses.field(default_factory=list)
    was_blank: bool = False
    is_default: bool = True
    awaits_library: bool = True

    def add(self, step: "Step", is_default: bool) -> None:
        self.steps.append(step)
        self.is_default = is_default
        self.awaits_library &= step.function is not None

    def start_as(self, source: "History | None") -> None:
        """It is a copy of `source`, or else new and blank."""
        self.was_blank = source is None or (source.was_blank and not source.steps)
        if source is not None and source.steps:
            self.is_default, self.awaits_library = (
                source.is_default,
                source.awaits_library,
            )


def find_history(tensor: torch.Tensor) -> History | None:
    return getattr(tensor.untyped_storage(), _ATTRIBUTE, None)


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor as it was after the first `length` steps of its storage's history."""

    history: History
    length: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def take(cls, tensor: torch.Tensor) -> "View":
        storage = tensor.untyped_storage()
        history = find_history(tensor) or History(0)
        setattr(storage, _ATTRIBUTE, history)
        history.nbytes = max(history.nbytes, storage.nbytes())
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return cls(history, len(history.steps), tensor.dtype, *layout)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A call that gave `target` its values, with a `View` for each tensor.

    Attributes:
        function: None for transformers' `_init_weights`, which needs the model.
        result: which of the call's results that is; None if it wrote in place.
    """

    target: View
    function: Callable[..., Any] | None
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    result: int | None = None

    def list_views(self) -> Iterator[View]:
        return (leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, View))


class Replay:
    """Memory that no step writes is filled with the byte `blank`. `prepare` is called
    before each step, and does those that have no function. Large tensors are
    formulas."""

    def __init__(
        self, blank: int, prepare: Callable[[Step, torch.Tensor], None]
    ) -> None:
        self._blank, self._prepare = blank, prepare
        # What each storage holds, and the steps that it has had.
        self._states: dict[History, tuple[torch.Tensor | Cell, int]] = {}

    def _allocate(self, view: View) -> torch.Tensor | Cell:
        """Alike for all views of a storage, so that its copies get its values."""
        history = view.history
        first = history.steps[0].target if history.steps else view
        count = math.prod(first.shape)
        if (
            first.dtype.is_floating_point
            and count >= _FEWEST_TILED
            and count * first.dtype.itemsize == history.nbytes
        ):
            return Cell(first.shape, first.dtype, self._blank)
        # Whole elements of any type.
        size = -(-history.nbytes // 16) * 16
        return torch.full([size], self._blank, dtype=torch.uint8)

    def read(self, view: View) -> torch.Tensor:
        history = view.history
        data, done = self._states.get(history, (None, 0))
        if data is None or done > view.length:
            data, done = self._allocate(view), 0
        for step in history.steps[done : view.length]:
            self._run(step, data)
        self._states[history] = data, view.length
        return _lay_over(data, view)

    def _run(self, step: Step, data: torch.Tensor | Cell) -> None:
        history = step.target.history

        def resolve(view: View) -> torch.Tensor:
            if view.history is history:
                return _lay_over(data, view)
            self._states[history] = data, step.target.length
            return self.read(view)

        args, kwargs = tree_map_only(View, resolve, step.arguments)
        target = _lay_over(data, step.target)
        self._prepare(step, target)
        if step.function is None:
            return
        fill = _FACTORIES.get(getattr(step.function, "_opname", ""))
        if fill is not None and isinstance(target, Formula):
            fill(target)
            return
        results = step.function(*args, **kwargs)
        if step.result is not None:
            target.copy_(tree_leaves(results)[step.result])
        # It may have written to the others too.
        for view in step.list_views() if step.result is None else ():
            if view.history is not history:
                self._states.pop(view.history, None)


def _lay_over(data: torch.Tensor | Cell, view: View) -> torch.Tensor:
    if isinstance(data, Cell):
        if view.dtype == data.dtype:
            return Formula(data, view.shape, view.stride, view.offset)
        data = data.take_memory().flatten()
    assert data.device == CPU
    return data.view(view.dtype).as_strided(view.shape, view.stride, view.offset)
