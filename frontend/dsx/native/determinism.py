"""The settings under which PyTorch's kernels give the same bits in any process."""

import contextlib
import os
from collections.abc import Iterator

import torch


def prepare_cublas() -> None:
    """PyTorch reads this once, and some releases refuse to be deterministic without."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextlib.contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """An op that has no deterministic kernel raises, with its name. On the CPU a sum's
    order follows the number of threads, so there is one."""
    native, threads = torch._C, torch.get_num_threads()
    is_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = native._get_deterministic_fill_uninitialized_memory()
    benchmarks = torch.backends.cudnn.benchmark
    narrows = device.type == "cpu" and threads > 1
    try:
        # The public function imports Inductor.
        native._set_deterministic_algorithms(True, warn_only=False)
        native._set_deterministic_fill_uninitialized_memory(False)
        native._set_cudnn_benchmark(False)
        if narrows:
            torch.set_num_threads(1)
        yield
    finally:
        native._set_deterministic_algorithms(is_on, warn_only=only_warns)
        native._set_deterministic_fill_uninitialized_memory(fills)
        native._set_cudnn_benchmark(benchmarks)
        if narrows:
            torch.set_num_threads(threads)
