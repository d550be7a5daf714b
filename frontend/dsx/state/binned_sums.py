"""The sums in which a reproducible model's gradients add up during a step.

Backwards only add to these. One last function rounds them, and gives the gradients.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from dsx.errors import Error
from dsx.native import memory
from dsx.native.program import Function
from dsx.state.ledger import Ledger
from dsx.state.parameters import Parameters

MOST_MICRO_BATCHES = 16384
ONLY_IN_STEPS = (
    "reproducible=True takes gradients only through dsx.forward_backward, which sees "
    "all the micro-batches of a step; use that, or drop reproducible=True"
)
# See dsx.bin_width.
_INTEGER_BITS, _WIDEST_BIN = 29, 24


class BinnedSums:
    def __init__(self, parameters: Parameters, device: torch.device) -> None:
        self._parameters = parameters
        self._sums: dict[int, torch.Tensor] = {}
        with torch.inference_mode(False):
            self.width = torch.full((), _WIDEST_BIN, dtype=torch.int32, device=device)
        # Those of the parameters that have a term. None outside a step.
        self._names: set[str] | None = None
        # Whether a step has come to its end.
        self.has_served = False

    @property
    def is_open(self) -> bool:
        return self._names is not None

    def list_tensors(self) -> list[torch.Tensor]:
        return list(self._sums.values())

    def take(self, number: int, shape: Sequence[int], lasts: bool) -> torch.Tensor:
        """Unless it `lasts`, it is for gradients that are dropped."""
        if lasts and number in self._sums:
            return self._sums[number]
        zeros = memory.allocate(shape, torch.int64, self.width.device).zero_()
        return self._sums.setdefault(number, zeros) if lasts else zeros

    @contextlib.contextmanager
    def opened(self, micro_batches: int) -> Iterator[None]:
        """For a step with so many over all ranks. Each has at most two terms."""
        spare = _INTEGER_BITS - (2 * micro_batches).bit_length()
        self.width.fill_(min(spare, _WIDEST_BIN))
        self._names = set()
        try:
            yield
        except BaseException:
            self.clear()
            raise
        finally:
            self._names = None

    def clear(self) -> None:
        for each in self._sums.values():
            each.zero_()

    def open_ledger(self, backwards: Sequence[Function]) -> Ledger:
        if self._names is None:
            raise Error(ONLY_IN_STEPS)
        return _TermLedger(self._parameters, backwards, self._names)

    def open_last_ledger(self, reductions: Sequence[Function]) -> Ledger:
        ledger = Ledger(self._parameters, reductions, (), deferring=False)
        ledger.names, self.has_served = frozenset(self._names or ()), True
        return ledger


class _TermLedger(Ledger):
    """Its backwards bind no gradients, so it only adds their parameters to `names`."""

    def __init__(
        self, parameters: Parameters, backwards: Sequence[Function], names: set[str]
    ) -> None:
        super().__init__(parameters, backwards, (), deferring=True)
        self._all_names = names

    def close(self) -> None:
        self._all_names |= self.names
