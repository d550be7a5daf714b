"""Quantized weights in a checkpoint, which holds their parts. Any model takes them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from dsx.checkpoint.values import StoredTensor
from dsx.errors import Error
from dsx.state import boxes
from dsx.state.codecs import CODECS, Codec
from dsx.state.lazy import Contents
from dsx.state.parameters import list_state
from dsx.state.quantized import find_codes


class StoredWeight(StoredTensor):
    """Its floats. A weight with the same codec gets the parts themselves."""

    codec: Codec
    parts: dict[str, StoredTensor]

    def read_into(self, target: torch.Tensor) -> None:
        codes = find_codes(target)
        if codes is None or codes.codec is not self.codec:
            super().read_into(target)
            return
        for key, part in self.parts.items():
            part.read_into(codes.parts[key])


def describe(model: torch.nn.Module, left_out: Collection[str]) -> dict[str, Any]:
    return {
        name: [codes.codec.name, codes.shape, str(codes.dtype).removeprefix("torch.")]
        for name, tensor in list_state(model)
        if (codes := find_codes(tensor)) and name not in left_out
    }


def _join(
    codec: Codec, parts: dict[str, StoredTensor], shape: torch.Size, dtype: torch.dtype
) -> StoredWeight:
    def fill(wanted: Sequence[boxes.Box]) -> None:
        whole = codec.decode({key: part.read() for key, part in parts.items()}, shape)
        boxes.copy_from(whole.to(dtype), wanted)

    weight = StoredWeight(parts["codes"].key, Contents(fill), shape, dtype)
    weight.codec, weight.parts = codec, parts
    return weight


def _migrate_int8(
    saved: dict[str, StoredTensor], tree: Mapping[str, Any], own: Collection[str]
) -> None:
    """Formats 1 to 3 have the codes under the weight's name, and a `weight_scale`."""
    if tree.get("hooks", True) is None:
        return
    for key in [key for key in saved if key.endswith("weight_scale")]:
        name, scales = key.removesuffix("_scale"), saved[key]
        if key in own or scales.shape[1:] != (1,):
            continue
        if name in tree.get("left_out", ()):
            del saved[key]
        elif name in saved and (codes := saved[name]).dtype == torch.int8:
            parts = {"codes": codes, "scales": saved.pop(key)}
            saved[name] = _join(CODECS["int8"], parts, codes.shape, torch.float32)


def list_saved(
    tree: Mapping[str, Any], own: Collection[str] = ()
) -> dict[str, StoredTensor]:
    """A checkpoint's tensors under all their names. The model has the `own`."""
    saved: dict[str, StoredTensor] = dict(tree["model"])
    saved |= {name: saved[first] for name, first in tree["tied"].items()}
    if "quantized" not in tree:
        _migrate_int8(saved, tree, own)
    for name, (kind, shape, element) in tree.get("quantized", {}).items():
        outline = CODECS[kind].outline(*shape[-2:]) if kind in CODECS else {}
        keys = {key: f"{name}.{key}" for key in outline}
        found = [getattr(saved.get(key), "shape", None) for key in keys.values()]
        dtype = getattr(torch, element, None)
        wanted = [(*shape[:-2], *sizes) for sizes, _ in outline.values()]
        if not outline or found != wanted or not isinstance(dtype, torch.dtype):
            raise Error(f"the checkpoint is corrupt: `{name}` lacks its {kind} parts")
        parts = {key: saved.pop(path) for key, path in keys.items()}
        saved[name] = _join(CODECS[kind], parts, shape, dtype)
    return saved
