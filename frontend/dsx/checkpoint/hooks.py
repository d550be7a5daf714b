"""What a model's own hooks and overrides do to its `state_dict`.

A checkpoint holds the model's tensors as they are, since those may be sharded. Beside
them it holds how the `state_dict` differs, from which a load makes that again.
"""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module

from dsx.checkpoint import values
from dsx.checkpoint.values import StoredTensor
from dsx.errors import Error
from dsx.model.engine import find_engine
from dsx.model.whole_parameters import gathered, made_whole
from dsx.state.coded import CodedTensor
from dsx.state.lazy import LazyTensor
from dsx.state.parameters import list_state
from dsx.state.sharded import NeedsWholeError, ShardedTensor, ShardedView
from dsx.units import list_names

Result = TypeVar("Result")

_SAVING = (
    ("state_dict", "_save_to_state_dict"),
    ("_state_dict_pre_hooks", "_state_dict_hooks"),
)
_LOADING = (
    ("load_state_dict", "_load_from_state_dict"),
    ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def _has_own(module: Module, methods: tuple[str, ...], hooks: tuple[str, ...]) -> bool:
    return any(getattr(module, table) for table in hooks) or any(
        getattr(getattr(module, name), "__func__", None) is not vars(Module)[name]
        for name in methods
    )


def _has_any(model: Module, methods: tuple[str, ...], hooks: tuple[str, ...]) -> bool:
    return any(_has_own(module, methods, hooks) for module in model.modules())


def _name_extra_state(states: Mapping[str, Any]) -> dict[str, Any]:
    """By their keys in a `state_dict`, from the paths of their modules."""
    return {f"{path}._extra_state".lstrip("."): each for path, each in states.items()}


def _identify(value: Any) -> Hashable:
    """Equal for a tensor and what `detach` makes of it."""
    if isinstance(value, ShardedTensor):
        return id(value.holding)
    if isinstance(value, LazyTensor):
        return id(value.contents)
    if isinstance(value, CodedTensor):
        return id(value) if value.steps else id(value.codes)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return id(value)


def _compare(model: Module) -> dict[str, Any]:
    state = model.state_dict()
    own = {name: _identify(tensor) for name, tensor in list_state(model)}
    names = {identity: name for name, identity in reversed(own.items())}
    added, renamed = {}, {}
    for key, value in state.items():
        if (identity := _identify(value)) not in names:
            added[key] = value.full_tensor() if type(value) is ShardedView else value
        elif own.get(key) != identity:
            renamed[key] = names[identity]
    return {
        "added": added,
        "renamed": renamed,
        "dropped": [name for name in own if name not in state],
        "metadata": dict(getattr(state, "_metadata", {})),
    }


def list_changed(model: Module) -> list[str]:
    """The entries of its `state_dict` that hooks add, convert, rename or drop."""
    if not _has_any(model, *_SAVING):
        return []
    try:
        changes = _compare(model)
    except NeedsWholeError:
        return [name for name, _ in list_state(model)]
    keys = [*changes["added"], *changes["renamed"], *changes["dropped"]]
    return [key for key in keys if not key.endswith("_extra_state")]


def _retry_whole(action: Callable[[], Result], gather: Callable[[], Any]) -> Result:
    """Most hooks need no sharded tensor whole, and the model may not fit."""
    try:
        return action()
    except NeedsWholeError:
        with gather():
            return action()


def describe(model: Module, extra_states: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if it has no hooks for saving. All ranks call this."""
    if not _has_any(model, *_SAVING):
        return None
    engine = find_engine(model)
    assert engine is not None
    changes = _retry_whole(lambda: _compare(model), lambda: made_whole(engine))
    keys = _name_extra_state(extra_states)
    changes["dropped"] += [key for key in keys if key not in changes["added"]]
    return changes


def apply(
    tensors: Mapping[str, Any], extra_states: Mapping[str, Any], changes: Any
) -> collections.OrderedDict[str, Any]:
    """The `state_dict` of a model with these tensors and states."""
    state = collections.OrderedDict({**tensors, **_name_extra_state(extra_states)})
    if changes is not None:
        for key in changes["dropped"]:
            state.pop(key, None)
        renamed = changes["renamed"].items()
        state |= {key: tensors[name] for key, name in renamed if name in tensors}
        state |= changes["added"]
    return state


def are_needed(model: Module, changes: Any) -> bool:
    """Whether a load must go through `load_state_dict`. Raises if that cannot work."""
    if _has_any(model, *_LOADING):
        return True
    if changes is None or _has_any(model, *_SAVING):
        return False
    own = dict(list_state(model))
    spare = [k for k in changes["added"] if k not in own and "_extra_state" not in k]
    _refuse(spare, [])
    return False


def list_resized(model: Module, saved: Mapping[str, StoredTensor]) -> list[str]:
    """The buffers that are None or of another shape, and that a hook of their module or
    of one around it may make fit, as those of quantization observers do."""
    names, hooked = [], set()
    for path, module in model.named_modules(remove_duplicate=False):
        if path.rpartition(".")[0] in hooked or _has_own(module, *_LOADING):
            hooked.add(path)
            for key, buffer in module._buffers.items():
                name = f"{path}.{key}".lstrip(".")
                if (
                    name in saved
                    and getattr(buffer, "shape", None) != saved[name].shape
                ):
                    names.append(name)
    return names


def _refuse(spare: list[str], missing: list[str]) -> None:
    remedy = "build the model that was saved, with its state_dict hooks"
    if spare:
        raise Error(
            f"the checkpoint has {list_names(spare)}, which the model lacks; {remedy}"
        )
    if missing:
        raise Error(f"the checkpoint lacks the model's {list_names(missing)}; {remedy}")


def load(
    model: Module,
    extra_states: Mapping[str, Any],
    changes: Any,
    resized: Mapping[str, StoredTensor],
) -> None:
    """Shows the hooks for loading what those for saving gave. The model has its
    tensors' values already, and so they stand for themselves, but for the `resized`."""
    changes = values.read_tensors(changes)
    device = next((tensor.device for _, tensor in list_state(model)), None)
    given = {name: stored.read().to(device) for name, stored in resized.items()}

    def check_resized() -> None:
        own = dict(list_state(model))
        for name, tensor in given.items():
            if name not in own or own[name].shape != tensor.shape:
                raise Error(
                    f"`{name}` is {list(tensor.shape)} in the checkpoint, and the "
                    "model's hooks did not make it so; build the model that was saved"
                )

    def run() -> None:
        tensors = {name: tensor.detach() for name, tensor in list_state(model)} | given
        state: Any = apply(tensors, extra_states, changes)
        state._metadata = (changes and changes["metadata"]) or {
            path: {"version": module._version}
            for path, module in model.named_modules(remove_duplicate=False)
        }
        try:
            found = model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            if "size mismatch" in str(error):
                check_resized()
            raise
        check_resized()
        # An override may return nothing.
        missing, spare = found if isinstance(found, tuple) else ([], [])
        # What the model writes and never reads is no sign of another model.
        spare = [] if _has_any(model, *_SAVING) else spare
        dropped = changes["dropped"] if changes else ()
        _refuse(spare, [k for k in missing if k not in tensors and k not in dropped])

    _retry_whole(run, lambda: gathered(model))
