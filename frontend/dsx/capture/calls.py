"""Answers the calls of PyTorch that a model's Python makes, with stand-ins.

While the calls are those of a graph's log, it follows that log, and does no more than
compare them. From the first that is not, it records a log of its own.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsx.capture import unknown_lengths
from dsx.capture.graph import Fit, Graph
from dsx.capture.inference import Inference, Inferred, find_own_fault
from dsx.capture.log import (
    SIZE_QUERIES,
    Kind,
    Log,
    Meta,
    Source,
    Step,
    Use,
    Value,
    describe_mismatch,
    freeze,
    list_uses,
    make_template,
    name_function,
)
from dsx.capture.modes import Modes
from dsx.capture.monkeypatch import assigned
from dsx.capture.numbers import mask_numbers
from dsx.capture.scopes import Scopes
from dsx.capture.signals import (
    KNOWN,
    NEEDS_LENGTH,
    EscapedError,
    UntraceableError,
    WholeModelError,
)
from dsx.capture.structure import list_leaves, map_leaves
from dsx.capture.trace import Ending
from dsx.capture.tracked import Expression, Owner, Size, track
from dsx.native import runtime
from dsx.native.memory import find_storage

_CONSTANT_QUERIES = {
    *("dtype", "device", "layout", "requires_grad", "ndim", "dim", "ndimension"),
    *("element_size", "itemsize", "get_device", "type", "result_type", "names"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_neg"),
    *("is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn"),
}
_CHECKS = ("_assert_async", "_assert_tensor_metadata", "register_hook")


class OwnFaultError(Exception):
    """Eager PyTorch refuses the call too, with the cause of this."""


class Recording(NamedTuple):
    """What is needed only once no graph is being followed."""

    inference: Inference
    on_start: Callable[[], None]
    # Gives the results of the step of an eager module.
    survey: Callable[[Step, list[Meta], Callable[[Expression], Any]], Inferred]
    keeps_terms: bool


class Transcript(NamedTuple):
    """The steps of a call, with its own sizes and numbers but none of its tensors."""

    log: Log
    latest: dict[int, Step]
    fit: Fit | None
    device: str

    def list_ops(self) -> list[Step]:
        steps = (self.latest.get(at, step) for at, step in enumerate(self.log.steps))
        return [step for step in steps if step.kind is Kind.OP]

    def read_size(self, leaf: Expression) -> Any:
        if self.fit is None:
            return self.log.read_size(leaf)
        return self.fit.answer(leaf[1])[leaf[2]]


class Calls:
    """`fits` are the graphs that it may follow."""

    def __init__(
        self,
        model: nn.Module,
        device: str,
        arguments: dict[str, Tensor],
        indices: dict[str, int],
        fits: Sequence[Fit],
        owner: Owner,
        recording: Recording,
    ) -> None:
        self.model, self.device, self.owner = model, device, owner
        self.values: list[Tensor] = []
        own = {id(t): indices.setdefault(n, len(indices)) for n, t in arguments.items()}
        self.follower = runtime.Follower(self.values, own, owner, Size)
        self.scopes = Scopes(model)
        self.log = Log()
        self.fit: Fit | None = None
        # Why it has stopped following.
        self.reason: str | None = None
        self._fits, self._indices = fits, indices
        # By id: the arguments, and while it records the parameters and buffers too.
        self._names = {id(t): (Source.ARGUMENT, n) for n, t in arguments.items()}
        self._recording, self.abilities = recording, recording.inference.abilities
        # The followed steps to which this call gave other numbers or functions.
        self._latest: dict[int, Step] = {}
        if fits:
            self._follow(fits[0])

    def _follow(self, fit: Fit) -> None:
        self.fit, self.log = fit, fit.graph.call.log
        self.follower.follow(fit.graph.script, fit.sizes)

    @property
    def position(self) -> int:
        return self.follower.position

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        scopes = self.scopes
        with scopes.checkpointing(), assigned(self.follower, "context", scopes.region):
            yield

    def choose(self, is_right: Callable[[Graph], bool]) -> bool:
        """Follows a graph that is right, and has had the calls so far, if any is."""
        if self.fit is None or is_right(self.fit.graph):
            return self.fit is not None
        past = self.fit.graph.identities[: self.position]
        for fit in self._fits:
            if fit.graph.identities[: self.position] == past and is_right(fit.graph):
                self._follow(fit)
                return True
        return False

    def add_argument(self, name: str, arguments: dict[str, Tensor]) -> None:
        """One of `arguments` that the call has just made. Graphs are fitted anew."""
        tensor = arguments[name]
        self._names[id(tensor)] = Source.ARGUMENT, name
        self.follower.add_argument(
            tensor, self._indices.setdefault(name, len(self._indices))
        )
        found = {fit.graph: fit.graph.fit(arguments) for fit in self._fits}
        self._fits = [fit for fit in found.values() if isinstance(fit, Fit)]
        if self.fit is None:
            return
        if isinstance(own := found[self.fit.graph], Fit):
            self._follow(own)
        elif not self.choose(lambda graph: isinstance(found[graph], Fit)):
            self.stop_following()
            self.reason = own

    def get_step(self, position: int) -> Step:
        return self._latest.get(position) or self.log.steps[position]

    def transcribe(self) -> Transcript:
        return Transcript(self.log, self._latest, self.fit, self.device)

    def read_size(self, leaf: Expression) -> Any:
        return self.transcribe().read_size(leaf)

    def forget_unused(self) -> None:
        """The tensors of a call that has not become a step."""
        count = self.log.steps[self.position - 1].count if self.position else 0
        self.follower.truncate(count)

    def is_stand_in(self, tensor: Any) -> bool:
        number = self.follower.find(tensor)
        return number >= 0 and self.log.values[number].source is Source.COMPUTED

    def is_argument(self, tensor: Tensor) -> bool:
        return (
            id(tensor) in self._names and self._names[id(tensor)][0] is Source.ARGUMENT
        )

    def repeats_last(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if self.position == 0:
            return False
        last = self.get_step(self.position - 1)
        own = make_template((tuple(args), kwargs), self.follower.find, self.owner)
        return last.function == function and own == (last.args, last.kwargs)

    def count_references(self, number: int) -> int:
        """To a stand-in, other than ours."""
        return sys.getrefcount(self.values[number]) - 2

    def answer(self, step: Step) -> Any:
        """The result of the step at `position`, which it then leaves behind."""
        position = self.position
        self.follower.position = position + 1
        if step.kind is Kind.CONSTANT:
            return step.result
        if step.kind is Kind.SIZE:
            sizes: Sequence[Any]
            sizes = self.fit.answer(position) if self.fit else self.log.sizes[position]
            if not step.is_plain:
                sizes = [
                    track(size, self.owner, ("size", position, index))
                    for index, size in enumerate(sizes)
                ]
            return sizes[0] if step.result is int else step.result(sizes)
        for factory in step.factories:
            self.follower.add(factory)
        values = self.values
        return map_leaves(
            lambda x: values[x.number] if type(x) is Use else x, step.result
        )

    def call(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        token: object = None,
        compared: Sequence[Any] | None = None,
        **fields: Any,
    ) -> Any:
        """For a function that is a new object each time, a lasting `token` stands in
        the key, and so do the arguments `compared`. `fields` are a `Step`'s."""
        try:
            encode, token = self.follower.encode, token or function
            key = encode(token, tuple(args if compared is None else compared), kwargs)
            if key is None:
                raise UntraceableError(self._explain_argument(function, args, kwargs))
            slots, *masked = mask_numbers(name_function(function), args, kwargs)
            skeleton = (slots and encode(token, *masked)) or key
            extra, position = fields.get("extra"), self.position
            identities = ((skeleton, extra), key if extra is None else (key, extra))
            own = make_template((tuple(args), kwargs), self.follower.find, self.owner)
            if self.choose(lambda graph: graph.identities[position] in identities):
                step = self.log.steps[position]
                if own != (step.args, step.kwargs):
                    self._latest[position] = step.copy(
                        args=own[0], kwargs=own[1], key=key
                    )
                return self.answer(step)
            followed = self.fit and self.log
            self.stop_following()
            location, block = self.scopes.locate()
            step = Step(
                function, own[0], own[1], Modes.current(self.device), location, **fields
            )
            step.key, step.skeleton, step.slots = key, skeleton, slots
            step.block, step.reads = block, list_uses(own)
            if followed:
                self.reason = describe_mismatch(
                    followed, position, step, self._describe
                )
            self._record(step, is_known=False)
            return self.answer(step)
        except BaseException:
            self.forget_unused()
            raise

    def _explain_argument(self, function: Any, args: Any, kwargs: Any) -> str:
        leaves = list_leaves((args, kwargs))
        odd = next(
            (x for x in leaves if self.follower.encode(None, (x,), None) is None), args
        )
        if isinstance(odd, Tensor):
            return "sparse and nested tensors are not supported"
        name, kind = name_function(function), type(odd).__name__
        return f"`{name}` is given a {kind}, which a graph cannot hold"

    def stop_following(self) -> None:
        """Goes on with a log of its own."""
        if self.scopes.is_ready:
            return
        self._recording.on_start()
        for name, parameter in self.model.named_parameters():
            self._names[id(parameter)] = Source.PARAMETER, name
        for name, buffer in self.model.named_buffers():
            self._names.setdefault(id(buffer), (Source.HELD, name))
        steps = [self.get_step(position).copy() for position in range(self.position)]
        if self.fit is not None:
            self.reason = "the forward ends sooner, or keeps other tensors"
        self.scopes.prepare(steps)
        fit, followed = self.fit, self.log
        self.fit, self._latest, self.log = None, {}, Log()
        self.follower.follow(None, [])
        try:
            for each in steps:
                self._record(each, is_known=True)
        except Exception as error:
            # The steps are still right for a call that turns eager.
            assert fit is not None
            values = followed.values[: steps[-1].count]
            self.log.steps, self.log.values = steps, list(map(copy.copy, values))
            self.log.sizes = {at: tuple(fit.answer(at)) for at in followed.sizes}
            raise error.__cause__ or error from None

    def find_equal(self, ending: Ending) -> Fit | None:
        """A graph whose log is the one that has been recorded, but for its numbers."""
        steps = self.log.steps
        for fit in self._fits:
            others = fit.graph.call.log.steps
            if (
                fit.graph.call.ending == ending
                and len(others) == len(steps)
                and all(
                    (a.skeleton, a.extra) == (b.skeleton, b.extra)
                    and (b.is_variable or a.key == b.key)
                    for a, b in zip(steps, others, strict=True)
                )
            ):
                return fit
        return None

    def refresh(self, shapes: dict[int, tuple[int, ...]]) -> None:
        """Gives stand-ins the sizes of this call in place of the recorded ones."""
        for number, shape in shapes.items():
            meta = self.log.values[number].meta.with_shape(shape)
            runtime.swap_tensors(self.values[number], meta.make_factory().make())

    def _describe(self, number: int) -> Value:
        """A tensor from before the call."""
        if number < len(self.log.values):
            return self.log.values[number]
        tensor = self.values[number]
        meta = Meta.of(tensor)._replace(is_leaf=tensor.is_leaf)
        source, name = self._names.get(id(tensor), (Source.HELD, None))
        if source is Source.PARAMETER:
            meta = meta.with_shape(meta.shape)
        elif source is Source.HELD and self._is_alias_of_stand_in(tensor):
            raise EscapedError
        return Value(meta, source, number, name)

    def _is_alias_of_stand_in(self, tensor: Tensor) -> bool:
        try:
            torch._C.TensorBase.data_ptr(tensor)
        except RuntimeError:
            pairs = zip(self.values, self.log.values, strict=False)
            own = (x for x, value in pairs if value.source is Source.COMPUTED)
            return find_storage(tensor) in map(find_storage, own)
        return False

    def _record(self, step: Step, is_known: bool) -> None:
        """Adds a step to the log. One that `is_known` has its result's outline."""
        log, position = self.log, len(self.log.steps)
        before = len(log.values)
        fresh = [self._describe(n) for n in step.reads if n >= before]
        log.values += sorted(fresh, key=lambda value: value.root)
        try:
            unknown_lengths.check_eager_module(log, step)
            inferred = self._infer(step, [log.values[n].meta for n in step.reads])
            longer = unknown_lengths.infer_longer(
                log, step, inferred, lambda metas: self._infer(step, metas, surplus=1)
            )
            if self._recording.keeps_terms:
                unknown_lengths.check_terms(step, inferred, longer)
            if not is_known:
                self._classify(step, inferred)
        except BaseException:
            del log.values[before:]
            raise
        if step.kind is Kind.SIZE:
            log.sizes[position] = tuple(list_leaves(inferred.result))
        elif step.kind is not Kind.CONSTANT:
            self._add_results(step, inferred, longer, position)
        step.count = len(log.values)
        log.steps.append(step)

    def _infer(self, step: Step, metas: list[Meta], surplus: int = 0) -> Inferred:
        if step.kind is Kind.EAGER:
            return self._recording.survey(step, metas, self.log.read_size)
        if step.name == "register_hook":
            return Inferred(None, metas, [0], [], False)
        try:
            return self._recording.inference.infer(
                step, metas, self.log.read_size, self.device, surplus
            )
        except KNOWN:
            raise
        except Exception as error:
            if unknown_lengths.is_measured(self.log, step.reads):
                raise UntraceableError(NEEDS_LENGTH) from error
            fault = None
            with contextlib.suppress(Exception):
                fault = find_own_fault(step, metas, self.log.read_size, self.device)
            if fault is None:
                raise
        raise OwnFaultError from fault

    def _classify(self, step: Step, inferred: Inferred) -> None:
        """Sets the kind of a new step, and the outline of its result."""
        values, name = self.log.values, step.name
        leaves = list_leaves(inferred.result)
        for index in inferred.writes:
            _check_write(values, step.reads[index], inferred.metas[index])
        has_tensors = any(type(leaf) is Use for leaf in leaves)
        if (
            has_tensors
            or inferred.writes
            or inferred.communicates
            or name in _CHECKS
            or step.kind is Kind.EAGER
            or name == "requires_grad="
        ):
            first = len(values) - len(step.reads)

            def number(leaf: Any) -> Any:
                if type(leaf) is not Use:
                    return leaf
                is_read = leaf.number < len(step.reads)
                return Use(step.reads[leaf.number] if is_read else first + leaf.number)

            step.result = map_leaves(number, inferred.result)
            step.made = tuple(n for n in list_uses(step.result) if n >= len(values))
            return
        varies = (Source.COMPUTED, Source.ARGUMENT)
        if step.function is freeze or (
            name in SIZE_QUERIES and values[step.reads[0]].source in varies
        ):
            step.kind, step.result = Kind.SIZE, type(inferred.result)
            step.is_plain = name == "__len__"
        elif name in SIZE_QUERIES or name in _CONSTANT_QUERIES or not step.reads:
            step.kind, step.result = Kind.CONSTANT, inferred.result
        else:
            raise UntraceableError(f"`{name}` needs a real tensor")

    def _add_results(
        self, step: Step, inferred: Inferred, longer: list[Meta | None], position: int
    ) -> None:
        values = self.log.values
        numbers = dict(enumerate(step.reads))
        pairs = step.pair(inferred.result) if list_uses(step.result) else ()
        for number, use in pairs:
            if number == len(values):
                viewed = numbers.get(inferred.roots[use.number])
                root = number if viewed is None else values[viewed].root
                meta, other = inferred.metas[use.number], longer[use.number]
                values.append(Value(meta, Source.COMPUTED, root, None, position, other))
                numbers.setdefault(use.number, number)
            elif use.number >= len(step.reads):
                # At the recorded sizes it was its argument, as for `contiguous`.
                values[number].meta = inferred.metas[use.number]
                values[number].longer = longer[use.number]
        step.writes = tuple(step.reads[index] for index in inferred.writes)
        for index, number in zip(inferred.writes, step.writes, strict=True):
            values[number].meta = meta = inferred.metas[index]
            values[number].longer = longer[index]
            base = values[values[number].root]
            if meta.requires_grad and not base.meta.requires_grad:
                base.meta = base.meta._replace(requires_grad=True, is_leaf=False)
        step.is_random = inferred.is_random
        step.factories = tuple(values[n].meta.make_factory() for n in step.made)


def _check_write(values: list[Value], number: int, meta: Meta) -> None:
    value = values[number]
    base = values[value.root]
    if base.source is Source.PARAMETER:
        raise WholeModelError(
            f"the forward changes the parameter `{base.name}` in place; "
            "do that between steps, or make it a buffer"
        )
    if value.source is not Source.COMPUTED and meta[:4] != value.meta[:4]:
        raise UntraceableError("the forward reshapes a tensor from outside in place")
