"""What a script does to buffers inside `dsx.gathered`. Unlike parameters they have no
stand-ins, and what a forward does to them stays the rank's own."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from dsx.distributed.ranks import WORLD, Ranks
from dsx.native.memory import get_version
from dsx.state.fingerprints import take_fingerprint


def _is_plain(buffer: Any) -> bool:
    is_dense = type(buffer) is Tensor and buffer.layout == torch.strided
    return is_dense and not buffer.is_quantized


class _Slot:
    """A place that holds a buffer."""

    def __init__(self, table: dict[str, Any], key: str) -> None:
        self._table, self._key = table, key
        self._original: Tensor = table[key]
        # This keeps the elements if the script assigns to `.data`.
        self._values = self._original.detach()
        self.is_edited = False

    def get(self) -> Any:
        return self._table.get(self._key)

    def note_values(self) -> None:
        """Edits count from now on."""
        self._noted = buffer = self.get()
        if _is_plain(buffer):
            self._version, self._noted_values = get_version(buffer), buffer.detach()
            self._fingerprint = take_fingerprint(buffer)

    def look_for_edit(self) -> None:
        """A cast or a move alone is none. A write of the values that this rank had
        already is one, since the others may not have them."""
        buffer = self.get()
        if _is_plain(buffer) and _is_plain(self._noted) and not self.is_edited:
            self.is_edited = (
                get_version(self._noted) != self._version
                or take_fingerprint(self._noted_values) != self._fingerprint
                or not _is_cast(buffer, self._noted_values)
            )

    def undo_cast(self) -> None:
        """Values that were written since stay, in the type that the buffer had."""
        buffer, values = self.get(), self._values
        if not _is_plain(buffer):
            return
        is_float = buffer.is_floating_point() and values.is_floating_point()
        dtype = values.dtype if is_float else buffer.dtype
        if (buffer.dtype, buffer.device) == (dtype, values.device):
            return
        if not _is_cast(buffer, values):
            values = buffer.detach().to(values.device, dtype)
        self._original.data = values
        self._table[self._key] = self._original

    def assign(self, values: Tensor) -> None:
        buffer = self.get()
        if (
            _is_plain(buffer)
            and (buffer.shape, buffer.dtype) == (values.shape, values.dtype)
            and buffer.is_contiguous()
            and not buffer.is_inference()
        ):
            buffer.copy_(values)
        else:
            self._table[self._key] = values.to(self._values.device)


def _is_cast(buffer: Tensor, source: Tensor) -> bool:
    is_alike = (buffer.dtype, buffer.device) == (source.dtype, source.device)
    if is_alike and buffer.is_set_to(source):
        return True
    return buffer.shape == source.shape and take_fingerprint(
        buffer
    ) == take_fingerprint(source.to(buffer))


class BufferEdits:
    """All ranks make one. Only if it `spreads` does it look for edits."""

    def __init__(self, module: torch.nn.Module, ranks: Ranks, spreads: bool) -> None:
        self._ranks, self._spreads = ranks, spreads
        self._modules = set(map(id, module.modules()))
        self._slots = {
            f"{path}.{key}".lstrip("."): _Slot(owner._buffers, key)
            for path, owner in module.named_modules()
            for key, buffer in owner._buffers.items()
            if _is_plain(buffer)
        }
        self._watched = list(self._slots.values()) if spreads else []
        # The forwards that are under way.
        self._depth = 0

    def _before_forward(self, module: torch.nn.Module, args: Any) -> None:
        if id(module) in self._modules:
            self._depth += 1
            for slot in self._watched if self._depth == 1 else ():
                slot.look_for_edit()

    def _after_forward(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if id(module) in self._modules:
            self._depth = max(self._depth - 1, 0)
            for slot in self._watched if self._depth == 0 else ():
                slot.note_values()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """At the end, each buffer has its type and device again."""
        for slot in self._watched:
            slot.note_values()
        try:
            with (
                register_module_forward_pre_hook(self._before_forward),
                register_module_forward_hook(self._after_forward, always_call=True),
            ):
                yield
            for slot in self._watched:
                slot.look_for_edit()
        finally:
            with torch.inference_mode(False), torch.no_grad():
                for slot in self._slots.values():
                    slot.undo_cast()

    def spread(self) -> None:
        """Ranks that have not edited a buffer take the first one's that has."""
        if not self._spreads:
            return
        ranks, slots = self._ranks, self._slots
        own = {
            name: [list(buffer.shape), str(buffer.dtype).removeprefix("torch.")]
            for name, slot in slots.items()
            if slot.is_edited and _is_plain(buffer := slot.get())
        }
        offers = ranks.exchange(own, "the buffers edited in dsx.gathered")
        for name in sorted(set().union(*offers)):
            editors = [rank for rank, offer in enumerate(offers) if name in offer]
            if len(editors) == ranks.count:
                continue
            shape, dtype = offers[editors[0]][name]
            values = torch.zeros(shape, dtype=getattr(torch, dtype), device="cpu")
            if ranks.index == editors[0]:
                values.copy_(slots[name].get())
            if values.numel() > 0:
                ranks.merge(values, name, WORLD)
            if name in slots and name not in own:
                slots[name].assign(values)
