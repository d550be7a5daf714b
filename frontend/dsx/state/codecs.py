"""The formats of quantized weights, as `dsx-dequantize-weights` reads them.

Each matrix of a stack is quantized by itself. Its codes follow from its rows alone, and
its scales from the greatest magnitude of each row or block.
"""

import abc
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Outline = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of each part of one matrix. Factors are in float64, which no
`precision` narrows."""

BLOCK = 64
"""The weights that share one of NF4's scales. So many rows are always whole blocks."""


class Codec(abc.ABC):
    name: str

    def fits(self, shape: Sequence[int]) -> bool:
        return True

    @abc.abstractmethod
    def outline(self, rows: int, columns: int) -> Outline: ...

    @abc.abstractmethod
    def measure(self, rows: Tensor) -> Tensor:
        """The greatest magnitudes, as a column."""

    @abc.abstractmethod
    def find_codes(self, rows: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def find_scales(self, greatest: Tensor) -> dict[str, Tensor]:
        """All other parts, from `measure` of the whole matrix."""

    @abc.abstractmethod
    def decode(self, parts: Mapping[str, Tensor], shape: torch.Size) -> Tensor:
        """Of a matrix or a stack, in float32."""


class _Int8(Codec):
    """Each value is within half of its row's scale."""

    name = "int8"

    def outline(self, rows: int, columns: int) -> Outline:
        return {
            "codes": ((rows, columns), torch.int8),
            "scales": ((rows, 1), torch.float64),
        }

    def measure(self, rows: Tensor) -> Tensor:
        return rows.abs().amax(1, keepdim=True).float()

    def find_codes(self, rows: Tensor) -> Tensor:
        scales = self.find_scales(self.measure(rows))["scales"]
        return (rows.float() / scales.masked_fill(scales == 0, 1)).round().char()

    def find_scales(self, greatest: Tensor) -> dict[str, Tensor]:
        return {"scales": greatest / 127}

    def decode(self, parts: Mapping[str, Tensor], shape: torch.Size) -> Tensor:
        return parts["codes"].float() * parts["scales"].float()


# The quantiles of a normal distribution, from the QLoRA paper, to torchao's digits.
_LEVELS = (
    *(-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0),
    *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0),
)
# The weights whose codes share 16 bytes, and the scales that share a factor.
_RUN, _GROUP = 32, 256


class _Nf4(Codec):
    """The scales are in int8 too: less their mean, and times a factor."""

    name = "nf4"

    def fits(self, shape: Sequence[int]) -> bool:
        return math.prod(shape[-2:]) % BLOCK == 0

    def outline(self, rows: int, columns: int) -> Outline:
        def cut(unit: int, each: int) -> tuple[int, ...]:
            is_flat = columns % unit != 0
            return (rows * columns // each,) if is_flat else (rows, columns // each)

        groups = math.ceil(rows * columns / (BLOCK * _GROUP))
        return {
            "codes": (cut(_RUN, 2), torch.uint8),
            "scales": (cut(BLOCK, BLOCK), torch.int8),
            "factors": ((groups + 1,), torch.float64),
        }

    def _cut(self, rows: Tensor) -> Tensor:
        """bfloat16 is rounded as torchao rounds it. float16 would overflow."""
        blocks = rows.reshape(-1, BLOCK)
        return blocks if rows.dtype == torch.bfloat16 else blocks.float()

    def measure(self, rows: Tensor) -> Tensor:
        return self._cut(rows).abs().amax(1, keepdim=True)

    def find_codes(self, rows: Tensor) -> Tensor:
        greatest = self.measure(rows)
        scaled = self._cut(rows) / greatest.masked_fill(greatest == 0, 1)
        levels = scaled.new_tensor(_LEVELS)
        below = torch.bucketize(scaled, levels[1:-1], out_int32=True)
        is_up = (scaled - levels[below + 1]).abs() < (scaled - levels[below]).abs()
        high, low = (below + is_up).byte().view(-1, 2, _RUN // 2).unbind(1)
        return high << 4 | low

    def find_scales(self, greatest: Tensor) -> dict[str, Tensor]:
        count, mean = len(greatest), greatest.mean()
        rests = torch.nn.functional.pad(greatest.view(-1) - mean, (0, -count % _GROUP))
        rests = rests.view(-1, _GROUP)
        factors = 256 / (2 * rests.abs().amax(1, keepdim=True))
        factors = factors.clamp(max=torch.finfo(factors.dtype).max)
        scales = (rests * factors).round().clamp(-128, 127).view(-1)[:count]
        return {"scales": scales, "factors": torch.cat([factors[:, 0], mean[None]])}

    def decode(self, parts: Mapping[str, Tensor], shape: torch.Size) -> Tensor:
        factors = parts["factors"].float()
        scales = parts["scales"].view(*shape[:-2], -1)
        spread = factors[..., :-1].repeat_interleave(_GROUP, -1)
        scales = scales / spread[..., : scales.shape[-1]] + factors[..., -1:]
        runs = parts["codes"].view(-1, _RUN // 2)
        codes = torch.cat([runs >> 4, runs & 15], 1).view(-1).int()
        levels = scales.new_tensor(_LEVELS).index_select(0, codes)
        return levels.view(-1, BLOCK).mul_(scales.view(-1, 1)).view(shape)


CODECS = {codec.name: codec for codec in (_Int8(), _Nf4())}
