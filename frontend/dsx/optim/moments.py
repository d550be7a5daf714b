"""Adam's moments in 8 bits, as `dsx.encode_state` has them. The step does its own
coding; this is for scripts and checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsx.errors import Error
from dsx.state.buckets import find_member
from dsx.state.coded import CodedTensor, Codes
from dsx.state.holdings import Holding
from dsx.state.sharded import ShardedTensor, get_held

BLOCK = 256
"""The elements of a rank's piece that share an exponent. The last block has fewer."""

_SPACING = math.log(2) / 8


def choose_code(key: str) -> torch.dtype:
    """Only the first moment has signs."""
    return torch.int8 if key == "exp_avg" else torch.uint8


def _cut_blocks(flat: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(flat.float(), (0, -len(flat) % BLOCK))
    return padded.view(-1, BLOCK)


def _round(sizes: Tensor) -> Tensor:
    return (sizes.log() / _SPACING + 0.5).floor()


class MomentCodes(Codes):
    def decode(self) -> Tensor:
        codes, exponents = self.parts["codes"], self.parts["exponents"]
        levels = _cut_blocks(codes)
        powers = levels.abs() + exponents[:, None] - torch.iinfo(codes.dtype).max
        values = levels.sign() * (powers * _SPACING).exp()
        return values.view(-1)[: len(codes)].view(self.shape).to(self.dtype)

    def encode(self, values: Tensor) -> None:
        codes = self.parts["codes"]
        blocks, most = _cut_blocks(values.reshape(-1)), torch.iinfo(codes.dtype).max
        sizes = blocks.abs()
        exponents = _round(sizes.amax(1, keepdim=True).clamp(min=2**-126))
        levels = (_round(sizes) - exponents + most).clamp(0, most)
        if codes.dtype.is_signed:
            levels *= blocks.sign()
        else:
            levels = levels.maximum(sizes.sign())
        codes.copy_(levels.view(-1)[: len(codes)])
        self.parts["exponents"].copy_(exponents.view(-1))

    def check_edit(self, op: Any) -> None:
        pass

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        raise Error(
            f"{self.name} cannot be moved or cast; to make room, use dsx.offloaded"
        )


def _make_zeros(parameter: Tensor, key: str) -> Tensor:
    member = find_member(parameter)
    place = member.place if member else None
    shape: Sequence[int] = [place.stop - place.start] if place else parameter.shape

    def allocate(count: int, dtype: torch.dtype) -> Tensor:
        if member is None:
            return torch.zeros(count, dtype=dtype, device=parameter.device)
        # A disk may be full.
        with member.bucket.ranks.sharing_errors():
            return member.bucket.allocate_state(count, dtype)

    parts = {
        "codes": allocate(math.prod(shape), choose_code(key)),
        "exponents": allocate(math.ceil(math.prod(shape) / BLOCK), torch.float32),
    }
    coded = CodedTensor(
        MomentCodes(f"the 8-bit `{key}`", shape, parameter.dtype, parts)
    )
    return ShardedTensor(Holding.named(coded, place, key)) if place else coded


def place_moment(parameter: Tensor, state: dict[str, Any], key: str) -> Codes:
    """Puts that entry of the parameter's state in 8 bits, unless it is."""
    before = state.get(key)
    fits = getattr(before, "place", None) == getattr(parameter, "place", None)
    if before is None or not (fits and isinstance(get_held(before), CodedTensor)):
        state[key] = _make_zeros(parameter, key)
        if before is not None:
            state[key].copy_(before)
    held = get_held(state[key])
    assert isinstance(held, CodedTensor)
    return held.codes
