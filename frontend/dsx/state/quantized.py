"""`frozen_weights`: a parameter looks like floats, and buckets hold only its parts.

Those are parameters that no module has. A graph names them after the weight, as in
`q_proj.weight.codes`.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture.experts import is_transformers_experts
from dsx.errors import Error
from dsx.native.devices import CPU
from dsx.state import boxes
from dsx.state.codecs import BLOCK, CODECS, Codec
from dsx.state.coded import CodedTensor, Codes
from dsx.state.lazy import Contents, LazyTensor, Source, replace_tensor
from dsx.state.sharded import ShardedTensor, get_whole

# Of the floats that are in memory at a time.
_CHUNK_ELEMENTS = 1 << 20


class _Quantizer:
    """Makes the parts of a weight from its source, some rows at a time."""

    def __init__(
        self,
        codec: Codec,
        source: Source,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._codec, self._source, self._dtype = codec, source, dtype
        self._stack, (self._rows, self._columns) = shape[:-2], shape[-2:]
        self._outline, self._device = codec.outline(*shape[-2:]), device
        self._step = BLOCK * max(1, _CHUNK_ELEMENTS // (BLOCK * self._columns))
        self._scales: dict[tuple[int, ...], dict[str, Tensor]] = {}

    def make_parts(self) -> dict[str, LazyTensor]:
        return {
            key: LazyTensor(
                Contents(functools.partial(self._fill, key)),
                (*self._stack, *shape),
                dtype,
                self._device,
            )
            for key, (shape, dtype) in self._outline.items()
        }

    def _read(self, matrix: tuple[int, ...], first: int) -> Tensor:
        shape = (*[1] * len(matrix), min(self._step, self._rows - first), self._columns)
        rows = torch.empty(shape, dtype=self._dtype, device=self._device)
        self._source([boxes.Box((*matrix, first, 0), rows)])
        return rows.view(shape[-2:])

    def _find_scales(self, matrix: tuple[int, ...]) -> dict[str, Tensor]:
        if matrix not in self._scales:
            starts = range(0, self._rows, self._step)
            greatest = [self._codec.measure(self._read(matrix, at)) for at in starts]
            # On the host, so that all kinds of device sum alike.
            self._scales[matrix] = self._codec.find_scales(torch.cat(greatest).to(CPU))
        return self._scales[matrix]

    def _fill(self, key: str, wanted: Sequence[boxes.Box]) -> None:
        shape, _ = self._outline[key]
        step = self._step if key == "codes" else self._rows
        for matrix in itertools.product(*map(range, self._stack)):
            for first in range(0, self._rows, step):
                start, stop = (
                    min(row, self._rows) * shape[0] // self._rows
                    for row in (first, first + step)
                )
                corner = (*matrix, start, *[0] * len(shape[1:]))
                sizes = (*[1] * len(matrix), stop - start, *shape[1:])
                if not (shared := boxes.list_overlaps(wanted, corner, sizes)):
                    continue
                if key == "codes":
                    made = self._codec.find_codes(self._read(matrix, first))
                else:
                    made = self._find_scales(matrix)[key]
                boxes.copy_from(made.reshape(sizes), shared)


def _is_unread(tensor: Tensor) -> bool:
    return isinstance(tensor, LazyTensor) and tensor.contents.whole is None


class WeightCodes(Codes):
    def __init__(self, name: str, codec: Codec, weight: Tensor) -> None:
        super().__init__(f"`{name}`", weight.shape, weight.dtype, {})
        self.codec = codec
        if isinstance(weight, LazyTensor) and _is_unread(weight):
            self.parts |= self._quantize(weight.contents.source, weight.device)
            return
        source = functools.partial(boxes.copy_from, weight.detach())
        for key, part in self._quantize(source, weight.device).items():
            values = part.make_empty() if weight.is_meta else part.read()
            self.parts[key] = nn.Parameter(values, requires_grad=False)

    def _quantize(self, source: Source, device: torch.device) -> dict[str, LazyTensor]:
        quantizer = _Quantizer(self.codec, source, self.shape, self.dtype, device)
        return quantizer.make_parts()

    def _read_parts(self) -> dict[str, Tensor]:
        def read(part: Tensor) -> Tensor:
            if isinstance(part, LazyTensor):
                return part.get_whole() if LazyTensor.are_made_up else part.read()
            return get_whole(part).detach()

        return {key: read(part) for key, part in self.parts.items()}

    def decode(self) -> Tensor:
        return self.codec.decode(self._read_parts(), self.shape).to(self.dtype)

    def copy_whole(self) -> nn.Parameter:
        """The weight, with parts that this rank has whole."""
        whole = copy.copy(self)
        whole.parts = self._read_parts()
        weight: Any = CodedTensor(whole)
        weight._is_param = True
        return weight

    def _holds(self, values: Tensor) -> bool:
        """But for the rounding of floats, as after an adapter was merged and unmerged.
        NF4's scales would drift each time that they were quantized again."""
        if any(map(_is_unread, self.parts.values())):
            return False
        own = self.decode()
        least = 8 * torch.finfo(torch.float32).eps * float(own.abs().max())
        return own.allclose(values, 2 * torch.finfo(self.dtype).eps, least)

    def encode(self, values: Tensor) -> None:
        source = functools.partial(boxes.copy_from, values)
        if not self._holds(values):
            for key, part in self._quantize(source, self.device).items():
                self.parts[key].copy_(part.read())

    def fill(self, source: Source) -> None:
        for key, part in self._quantize(source, self.device).items():
            part.read_into(self.parts[key])

    def check_edit(self, op: Any) -> None:
        raise Error(
            f"{op} would change {self.name} in place, which is quantized; copy_ whole "
            "values into it, or change it inside `with dsx.gathered(model):`"
        )

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        for part in self.parts.values() if device != self.device else ():
            if isinstance(part, ShardedTensor | LazyTensor):
                raise Error(f"{self.name} cannot be moved; do that before dsx.compile")
            part.data = part.data.to(device)
        self.dtype = dtype


def find_codes(tensor: Tensor) -> WeightCodes | None:
    codes = tensor.codes if isinstance(tensor, CodedTensor) else None
    return codes if isinstance(codes, WeightCodes) else None


def name_stored(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """With the parts of each quantized weight in its place."""
    for name, tensor in named:
        if codes := find_codes(tensor):
            yield from ((f"{name}.{key}", part) for key, part in codes.parts.items())
        else:
            yield name, tensor


def list_stored(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same without names."""
    return (part for _, part in name_stored(("", tensor) for tensor in tensors))


def _list_matrices(module: nn.Module) -> list[str]:
    """The keys of the weights that it only multiplies by. A subclass may do more."""
    kind = type(module)
    path = f"{kind.__module__}.{kind.__name__}"
    if kind is nn.Linear or path == "transformers.pytorch_utils.Conv1D":
        return ["weight"]
    if is_transformers_experts(module) or path == "dsx.nn.MoE":
        return [k for k, p in module.named_parameters(recurse=False) if p.dim() == 3]
    return []


def quantize_frozen(model: nn.Module, name: str) -> None:
    """With the codec of that name. A tied weight may have other uses, and stays."""
    codec = CODECS[name]
    places = collections.Counter(
        id(p) for module in model.modules() for p in module._parameters.values()
    )
    weights = {
        f"{path}.{key}".lstrip("."): weight
        for path, module in model.named_modules()
        for key in _list_matrices(module)
        if (weight := module._parameters.get(key)) is not None
        and weight.is_floating_point()
        and weight.numel() > 0
        and not weight.requires_grad
        and places[id(weight)] == 1
        and codec.fits(weight.shape)
    }
    if not weights:
        whole = f", in whole blocks of {BLOCK}" * (name == "nf4")
        raise Error(
            f'frozen_weights="{name}" finds no nn.Linear with a frozen weight of its '
            f"own{whole}; freeze the base model before dsx.compile, or drop the option"
        )
    with torch.no_grad():
        for path, weight in weights.items():
            replace_tensor(weight, CodedTensor(WeightCodes(path, codec, weight)))
