"""Sends data over the link between each two ranks, and times it."""

import math
import time
from typing import NamedTuple

import torch

from dsx.distributed.ranks import Ranks
from dsx.native.program import Axis

MOST_PAIRED = 64
_SMALL, _LARGE = 16, 4 << 20
# The first trip connects, and the best of the others counts.
_TRIPS = 6


class Link(NamedTuple):
    first: int
    second: int
    latency: float
    bandwidth: float
    """Bytes a second, one way."""
    is_intact: bool


def list_partners(rank: int, count: int) -> list[int | None]:
    """For each round. Ranks are each other's partners. A large job is tried along a
    hypercube, since each link that NCCL opens takes memory."""
    bits = (count - 1).bit_length()
    masks = (
        range(1, 1 << bits) if count <= MOST_PAIRED else (1 << b for b in range(bits))
    )
    return [rank ^ mask if rank ^ mask < count else None for mask in masks]


def _bounce(ranks: Ranks, partner: int, size: int) -> tuple[float, bool]:
    """The seconds of one way, and whether all that arrived was right."""
    mesh, leads = ranks.mesh, ranks.index < partner
    assert mesh is not None
    seeded = torch.Generator().manual_seed(ranks.index * partner + size)
    sent = torch.randint(
        1, 256, [size], generator=seeded, dtype=torch.uint8, device="cpu"
    )
    sent = sent.to(ranks.device)
    label, best, is_intact = f"a probe of the link to rank {partner}", math.inf, True
    for _ in range(_TRIPS):
        arrived = torch.zeros_like(sent)
        start = time.perf_counter()
        for sends in (leads, not leads):
            tensors = [sent if sends else arrived]
            mesh.wait(0, mesh.start_messages(sends, [partner], tensors, label))
        if not sent.is_cpu:
            torch.accelerator.synchronize(ranks.device)
        best = min(best, time.perf_counter() - start)
        is_intact &= arrived.equal(sent)
    return best / 2, is_intact


def probe_links(ranks: Ranks) -> list[Link]:
    """All ranks call this, and get the same. `ranks` must have no other use."""
    if ranks.count == 1:
        return []
    ranks.arrange([Axis("pp", ranks.count)])
    own, damaged = [], []
    for partner in list_partners(ranks.index, ranks.count):
        ranks.exchange(None, "the next round of probes")
        if partner is None:
            continue
        latency, is_intact = _bounce(ranks, partner, _SMALL)
        seconds, is_whole = _bounce(ranks, partner, _LARGE)
        if not (is_intact and is_whole):
            damaged.append(sorted((ranks.index, partner)))
        if ranks.index < partner:
            own.append([ranks.index, partner, latency, _LARGE / seconds])
    found, faults = zip(*ranks.exchange([own, damaged], "the links"), strict=True)
    broken = {tuple(pair) for pairs in faults for pair in pairs}
    return [
        Link(one, other, latency, bandwidth, (one, other) not in broken)
        for links in found
        for one, other, latency, bandwidth in links
    ]
