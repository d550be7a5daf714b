"""The tensors in safetensors files, of which a rank reads only the boxes it needs."""

import contextlib
import copy
import functools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from dsx import limits
from dsx.errors import Error
from dsx.native.devices import CPU
from dsx.state import boxes
from dsx.state.lazy import Contents, LazyTensor, Source
from dsx.state.meta.assembly import Assembly
from dsx.state.meta.formula import make_blank
from dsx.state.remote import safetensors as remote
from dsx.state.remote.urls import Location, Url, locate, read_file

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


def _list_in_folder(folder: Location) -> list[Location]:
    """In the order of `from_pretrained`: a folder may hold other sets of weights."""
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        return _list_in_index(folder / _INDEX)
    if found := list[Location](folder.glob("*.safetensors")):
        return sorted(found, key=str)
    raise Error(
        f"weights: {folder} has no .safetensors file. For a checkpoint of dsx.save, "
        "leave `weights` out and call dsx.load; convert other files with "
        "save_pretrained"
    )


def _list_in_index(index: Location) -> list[Location]:
    remedy = "pass the .safetensors files themselves as `weights`"
    try:
        text = read_file(index, limits.LISTING_BYTES, remedy)
        names = json.loads(text)["weight_map"].values()
        return [index.parent / name for name in sorted(set(names))]
    except RecursionError:
        raise Error(f"weights: the index {index} nests too deeply; {remedy}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"weights: cannot read the index {index}: {error!r}") from None


def _list_files(paths: Paths) -> list[Location]:
    files = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not isinstance(given, str | os.PathLike):
            raise Error(f"weights must be paths, not {type(given).__name__}")
        path = locate(given)
        if not path.exists():
            raise Error(
                f"weights: {path} does not exist. dsx downloads nothing; "
                "huggingface_hub.snapshot_download gives the folder for a name"
            )
        if path.is_dir():
            files += _list_in_folder(path)
        else:
            files += _list_in_index(path) if path.name.endswith(".json") else [path]
    return list(dict.fromkeys(files))


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    """Anew for each use: the pages of an open file count as the process's memory."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            yield opened
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(
            f"weights: cannot read {file} as safetensors: {error}. It must stay in "
            "place until the model's first call"
        ) from None


def _fill(file: Path, key: str, own: Sequence[boxes.Box]) -> None:
    with _open(file) as opened:
        tensor = opened.get_slice(key)
        for corner, values in own:
            values.copy_(tensor[boxes.index(corner, values.shape) or ...])


def _open_local(file: Path) -> dict[str, LazyTensor]:
    tensors = {}
    with _open(file) as opened:
        for key in opened.keys():  # noqa: SIM118 (it is no dict)
            part = opened.get_slice(key)
            shape = part.get_shape()
            dtype: torch.dtype = (part[:0] if shape else part[...]).dtype
            contents = Contents(functools.partial(_fill, file, key))
            tensors[key] = LazyTensor(contents, shape, dtype, CPU)
    return tensors


def open_tensors(paths: Paths) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for file in _list_files(paths):
        found = (
            remote.open_tensors(file) if isinstance(file, Url) else _open_local(file)
        )
        if twice := sorted(found.keys() & tensors.keys()):
            raise Error(f"weights: {file} has `{twice[0]}`, as an earlier file does")
        tensors |= found
    return tensors


class _HeldFile:
    """It stays open, so that the script may delete or replace it meanwhile."""

    def __init__(self, path: str) -> None:
        self._name, self._number = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._number)
        self.path, self._stamp = f"/proc/self/fd/{self._number}", self._take_stamp()

    def _take_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._number)
        return status.st_size, status.st_mtime_ns

    def fill(self, source: Source, own: Sequence[boxes.Box]) -> None:
        if self._take_stamp() != self._stamp:
            raise Error(
                f"{self._name} has been written to since the model was loaded from it. "
                "At ZeRO-3 weights are read at their first use; write to another file"
            )
        source(own)


def hold_tensors(path: str) -> dict[str, LazyTensor]:
    """As `open_tensors`, for a script that takes the file to have been read."""
    held = _HeldFile(path)
    tensors = open_tensors(held.path)
    for contents in (each.contents for each in tensors.values()):
        contents.source = functools.partial(held.fill, contents.source)
    return tensors


class _Conversion:
    """Makes one or more of the model's tensors from several in the files."""

    def __init__(self, converter: Any, name: str, model: Any) -> None:
        self._converter, self._name, self._model = converter, name, model
        # The key in the files, the converter's pattern for it, and the tensor.
        self.inputs: list[tuple[str, str, LazyTensor]] = []

    def _run(self, read: Callable[[LazyTensor], torch.Tensor]) -> dict[str, Any]:
        converter = copy.deepcopy(self._converter)
        for key, pattern, tensor in self.inputs:
            converter.add_tensor(self._name, key, pattern, read(tensor))
        try:
            results = converter.convert(self._name, self._model, self._model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise Error(
                f"weights: cannot make `{self._name}` from `{self.inputs[0][0]}` and "
                f"the tensors beside it: {error}"
            ) from error
        return {k: v[0] if isinstance(v, list) else v for k, v in results.items()}

    def _fill(self, name: str, own: Sequence[boxes.Box]) -> None:
        boxes.copy_from(self._run(LazyTensor.read)[name], own)

    def _assemble(self) -> dict[str, Source]:
        """For the results that can be read box by box."""
        # If the converter is at fault, it has raised on the meta device.
        with contextlib.suppress(Exception):
            made = self._run(lambda t: Assembly(t.contents.source, t))
            return {k: v.source for k, v in made.items() if isinstance(v, Assembly)}
        return {}

    def list_results(self) -> dict[str, LazyTensor]:
        blanks = self._run(make_blank)
        sources: dict[str, Source] = {
            name: functools.partial(self._fill, name) for name in blanks
        }
        sources |= self._assemble()
        return {
            name: LazyTensor(Contents(sources[name]), t.shape, t.dtype, CPU)
            for name, t in blanks.items()
        }


def rename_for_transformers(
    tensors: Mapping[str, LazyTensor], model: Any, own: dict[str, torch.Tensor]
) -> dict[str, LazyTensor]:
    """`tensors` under the names of `own`, the model's, where they have one.

    The files of a transformers model often have other names than its modules, and
    experts one by one. The library's own tables say how they correspond.
    """
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    by_pattern = {key: each for each in converters for key in each.source_patterns}
    prefix = model.base_model_prefix
    renamed, conversions = {}, {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, prefix, own
        )
        if name not in own:
            name, pattern = loading.rename_source_key(key, [], [], prefix, own)
        if pattern is None:
            renamed[name] = tensors[key]
            continue
        if name not in conversions:
            conversions[name] = _Conversion(by_pattern[pattern], name, model)
        conversions[name].inputs.append((key, pattern, tensors[key]))
    for conversion in conversions.values():
        renamed |= conversion.list_results()
    return renamed
