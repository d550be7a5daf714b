"""Records the runtime's work as CUDA graphs.

PyTorch does the capturing, since its allocator must keep the memory that libtorch's
kernels take for themselves meanwhile. The runtime launches the graphs without Python.
"""

import collections
import functools
import weakref
from collections.abc import Callable

import torch

from dsx.errors import Error
from dsx.native import devices
from dsx.native.memory import without_collector
from dsx.native.program import Program

Recording = tuple[object, int]
"""What keeps a graph alive, and its CUgraphExec."""

# By the stream that they are launched on. They take turns, and so share their memory.
_graphs = collections.defaultdict[
    torch.cuda.Stream, weakref.WeakSet[torch.cuda.CUDAGraph]
](weakref.WeakSet)


@functools.cache
def _get_capturing_stream(launching: torch.cuda.Stream) -> torch.cuda.Stream:
    """None of PyTorch's own: cuBLAS has a workspace for each stream, and this one's
    must lie in the graphs' memory."""
    handle = devices.open_gpu(launching.device).create_stream()
    return torch.cuda.ExternalStream(handle, launching.device)


def _record(work: Callable[[], None]) -> Recording:
    launching = torch.cuda.current_stream()
    sibling = next(iter(_graphs[launching]), None)
    if sibling is None:
        # The graphs' pool cannot use cached blocks, and a capture cannot free them.
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    try:
        # A finalizer that waits for the GPU would spoil the capture.
        with without_collector(), torch.cuda.stream(_get_capturing_stream(launching)):
            pool = None if sibling is None else sibling.pool()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
    except RuntimeError as error:
        raise Error(f"cannot record a CUDA graph: {error}; drop cuda_graphs") from None
    _graphs[launching].add(graph)
    return graph, graph.raw_cuda_graph_exec()


RECORDERS = {"cuda": _record}
"""For each type of device that is a GPU."""


def replay_as_graphs(program: Program, device: torch.device) -> None:
    devices.open_gpu(device).replay_graphs(program.executable, RECORDERS[device.type])
