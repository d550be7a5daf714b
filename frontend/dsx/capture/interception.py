"""Stands between a model's Python and PyTorch, for one run of that Python."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch._library.custom_ops import _maybe_get_opdef
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from dsx.capture import randomness, reads, selections
from dsx.capture.calls import Calls, OwnFaultError
from dsx.capture.constructors import Constructors
from dsx.capture.eager_modules import EagerModules
from dsx.capture.evaluation import Unavailable
from dsx.capture.locations import locate
from dsx.capture.log import SIZE_QUERIES, freeze, name_function
from dsx.capture.modes import find_default_device
from dsx.capture.observer import Observer, needs_copy
from dsx.capture.patches import Tripwire, WatchedGenerator, get_apply
from dsx.capture.purity import describe_callable
from dsx.capture.recorder import refuse_collective
from dsx.capture.signals import (
    READS_DATA,
    EscapedError,
    NeedsMemoryError,
    Stop,
    UntraceableError,
    WholeModelError,
)
from dsx.capture.structure import list_leaves, map_leaves
from dsx.capture.tracked import Tracked, untrack
from dsx.capture.watch import Watch
from dsx.errors import Error

_MAKE_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
# Of a tensor that was there before the call, these need no step.
_KNOWN_IF_REAL = {
    *("grad", "grad_fn", "is_leaf", "retains_grad", "output_nr", "_base", "_version"),
    *("stride", "storage_offset", "is_pinned", "is_inference", "is_shared"),
}
_NEED_MEMORY = {
    *("numpy", "__array__", "data_ptr", "storage", "untyped_storage", "share_memory_"),
    *("__deepcopy__", "__reduce_ex__", "__dlpack__", "__cuda_array_interface__"),
}
_NO_TENSORS = {"device", "_parse_to", "promote_types", "can_cast"}
# A trace can do these to a tensor that the forward has computed, and to no other.
_AUTOGRAD_EDITS = ("requires_grad=", "requires_grad_", "detach_", "register_hook")
_UNDER_TRANSFORM = torch._C.DispatchKey.FuncTorchDynamicLayerBackMode


def _count_dispatch_modes() -> int:
    return sum(
        type(mode) is not Tripwire for mode in _get_current_dispatch_mode_stack()
    )


def _read_settings() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch.get_default_dtype(), hooks, _count_dispatch_modes()


def _check_tensor(tensor: Tensor) -> None:
    if isinstance(tensor, Unavailable):
        raise vars(tensor)["why"]()
    own = getattr(type(tensor).__torch_function__, "__func__", None)
    if own not in (None, vars(Tensor)["__torch_function__"].__func__):
        kind = type(tensor).__name__
        raise UntraceableError(f"a {kind} changes what PyTorch's functions do")


def _as_plain_data(leaf: Any) -> Any:
    if isinstance(leaf, np.generic):
        return leaf.item()
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.tensor(leaf)
    return list(leaf) if isinstance(leaf, range) else _unwatch(leaf)


def _unwatch(leaf: Any) -> Any:
    return leaf.generator if isinstance(leaf, WatchedGenerator) else leaf


def _is_listed_data(data: Any, leaves: list[Any]) -> bool:
    """Such a tensor is made for real, so that other data need no other graph."""
    is_listed = isinstance(data, list | tuple | range) and len(data) > 0
    is_own = any(isinstance(leaf, Tensor | Tracked) for leaf in leaves)
    return (is_listed or isinstance(data, np.ndarray)) and not is_own


def _describe_backward(function: Any) -> Any:
    """That of a custom op is Python, which only the trace runs."""
    op = getattr(function, "default", function)
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("aten", "dsx"):
        return None
    found: Any = _maybe_get_opdef(op)
    return found and describe_callable((found._backward_fn, found._setup_context_fn))


def _has_sparse_gradient(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    is_sparse = name in ("embedding", "embedding_bag") and kwargs.get("sparse")
    return bool(is_sparse and torch.is_grad_enabled() and args[1].requires_grad)


class Interceptor(TorchFunctionMode):
    """`on_break` is given what no graph can hold, and whether the Python could go on
    eagerly from there. It calls `turn_eager` or `halt`."""

    def __init__(
        self,
        calls: Calls,
        modules: EagerModules,
        reader: reads.Reader,
        watch: Watch | None,
        keeps_terms: bool,
        on_break: Callable[[Exception, bool], None],
    ) -> None:
        super().__init__()
        self.calls, self._modules = calls, modules
        self.is_busy = False
        self.observer: Observer | None = None
        self.stop: BaseException | None = None
        # The dispatcher's state where the call began.
        self.keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        self._reader, self._watch = reader, watch
        self._on_break = on_break
        self._keeps_terms = keeps_terms
        self._settings = _read_settings()
        self._generators: Any = None
        # The ids of real tensors whose memory may be an array's, which the Python can
        # change unseen. Ops on them alone run at once, and a step gets a copy.
        self._lent: set[int] = set()
        self._constructors = Constructors()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """For dsx's own code."""
        was_busy, self.is_busy = self.is_busy, True
        paused = self._watch.paused() if self._watch else contextlib.nullcontext()
        try:
            with torch._C.DisableTorchFunction(), paused:
                yield
        finally:
            self.is_busy = was_busy or self.observer is not None

    def turn_eager(self, observer: Observer) -> None:
        self.observer, self._keeps_terms = observer, False

    def halt(self, stop: BaseException) -> NoReturn:
        """Each later call raises too, in case the model catches everything."""
        self.stop = stop
        raise Stop

    def break_here(self, why: str, kind: type[Exception] = UntraceableError) -> None:
        """Returns if the rest of the call is to run eagerly."""
        if self.observer is None:
            self._on_break(kind(why), True)

    def watch_generators(self) -> None:
        self._generators = randomness.read_python_states()

    def check_generators(self) -> None:
        is_watched = self._generators is not None and self.observer is None
        if is_watched and randomness.read_python_states() != self._generators:
            self.break_here(
                "the forward draws from Python's or NumPy's generator, so each rank "
                "and call may need another graph; draw with torch, or outside the "
                "forward"
            )

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A call that is the next of the log that is being followed stays in C++."""
        answer = self.calls.follower.make_interceptor(Interceptor.__torch_function__)
        vars(self)["__torch_function__"] = MethodType(answer, self)
        try:
            with Tripwire(self), self:
                yield
        finally:
            del vars(self)["__torch_function__"]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._keeps_terms and needs_copy(func, args):
            self._call_slowly(Tensor.clone, args[:1], {})
        return self._call_slowly(func, args, kwargs or {})

    def _call_slowly(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.observer is not None:
            return self.observer.call(func, args, kwargs)
        self.calls.forget_unused()
        name = name_function(func)
        if (
            name.startswith(("_set_", "_record_function", "sym_"))
            or name in _NO_TENSORS
        ):
            return func(*args, **kwargs)
        if self.stop is not None:
            raise Stop
        # Its tensors are wrappers, and their ops arrive at the tripwire.
        if torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        if name == "_assert":
            with self:
                assert args[0], args[1]
            return None
        if name in reads.READS:
            with self:
                answer = self._reader.fold(func, name, args, kwargs, self.working)
            if answer is not reads.UNFOLDED:
                return answer
            self.break_here(READS_DATA)
            return self._call_slowly(func, args, kwargs)
        return self._attempt(
            lambda: self._call_function(func, name, args, kwargs), func, args, kwargs
        )

    def _attempt(
        self,
        call: Callable[[], Any],
        func: Any,
        args: Any,
        kwargs: Any,
        is_resumable: bool = True,
    ) -> Any:
        """The result of `call`, or else that of `func` in eager PyTorch."""
        if self.stop is not None:
            raise Stop
        fault = None
        try:
            with self.working():
                return call()
        except Error:
            raise
        except OwnFaultError as error:
            fault = error.__cause__
        except Exception as error:
            self._on_break(error, is_resumable and not isinstance(error, EscapedError))
        if fault is not None:
            raise fault
        assert self.observer is not None
        return self.observer.call(func, *map_leaves(_unwatch, (args, kwargs)))

    def _call_function(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        calls, first = self.calls, args[0] if args else None
        if name in _KNOWN_IF_REAL and not calls.is_stand_in(first):
            return func(*args, **kwargs)
        if name in _NEED_MEMORY:
            raise NeedsMemoryError(f"`{name}` needs a tensor's memory")
        if _has_sparse_gradient(name, args, kwargs):
            raise WholeModelError(
                "the embedding has a sparse gradient, and those of a graph are dense; "
                "drop sparse=True unless the optimizer needs it"
            )
        if func in _device._device_constructors() and kwargs.get("device") is None:
            default = find_default_device()
            kwargs = kwargs if default is None else kwargs | {"device": default}
        leaves = list_leaves((args, kwargs))
        if self._constructors.owns(leaves):
            return self._constructors.run(func, args, kwargs)
        if func in _MAKE_FROM_DATA and _is_listed_data(first, leaves):
            return self._note_literal(
                func(*args, **kwargs), isinstance(first, np.ndarray)
            )
        extra = _describe_backward(func)
        if any(id(leaf) in self._lent for leaf in leaves):
            # So that later calls come here too.
            extra = extra, "lent"
            given = (x for x in leaves if isinstance(x, Tensor | Tracked))
            if all(id(x) in self._lent for x in given):
                return map_leaves(self._note_literal, func(*args, **kwargs))
            if "out" in kwargs or (id(first) in self._lent and name.endswith("_")):
                raise UntraceableError("the forward writes into NumPy's memory")
            args, kwargs = map_leaves(
                lambda x: x.clone() if id(x) in self._lent else x, (args, kwargs)
            )
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                _check_tensor(leaf)
        if _read_settings() != self._settings:
            raise UntraceableError(
                "the forward changes the default dtype, how tensors are saved, or the "
                "dispatch mode"
            )
        if name.endswith("=") or name in (*_AUTOGRAD_EDITS, "retain_grad", "backward"):
            return self._edit_tensor(func, name, args, kwargs)
        args, kwargs = map_leaves(_as_plain_data, (args, kwargs))
        result = selections.NOT_SELECTED
        if name in selections.NAMES and extra is None:
            result = self._reader.selections.call(func, name, args, kwargs)
        if result is selections.NOT_SELECTED:
            result = calls.call(func, args, kwargs, extra=extra)
        self._modules.check_writes(calls)
        if name in SIZE_QUERIES and reads.asks_for_exact_int():
            calls.log.steps[calls.position - 1].is_plain = True
            return map_leaves(untrack, result)
        return result

    def _note_literal(self, tensor: Any, may_be_lent: bool = True) -> Any:
        if isinstance(tensor, Tensor):
            self._reader.note_literal(tensor)
            self._lent.update([id(tensor)] * may_be_lent)
        return tensor

    def _edit_tensor(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        calls = self.calls
        given: list[Any] = [*args, *kwargs.values(), True]
        tensor, value = given[:2]
        if name not in _AUTOGRAD_EDITS or not calls.is_stand_in(tensor):
            if name.startswith("requires_grad") and tensor.requires_grad == value:
                return tensor if name == "requires_grad_" else None
            raise UntraceableError(
                f"the forward sets a field or hook of a tensor, with `{name}`"
            )
        # transformers adds a hook for this each time that checkpointing is turned on.
        if name == "requires_grad_" and calls.repeats_last(func, args, kwargs):
            return tensor
        if name != "register_hook":
            return calls.call(func, args, kwargs)
        if not reads.is_result_dropped():
            raise UntraceableError("the forward keeps the handle of a tensor's hook")
        hook = describe_callable(value)
        return calls.call(func, (tensor, value), {}, compared=[tensor], extra=hook)

    def check(self, condition: Tensor) -> None:
        """As `torch._check_tensor_all` does, but when the graph runs."""
        _, file, line, *_ = locate("")
        place = f"{os.path.basename(file)}:{line}: `torch._check`"
        torch._assert_async(condition.all(), f"{place} has failed")

    def takes_tensor_for_bool(self) -> bool:
        return self._reader.take_pending_check()

    def freeze(self, size: Tracked) -> None:
        """The Python turns a size into a plain number."""
        if self.observer is not None:
            self.observer.note_length(size)
        elif not self.is_busy:
            args = (size,)
            self._attempt(lambda: self.calls.call(freeze, args, {}), untrack, args, {})

    def apply(self, function: Any, args: Any, kwargs: Any, is_alias: bool) -> Any:
        apply = get_apply(function)

        def call() -> Any:
            # Not by its class, which the forward may define anew at each call.
            token, extra = torch.autograd.Function, describe_callable(apply)
            return self.calls.call(apply, args, kwargs, token=token, extra=extra)

        # Through an alias, autograd has been shown the stand-ins already.
        return self._attempt(call, apply, args, kwargs, not is_alias)

    def call_eager_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def call_now(*args: Any, **kwargs: Any) -> Any:
            # No log has its calls.
            return nn.Module.__call__(module, *args, **kwargs)

        return self._attempt(
            lambda: self._modules.call(self.calls, module, args, kwargs),
            call_now,
            args,
            kwargs,
        )

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.is_busy or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            return self._note_literal(args[0])

        def call() -> Any:
            refuse_collective(op)
            if self._constructors.owns(list_leaves((args, kwargs))):
                return self._constructors.run(op, args, kwargs)
            wraps = op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
            if wraps and not torch._C._dispatch_tls_is_dispatch_key_included(
                _UNDER_TRANSFORM
            ):
                raise EscapedError
            # Autocast has had its turn, and autograd is to have one in the trace.
            with (
                torch._C._ForceDispatchKeyGuard(*self.keys),
                torch._C._DisableAutocast(),
            ):
                return self.calls.call(op, args, kwargs, is_dispatched=True)

        # C++ holds on to the stand-ins, and autograd has been shown them.
        return self._attempt(call, op, args, kwargs, op.namespace != "aten")
