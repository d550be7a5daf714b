"""Fits another library's checkpoint to the model and the optimizer, and loads it as
dsx's own are loaded."""

import functools
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from dsx.checkpoint import hooks, optimizers, progress, values, weights
from dsx.checkpoint.folder import MANIFEST, allow_more_files
from dsx.checkpoint.foreign import deepspeed, fsdp, tensors
from dsx.checkpoint.foreign.archives import parsing
from dsx.checkpoint.foreign.run import Run, Target, is_trained
from dsx.checkpoint.values import StoredTensor
from dsx.checkpoint.weights import Tree
from dsx.errors import Error
from dsx.model.engine import Engine
from dsx.optim.base import CompiledOptimizer
from dsx.optim.rules import MOMENTS
from dsx.state.remote.urls import Location
from dsx.units import list_names

_EXTRA_STATE = "_extra_state"
_MOST_READ_BYTES = 1 << 20
# These checkpoints do not name the optimizer's class. Which of these settings it has
# tells the rules apart.
_TELLING = {
    *("betas", "eps", "momentum", "alpha", "rho", "etas", "lambd"),
    *("lr_decay", "momentum_decay", "max_coeff", "ns_steps"),
}


def is_foreign(path: Location) -> bool:
    """A `dsx.save` into such a folder takes its place."""
    if (path / MANIFEST).exists() or not path.is_dir():
        return False
    return deepspeed.is_checkpoint(path) or fsdp.is_checkpoint(path)


def _check_tie(
    names: tuple[str, str], first: StoredTensor, second: StoredTensor
) -> None:
    if not tensors.are_equal(first, second):
        raise Error(
            f"`{names[0]}` and `{names[1]}` are tied in the model, but differ in the "
            "checkpoint; build the model that was saved"
        )


def _list_left_out(target: Target, saved: Tree) -> dict[str, torch.Size]:
    """Both libraries can leave out the frozen parameters, and do not say so. With its
    adapters alone, peft leaves out the buffers too."""
    absent = {name: own for name, own in target.tensors.items() if name not in saved}
    parameters = {n for n, own in absent.items() if isinstance(own, torch.nn.Parameter)}
    frozen = {name for name in parameters if not is_trained(absent[name])}
    buffers = absent.keys() - parameters if frozen and target.adapters else set()
    return {name: absent[name].shape for name in frozen | buffers}


def _fit_weights(run: Run, target: Target) -> Tree:
    """As `weights.describe` would have given them."""
    saved, states = {}, {}
    for name, value in run.weights.items():
        path, _, key = (name := target.rename(name)).rpartition(".")
        if key == _EXTRA_STATE:
            states[path] = value
        elif isinstance(value, StoredTensor):
            saved[name] = value
        else:
            raise Error(
                f"the checkpoint's `{name}` is no tensor; build the model that was "
                "saved"
            )
    firsts: dict[int, str] = {}
    for name, own in target.tensors.items():
        if name not in saved or saved[name].shape != own.shape:
            continue
        if own.is_floating_point() and saved[name].itemsize < min(own.itemsize, 2):
            raise Error(
                f"`{name}` is quantized in the checkpoint; save it as plain weights"
            )
        first = firsts.setdefault(id(own), name)
        if saved[first].key != saved[name].key:
            pair = saved[first], saved[name]
            run.checks.append(functools.partial(_check_tie, (first, name), *pair))
            saved[name] = saved[first]
    for name, own in target.tensors.items():
        if id(own) in firsts:
            saved.setdefault(name, saved[firsts[id(own)]])
    left_out = _list_left_out(target, saved)
    tree = {"model": saved, "tied": {}, "modules": states}
    return tree | {"hooks": None, "left_out": left_out}


def _check_rule(optimizer: Optimizer, own: Tree, saved: Tree) -> None:
    """That the script's optimizer computes with these settings what the other did."""
    kind, problem = type(optimizer).__name__, None
    key = "decoupled_weight_decay"
    is_decoupled = saved.get(key, own.get(key))
    if "lr" in saved and (odd := _TELLING & (own.keys() ^ saved.keys())):
        problem = f"only one of the two has {list_names(odd)}"
    elif saved.get("weight_decay") and is_decoupled != own.get(key, is_decoupled):
        problem = f"its weight decay is {'' if is_decoupled else 'not '}decoupled"
    elif not saved.get("bias_correction", True) and not (
        isinstance(optimizer, CompiledOptimizer) or "bias_correction" in own
    ):
        problem = "it has bias_correction=False, which dsx.optim's Adam can follow"
    if problem:
        raise Error(
            f"the checkpoint's optimizer is not this {kind}: {problem}; "
            f"{optimizers.REMEDY}"
        )


def _fit_state(optimizer: Optimizer, name: str, shape: torch.Size, state: Tree) -> Tree:
    if isinstance(optimizer, torch.optim.Adam) and not state.keys() >= set(MOMENTS):
        raise Error(
            f"the checkpoint's optimizer has {list_names(state)} for `{name}`, and is "
            f"no Adam; {optimizers.REMEDY}"
        )
    for key, value in state.items():
        # A factored moment has a size of 1 along some dimensions.
        if (
            isinstance(value, StoredTensor)
            and value.dim()
            and (
                value.dim() != len(shape)
                or any(n not in (1, m) for n, m in zip(value.shape, shape, strict=True))
            )
        ):
            raise Error(
                f"`{key}` of `{name}` is {list(value.shape)} in the checkpoint, and "
                f"the parameter {list(shape)}; {optimizers.REMEDY}"
            )
    if isinstance(step := state.get("step"), int | float):
        return state | {"step": tensors.from_number(step)}
    return state


def _fit_optimizer(run: Run, target: Target, optimizer: Optimizer) -> Tree:
    """As `optimizers.describe` would have given it."""
    assert run.groups is not None
    assert target.groups is not None
    firsts = {id(p): name for group in target.groups for name, p in group.items()}

    def rename(name: str) -> str:
        name = target.rename(name)
        return firsts.get(id(target.tensors.get(name)), name)

    def is_needed(name: str) -> bool:
        """Optimizers differ in whether they list the frozen ones."""
        return name not in target.tensors or is_trained(target.tensors[name])

    groups: list[Tree] = [{"params": list(group)} for group in target.groups]
    for number, saved in zip(target.pair_groups(run.groups), run.groups, strict=True):
        own, names = target.groups[number], set(map(rename, saved["params"]))
        odd = names.symmetric_difference(own) | {n for n in own if n.startswith("#")}
        if odd := set(filter(is_needed, odd)):
            raise Error(
                f"group {number} of the optimizer differs from the checkpoint's in "
                f"{list_names(odd)}; {optimizers.REMEDY}"
            )
        _check_rule(optimizer, optimizer.param_groups[number], saved)
        settings = {key: each for key, each in saved.items() if key != "param_names"}
        groups[number] = settings | groups[number]
    shapes = {name: p.shape for group in target.groups for name, p in group.items()}
    state = {
        name: _fit_state(optimizer, name, shapes[name], each)
        for saved, each in run.state.items()
        if each and (name := rename(saved)) in shapes
    }
    kinds = [type(optimizer).__name__]
    return {"kinds": kinds, "groups": groups, "state": state, "outside": {}}


def _read_small(stored: StoredTensor) -> torch.Tensor:
    """What else was saved may be as large as the model: an average of it, say."""
    return stored.read() if stored.nbytes <= _MOST_READ_BYTES else stored


class ForeignLoad:
    """Changes nothing before `apply`."""

    def __init__(
        self,
        path: Location,
        model: torch.nn.Module,
        optimizer: Optimizer | None,
        engine: Engine | None,
    ) -> None:
        self._path, self._engine = path, engine
        self.identity = path.name
        if changed := hooks.list_changed(model):
            raise Error(
                f"the model's state_dict hooks change {list_names(changed)}, and dsx "
                f"cannot undo that for {path}, which another library wrote. Have that "
                "one write the whole state_dict, and give it to load_state_dict"
            )
        target = Target(model, optimizer)
        if isinstance(path, Path):
            allow_more_files(sum(1 for _ in path.glob("**/*")))
        with parsing(path, "what it holds"):
            if deepspeed.is_checkpoint(path):
                ranks = engine.ranks if engine else None
                place = (ranks.data_index, ranks.data_count) if ranks else (0, 1)
                run = deepspeed.read(path, target, *place)
            else:
                run = fsdp.read(path, target)
            tree = _fit_weights(run, target)
            self._actions = [weights.plan(model, tree)]
            self._run, self._left_out = run, tree["left_out"]
            if optimizer is not None and run.groups is None:
                optimizers.refuse_absent(path)
            if optimizer is not None:
                tree = _fit_optimizer(run, target, optimizer)
                self._actions.append(optimizers.plan(model, optimizer, tree, engine))

    def prepare(self) -> None:
        """Does all that a corrupt file could make fail."""
        ranks = self._engine.ranks if self._engine else None
        share, shares = (ranks.index, ranks.count) if ranks else (0, 1)
        for check in self._run.checks[share::shares]:
            check()
        self.extra: Any = values.map_tensors(self._run.extra, _read_small)
        absent = [name for name, shape in self._left_out.items() if shape.numel()]
        if share == 0 and absent:
            warnings.warn(
                f"{self._path} lacks the frozen {list_names(absent)}, which keep their "
                "values; build the model from the same base",
                stacklevel=2,
            )
        if share == 0 and self._run.omitted:
            warnings.warn(
                f"{self._path} holds objects, which dsx leaves out since it runs no "
                f"code from a checkpoint: {list_names(self._run.omitted)}",
                stacklevel=2,
            )

    def apply(self, summaries: list[dict[str, int]]) -> None:
        for action in self._actions:
            action()
        if (engine := self._engine) is not None:
            tree = {"link_bytes": engine.options.link_bytes, "carried": None}
            scale = {"loss_scale": self._run.loss_scale} if self._run.loss_scale else {}
            progress.restore(engine, tree | scale, same_mesh=False)
