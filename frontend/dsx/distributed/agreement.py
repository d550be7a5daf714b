"""Makes sure that the ranks that work on one batch, under pp, sp or tp, were given the
same. Each reads its own inputs, so nothing else would show if they were not."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, NoReturn

import torch

from dsx.distributed.hashing import digest
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native import memory

# Of a larger tensor, this many elements at even distances are compared.
_MOST_ELEMENTS = 1 << 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _mix(tensor: torch.Tensor) -> torch.Tensor:
    """Integer arithmetic on its bits, so that the order of the sum does not matter."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    sample = flat[:: 1 + flat.numel() // _MOST_ELEMENTS]
    dense = sample.clone(memory_format=torch.contiguous_format)
    bits = dense.view(_INTEGERS.get(dense.element_size(), torch.int64))
    odd = torch.arange(1, 2 * bits.numel() + 1, 2, device=bits.device)
    return (odd * odd * odd * bits).sum()


def _checksum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    # In place: small results kept between large temporaries would fragment the heap.
    total = torch.zeros((), dtype=torch.int64, device=tensors[0].device)
    for tensor in tensors:
        total.mul_(1_000_003).add_(_mix(tensor))
    return total


class Agreed(NamedTuple):
    seeds: list[int]
    """Those of the first rank that shares this one's batch."""
    split: Collection[int]
    """The outputs that any rank has in pieces. A size of 1 may make another graph."""
    has_one_order: bool
    """Whether all ranks' programs would reduce their gradients in the same order."""


class Agreement:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._mismatches = memory.Readback()

    def check(
        self,
        activity: str,
        outline: object,
        tensors: Iterable[torch.Tensor],
        seeds: Sequence[int] = (),
        split: Collection[int] = (),
        orders: Collection[int] = (0,),
    ) -> Agreed:
        """Raises on all ranks unless those that share a batch have the same `outline`
        and `tensors`. `orders` are the signatures of this rank's programs.

        Values that are on a GPU are compared there, and a later call raises."""
        ranks = self._ranks
        on_host, on_device = [], []
        for tensor in tensors:
            if tensor.is_cpu:
                on_host.append(tensor)
            else:
                on_device.append(tensor.to(ranks.device))
        own = [
            digest(outline),
            int(_checksum(on_host)) if on_host else 0,
            int(max(self._mismatches.take_arrived(), default=0)),
            digest(sorted(split)),
            min(orders),
            max(orders),
            *(seed - 2**63 for seed in seeds),
        ]
        rows = self._by_batch(ranks.gather(torch.tensor(own, device="cpu"), activity))
        for column, what in enumerate(("shapes or options", "values")):
            for place, data in (rows[..., column] != rows[0, :, column]).nonzero():
                pair = self._by_batch(torch.arange(ranks.count, device="cpu"))[
                    [0, place], data
                ]
                self._refuse(f"ranks {pair[0]} and {pair[1]}", what, f"in {activity}")
        if rows[..., 2].any():
            self._refuse("some ranks", "values", "in an earlier call")
        if ranks.device.type != "cpu":
            nothing = torch.zeros((), dtype=torch.int64, device=ranks.device)
            own_sum = _checksum(on_device) if on_device else nothing
            sums = self._by_batch(ranks.gather(own_sum, f"the checksums of {activity}"))
            self._mismatches.post((sums != sums[0]).any())
        if (rows[..., 3] != rows[0, 0, 3]).any():
            split = set[int]().union(*ranks.exchange(list(split), "the split outputs"))
        firsts = rows[0, ranks.data_index, 6:].tolist()
        has_one_order = bool((rows[..., 4:6] == min(orders)).all())
        return Agreed([seed + 2**63 for seed in firsts], split, has_one_order)

    def _by_batch(self, rows: torch.Tensor) -> torch.Tensor:
        """A row for each rank, by its place among a batch's ranks and then by batch."""
        ranks = self._ranks
        mesh = (ranks.pipeline_count, ranks.data_count, ranks.team_count)
        return rows.unflatten(0, mesh).transpose(1, 2).flatten(0, 1)

    @staticmethod
    def _refuse(who: str, what: str, when: str) -> NoReturn:
        raise Error(
            f"{who} are meant to share a batch, but were given different batches "
            f"{when}: their {what} differ. Ranks with the same index from "
            "dsx.data_shard(model) must pass the same batches, and compute the same "
            "loss from the outputs"
        )
