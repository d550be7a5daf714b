"""Reads any boxes of a checkpoint's tensors, whichever boxes they were saved in.
`torch.distributed.checkpoint` works out the overlaps."""

import collections
import contextlib
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import (
    create_read_items_for_chunk_list,
)

from dsx import limits
from dsx.checkpoint import values
from dsx.checkpoint.files import OpenFile, open_file
from dsx.checkpoint.folder import (
    RankFile,
    allow_more_files,
    read_manifest,
    refuse_corrupt,
)
from dsx.checkpoint.values import StoredTensor
from dsx.state.boxes import Box, index
from dsx.state.lazy import Contents
from dsx.state.remote.urls import Location

_ELEMENTS = {
    str(kind).removeprefix("torch."): kind
    for kind in vars(torch).values()
    if isinstance(kind, torch.dtype)
}


class _Address(NamedTuple):
    rank: int
    offset: int
    crc: int


class Reader:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.tensors: dict[str, TensorStorageMetadata] = {}
        self._addresses: dict[str, list[_Address]] = collections.defaultdict(list)
        self._trees: list[dict[str, Any]] = []
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._opened: list[OpenFile] = []
        self.files = self._open_files()
        with self.parsing():
            for rank in range(len(self.files)):
                self._read_index(rank)
            for key, tensor in self.tensors.items():
                found = sum(chunk.sizes.numel() for chunk in tensor.chunks)
                if found != tensor.size.numel():
                    refuse_corrupt(path, f"parts of `{key}` are missing")

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            reason = f"its index nests deeper than the limit of {limits.VALUE_NESTING}"
            refuse_corrupt(self.path, reason)
        except (ValueError, LookupError, TypeError) as error:
            refuse_corrupt(self.path, f"its index makes no sense ({error!r})")

    def _open_files(self) -> list[RankFile]:
        """Another job's save may replace the manifest, and remove its files."""
        files = read_manifest(self.path)
        allow_more_files(len(files))
        while len(self._opened) < len(files):
            name = files[len(self._opened)].name
            try:
                self._opened.append(open_file(self.path / name, is_final=True))
            except FileNotFoundError:
                if (later := read_manifest(self.path)) == files:
                    refuse_corrupt(self.path, f"{name} is missing")
                self._opened.clear()
                files = later
        return files

    def _read_index(self, rank: int) -> None:
        file = self.files[rank]
        size = self._opened[rank].size
        if size != file.size or not 0 <= file.index_at < size:
            reason = f"{file.name} has {size} bytes, which {file} does not fit"
            refuse_corrupt(self.path, reason)
        length = size - file.index_at
        if length > limits.INDEX_BYTES:
            reason = f"the index in {file.name} has {length} bytes"
            refuse_corrupt(self.path, f"{reason}; the limit is {limits.INDEX_BYTES}")
        text = bytearray(length)
        address = _Address(rank, file.index_at, file.index_crc)
        self._read_bytes(address, memoryview(text), "the index")
        contents = json.loads(text)
        self._trees.append(contents["trees"])
        for key, entry in contents["tensors"].items():
            if key not in self.tensors:
                properties = TensorProperties(_ELEMENTS[entry["element"]])
                shape = torch.Size(entry["shape"])
                self.tensors[key] = TensorStorageMetadata(properties, shape, [])
            for corner, sizes, offset, crc in entry["boxes"]:
                chunk = ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
                self.tensors[key].chunks.append(chunk)
                self._addresses[key].append(_Address(rank, offset, crc))

    def _read_bytes(self, address: _Address, room: memoryview, what: str) -> None:
        done = self._opened[address.rank].read_into(address.offset, room)
        if done < len(room) or zlib.crc32(room) != address.crc:
            name = self.files[address.rank].name
            refuse_corrupt(self.path, f"{what} in {name} does not match its checksum")

    def _read_box(self, key: str, number: int) -> torch.Tensor:
        """Valid until the next call. Memory of its own would fragment the heap."""
        tensor = self.tensors[key]
        sizes, dtype = tensor.chunks[number].sizes, tensor.properties.dtype
        count = sizes.numel() * dtype.itemsize
        file = self.files[self._addresses[key][number].rank]
        if not 0 <= count <= file.index_at:
            reason = f"{file.name} has no room for {count} bytes of `{key}`"
            refuse_corrupt(self.path, reason)
        if count > len(self._room):
            self._room = torch.empty(count, dtype=torch.uint8, device="cpu")
        room = self._room[:count]
        self._read_bytes(self._addresses[key][number], room.numpy().data, f"`{key}`")
        return room.view(dtype).view(sizes)

    def _open_tensor(self, key: str) -> StoredTensor:
        contents = Contents(functools.partial(self.fill, key))
        tensor = self.tensors[key]
        return StoredTensor(key, contents, tensor.size, tensor.properties.dtype)

    def list_checksums(self, key: str) -> list[int]:
        return [address.crc for address in self._addresses[key]]

    def get_tree(self, scope: str, rank: int = 0) -> Any:
        """With a `StoredTensor` for each tensor; None if that rank wrote none."""
        with self.parsing():
            encoded = self._trees[rank].get(scope)
            return values.decode(encoded, self._open_tensor)

    def verify(self, keys: Iterable[str], share: int = 0, shares: int = 1) -> None:
        """Raises unless one share of these tensors' bytes is as it was written."""
        boxes = [(key, n) for key in keys for n in range(len(self._addresses[key]))]
        for key, number in boxes[share::shares]:
            self._read_box(key, number)

    def copy(
        self,
        key: str,
        items: Iterable[ReadItem],
        deliver: Callable[[ReadItem, torch.Tensor], object],
    ) -> None:
        by_box: dict[Any, list[ReadItem]] = collections.defaultdict(list)
        for item in items:
            by_box[item.storage_index.index].append(item)
        for number, wanted in sorted(by_box.items()):
            box = self._read_box(key, number)
            for item in wanted:
                deliver(item, box[index(item.storage_offsets, item.lengths)])

    def fill(self, key: str, boxes: Sequence[Box]) -> None:
        def deliver(item: ReadItem, part: torch.Tensor) -> None:
            assert item.dest_index.index is not None
            target = boxes[item.dest_index.index].values
            target[index(item.dest_offsets, item.lengths)].copy_(part)

        chunks = [
            ChunkStorageMetadata(torch.Size(box.corner), box.values.shape)
            for box in boxes
        ]
        items = create_read_items_for_chunk_list(key, self.tensors[key], chunks)
        covered = sum(math.prod(item.lengths) for item in items)
        if covered != sum(box.values.numel() for box in boxes):
            refuse_corrupt(self.path, f"parts of `{key}` are missing")
        self.copy(key, items, deliver)
