"""Runs a model's Python on real tensors, and takes back what it did."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from dsx.capture.modes import DispatchMode
from dsx.capture.monkeypatch import assigned
from dsx.capture.recorder import COLLECTIVES
from dsx.capture.watch import Opaque, Place, Series, Watch, items_of
from dsx.distributed.negotiation import situation
from dsx.native.memory import find_storage, get_version


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _Undo(DispatchMode):
    """Notes the memory from before that ops touch, and keeps what they overwrite."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.touched: set[int] = set()
        self.written: set[int] = set()
        self.steps: list[Callable[[], Any]] = []
        self.made: set[int] = set()

    def _is_from_before(self, tensor: Tensor) -> bool:
        # The `.data` of a sharded tensor has a storage of its own, which may have the
        # address of one that was made and is gone.
        holding = getattr(tensor, "holding", None)
        is_state = holding is not None and holding.is_state
        return is_state or find_storage(tensor) not in self.made

    def keep(self, tensor: Tensor) -> None:
        # A forward's edit of a sharded tensor leaves its pieces alone.
        if (holding := getattr(tensor, "holding", None)) is not None:
            return self.steps.append(holding.bookmark_edit())
        values, version = tensor.detach().clone(), get_version(tensor)

        def restore() -> None:
            if not tensor.equal(values):
                self.written.add(find_storage(tensor))
                tensor.data.copy_(values)
            # An earlier forward may have saved it for its backward.
            if not tensor.is_inference():
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

        self.steps.append(restore)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "") in COLLECTIVES:
            raise Opaque("communicates with other ranks")
        given = set(map(find_storage, _list_tensors((args, kwargs))))
        self.touched |= given - self.made
        declared = func._schema.arguments if hasattr(func, "_schema") else []
        for position, argument in enumerate(declared):
            value = (
                args[position] if position < len(args) else kwargs.get(argument.name)
            )
            if isinstance(value, torch.Generator):
                self.steps.append(functools.partial(value.set_state, value.get_state()))
            elif argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in _list_tensors(value):
                    if self._is_from_before(tensor):
                        self.written.add(find_storage(tensor))
                        self.keep(tensor)
        result = func(*args, **kwargs)
        self.made |= set(map(find_storage, _list_tensors(result))) - given
        return result


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def note_made(tensors: Sequence[Tensor], given: Iterable[Tensor]) -> None:
    """The results of a program, whose ops no quarantine sees."""
    modes = [x for x in _get_current_dispatch_mode_stack() if type(x) is _Undo]
    for mode in modes:
        mode.made |= set(map(find_storage, tensors)) - set(map(find_storage, given))


class Quarantine:
    """Its attributes say what has happened under it, in all its uses. Code that is
    about to do what could not be taken back is stopped with `Opaque`."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module = module
        self._device = device
        # By the id of the dict, and the key.
        self.reads: set[tuple[int, Any]] = set()
        self.writes: dict[tuple[int, Any], tuple[Place, Any]] = {}
        # With the items that they had at the end.
        self.series: list[tuple[Series, list[Any]]] = []
        # The ids of the containers and generators that it could have read.
        self.reached: set[int] = set()
        self._drawn: list[tuple[str, Any]] = []
        # By `find_storage`.
        self.touched: set[int] = set()
        self.written: set[int] = set()
        # Whether it changed what a context variable holds.
        self.changed_context = False

    def list_changed(self) -> list[tuple[str, Any]]:
        """The containers, arrays and generators that it has changed, with their
        names."""
        return [(series.name, series.live) for series, _ in self.series] + self._drawn

    @contextlib.contextmanager
    def entered(self, code: Any = (), arguments: Any = ()) -> Iterator[None]:
        """`code` is what may run besides the module, and on which `arguments`."""
        undo, watch = (
            _Undo(),
            Watch(self._module, code, arguments, self._device, is_strict=True),
        )
        # Batch norm does not declare that it writes to its statistics.
        for buffer in self._module.buffers():
            undo.keep(buffer)
        try:
            with _silence(), assigned(situation, "is_apart", True), watch.installed():
                known = {*watch.tables, *watch.series}
                for variable, value in contextvars.copy_context().items():
                    with contextlib.suppress(Opaque):
                        watch.reach(value, variable.name)
                context = {*watch.tables, *watch.series} - known
                with undo:
                    yield
                self._note(watch, context)
        finally:
            watch.undo()
            with torch.no_grad():
                for step in reversed(undo.steps):
                    step()
            self.touched |= undo.touched
            self.written |= undo.written

    def _note(self, watch: Watch, context: set[int]) -> None:
        self.reads |= {(i, k) for i, table in watch.tables.items() for k in table.read}
        for place, value in watch.list_writes().items():
            self.writes[id(place.table.live), place.key] = place, value
            self.changed_context |= id(place.table.live) in context
        self.reached.update(watch.series)
        self._drawn += watch.list_changed_states()
        for series in watch.series.values():
            if not series.is_unchanged():
                self.series.append((series, items_of(series.live)))
                self.changed_context |= id(series.live) in context
