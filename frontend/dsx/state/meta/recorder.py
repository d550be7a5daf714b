"""Notes how tensors on the meta device are initialised, as it happens. They stay
ordinary tensors, and calls do what they did.

Under `with torch.device("meta")` every op is noted. Elsewhere, from the first parameter
on that device on, copies, arithmetic and in-place ops are, and so is a module's move
to it. What any other op makes has a history of unknown origin.
"""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map

from dsx.capture.modes import DispatchMode
from dsx.native.devices import CPU
from dsx.state.meta.deferred import DeferredTensor
from dsx.state.meta.formula import Formula, make_blank
from dsx.state.meta.history import History, Step, View, find_history
from dsx.state.pointwise import list_targets

aten = torch.ops.aten

INITIALIZERS = ("reset_parameters", "_reset_parameters", "_init_weights")
_COPIES = (aten._to_copy.default, aten.clone.default)
_BLANKS = ("empty", "new_empty")
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
# These return at once for a tensor on the meta device.
_SKIPPED = ("_no_grad_trunc_normal_", "dirac_", "orthogonal_", "sparse_")
# A larger operand with values is not kept, since that would keep its memory.
_MOST_OPERAND_BYTES = 1 << 20
_REGISTER_PARAMETER = torch.nn.Module.register_parameter

called_initializers: set[types.CodeType] = set()
"""Those that a script has run on the meta device."""

_thread = threading.local()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    before, _thread.is_paused = _is_paused(), True
    try:
        yield
    finally:
        _thread.is_paused = before


def _is_paused() -> bool:
    return getattr(_thread, "is_paused", False)


def _is_meta(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.is_meta and value.layout == torch.strided


def _freeze(value: Any) -> Any:
    """An argument as a replay on the CPU takes it."""
    if _is_meta(value):
        return View.take(value)
    if isinstance(value, torch.Tensor):
        if type(value) in (torch.Tensor, torch.nn.Parameter) and (
            value.numel() * value.itemsize <= _MOST_OPERAND_BYTES
        ):
            return value.detach().to(CPU, copy=True)
        return View.take(make_blank(value))
    if isinstance(value, torch.device):
        return CPU
    return None if isinstance(value, torch.Generator) else value


def _is_within_initializer() -> bool:
    frame: types.FrameType | None = sys._getframe()
    codes = []
    while frame is not None:
        if frame.f_code.co_name in INITIALIZERS:
            codes.append(frame.f_code)
        frame = frame.f_back
    called_initializers.update(codes)
    return bool(codes)


def _add_step(
    tensor: torch.Tensor, function: Any, arguments: Any, result: int | None = None
) -> History:
    view = View.take(tensor)
    view.history.add(Step(view, function, arguments, result), _is_within_initializer())
    return view.history


def _draw(function: Any, /, *args: Any, generator: torch.Tensor, **kwargs: Any) -> Any:
    return function(*args, generator=torch.Generator().set_state(generator), **kwargs)


def _freeze_call(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A script's own generator may stand for fixed values, such as a projection that no
    file holds. So its state is kept, and it advances as it would have on the CPU."""
    own = kwargs.get("generator")
    default: Any = torch.default_generator
    if own is None or own.device != CPU or own._cdata == default._cdata:
        return function, tree_map(_freeze, (tuple(args), kwargs))

    def fill(value: Any) -> Any:
        if _is_meta(value):
            return torch.ones_like(value, device=CPU)
        return CPU if isinstance(value, torch.device) else value

    kept = tree_map(_freeze, (tuple(args), kwargs | {"generator": own.get_state()}))
    with CPU:
        function(*tree_map(fill, args), **tree_map(fill, kwargs))
    return functools.partial(_draw, function), kept


def _note_write(written: Sequence[Any], function: Any, args: Any, kwargs: Any) -> None:
    if targets := list(filter(_is_meta, written)):
        function, arguments = _freeze_call(function, args, kwargs)
        for tensor in targets:
            _add_step(tensor, function, arguments)


def _note_op(op: Any, args: Any, kwargs: Any, results: Any) -> None:
    if op._schema.is_mutable:
        _note_write(list_targets(op, args, kwargs), op, args, kwargs)
        return
    made = [(i, x) for i, x in enumerate(tree_leaves(results)) if _is_meta(x)]
    if not made:
        return
    source = View.take(args[0]).history if op in _COPIES and _is_meta(args[0]) else None
    if op._opname.startswith(_BLANKS) or (source and not source.steps):
        View.take(made[0][1]).history.start_as(source)
        return
    function, arguments = _freeze_call(op, args, kwargs)
    for number, tensor in made:
        # Otherwise it is a view of an operand.
        if find_history(tensor) is None:
            history = _add_step(tensor, function, arguments, number)
            if source is not None:
                history.start_as(source)


def _run(op: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if _is_paused() or op.is_view or torch.Tag.inplace_view in op.tags:
        return call(*args, **kwargs)
    with paused():
        results = call(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            _note_op(op, args, kwargs, results)
    return results


class _Recorder(DispatchMode):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run(op, op, args, kwargs or {})


def _note_literal(tensor: Any, function: Any, args: Any, kwargs: Any) -> None:
    """`torch.tensor` drops its numbers before any op sees them."""
    if _is_meta(tensor) and not any(map(torch.is_tensor, tree_leaves(args))):
        with paused():
            values = function(*args, **kwargs | {"device": CPU})
            _note_write([tensor], aten.copy_.default, (tensor, values), {})


def _watch_device_context() -> None:
    stock = DeviceContext.__torch_function__

    def call(
        self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            self.device.type != "meta"
            or _is_paused()
            or torch._C._len_torch_dispatch_stack()
        ):
            return stock(self, function, types, args, kwargs)
        watch_skipped_initializers()
        with _Recorder():
            result = stock(self, function, types, args, kwargs)
        if function in (torch.tensor, torch.as_tensor, torch.asarray):
            _note_literal(result, function, args, kwargs or {})
        return result

    DeviceContext.__torch_function__ = call  # type: ignore[method-assign]


def _watch_moves() -> None:
    """A copy from another device passes no kernel of the meta device's."""
    stock = torch.nn.Module.to

    @functools.wraps(stock)
    def to(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if (
            getattr(device, "type", None) != "meta"
            or _is_paused()
            or torch._C._len_torch_dispatch_stack()
        ):
            return stock(module, *args, **kwargs)
        _watch_edits()
        with _Recorder():
            return stock(module, *args, **kwargs)

    torch.nn.Module.to = to  # type: ignore[method-assign,assignment]


@functools.cache
def _watch_writes() -> torch.library.Library:
    """The kernels last as long as the result. Fake tensors do not reach them."""
    library, key = torch.library.Library("aten", "IMPL"), "AutogradMeta"

    def make_kernel(op: Any) -> Callable[..., Any]:
        stock = torch.library.get_kernel(op, key)
        takes_tensors = [a.type == torch.TensorType.get() for a in op._schema.arguments]

        def call(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The 2 of `mul_(2)` comes as a number, and must go on as a tensor. Its type
            # must not widen the result, and its value counts for nothing here.
            dtype = torch.result_type(*args[:2]) if op in _ARITHMETIC else None
            boxed = (
                torch.tensor(x, device=CPU).to(dtype)
                if takes and not torch.is_tensor(x)
                else x
                for x, takes in zip(args, takes_tensors, strict=False)
            )
            return stock.call_boxed(keys, *boxed, **kwargs)

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _run(op, functools.partial(call, keys), args, kwargs)

        return kernel

    ops = [*_COPIES, *_ARITHMETIC, aten.eye.m_out]
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and base.endswith("_") and "__" not in base:
            op = getattr(getattr(aten, base), overload or "default")
            parts = torch._C.DispatchKey.CompositeImplicitAutograd
            if (
                torch.Tag.inplace_view not in op.tags
                and not op.has_kernel_for_dispatch_key(parts)
            ):
                ops.append(op)
    for op in ops:
        library.impl(op, make_kernel(op), key, with_keyset=True)
    return library


def _forward(*args: Any, _call: Callable[..., Any], **kwargs: Any) -> Any:
    return _call(*args, **kwargs)


@functools.cache
def watch_skipped_initializers() -> None:
    """Their code is replaced, since scripts may have imported them by name."""

    def call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args else kwargs.get("tensor")
        # It draws again whatever falls outside, which no op by itself shows.
        if (
            isinstance(tensor, Formula | DeferredTensor)
            and stock.__name__ == _SKIPPED[0]
            and kwargs.get("generator") is None
            and tensor.draw(stock, *args[1:], **kwargs)
        ):
            return tensor
        if _is_paused() or not _is_meta(tensor):
            return stock(*args, **kwargs)
        with paused():
            result = stock(*args, **kwargs)
            _note_write([tensor], functools.partial(call, stock), args, kwargs)
        return result

    for name in _SKIPPED:
        function = getattr(torch.nn.init, name)
        stock = types.FunctionType(
            function.__code__, function.__globals__, name, function.__defaults__
        )
        stock.__kwdefaults__, function.__wrapped__ = function.__kwdefaults__, stock
        function.__code__, function.__defaults__ = _forward.__code__, None
        function.__kwdefaults__ = {"_call": functools.partial(call, stock)}


def _watch_transformers() -> None:
    """It skips its initialisers on the meta device, so their place is noted."""
    library = sys.modules.get("transformers.modeling_utils")
    kind: Any = getattr(library, "PreTrainedModel", None)
    if kind is None or hasattr(stock := kind.init_weights, "is_recorded"):
        return

    @functools.wraps(stock)
    def init_weights(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _is_paused() and torch.get_default_device().type == "meta":
            with torch._C.DisableTorchFunction():
                for tensor in filter(_is_meta, [*model.parameters(), *model.buffers()]):
                    if View.take(tensor).history.awaits_library:
                        _add_step(tensor, None, ((), {}))
        return stock(model, *args, **kwargs)

    init_weights.is_recorded = True  # type: ignore[attr-defined]
    kind.init_weights = init_weights


def _watch_edits() -> None:
    _watch_writes()
    watch_skipped_initializers()
    _watch_transformers()


def _note_registration(module: torch.nn.Module, name: str, tensor: Any) -> None:
    # Accelerate's `init_empty_weights` moves a parameter once it is registered.
    if (
        _is_meta(tensor)
        or torch.nn.Module.register_parameter is not _REGISTER_PARAMETER
    ):
        _watch_edits()


@functools.cache
def watch() -> None:
    """From before any model is built, as a rule."""
    _watch_device_context()
    _watch_moves()
    register_module_parameter_registration_hook(_note_registration)
    register_module_buffer_registration_hook(_note_registration)
