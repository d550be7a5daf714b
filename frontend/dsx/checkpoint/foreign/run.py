"""What the readers of both formats give, and what they need to know of the script."""

import argparse
import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from dsx.checkpoint import optimizers
from dsx.checkpoint.foreign import tensors
from dsx.checkpoint.foreign.archives import View
from dsx.checkpoint.foreign.pickles import Inert, revive
from dsx.checkpoint.weights import Tree
from dsx.errors import Error
from dsx.state.parameters import list_state

Group = dict[str, torch.Tensor]

# Wrappers put these into names.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_OMITTED = object()


@dataclasses.dataclass
class Run:
    """With a `StoredTensor` for each tensor.

    Attributes:
        weights: the model's `state_dict`.
        groups: the optimizer's settings, with names in "params". None if it is not
            wanted, or was not saved.
        state: the optimizer's, by those names.
        checks: each raises if some of what will be read is damaged, or does not fit.
            Ranks share them.
        omitted: the objects that were left out, by their places and classes.
    """

    weights: Tree = dataclasses.field(default_factory=dict)
    groups: list[Tree] | None = None
    state: dict[str, Tree] = dataclasses.field(default_factory=dict)
    loss_scale: dict[str, float] | None = None
    extra: Tree = dataclasses.field(default_factory=dict)
    checks: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    omitted: list[str] = dataclasses.field(default_factory=list)

    def convert(self, value: Any, place: str = "") -> Any:
        """From what an archive holds. A dict loses its objects; elsewhere they become
        None."""
        converted = self._convert(value, place)
        return None if converted is _OMITTED else converted

    def _convert(self, value: Any, place: str) -> Any:
        if isinstance(value, View):
            return tensors.from_view(value)
        if isinstance(value, Inert) and (revived := revive(value)) is not None:
            value = revived
        if isinstance(value, argparse.Namespace):
            return argparse.Namespace(**self._convert(vars(value), place))
        if callable(value):
            self.omitted.append(f"{place}: {getattr(value, 'name', 'a class')}")
            return _OMITTED
        if isinstance(value, dict):
            items = {
                self.convert(key, place): self._convert(
                    item, f"{place}.{key}".lstrip(".")
                )
                for key, item in dict.items(value)
            }
            kept = {key: item for key, item in items.items() if item is not _OMITTED}
            return (
                collections.Counter(kept)
                if type(value) is collections.Counter
                else kept
            )
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self.convert(item, place) for item in value)
        return value


def _strip(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and parameter.numel() > 0


class Target:
    """The model and the optimizer that are being loaded.

    Attributes:
        groups: the optimizer's parameters by name, or None without one.
        adapters: the names of peft's that are active.
    """

    def __init__(self, model: torch.nn.Module, optimizer: Optimizer | None) -> None:
        self.tensors = dict(list_state(model))
        self.groups: list[Group] | None = None
        if optimizer is not None:
            self.groups = optimizers.name_parameters(model, optimizer)
        self._names = {_strip(name): name for name in self.tensors}
        is_peft = type(model).__module__.startswith("peft.")
        self.adapters = list(getattr(model, "active_adapters", ())) if is_peft else []
        # peft saves an adapter without its name.
        for adapter in self.adapters:
            for name in self.tensors:
                short = name.replace(f".modules_to_save.{adapter}.", ".")
                short = f"{short}.".replace(f".{adapter}.", ".")[:-1]
                self._names.setdefault(_strip(short), name)

    def rename(self, name: str) -> str:
        """The model's name for a saved tensor. One that it lacks keeps its own."""
        short = _strip(name)
        known = self._names.get(short) or self._names.get(short.removeprefix("module."))
        return name if name in self.tensors else known or short

    def pair_groups(self, saved: Sequence[Any]) -> list[int]:
        """The number of the optimizer's group for each that was saved. DeepSpeed drops
        those that are empty."""
        assert self.groups is not None
        numbers = range(len(self.groups))
        for choice in (list(numbers), [n for n in numbers if self.groups[n]]):
            if len(choice) == len(saved):
                return choice
        raise Error(
            f"the checkpoint's optimizer has {len(saved)} parameter groups, not "
            f"{len(self.groups)}; {optimizers.REMEDY}"
        )

    def name_by_position(self, run: Run, saved: Tree, only_trained: bool) -> None:
        """Gives `run` an optimizer's own `state_dict`, which only numbers the
        parameters."""
        assert self.groups is not None
        run.groups = []
        groups = saved["param_groups"]
        state = {str(key): each for key, each in saved.get("state", {}).items()}
        for number, settings in zip(self.pair_groups(groups), groups, strict=True):
            own = self.groups[number]
            names = [n for n, p in own.items() if is_trained(p) or not only_trained]
            if len(names) != len(settings["params"]):
                raise Error(
                    f"group {number} of the optimizer has {len(names)} parameters, and "
                    f"the checkpoint's {len(settings['params'])}; {optimizers.REMEDY}"
                )
            run.groups.append(settings | {"params": names})
            pairs = zip(names, map(str, settings["params"]), strict=True)
            run.state |= {name: state[key] for name, key in pairs if key in state}
