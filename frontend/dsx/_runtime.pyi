"""The C++ runtime. Calls that may block release the GIL and raise dsx.Error."""

from collections.abc import Callable, Sequence

import torch

torch_version: str
"""The major and minor version of the PyTorch that this was built against."""

def find_options_error(json: str, /) -> str | None: ...
def arena_bytes() -> int: ...
def allocate(shape: Sequence[int], dtype: torch.dtype, /) -> torch.Tensor:
    """An uninitialised tensor, with pages of its own where it is large."""

class SharedSegment:
    @staticmethod
    def create(ranks: int, /) -> SharedSegment: ...
    @staticmethod
    def open(address: str, ranks: int, /) -> SharedSegment: ...
    @property
    def address(self) -> str: ...

class Transport:
    @staticmethod
    def shared(
        segment: SharedSegment,
        rank: int,
        members: Sequence[int],
        is_excused: Callable[[int], bool],
        worker: bool,
        spin: bool,
    ) -> Transport: ...
    @staticmethod
    def gloo(
        group: object, members: Sequence[int], is_excused: Callable[[int], bool], /
    ) -> Transport: ...
    @property
    def broken(self) -> bool: ...

class Mesh:
    def __init__(self, world: Transport, model: int, timeout: float, /) -> None: ...
    def set_axes(self, axes: Sequence[Transport], /) -> None: ...
    def agree(self, activity: str, hash: int, /) -> None: ...
    def collective(
        self,
        kind: str,
        axis: int,
        input: torch.Tensor | None,
        output: torch.Tensor,
        label: str,
        /,
    ) -> None:
        """Runs one collective along `axis`, or over all ranks if that is -1."""
    @property
    def bytes_sent(self) -> int: ...

class Executable:
    def __init__(self, file: bytes, /) -> None: ...
    def describe(self) -> str:
        """The Program message as JSON, without its code."""
    def shapes(self, function: str, symbols: Sequence[int], /) -> list[list[int]]:
        """The shape of each binding."""
    def arena_bytes(self, function: str, symbols: Sequence[int], /) -> int: ...
    def collectives(
        self, function: str, symbols: Sequence[int], /
    ) -> list[tuple[str, int, int, int | None, str]]:
        """The label, axis, whole bytes, condition and source of each."""
    def run(
        self,
        function: str,
        symbols: Sequence[int],
        bindings: Sequence[torch.Tensor | None],
        conditions: Sequence[bool],
        seed: int,
        mesh: Mesh | None,
        /,
    ) -> None: ...
