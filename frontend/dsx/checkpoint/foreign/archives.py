"""What `torch.save` wrote, as a file or as a part of one. A tensor stays in the file,
and is mapped or fetched only while it is copied."""

import contextlib
import dataclasses
import io
import math
import mmap
import os
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from dsx import limits
from dsx.checkpoint.files import open_file
from dsx.checkpoint.folder import refuse_corrupt
from dsx.checkpoint.foreign.pickles import Unpickler
from dsx.errors import Error
from dsx.state.remote.urls import Location

# Of the format from before the zip, which DeepSpeed can still be told to write.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "torch.storage.UntypedStorage": torch.uint8,
    **{
        f"torch.{name}": dtype
        for dtype, name in torch.storage._dtype_to_storage_type_map().items()
    },
}


@contextlib.contextmanager
def parsing(path: Location, what: str) -> Iterator[None]:
    """A pickle may hold any value in any place."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        pickle.UnpicklingError,
        struct.error,
        zipfile.BadZipFile,
    ) as error:
        refuse_corrupt(path, f"{what} cannot be parsed ({error!r:.200})")


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Pages of its own, since blocks this large would fragment the heap."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize), dtype=dtype)


class File:
    """Another library may overwrite it in place."""

    def __init__(self, path: Location) -> None:
        self.path = path
        if not path.is_file():
            self.refuse("is missing")
        self._file = file = open_file(path)
        self.size, self.block_bytes, self.read = file.size, file.block_bytes, file.read

    def refuse(self, problem: str) -> NoReturn:
        refuse_corrupt(self.path.parent, f"{self.path.name} {problem}")

    def _check_unchanged(self) -> None:
        if self._file.take_stamp() != self._file.stamp:
            raise Error(
                f"{self.path} was overwritten after dsx.load, and before the model's "
                "first call had read it; leave it as it is until then"
            )

    def map(self, start: int, count: int) -> torch.Tensor:
        """Bytes, which are unmapped when the tensor goes."""
        try:
            return self._file.map(start, count)
        finally:
            # Afterwards, since a store's file may change while it is fetched.
            self._check_unchanged()


class _Window(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readinto(self, room: Any) -> int:
        count = max(0, min(len(room), self._size - self._at))
        data = self._file.read(self._start + self._at, count)
        room[: len(data)] = data
        self._at += len(data)
        return len(data)


class _Record(NamedTuple):
    start: int
    size: int
    # 0 if the writer computed none.
    crc: int


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor in an archive. `offset` and `stride` count elements of its storage."""

    archive: "Archive"
    storage: str
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    def __setstate__(self, state: Any) -> NoReturn:
        raise pickle.UnpicklingError("a tensor takes no state")

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        pairs = zip(self.shape, self.stride, strict=True)
        return 1 + sum((n - 1) * step for n, step in pairs) if self.count else 0

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def narrow(self, corner: Sequence[int], shape: Sequence[int]) -> "View":
        skipped = sum(at * step for at, step in zip(corner, self.stride, strict=True))
        offset = self.offset + skipped
        return dataclasses.replace(self, offset=offset, shape=torch.Size(shape))

    def cut(self, start: int, stop: int) -> "View":
        """As `[start:stop]` of a flat tensor."""
        start, stop, _ = slice(start, stop).indices(self.count)
        return self.narrow([start], [max(0, stop - start)])

    def map(self) -> torch.Tensor:
        if not self.count:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        size = self.dtype.itemsize
        start = self.archive.records[self.storage].start + self.offset * size
        data = self.archive.file.map(start, self.span * size)
        # An archive within a file may start anywhere, and kernels need alignment.
        data = allocate(len(data), torch.uint8).copy_(data) if start % size else data
        return data.view(self.dtype).as_strided(self.shape, self.stride)


class Archive:
    """Its `contents` are what was saved, with a `View` for each tensor and an `Inert`
    for each object."""

    def __init__(self, file: File, start: int = 0, size: int | None = None) -> None:
        self.file, self._start = file, start
        self._size = file.size - start if size is None else size
        self.records: dict[str, _Record] = {}
        # The bytes of each storage, as the pickle has them.
        self._sizes: dict[str, int] = {}
        with parsing(file.path.parent, file.path.name):
            window: Any = io.BufferedReader(_Window(file, start, self._size))
            is_zip = file.read(start, 2) == b"PK"
            self.contents = (self._open_zip if is_zip else self._open_legacy)(window)
            for key, size in self._sizes.items():
                record = self.records[key]
                if record.size < size or record.start + size > start + self._size:
                    file.refuse("is truncated")

    def _open_zip(self, window: io.BufferedReader) -> Any:
        if not zipfile.is_zipfile(window):
            self.file.refuse("is truncated")
        for entry in zipfile.ZipFile(window).infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                self.file.refuse("was compressed after torch.save")
            header = self._start + entry.header_offset
            lengths = struct.unpack("<26xHH", self.file.read(header, 30))
            name = entry.filename.partition("/")[2].removeprefix("data/")
            start = header + 30 + sum(lengths)
            self.records[name] = _Record(start, entry.file_size, entry.CRC)
        order = self.records.get("byteorder")
        if order and self.file.read(order.start, 3) == b"big":
            self.file.refuse("is big-endian")
        start, size, _ = self.records["data.pkl"]
        if size > limits.INDEX_BYTES:
            limit = limits.INDEX_BYTES
            self.file.refuse(f"has a pickle of {size} bytes; the limit is {limit}")
        self._verify("data.pkl")
        return self._unpickle(io.BytesIO(self.file.read(start, size)))

    def _open_legacy(self, window: io.BufferedReader) -> Any:
        if not self._size or self._unpickle(window) != _LEGACY_MAGIC:
            self.file.refuse("is not what torch.save writes")
        _, _, contents, keys = (self._unpickle(window) for _ in range(4))
        end = self._start + window.tell()
        for key in keys:
            # Each follows its length.
            self.records[key] = _Record(end + 8, self._sizes[key], 0)
            end += 8 + self._sizes[key]
        return contents

    def _unpickle(self, stream: Any) -> Any:
        def open_storage(identity: Sequence[Any]) -> tuple[str, torch.dtype]:
            _, kind, key, _, count = identity[:5]
            dtype = _STORAGES[kind.name]
            self._sizes.setdefault(key, count * dtype.itemsize)
            return key, dtype

        def make_view(
            storage: Any, offset: int, shape: Any, stride: Any, *rest: Any
        ) -> View:
            # After `requires_grad` and the hooks, the third version has a dtype.
            dtype = next((x for x in rest if isinstance(x, torch.dtype)), storage[1])
            key, shape, stride = storage[0], torch.Size(shape), torch.Size(stride)
            view = View(self, key, dtype, offset, shape, tuple(stride))
            end = (offset + view.span) * dtype.itemsize if view.count else 0
            if min([offset, *shape, *stride]) < 0 or end > self._sizes[key]:
                raise ValueError("a tensor lies outside its storage")
            return view

        def take_data(data: Any, *_: Any) -> Any:
            return data

        def drop_attributes(make: Any, kind: Any, args: Any, attributes: Any) -> Any:
            return make(*args)

        constructors: dict[str, Any] = {
            "torch._utils._rebuild_tensor_v2": make_view,
            "torch._utils._rebuild_tensor_v3": make_view,
            "torch._utils._rebuild_parameter": take_data,
            "torch._utils._rebuild_parameter_with_state": take_data,
            "torch._tensor._rebuild_from_type_v2": drop_attributes,
        }
        return Unpickler(stream, constructors, open_storage).load()

    def _verify(self, name: str) -> None:
        start, size, expected = self.records[name]
        found, step = 0, self.file.block_bytes
        for done in range(0, size if expected else 0, step):
            block = self.file.read(start + done, min(step, size - done))
            found = zlib.crc32(block, found)
        if found != expected:
            self.file.refuse("does not match its checksums")

    def verify(self) -> None:
        """Raises unless the tensors' bytes are as they were written."""
        for key in self._sizes:
            self._verify(key)
