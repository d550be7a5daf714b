"""The place that tensors are offloaded to: a file for the CPU, and pinned memory for
a GPU. They stay ordinary tensors of their device, only slower to touch."""

from pathlib import Path

import torch

from dsx.errors import Error
from dsx.native import devices, runtime

_MARK = "_dsx_offloaded"


def open_file(folder: str | Path) -> runtime.OffloadFile:
    try:
        Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"cannot offload to {folder}: {error.strerror}; give an offload_dir that "
            "this rank can write to"
        ) from None
    return runtime.OffloadFile(str(Path(folder).expanduser().absolute()))


def is_offloaded(tensor: torch.Tensor) -> bool:
    return getattr(tensor.untyped_storage(), _MARK, False)


def release_pages() -> None:
    """What has been touched of tensors on a disk stays resident until this call."""
    runtime.OffloadFile.release_pages()


def relocate(storage: torch.Tensor, room: torch.Tensor) -> None:
    """Moves a whole storage into the memory of another, with all that refers to it."""
    runtime.swap_memory(storage, room.copy_(storage))
    setattr(storage.untyped_storage(), _MARK, is_offloaded(room))
    release_pages()


class Store:
    def __init__(self, device: torch.device, file: runtime.OffloadFile | None) -> None:
        self._device = device
        self._file = file

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """That many zeros."""
        size = count * dtype.itemsize
        if size == 0:
            return torch.empty(0, dtype=dtype, device=self._device)
        if self._file is not None:
            block = self._file.allocate(size)
        else:
            block = devices.open_gpu(self._device).allocate_pinned(size).zero_()
        setattr(block.untyped_storage(), _MARK, True)
        return block.view(dtype)
