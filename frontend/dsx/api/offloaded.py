"""`dsx.offloaded`: a model's state leaves its device for a while.

Each storage swaps its memory for some in a store, so all that refers to it stays valid.
"""

import contextlib
import tempfile
from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves

from dsx.errors import Error
from dsx.model.engine import Engine, get_engine
from dsx.native import devices, memory, store
from dsx.state.coded import list_memory
from dsx.state.lazy import LazyTensor

# A smaller storage would free no page.
_LEAST_BYTES = 4096


def _list_storages(
    engine: Engine, optimizer: torch.optim.Optimizer | None
) -> list[torch.Tensor]:
    """Each of the state's storages on the device, as a tensor of bytes."""
    found: list[object] = [*engine.model.parameters(), *engine.model.buffers()]
    if engine.context is not None:
        found += engine.context.list_carried()
        for bucket in engine.context.parameters.buckets:
            found += [
                bucket.weights,
                bucket.copy,
                bucket.narrowed,
                bucket.gradients.reduced,
                bucket.gradients.deferred,
            ]
    if optimizer is not None:
        found += tree_leaves(list(optimizer.state.values()))
    storages = {}
    tensors = (each for each in found if isinstance(each, torch.Tensor))
    for tensor in (part for each in tensors for part in list_memory(each)):
        if isinstance(tensor, LazyTensor):
            continue
        if tensor.layout != torch.strided or tensor.device != engine.ranks.device:
            continue
        storage = tensor.untyped_storage()
        if storage.nbytes() >= _LEAST_BYTES and not store.is_offloaded(tensor):
            whole = tensor.detach().as_strided(
                [storage.nbytes() // tensor.itemsize], [1], 0
            )
            storages[storage.data_ptr()] = whole.view(torch.uint8)
    return list(storages.values())


def _move_back(storage: torch.Tensor) -> None:
    with torch.inference_mode(False):
        store.relocate(
            storage, memory.allocate(storage.shape, torch.uint8, storage.device)
        )


def _note_addresses(engine: Engine) -> None:
    for bucket in engine.parameters.buckets if engine.parameters else ():
        for member in bucket.members:
            member.note_address()


@contextlib.contextmanager
def offloaded(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Iterator[None]:
    """Inside, the model's weights and gradients and the optimizer's state are off the
    device, and dsx has freed its working memory. They come back bit for bit.

    From a GPU they go to the host's memory. From the CPU they go to `offload_dir`, or
    else to the system's temporary folder. A rank may enter alone, and the tensors stay
    usable, though slow.
    """
    engine = get_engine(model, "offloaded")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        kind = type(optimizer).__name__
        raise Error(f"dsx.offloaded takes a torch.optim.Optimizer, not {kind}")
    device, file = engine.ranks.device, engine.startup.offload_file
    if device == devices.CPU and file is None:
        file = store.open_file(tempfile.gettempdir())
    place = store.Store(device, file)
    if engine.parameters is not None:
        engine.parameters.check()
    with contextlib.ExitStack() as stack:
        stack.callback(_note_addresses, engine)
        with torch.inference_mode(False):
            for storage in _list_storages(engine, optimizer):
                store.relocate(storage, place.allocate(len(storage), torch.uint8))
                stack.callback(_move_back, storage)
        _note_addresses(engine)
        engine.release_working_memory()
        memory.release_freed()
        if device.type == "cuda":
            torch.cuda.empty_cache()
        yield
