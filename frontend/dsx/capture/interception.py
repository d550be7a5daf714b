"""Stands between the model's Python and PyTorch while the forward is traced.

It swaps real tensors for their stand-ins, keeps track of the module that is running,
and hands the calls inside a block to that block.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsx.capture.blocks import Block, Handle, Step, find_blocks
from dsx.capture.breaks.policy import Breaks
from dsx.capture.checks import READS, UNFOLDED, fold_read
from dsx.capture.locations import Location, locate
from dsx.capture.patching import patched
from dsx.capture.recorder import Recorder, Ref
from dsx.capture.signals import (
    Retreats,
    UnseenFunction,
    Unshareable,
    UntraceableError,
    attribute,
)
from dsx.capture.standins import StandIns
from dsx.capture.structure import map_leaves

_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss)
_LIKELIHOODS = (torch.ops.aten.nll_loss_forward, torch.ops.aten.nll_loss2d_forward)
_MEAN = 1
# The generator behind non-reentrant checkpoints. Older releases lack the suffix.
CHECKPOINT = "_checkpoint_without_reentrant_generator_impl"
if not hasattr(torch.utils.checkpoint, CHECKPOINT):
    CHECKPOINT = CHECKPOINT.removesuffix("_impl")


def _sets_a_mode(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name.startswith(("_set_", "_record_function"))


class Interceptor(TorchFunctionMode):
    """`call_eagerly` stands for the modules among `breaks`. `check` raises if the
    model has done what no graph repeats."""

    def __init__(
        self,
        model: nn.Module,
        stand_ins: StandIns,
        retreats: Retreats,
        breaks: Breaks,
        call_eagerly: Callable[[nn.Module, str, tuple[Any, Any]], Any],
        check: Callable[[], None],
    ) -> None:
        super().__init__()
        self.remarks: dict[str, None] = {}
        self._breaks = breaks
        self._call_eagerly = call_eagerly
        self._check = check if breaks.careful else lambda: None
        # The denominator of each mean cross-entropy.
        self.means: dict[Ref, Ref] = {}
        self._stand_ins = stand_ins
        self._recorder: Recorder = stand_ins.recorder
        self._retreats = retreats
        self._paths = {id(module): name for name, module in model.named_modules()}
        self._blocks = find_blocks(model)
        self._tries: dict[type, Step] = {}
        self._thread = threading.get_ident()
        self._path = ""
        self._block: Block | None = None
        self._block_path = ""
        self._in_function = False
        # Checkpointed regions count within their block, so that blocks stay equal.
        self._checkpoints = collections.Counter[Block | None]()
        self._checkpoint: dict[Block | None, int] = {}

    @contextlib.contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """A region within another is part of that."""
        outer = self._checkpoint
        if not outer:
            self._checkpoints[self._block] += 1
            self._checkpoint = {self._block: self._checkpoints[self._block]}
        try:
            yield
        finally:
            self._checkpoint = outer

    def _locate(self, path: str) -> Location:
        return locate(path)._replace(checkpoint=self._checkpoint.get(self._block, 0))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        call, find = nn.Module.__call__, nn.Module.__getattr__
        apply = torch.autograd.Function.__dict__["apply"]

        def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self._is_active():
                return call(module, *args, **kwargs)
            self._check()
            if self._paths.get(id(module)) in self._breaks.eager:
                return self._break_at(module, (args, kwargs))
            return self._call_module(module, lambda: call(module, *args, **kwargs))

        def find_member(module: nn.Module, name: str) -> Any:
            member = find(module, name)
            if isinstance(member, nn.Parameter) and self._is_active():
                with torch._C.DisableTorchFunction():
                    return self._stand_ins.resolve(member)
            return member

        def apply_function(cls: type, *args: Any, **kwargs: Any) -> Any:
            function = apply.__get__(None, cls)
            if not self._is_active():
                return function(*args, **kwargs)
            if cls is torch.utils.checkpoint.CheckpointFunction:
                with self._checkpointing():
                    return args[0](*args[2:])
            return self._apply_function(function, args, kwargs)

        def mark_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
            with self._checkpointing():
                yield

        swap = self._retreats.swap_parameters
        with (
            patched(nn.Module, "__call__", call_module),
            patched(nn.Module, "__getattr__", find_member if swap else find),
            patched(torch.autograd.Function, "apply", classmethod(apply_function)),
            patched(torch.utils.checkpoint, CHECKPOINT, mark_checkpoint),
            self,
        ):
            yield

    def _is_active(self) -> bool:
        return (
            threading.get_ident() == self._thread
            and torch._C._is_torch_function_mode_enabled()
        )

    def _call_module(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        outer = self._path
        self._path = self._paths.get(id(module), outer)
        try:
            is_block = (
                id(module) in self._blocks
                and type(module) not in self._retreats.inline
                and not self._breaks.lies_within(self._path)
            )
            if is_block and self._block is None and not self._in_function:
                result = self._call_block(type(module), call)
            else:
                result = call()
            self._check()
            return result
        except Exception as error:
            attribute(error, self._path)
            raise
        finally:
            self._path = outer

    def _break_at(self, module: nn.Module, given: tuple[Any, Any]) -> Any:
        path = self._paths[id(module)]
        if self._block is not None:
            raise Unshareable(self._block.kind, f"it calls `{path}`, which is eager")
        with torch._C.DisableTorchFunction():
            self._recorder.move_to(self._locate(path))
            return self._call_eagerly(module, path, given)

    def _call_block(self, kind: type, call: Callable[[], Any]) -> Any:
        trie = self._tries.setdefault(kind, Step())
        resolve, device = self._stand_ins.resolve, self._stand_ins.device.type
        block = self._block = Block(kind, trie, self._recorder, resolve, device)
        self._block_path = self._path
        try:
            result = call()
        except Exception as error:
            raise Unshareable(kind, str(error)) from error
        finally:
            self._block = None
        with torch._C.DisableTorchFunction():
            block.finish(self._path, self._locate(self._path))
        return map_leaves(lambda v: v.value if isinstance(v, Handle) else v, result)

    def _call_in_block(
        self, block: Block, function: Any, args: Any, kwargs: Any
    ) -> Any:
        path = self._path
        if (path + ".").startswith(self._block_path + "."):
            path = path[len(self._block_path) + 1 :]
        with torch._C.DisableTorchFunction():
            return block.call(function, args, kwargs, self._locate(path))

    def _apply_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._block is not None:
            return self._call_in_block(self._block, function, args, kwargs)
        with torch._C.DisableTorchFunction():
            args, kwargs = map_leaves(self._stand_ins.resolve, (args, kwargs))
        self._recorder.move_to(self._locate(self._path))
        outer, self._in_function = self._in_function, True
        try:
            return function(*args, **kwargs)
        finally:
            self._in_function = outer

    def _resolve_in_unseen_function(self, value: Any) -> Any:
        """Autograd has linked the function to `value` and not to its stand-in."""
        if isinstance(value, Handle):
            raise Unshareable(value.block.kind, "a custom function gets its result")
        resolved = self._stand_ins.resolve(value)
        if resolved is not value and resolved.requires_grad:
            raise UntraceableError(
                "a custom function that is called through an alias of `apply` gets "
                "a tensor from outside the model; call it as `Function.apply(...)`"
            )
        return resolved

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _sets_a_mode(func):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in READS and self._is_unknown(args[0]):
            with self:
                folded = fold_read(name, args, kwargs, self.remarks)
            if folded is not UNFOLDED:
                return folded
        # Only the forward of a custom function turns forward gradients off.
        unseen = not torch._C._is_fwd_grad_enabled() and not self._in_function
        if self._block is not None:
            if unseen:
                reason = "it calls a custom function through an alias of `apply`"
                raise Unshareable(self._block.kind, reason)
            return self._call_in_block(self._block, func, args, kwargs)
        if unseen and not self._retreats.swap_parameters:
            raise UnseenFunction
        resolve = (
            self._resolve_in_unseen_function if unseen else self._stand_ins.resolve
        )
        with torch._C.DisableTorchFunction():
            args, kwargs = map_leaves(resolve, (args, kwargs))
        if name in ("__set__", "register_hook") and self._stand_ins.is_held(args[0]):
            raise UntraceableError(
                "the forward sets a field or hook of a parameter or buffer; "
                "do that outside the forward, or use `copy_` on a buffer"
            )
        self._recorder.move_to(self._locate(self._path))
        start = len(self._recorder.recording.nodes)
        result = func(*args, **kwargs)
        if func in _LOSSES:
            self._note_mean(result, start)
        return result

    @staticmethod
    def _is_unknown(tensor: Any) -> bool:
        """A fake tensor knows its value if it was computed from literals."""
        return (
            vars(tensor).get("constant") is None if torch.is_tensor(tensor) else False
        )

    def _note_mean(self, loss: Tensor, start: int) -> None:
        for node in self._recorder.recording.nodes[start:]:
            packet = getattr(node.op, "overloadpacket", None)
            if packet in _LIKELIHOODS and node.args[3] == _MEAN and node.results[1]:
                self.means[self._recorder.read(loss)] = node.results[1]
