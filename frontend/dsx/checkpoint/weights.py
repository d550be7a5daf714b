"""A model's part of a checkpoint: what its `state_dict` has, and its configuration."""

import copy
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from dsx.checkpoint import hooks, quantized, values
from dsx.checkpoint.values import StoredTensor
from dsx.errors import Error
from dsx.native.store import release_pages
from dsx.state import origins
from dsx.state.parameters import list_state
from dsx.state.quantized import name_stored
from dsx.units import list_names

Tree = dict[str, Any]


def _find_stateful(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        path: module
        for path, module in model.named_modules()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    }


def _write_configuration(model: Any) -> dict[str, str]:
    """The files that `from_pretrained` needs beside the weights."""
    files = {}
    for name in ("config", "generation_config"):
        config: Any = getattr(model, name, None)
        if not hasattr(config, "to_json_string"):
            continue
        config = copy.deepcopy(config)
        if name == "config" and hasattr(model, "dtype"):
            config.architectures, config.dtype = [type(model).__name__], model.dtype
        files[f"{name}.json"] = config.to_json_string()
    return files


def _find_package(model: torch.nn.Module) -> str | None:
    """Where its class is from, if that has a `from_pretrained` for its own tensors. A
    wrapper may have the `config` of the model inside it."""
    library: Any = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return None
    return type(model).__module__.partition(".")[0]


def list_untouched(model: torch.nn.Module, optimizer: Any) -> list[str]:
    """The frozen parameters that, as far as this rank sees, were never trained or
    written."""
    stepped = getattr(optimizer, "state", {})
    return [
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad
        and not stepped.get(parameter)
        and origins.is_unchanged(parameter)
    ]


def describe(model: torch.nn.Module, left_out: Collection[str] | None) -> Tree:
    """The parameters in `left_out` are only named, with their shapes."""
    states = {path: m.get_extra_state() for path, m in _find_stateful(model).items()}
    # First, since a hook may bring the tensors up to date.
    changes = hooks.describe(model, states)
    tensors, tied, firsts = {}, {}, dict[int, str]()
    state = dict(list_state(model))
    shapes = {
        name: state.pop(name).shape for name in [*state] if name in (left_out or ())
    }
    for name, tensor in name_stored(state.items()):
        if (first := firsts.setdefault(id(tensor), name)) == name:
            tensors[name] = tensor
        else:
            tied[name] = first
    tree = {
        "model": tensors,
        "tied": tied,
        "modules": states,
        "hooks": changes,
        "files": _write_configuration(model),
        "package": _find_package(model),
    }
    if codecs := quantized.describe(model, shapes):
        tree["quantized"] = codecs
    return tree if left_out is None else tree | {"left_out": shapes}


def _check_names(own: Collection[str], saved: Collection[str], what: str) -> None:
    problems = []
    if missing := set(own).difference(saved):
        problems.append(f"lacks the model's {what}{list_names(missing)}")
    if spare := set(saved).difference(own):
        problems.append(f"has {what}{list_names(spare)}, which the model lacks")
    if problems:
        raise Error(
            f"the checkpoint {', and '.join(problems)}; build the model that was saved"
        )


def _pair(
    model: torch.nn.Module,
    saved: Mapping[str, StoredTensor],
    left_out: Mapping[str, torch.Size],
    resized: Collection[str],
) -> Collection[tuple[str, torch.Tensor]]:
    """Each distinct tensor of the model but the `resized`, under one of its names."""
    own = {name: tensor for name, tensor in list_state(model) if name not in resized}
    shapes = {name: stored.shape for name, stored in saved.items()} | dict(left_out)
    _check_names(own, shapes, "")
    distinct: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in own.items():
        if tensor.shape != shapes[name]:
            raise Error(
                f"`{name}` is {list(shapes[name])} in the checkpoint and "
                f"{list(tensor.shape)} in the model; build the model that was saved"
            )
        if name in left_out:
            continue
        first, _ = distinct.setdefault(id(tensor), (name, tensor))
        if saved[first].key != saved[name].key:
            raise Error(
                f"`{first}` and `{name}` are tied in the model, but not in the "
                "checkpoint; build the model that was saved"
            )
        if tensor.is_meta:
            raise Error(f"`{name}` is on the meta device; call dsx.compile first")
    return distinct.values()


def plan(model: torch.nn.Module, tree: Tree) -> Callable[[], None]:
    """Raises if the model does not fit. The result does the loading."""
    saved = quantized.list_saved(tree, dict(list_state(model)))
    resized = {name: saved.pop(name) for name in hooks.list_resized(model, saved)}
    pairs = _pair(model, saved, tree.get("left_out", {}), resized)
    stateful = _find_stateful(model)
    _check_names(stateful, tree["modules"], "extra state of ")
    # A checkpoint without this key does not say what the hooks gave.
    changes = tree.get("hooks")
    through_hooks = "hooks" in tree and hooks.are_needed(model, changes)

    def read(names: Collection[str]) -> None:
        for name, tensor in pairs:
            if name in names:
                saved[name].read_into(tensor)
                release_pages()

    def load() -> None:
        read(saved)
        states = values.read_tensors(tree["modules"])
        if not (through_hooks or resized):
            for path, state in states.items():
                stateful[path].set_extra_state(state)
            return
        hooks.load(model, states, changes, resized)
        # Hooks that convert a tensor and back may round it.
        read(changes["added"] if changes else ())

    return load
