"""Collectives between real processes, for every element type, on both transports."""

import pytest
import torch

from dsx.distributed.ranks import WORLD, Ranks
from dsx.native.program import DTYPES, Axis
from dsx.options import Options
from launch import launch


def make_term(rank: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(count, generator=generator).mul(9).relu().to(dtype)


def check_collectives(transport: str) -> None:
    ranks = Ranks(Options(dp=4, transport=transport, timeout=60))
    ranks.arrange([Axis("replica", 2), Axis("shard", 2)])
    mesh, index = ranks.mesh, ranks.index
    assert mesh is not None
    assert ranks.gather(torch.tensor(index), "", 0).tolist() == [
        index % 2,
        index % 2 + 2,
    ]
    assert ranks.gather(torch.tensor(index), "", 1).tolist() == [index & 2, index | 1]

    cases = [(dtype, 12) for dtype in DTYPES.values()] + [(torch.float32, 2_400_004)]
    for dtype, count in cases:
        terms = [make_term(rank, count, dtype) for rank in range(4)]
        own = terms[index].clone().view(2, -1).t()
        ranks.broadcast(own, "terms")
        assert torch.equal(own.t().flatten(), terms[0]), dtype
        assert torch.equal(ranks.gather(terms[index], "terms")[3], terms[3]), dtype
        # Transports only move fp8. Kernels decode it, and sum in fp32.
        if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            continue
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        expected = (terms[0].to(wide) + terms[1] + terms[2] + terms[3]).to(dtype)
        own = terms[index].clone()
        piece = own.new_empty(count // 4)
        mesh.collective("REDUCE_SCATTER", WORLD, own, piece, "terms", True)
        assert torch.equal(ranks.gather(piece, "pieces").flatten(), expected), dtype
        mesh.collective("ALL_REDUCE", WORLD, None, own, "terms", True)
        assert torch.equal(own, expected), dtype


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_all_ranks_get_the_same_exact_sums(transport: str) -> None:
    launch(4, check_collectives, transport)
