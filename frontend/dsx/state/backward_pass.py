"""One `backward()`, or the backwards of one `dsx.forward_backward`, as a whole.

Gradients reach a parameter from programs and from autograd, in any number of parts and
on any of the ranks. So its hooks run at the end, once, on the average of the sum. And a
rank that is done waits for its peers, whose gradients it may yet have to take.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from dsx.distributed.negotiation import Proposal, Wish, situation
from dsx.distributed.ranks import Ranks
from dsx.native.memory import get_version
from dsx.state.eager_parameters import EagerParameter, find_eager
from dsx.state.gradients import DeferredGradient
from dsx.state.holdings import release_borrowed
from dsx.state.sharded import ShardedTensor


class _Postponed:
    """Stands for a hook among a parameter's, where autograd would call it too early."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, tensor: Tensor) -> None:
        return None


def _list_hooks(table: dict[int, Any] | None) -> list[Callable[..., Any]]:
    hooks = (table or {}).values()
    return [each.hook if type(each) is _Postponed else each for each in hooks]


def apply_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    for hook in _list_hooks(parameter._backward_hooks):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient


_models: weakref.WeakSet["TrainedModel"] = weakref.WeakSet()


class TrainedModel:
    """What backwards need to know of a compiled model.

    `is_deferring` says whether they are to hold gradients back. `on_backward` hears of
    each in which autograd has one for the model.
    """

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        is_deferring: Callable[[], bool],
        on_backward: Callable[[], None],
    ) -> None:
        self._model, self.ranks = model, ranks
        self.is_deferring, self._on_backward = is_deferring, on_backward
        self.parameters: list[EagerParameter] = []
        self._nodes: list[Node] = []
        self._has_deferred = False
        self.edited: dict[EagerParameter, None] = {}
        # Hears of each backward before it adds to the gradients, given its losses.
        self.on_pass: Callable[[Sequence[Any]], None] = lambda roots: None
        _models.add(self)
        self.watch()

    def watch(self) -> None:
        """Again whenever its parameters may be others, or have moved."""
        # Python's collector does not see through the nodes.
        listener = weakref.WeakMethod(self._note_gradient)

        def on_gradient(parameter: EagerParameter) -> bool:
            return bool((method := listener()) and method(parameter))

        self.parameters = [
            known
            if (known := find_eager(p)) and known.ranks is self.ranks
            else EagerParameter(self.ranks, name, p, on_gradient)
            for name, p in self._model.named_parameters()
            if (p.is_floating_point() or p.is_complex())
            and p.is_leaf
            and not p.is_inference()
        ]
        self._nodes = [each.watch() for each in self.parameters]

    def _note_gradient(self, parameter: EagerParameter) -> bool:
        if _current is not None and self not in _current.models:
            self._on_backward()
        self.note_backward([parameter.parameter])
        return self.is_deferring() and not self.ranks.splits_compute

    def note_backward(self, parameters: Iterable[Tensor] = ()) -> None:
        """Before gradients are added to these."""
        self._has_deferred |= self.is_deferring()
        if _current is not None:
            _current.add(self, parameters)

    def postpone_hooks(self) -> bool:
        """Whether there are any."""
        found = False
        for each in self.parameters:
            parameter = each.parameter
            tables: Any = (
                parameter._backward_hooks,
                parameter._post_accumulate_grad_hooks,
            )
            for table in filter(None, tables):
                for key, hook in table.items():
                    table[key] = hook if type(hook) is _Postponed else _Postponed(hook)
                found = True
        return found

    def note_edits(self, parameters: Iterable[Tensor]) -> None:
        """Those that a forward on this rank has made."""
        for each in filter(None, map(find_eager, parameters)):
            each.note_edit()
            self.edited[each] = None

    def publish_sharded_edits(self) -> None:
        """A whole parameter has no other place for this rank's own edit, which its
        backward needs."""
        for each in self.edited:
            if isinstance(each.parameter, ShardedTensor):
                each.publish()

    def settle_edits(self) -> None:
        edited, self.edited = self.edited, {}
        for each in edited:
            each.publish()
            if isinstance(each.parameter, ShardedTensor):
                each.parameter.holding.note_edit(None)

    def reduce_deferred(self) -> None:
        """What earlier backwards have held back, and the last has not come across."""
        if self._has_deferred:
            self._has_deferred = False
            for each in self.parameters:
                if type(each.parameter.grad) is DeferredGradient:
                    each.reduce(None)


def postpone_hooks() -> bool:
    """Those of all compiled models' parameters. Returns whether there are any."""
    found = [model.postpone_hooks() for model in _models]
    return any(found)


class _Pass:
    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self.models: dict[TrainedModel, None] = {}
        # While there are hooks: the gradients from before.
        self._earlier: dict[EagerParameter, Tensor | None] = {}

    def add(self, model: TrainedModel, parameters: Iterable[Tensor]) -> None:
        if model not in self.models:
            model.on_pass(self._roots)
        self.models[model] = None
        if situation.any_hooks:
            for each in filter(None, map(find_eager, parameters)):
                if each not in self._earlier:
                    self._earlier[each] = each.take_gradient()

    def _meet(self, models: list[TrainedModel], activity: str) -> None:
        for model in models[:1]:
            model.ranks.propose_for_all_models(Proposal(Wish.END_BACKWARD, activity))
            model.ranks.negotiator.start_epoch()

    def finish(self) -> None:
        # The others may not have the same number of backwards.
        models = [
            each
            for each in self.models
            if each.ranks.count > 1
            and (each.ranks.splits_compute or not each.is_deferring())
        ]
        for model in models:
            if not model.is_deferring():
                model.reduce_deferred()
            model.settle_edits()
        self._meet(models, "ends a backward")
        for model in models[:1]:
            model.ranks.end_lap()
        reached = [
            each
            for each in self._earlier
            if each.parameter.grad is not None
            and type(each.parameter.grad) is not DeferredGradient
        ]
        for each in reached:
            _run_hooks(each.parameter)
        if situation.any_hooks:
            self._meet(models, "has run the parameters' hooks")
        self.restore()
        situation.takes_gradients = False
        for parameter in (each.parameter for each in reached):
            for hook in _list_hooks(parameter._post_accumulate_grad_hooks):
                hook(parameter)

    def restore(self) -> None:
        earlier, self._earlier = self._earlier, {}
        for each, gradient in earlier.items():
            if gradient is not None:
                each.add(gradient)


def _run_hooks(parameter: Tensor) -> None:
    if not parameter._backward_hooks or (gradient := parameter.grad) is None:
        return
    # The hook may keep it.
    given = gradient.clone()
    version = get_version(given)
    found = apply_hooks(parameter, given)
    if found is not given or get_version(given) != version:
        if gradient.is_sparse or gradient.requires_grad:
            parameter.grad = found
        else:
            gradient.copy_(found)


_current: _Pass | None = None


@contextlib.contextmanager
def backward_pass(roots: Sequence[Any] = ()) -> Iterator[None]:
    """One within another is part of that."""
    global _current
    if _current is not None:
        yield
        return
    _current = own = _Pass(roots)
    situation.any_hooks = situation.has_hooks = postpone_hooks()
    situation.takes_gradients = True
    try:
        yield
        with torch.no_grad():
            own.finish()
    finally:
        _current, situation.takes_gradients = None, False
        situation.any_hooks = situation.has_hooks = False
        own.restore()
        release_borrowed()
