"""Tells whether a tensor's values have changed, without a copy of them. A version
counter would miss writes through `.data`, and fused optimizers."""

import functools

import torch

from dsx.native.store import release_pages
from dsx.state.sharded import get_held

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@functools.cache
def _make_factors(device: torch.device) -> torch.Tensor:
    """As many as fit a CPU's cache, or keep a GPU busy."""
    count = 1 << (16 if device.type == "cpu" else 20)
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(2**61, [count], generator=generator, device="cpu")
    return (2 * drawn + 1).to(device)


def take_fingerprint(tensor: torch.Tensor) -> int:
    """A hash of the bits that this rank holds, computed where they are."""
    held = get_held(tensor).detach()
    if held.numel() == 0:
        return 0
    flat = held.to_dense().resolve_conj().resolve_neg().contiguous()
    words = flat.as_strided([flat.numel()], [1]).view(_INTEGERS[min(flat.itemsize, 4)])
    factors = _make_factors(words.device)
    sums = [(p * factors[: len(p)]).sum() for p in words.split(len(factors))]
    release_pages()
    return hash(tuple(torch.stack(sums).tolist()))
