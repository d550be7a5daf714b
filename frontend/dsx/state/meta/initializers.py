"""Gives one tensor at a time the values that its constructor would have.

Its history is replayed. Initialisers that have not run yet do so on a twin of the model
in which that tensor alone has values. Seeds follow from the model's structure, so the
values depend neither on the layout nor on who draws them.
"""

import collections
import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsx.distributed.hashing import digest
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native.devices import CPU
from dsx.state import boxes
from dsx.state.meta import recorder
from dsx.state.meta.formula import Formula, NeedsMemory, make_blank, run_on
from dsx.state.meta.history import Replay, Step, View
from dsx.state.parameters import copy_from_first_rank, list_tensors

_REMEDY = (
    "import dsx first and set it within `with torch.device('meta'):`, or build it off "
    "the meta device"
)

Choice = Callable[[Any], bool]
"""Whether to run a method that initialises."""


def _list_initializers(
    chain: Sequence[torch.nn.Module], choose: Choice
) -> list[Callable[[], Any]]:
    """Of the last module of `chain`, which the others lead to from the root."""
    module = chain[-1]
    own = ("reset_parameters", "_reset_parameters")
    found = [getattr(module, name) for name in own if hasattr(module, name)]
    found = list(filter(choose, found))
    for owner in reversed(chain):
        if (method := getattr(owner, "_init_weights", None)) is None:
            continue
        if inspect.signature(method).parameters:
            return found + [functools.partial(method, module)] * choose(method)
        if owner is module and choose(method):
            found.append(method)
    return found


def _is_library(method: Any) -> bool:
    return getattr(method, "__name__", "") == "_init_weights"


def _is_deferred(method: Any) -> bool:
    """A model for the meta device may leave its `reset_parameters` to the framework.
    An `_init_weights` is for the constructor to call or not."""
    if _is_library(method):
        return False
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and code not in recorder.called_initializers


def _get_table(module: torch.nn.Module, key: str) -> dict[str, Any]:
    return module._parameters if key in module._parameters else module._buffers


class Initializers:
    def __init__(self, model: torch.nn.Module, seed: int) -> None:
        self._seed = seed
        tensors = (*model.parameters(), *model.buffers())
        self._twin = copy.deepcopy(model, {id(t): _make_meta(t) for t in tensors})
        self._views = {n: View.take(t) for n, t in list_tensors(model) if t.is_meta}
        # For each step, the first tensor that needs it, and a number for its seed.
        self._steps: dict[Step, tuple[str, int]] = {}
        pending = collections.deque(self._views.items())
        while pending:
            name, view = pending.popleft()
            for step in view.history.steps[: view.length]:
                if step not in self._steps:
                    self._steps[step] = name, len(self._steps)
                    others = (
                        v for v in step.list_views() if v.history is not view.history
                    )
                    pending.extend((name, other) for other in others)

    def share_operands(self, ranks: Ranks) -> None:
        """Values from another device, which each rank may have drawn for itself, follow
        rank 0. Called by all ranks."""
        operands = [
            (name, leaf)
            for step, (name, _) in self._steps.items()
            for leaf in tree_leaves(step.arguments)
            if isinstance(leaf, torch.Tensor)
        ]
        copy_from_first_rank(operands, ranks)

    def _seed_for(self, *place: Any) -> None:
        torch.default_generator.manual_seed(digest((self._seed, *place)) % 2**63)

    @contextlib.contextmanager
    def _restoring_twin(self) -> Iterator[None]:
        modules = list(self._twin.modules())
        tables: list[dict[str, Any]] = [
            t for each in modules for t in (each._parameters, each._buffers) if t
        ]
        before = [dict(table) for table in tables]
        try:
            yield
        finally:
            for table, entries in zip(tables, before, strict=True):
                table.update(entries)

    def _run(self, name: str, start: torch.Tensor, choose: Choice) -> torch.Tensor:
        """What the initialisers make of `start` in the place of `name`. Those of
        the modules around its own come later, as they do in a constructor."""
        *steps, key = name.split(".")
        chain = [self._twin]
        for step in steps:
            chain.append(chain[-1].get_submodule(step))
        initializers = [
            initializer
            for length in range(len(chain), 0, -1)
            for initializer in _list_initializers(chain[:length], choose)
        ]
        if not initializers:
            return start
        table = _get_table(chain[-1], key)

        def initialize(tensor: torch.Tensor) -> torch.Tensor:
            if table is chain[-1]._parameters:
                tensor = torch.nn.Parameter(tensor, table[key].requires_grad)
            with self._restoring_twin():
                table[key] = tensor
                for initializer in initializers:
                    initializer()
                result: torch.Tensor = table[key].detach()
            return result

        return run_on(start, initialize)

    def _prepare(self, step: Step, target: torch.Tensor) -> None:
        name, number = self._steps[step]
        self._seed_for(number)
        if step.function is not None:
            return
        if not self._has_library(name):
            raise Error(
                f"`{name}` needs the initialiser of the transformers model that it was "
                "built in; compile a module that holds that whole model"
            )
        before = step.target
        is_blank = before.length == 0 and before.history.was_blank
        target.copy_(self._run(name, target, lambda m: is_blank or _is_library(m)))

    def _has_library(self, name: str) -> bool:
        steps = name.split(".")
        paths = (".".join(steps[:length]) for length in range(len(steps)))
        return any(hasattr(self._twin.get_submodule(p), "_init_weights") for p in paths)

    def _draw(self, name: str, blank: int) -> torch.Tensor:
        view = self._views[name]
        values = Replay(blank, self._prepare).read(view)
        if view.length and not view.history.is_default:
            return values
        self._seed_for(name)
        if view.length:
            return self._run(name, values.data, _is_deferred)
        if not view.history.was_blank:
            raise Error(f"`{name}` comes from an op that dsx did not record; {_REMEDY}")
        return self._run(name, values.data, bool)

    def _fill(self, name: str, own: Sequence[boxes.Box]) -> bool:
        """Returns whether the initialisers have set the tensor."""

        def draw(blank: int) -> torch.Tensor:
            with torch.random.fork_rng(devices=[]), CPU:
                return self._draw(name, blank)

        # These bytes are a NaN of any type.
        like, whole = self._views[name], draw(0xFF)
        if whole.is_meta or whole.shape != like.shape:
            return False
        if isinstance(whole, Formula):
            if whole.is_tiled:
                whole.cell.fill(own)
                return not any(values.isnan().any() for _, values in own)
            whole = whole.read()
        boxes.copy_from(whole, own)
        if like.dtype.is_floating_point or like.dtype.is_complex:
            return not whole.isnan().any()
        return whole.equal(draw(0))

    def fill(self, name: str, own: Sequence[boxes.Box]) -> None:
        try:
            with recorder.paused(), torch.inference_mode(False), torch.no_grad():
                is_set = self._fill(name, own)
        except Error:
            raise
        except (Exception, NeedsMemory) as error:
            raise Error(
                f"the initialisers of `{name}` raised {error!r}. They run on the "
                f"CPU, with other tensors on the meta device; {_REMEDY}"
            ) from error
        if not is_set:
            raise Error(f"the model's initialisers leave `{name}` unset; {_REMEDY}")


def _make_meta(tensor: torch.Tensor) -> torch.Tensor:
    blank = make_blank(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(blank, tensor.requires_grad)
    return blank
