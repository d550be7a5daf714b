"""What the ranks find out together about their hosts and the links between them."""

import math
import os
import time

import torch

from dsx.distributed.ranks import WORLD, Ranks
from dsx.errors import Error
from dsx.native import runtime
from dsx.options import Options

_PROBE_BYTES = 4 << 20


def count_host_ranks(ranks: Ranks, needed: bool = False) -> int:
    """The ranks in each host, or 1 unless the hosts are filled evenly in turn."""
    own = [os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "LOCAL_RANK")]
    places = ranks.exchange(own, "the places in hosts")
    size = int(places[0][0]) if places[0][0].isdecimal() else 0
    if size and places == [[str(size), str(n % size)] for n in range(ranks.count)]:
        return size if ranks.count % size == 0 else 1
    if needed:
        raise Error(
            "host_copy=True needs the same number of ranks on each host, but their "
            f"LOCAL_WORLD_SIZE is {[place[0] for place in places]}; start them so "
            "with torchrun, or leave it out"
        )
    return 1


def _time_all_reduce(ranks: Ranks, size: int, repeats: int) -> float:
    """The best of some all-reduces. The first also lines the ranks up."""
    probe = torch.zeros(size, dtype=torch.uint8, device=ranks.device)
    best = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        ranks.merge(probe, "the link's speed", WORLD)
        best = min(best, time.perf_counter() - start)
    return best


def _measure_link(ranks: Ranks) -> int:
    """The bytes that the link could carry during its latency."""
    own = [
        _time_all_reduce(ranks, ranks.count, 8),
        _time_all_reduce(ranks, _PROBE_BYTES, 3),
    ]
    latency, whole = map(max, zip(*ranks.exchange(own, "the link"), strict=True))
    carried = latency * _PROBE_BYTES / max(whole - latency, latency)
    # Coarse, so that noise seldom changes the layout and the cached programs.
    return int(2 * 4 ** round(math.log(max(carried, 2) / 2, 4)))


def survey(model: torch.nn.Module, options: Options, ranks: Ranks) -> Options:
    """`options` with the same findings on all ranks."""
    if ranks.count == 1:
        return options
    in_host = count_host_ranks(ranks, needed=bool(options.host_copy))
    has_two_levels = 1 < in_host < ranks.count
    options = options.replace(host_ranks=in_host if has_two_levels else None)
    size = sum(parameter.nbytes for parameter in model.parameters())
    # A smaller model gets small buckets whatever the link.
    if options.bucket_mb is None and size > runtime.bucket_bytes:
        options = options.replace(link_bytes=_measure_link(ranks))
    return options
