"""What FSDP saves: a folder of `torch.distributed.checkpoint` (DCP), or Accelerate's
with one for the model and one for the optimizer.

A script chooses the keys of such a checkpoint, so the model and the optimizer are found
by what they hold.
"""

import dataclasses
import functools
import io
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from dsx import limits
from dsx.checkpoint import optimizers
from dsx.checkpoint.folder import refuse_corrupt
from dsx.checkpoint.foreign import tensors
from dsx.checkpoint.foreign.archives import Archive, File, View, parsing
from dsx.checkpoint.foreign.pickles import Unpickler
from dsx.checkpoint.foreign.run import Run, Target
from dsx.checkpoint.values import map_tensors
from dsx.checkpoint.weights import Tree
from dsx.errors import Error
from dsx.state.remote.urls import Location, read_file
from dsx.units import list_names

Keys = tuple[Any, ...]

_METADATA = ".metadata"
# Of sharded and of full state dicts.
_ACCELERATE_FOLDERS = ("pytorch_model_fsdp_0", "optimizer_0")
_ACCELERATE_FILES = {"model": "pytorch_model_fsdp.bin", "optimizer": "optimizer.bin"}
_ACCELERATE_SCHEDULER = "scheduler.bin"
_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")


def is_checkpoint(path: Location) -> bool:
    signs = ("*.distcp", _METADATA, "pytorch_model_fsdp*")
    return any(any(path.glob(sign)) for sign in signs)


@dataclasses.dataclass
class _Folder:
    """One of DCP's. Each chunk of a tensor, and each other value, is an archive."""

    path: Location
    # For each tensor, by its key.
    checks: dict[str, list[Callable[[], None]]]
    _files: dict[str, File] = dataclasses.field(default_factory=dict)

    def _locate(self, address: Tree) -> Callable[[], Archive]:
        name, start, size = (address[k] for k in ("relative_path", "offset", "length"))
        if address.get("transform_descriptors") or name.endswith(".safetensors"):
            raise Error(
                f"{self.path} was written with an extension, such as compression, or "
                "as safetensors; save it with a plain FileSystemWriter"
            )
        if Path(name).name != name:
            refuse_corrupt(self.path, f"{_METADATA} names a file outside it")
        if name not in self._files:
            self._files[name] = File(self.path / name)
        if not 0 <= start <= start + size <= self._files[name].size:
            self._files[name].refuse("is truncated")
        return functools.partial(Archive, self._files[name], start, size)

    def _open_tensor(self, name: str, entry: Tree, addresses: dict[Any, Tree]) -> Any:
        shape, chunks = torch.Size(entry["size"]), []
        key = f"{self.path.name}/{name}"
        checks = self.checks[key] = []

        def open_view(open_archive: Callable[[], Archive], sizes: Any) -> View:
            view = open_archive().contents
            if not isinstance(view, View) or view.shape != sizes:
                refuse_corrupt(self.path, f"a chunk of `{name}` has another shape")
            return view

        for chunk in entry["chunks"]:
            corner, sizes = tuple(chunk.state["offsets"]), chunk.state["sizes"]
            if not math.prod(sizes):
                continue
            spans = zip(corner, sizes, shape, strict=True)
            if not all(0 <= at < at + size <= most for at, size, most in spans):
                refuse_corrupt(self.path, f"a chunk of `{name}` lies outside it")
            open_archive = self._locate(addresses.pop((name, corner)))
            source = functools.partial(open_view, open_archive, sizes)
            chunks.append(tensors.Chunk(corner, sizes, source))
            checks.append(functools.partial(_verify, source))
        if sum(math.prod(chunk.shape) for chunk in chunks) != shape.numel():
            refuse_corrupt(self.path, f"parts of `{name}` are missing")
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        return tensors.from_chunks(key, shape, dtype, chunks)

    def read(self) -> Iterator[tuple[Keys, Any]]:
        """Each value, with the keys that led to it."""
        if not (self.path / _METADATA).is_file():
            refuse_corrupt(
                self.path, f"it has no {_METADATA}, which a save writes last"
            )
        remedy = "it is corrupt, so load an earlier checkpoint"
        data = read_file(self.path / _METADATA, limits.INDEX_BYTES, remedy)
        with parsing(self.path, _METADATA):
            metadata = Unpickler(io.BytesIO(data)).load().state
            addresses = {}
            for index, address in metadata["storage_data"].items():
                corner = tuple(index.state.get("offset") or ())
                addresses[index.state["fqn"], corner] = address.state
            for name, entry in metadata["state_dict_metadata"].items():
                keys = (metadata.get("planner_data") or {}).get(name, [name])
                if entry.name.endswith(".TensorStorageMetadata"):
                    yield tuple(keys), self._open_tensor(name, entry.state, addresses)
                else:
                    archive = self._locate(addresses[name, ()])()
                    archive.verify()
                    yield tuple(keys), archive.contents


def _verify(open_view: Callable[[], View]) -> None:
    open_view().archive.verify()


def _nest(entries: Sequence[tuple[Keys, Any]]) -> Any:
    """DCP has flattened dicts, whose keys it made strings, and lists."""
    if len(entries) == 1 and not entries[0][0]:
        return entries[0][1]
    children: dict[Any, list[tuple[Keys, Any]]] = {}
    for keys, value in entries:
        children.setdefault(keys[0], []).append((keys[1:], value))
    nested = {key: _nest(each) for key, each in children.items()}
    if nested and all(type(key) is int for key in nested):
        # It drops empty dicts.
        return [nested.get(number, {}) for number in range(max(nested) + 1)]
    return nested


def _list_dicts(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tree]]:
    if isinstance(tree, dict):
        yield keys, tree
    if isinstance(tree, dict | list):
        for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _list_dicts(each, (*keys, key))


def _remove(tree: Tree, keys: Keys, names: Sequence[Any]) -> Tree:
    """Takes these entries out of the dict at `keys`, and drops dicts that are left
    empty."""
    if not keys:
        return {name: tree.pop(name) for name in names}
    taken = _remove(tree[keys[0]], keys[1:], names)
    if isinstance(tree, dict) and not tree[keys[0]]:
        del tree[keys[0]]
    return taken


def _choose(what: str, scores: dict[Keys, Any]) -> Keys:
    best = [keys for keys, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        places = list_names([".".join(map(str, keys)) for keys in best])
        raise Error(
            f"the checkpoint has several that fit the {what}: {places}. Save the one "
            f'that is meant under the key "{what}"'
        )
    return best[0]


def _take_model(tree: Tree, target: Target) -> Tree:
    scores: dict[Keys, tuple[bool, bool, int]] = {}
    nodes = dict(_list_dicts(tree))
    for keys, node in nodes.items():
        names = [str(name) for name, x in node.items() if isinstance(x, torch.Tensor)]
        count = sum(target.rename(name) in target.tensors for name in names)
        is_named = bool(names and keys and keys[-1] in _MODEL_KEYS)
        if count or is_named:
            scores[keys] = (count > 0, is_named, count)
    if not scores:
        raise Error(
            f"the checkpoint has {list_names(tree) or 'nothing'}, and none of the "
            "model's tensors; build the model that was saved"
        )
    keys = _choose("model", scores)
    # At the top, other things may lie beside the weights.
    names = [
        name
        for name, value in nodes[keys].items()
        if keys
        or name.endswith("_extra_state")
        or target.rename(name) in target.tensors
        or (isinstance(value, torch.Tensor) and "." in name)
    ]
    return _remove(tree, keys, names)


def _unflatten(node: Tree, target: Target) -> Tree:
    """From `flatten_optimizer_state_dict`, which has settings for each parameter."""
    found: dict[str, dict[str, Tree]] = {"state": {}, "param_groups": {}}
    for key, value in node.items():
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        found[section].setdefault(target.rename(name), {})[field] = value
    settings, groups = found["param_groups"], list[Tree]()
    for own in target.groups or ():
        names = [name for name in own if name in settings]
        each = [settings.pop(name) for name in names]
        plain = [map_tensors(one, lambda x: x.read().tolist()) for one in each]
        if any(one != plain[0] for one in plain):
            raise Error(
                f"the parameters in the group of `{names[0]}` have different settings "
                f"in the checkpoint; {optimizers.REMEDY}"
            )
        groups.append((each[0] if each else {}) | {"params": names})
    # Those that the optimizer lacks, for the check of the groups to find.
    if groups:
        groups[0]["params"] += list(settings)
    return {"state": found["state"], "param_groups": groups}


def _take_optimizer(tree: Tree, target: Target, run: Run) -> None:
    """Removes all optimizers, and gives `run` the one that is wanted."""
    found = {}
    for keys, node in list(_list_dicts(tree)):
        sections = {name: str(name).partition(".")[0] for name in node}
        if "param_groups" in sections.values():
            names = [n for n, s in sections.items() if s in ("state", "param_groups")]
            found[keys] = _remove(tree, keys, names)
    if target.groups is None or not found:
        return
    own = {name for group in target.groups for name in group}
    scores = {}
    for keys, node in found.items():
        if "param_groups" not in node:
            node = found[keys] = _unflatten(node, target)
        names = [name for group in node["param_groups"] for name in group["params"]]
        count = sum(target.rename(str(name)) in own for name in names)
        scores[keys] = count, keys[-1:] == ("optimizer",)
    saved = found[_choose("optimizer", scores)]
    groups = saved["param_groups"]
    if any(isinstance(name, int) for group in groups for name in group["params"]):
        target.name_by_position(run, saved, only_trained=False)
    else:
        run.groups, run.state = groups, saved.get("state", {})


def _open_tree(path: Location, target: Target, run: Run, checks: Any) -> Tree:
    wanted = 1 if target.groups is None else 2
    folders = [path / name for name in _ACCELERATE_FOLDERS[:wanted]]
    files = dict(list(_ACCELERATE_FILES.items())[:wanted])
    if folders[0].is_dir():
        folders, files = [each for each in folders if each.exists()], {}
    elif (path / files["model"]).exists():
        folders = []
    elif any(path.glob("pytorch_model_fsdp*")):
        raise Error(
            f"Accelerate wrote {path} as a file for each rank, which dsx does not "
            "read; save it with SHARDED_STATE_DICT and DCP, or with FULL_STATE_DICT"
        )
    else:
        return _nest(list(_Folder(path, checks).read()))
    tree = _nest([entry for each in folders for entry in _Folder(each, checks).read()])
    for key, name in (files | {"scheduler": _ACCELERATE_SCHEDULER}).items():
        if (path / name).exists():
            archive = Archive(File(path / name))
            run.checks.append(archive.verify)
            tree[key] = archive.contents
    return tree


def read(path: Location, target: Target) -> Run:
    run, checks = Run(), dict[str, list[Callable[[], None]]]()
    tree = run.convert(_open_tree(path, target, run, checks))
    _take_optimizer(tree, target, run)
    run.weights, run.extra = _take_model(tree, target), tree
    map_tensors(
        [run.weights, run.groups, run.state, run.extra],
        lambda stored: run.checks.extend(checks.pop(stored.key, ())),
    )
    return run
