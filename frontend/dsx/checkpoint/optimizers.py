"""An optimizer's part of a checkpoint, with its parameters known by name."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from dsx.checkpoint import values
from dsx.checkpoint.values import StoredTensor
from dsx.checkpoint.weights import Tree
from dsx.errors import Error
from dsx.model.engine import Engine
from dsx.native.store import release_pages
from dsx.optim.base import CompiledOptimizer
from dsx.optim.segments import UNSHAPED_STATE
from dsx.state.buckets import find_member
from dsx.state.lazy import Contents, LazyTensor
from dsx.state.remote.urls import Location
from dsx.state.sharded import ShardedTensor
from dsx.units import list_names

# What compression has lost. Each data rank has its own of the first, which is shaped
# as the parameter is, and each rank of the second.
REPLICA_ERROR, RANK_ERROR = "worker_error", "server_error"
REMEDY = "build the optimizer as it was, or leave it out to load the weights alone"
# These say how a step is computed, and not what it computes.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")


def refuse_absent(path: Location) -> NoReturn:
    raise Error(
        f"the checkpoint {path} was saved without an optimizer; leave it out to load "
        "the weights alone"
    )


def name_parameters(
    model: torch.nn.Module, optimizer: Optimizer
) -> list[dict[str, torch.Tensor]]:
    """Of each group. Those that the model does not have are "#0", "#1" and so on."""
    if not isinstance(optimizer, Optimizer):
        raise Error(
            f"the optimizer is a {type(optimizer).__name__}; pass one "
            "torch.optim.Optimizer, and a scheduler's state_dict() in `extra`"
        )
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    outside = itertools.count()
    return [
        {names.get(id(p)) or f"#{next(outside)}": p for p in group["params"]}
        for group in optimizer.param_groups
    ]


def _list_kinds(optimizer: Optimizer) -> list[str]:
    kinds = type(optimizer).__mro__
    return [kind.__name__ for kind in kinds[: kinds.index(Optimizer)]]


def describe(model: torch.nn.Module, optimizer: Optimizer) -> Tree:
    groups = name_parameters(model, optimizer)
    named = {name: parameter for group in groups for name, parameter in group.items()}
    # Its hooks, or a subclass, may add entries at any level.
    added = dict(optimizer.state_dict())
    packed, state = added.pop("param_groups"), dict(added.pop("state"))
    names = {
        number: name
        for settings, group in zip(packed, groups, strict=True)
        for number, name in zip(settings["params"], group, strict=False)
    }
    own = {name: dict(state.pop(key)) for key, name in names.items() if key in state}
    return {
        "kinds": _list_kinds(optimizer),
        "groups": [
            settings | {"params": list(group)}
            for settings, group in zip(packed, groups, strict=True)
        ],
        "state": own,
        "added": added | ({"state": state} if state else {}),
        "outside": {name: p for name, p in named.items() if name.startswith("#")},
    }


def take_out(tree: Tree, key: str) -> dict[str, Tree]:
    """Removes one kind of state from all parameters, and returns it."""
    return {
        name: {key: state.pop(key)}
        for name, state in tree["state"].items()
        if key in state
    }


def describe_held(model: torch.nn.Module, optimizer: Optimizer) -> dict[str, Tree]:
    """The unsharded state of the sharded parameters that this rank has a piece of. A
    rank without one, such as another stage's, has no true values of it."""
    keys = [key for key in UNSHAPED_STATE if key != RANK_ERROR]
    return {
        name: found
        for group in name_parameters(model, optimizer)
        for name, parameter in group.items()
        if isinstance(parameter, ShardedTensor) and parameter.piece.numel()
        if (state := optimizer.state.get(parameter))
        if (found := {key: state[key] for key in keys if key in state})
    }


def put_back(tree: Tree, states: dict[str, Tree]) -> None:
    for name, state in states.items():
        tree["state"][name].update(state)


def _check(
    optimizer: Optimizer, groups: list[dict[str, torch.Tensor]], tree: Tree
) -> None:
    own, saved = _list_kinds(optimizer), tree["kinds"]
    if own[0] not in saved and saved[0] not in own:
        raise Error(f"the checkpoint's optimizer is {saved[0]}, not {own[0]}; {REMEDY}")
    if len(groups) != len(tree["groups"]):
        raise Error(
            f"the checkpoint's optimizer has {len(tree['groups'])} parameter groups, "
            f"not {len(groups)}; {REMEDY}"
        )
    for number, (group, settings) in enumerate(
        zip(groups, tree["groups"], strict=True)
    ):
        odd = set(group).symmetric_difference(settings["params"]) or {
            name
            for name, stored in tree["outside"].items()
            if name in group and group[name].shape != stored.shape
        }
        if odd:
            raise Error(
                f"group {number} of the optimizer differs from the checkpoint's in "
                f"{list_names(odd)}; {REMEDY}"
            )


def _prepare(parameter: torch.Tensor, key: str, value: Any) -> Any:
    """What is shaped as the parameter stays in the checkpoint, until `_settle`."""
    if (
        isinstance(value, StoredTensor)
        and value.shape == parameter.shape
        and key not in ("step", *UNSHAPED_STATE)
    ):
        dtype = parameter.dtype if parameter.is_floating_point() else value.dtype
        contents = Contents(value.contents.source)
        return LazyTensor(contents, value.shape, dtype, parameter.device)
    return values.read_tensors(value)


def _settle_one(optimizer: Optimizer, group: Tree, parameter: torch.Tensor) -> None:
    state, member = optimizer.state.get(parameter, {}), find_member(parameter)
    for key, stored in state.items():
        if not isinstance(stored, LazyTensor):
            continue
        state[key] = (
            member.allocate_state(stored.dtype, str(key))
            if member
            else stored.make_empty()
        )
        stored.read_into(state[key])
        if isinstance(optimizer, CompiledOptimizer):
            optimizer.note_loaded(parameter, group, key)
        release_pages()


def _settle(optimizer: Optimizer, *_: Any) -> None:
    """Reads this rank's pieces of the state."""
    with torch.inference_mode(False), torch.no_grad():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                _settle_one(optimizer, group, parameter)


def _settle_later(optimizer: Optimizer, engine: Engine) -> None:
    early = optimizer.register_step_pre_hook(_settle)
    reference = weakref.ref(optimizer)

    def settle() -> None:
        early.remove()
        if (alive := reference()) is not None:
            _settle(alive)

    engine.startup.after_layout(settle)


def plan(
    model: torch.nn.Module, optimizer: Optimizer, tree: Tree, engine: Engine | None
) -> Callable[[], None]:
    """Raises if the optimizer does not fit. The result does the loading."""
    groups = name_parameters(model, optimizer)
    _check(optimizer, groups, tree)
    named = {name: parameter for group in groups for name, parameter in group.items()}

    def load() -> None:
        for name, stored in tree["outside"].items():
            stored.read_into(named[name])
        state = {
            name: {key: _prepare(named[name], key, each) for key, each in saved.items()}
            for name, saved in tree["state"].items()
        }
        merged = []
        for own, group, saved in zip(
            optimizer.param_groups, groups, tree["groups"], strict=True
        ):
            kept = {k: own[k] for k in (*_IMPLEMENTATION, "param_names") if k in own}
            settings = values.read_tensors(saved)
            merged.append(own | settings | kept | {"params": list(group)})
        added = values.read_tensors(tree.get("added", {}))
        state |= added.get("state", {})
        optimizer.load_state_dict(added | {"state": state, "param_groups": merged})
        if engine is not None and engine.parameters is None:
            _settle_later(optimizer, engine)
        else:
            _settle(optimizer)

    return load
