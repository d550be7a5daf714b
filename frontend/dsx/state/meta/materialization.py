"""Gives each tensor on the meta device a source of values. Buffers take theirs at
once, and parameters when the first call has given each rank its pieces."""

import collections
import contextlib
import functools
import sys
import warnings
from collections.abc import Mapping

import torch

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native.devices import CPU, find_own_gpu
from dsx.native.memory import find_storage
from dsx.options import Options
from dsx.state.aliases import find_span, overlap
from dsx.state.lazy import Contents, LazyTensor, Source, replace_tensor
from dsx.state.meta import deferred, files
from dsx.state.meta.formula import draw_seed
from dsx.state.meta.initializers import Initializers
from dsx.state.parameters import list_state, list_tensors
from dsx.units import list_names


def choose_device(model: torch.nn.Module) -> torch.device:
    """That of any parameter that has one, or else this rank's GPU if there is one."""
    if placed := [p.device for p in model.parameters() if not p.is_meta]:
        return placed[0]
    return find_own_gpu() if torch.cuda.is_available() else CPU


def has_meta(model: torch.nn.Module) -> bool:
    return any(tensor.is_meta for _, tensor in list_tensors(model))


def _check_attributes(model: torch.nn.Module) -> None:
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise Error(
                    f"`{path}{'.' * bool(path)}{key}` is on the meta device, and is "
                    "neither a parameter nor a buffer, so nothing gives it values; "
                    "make it with device='cpu', or register it as a buffer"
                )


def _check_ties(model: torch.nn.Module) -> None:
    """Each tensor gets memory of its own."""
    spans = collections.defaultdict[int, dict[str, range]](dict)
    for name, tensor in list_tensors(model):
        if tensor.is_meta:
            others, span = spans[find_storage(tensor)], find_span(tensor)
            if tie := next((n for n, s in others.items() if overlap(s, span)), None):
                raise Error(
                    f"`{tie}` and `{name}` share a storage on the meta device; make "
                    "them one Parameter, as transformers' tie_weights() does, or build "
                    "them off the meta device"
                )
            others[name] = span


def _is_transformers(model: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(model, library.PreTrainedModel)


def _match_files(model: torch.nn.Module, paths: files.Paths) -> dict[int, LazyTensor]:
    """What the files have for the model's tensors, by their ids."""
    own, found = dict(list_state(model)), files.open_tensors(paths)
    # As from_pretrained does, a head may be new.
    required = ""
    if _is_transformers(model):
        found = files.rename_for_transformers(found, model, own)
        prefix = str(model.base_model_prefix)
        required = f"{prefix}." if hasattr(model, prefix) else ""
    matches: dict[int, LazyTensor] = {}
    for name, tensor in own.items():
        if name in found and found[name].shape != tensor.shape:
            raise Error(
                f"weights: `{name}` is {list(found[name].shape)} in the files and "
                f"{list(tensor.shape)} in the model; build the model that was saved"
            )
        if name in found and tensor.is_floating_point() and found[name].itemsize < 2:
            raise Error(f"weights: `{name}` is quantized; pass files of plain weights")
        if name in found:
            matches.setdefault(id(tensor), found[name])
    missing = [n for n, t in own.items() if t.is_meta and id(t) not in matches]
    spare = [name for name in found if name not in own]
    unused = f"; nothing reads their {list_names(spare)}" if spare else ""
    if lacking := [name for name in missing if name.startswith(required)]:
        raise Error(
            f"weights: the files lack {list_names(lacking)}{unused}. Build the model "
            "that was saved, and any new part of it off the meta device"
        )
    if missing:
        warnings.warn(
            f"weights: the files lack {list_names(missing)}, so the model's "
            f"initialisers set that{unused}",
            stacklevel=2,
        )
    return matches


def _replace_buffers(model: torch.nn.Module, new: Mapping[int, torch.Tensor]) -> None:
    for module in model.modules():
        for key, buffer in module._buffers.items():
            module._buffers[key] = new.get(id(buffer), buffer)


def settle_buffers(model: torch.nn.Module) -> None:
    lazy = (b for b in model.buffers() if isinstance(b, LazyTensor))
    _replace_buffers(model, {id(buffer): buffer.read() for buffer in lazy})


def _make_lazy(
    model: torch.nn.Module,
    matches: Mapping[int, LazyTensor],
    initializers: Initializers | None,
) -> None:
    tensors, device = list_tensors(model), choose_device(model)
    buffers, parameters = {}, set(map(id, model.parameters()))
    for name, tensor in tensors:
        stored, is_parameter = matches.get(id(tensor)), id(tensor) in parameters
        if not tensor.is_meta:
            if stored is not None:
                stored.read_into(tensor)
            if not is_parameter:
                buffers[id(tensor)] = tensor.to(device)
            continue
        if stored is not None:
            source: Source = stored.contents.source
        else:
            assert initializers is not None
            source = functools.partial(initializers.fill, name)
        lazy = LazyTensor(Contents(source), tensor.shape, tensor.dtype, device)
        if is_parameter:
            replace_tensor(tensor, lazy)
            continue
        buffers[id(tensor)] = lazy
        # dsx.load may yet bring its values. If not, the first call raises.
        with contextlib.suppress(Error):
            buffers[id(tensor)] = lazy.read()
    _replace_buffers(model, buffers)


def give_sources(model: torch.nn.Module, options: Options, ranks: Ranks) -> None:
    """Called by all ranks. Rank 0's generator seeds the initialisers."""
    own = has_meta(model), deferred.has_deferred(model)
    offers, defers = zip(*ranks.exchange(own, "the meta device"), strict=True)
    if any(defers):
        deferred.adopt(model, ranks)
    if not any(offers) and options.weights is None:
        return
    if not all(offers):
        raise Error(
            f"rank {offers.index(False)} has a model with values. For `weights`, or if "
            "any rank does, build it under `with torch.device('meta'):` on all ranks"
        )
    seed = ranks.exchange(draw_seed(), "the seed of the initialisers")[0]
    with ranks.sharing_errors(), torch.no_grad():
        _check_attributes(model)
        _check_ties(model)
        paths = options.weights
        matches = {} if paths is None else _match_files(model, paths)
        drawn = any(t.is_meta and id(t) not in matches for _, t in list_tensors(model))
        initializers = Initializers(model, seed) if drawn else None
    if initializers is not None:
        initializers.share_operands(ranks)
    with ranks.sharing_errors(), torch.no_grad():
        _make_lazy(model, matches, initializers)
