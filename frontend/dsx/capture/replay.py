"""Makes the calls of a log on fake tensors, and those of each distinct block once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._sympy.functions import FloorDiv

from dsx.capture.blocks import describe_input, describe_steps
from dsx.capture.log import Block, Kind, Log, Step
from dsx.capture.numbers import call_with_inputs
from dsx.capture.recorder import Recorder
from dsx.capture.signals import NeedsStaticError, Unshareable, attribute
from dsx.capture.structure import list_leaves
from dsx.capture.templates import Template
from dsx.capture.tracked import Expression
from dsx.capture.unknown_lengths import is_measured

Tensors = dict[int, Tensor]


class Replay:
    """`tensors` has the fakes of the tensors from before the call, and gains the
    others. `numbers` has those of each step's variable numbers. `kept` are needed at
    the end, and blocks of the classes `inline` get no function. With `settles`, the
    quotients among the sizes that were asked for become static."""

    def __init__(
        self,
        log: Log,
        recorder: Recorder,
        device: str,
        tensors: Tensors,
        numbers: dict[int, list[Tensor]],
        kept: Collection[int],
        inline: Collection[type],
        call_eagerly: Callable[[Step, Any], Any],
        settles: bool,
    ) -> None:
        self._log = log
        self._recorder = recorder
        self._device = device
        self._tensors = tensors
        self._numbers = numbers
        self._inline = inline
        self._settles = settles
        self._call_eagerly = call_eagerly
        self._written = log.find_written()
        self._last_uses = {
            number: position
            for position, step in enumerate(log.steps)
            if step.kind is not Kind.CONSTANT
            for number in step.reads
        } | dict.fromkeys(kept, len(log.steps))
        # With the answers to their queries, by the distance from the block's start.
        self._templates: dict[Hashable, tuple[Template, dict[int, Any]]] = {}
        # The symbolic answers to the log's queries.
        self.sizes: dict[int, tuple[Any, ...]] = {}

    def run(self) -> None:
        steps = self._log.steps
        for block, group in itertools.groupby(
            range(len(steps)), lambda p: steps[p].block
        ):
            positions = list(group)
            if block is not None and block.kind not in self._inline:
                self._call_block(block, range(positions[0], positions[-1] + 1))
                continue
            for position in positions:
                location = steps[position].location
                if block is not None and (outer := block.location.checkpoint):
                    location = location._replace(checkpoint=outer)
                elif block is not None and location.checkpoint:
                    # Regions count within their block.
                    region = len(steps) + block.start + location.checkpoint
                    location = location._replace(checkpoint=region)
                self._recorder.move_to(location)
                self._call(position, self._tensors, self._numbers)

    def _read_size(self, leaf: Expression) -> Any:
        return self.sizes[leaf[1]][leaf[2]]

    def _call(
        self, position: int, tensors: Tensors, numbers: dict[int, list[Tensor]]
    ) -> None:
        step = self._log.steps[position]
        if step.kind is Kind.CONSTANT:
            return
        step.modes.apply(self._device)
        try:
            args, kwargs = step.fill(tensors.__getitem__, self._read_size)
            if step.kind is Kind.EAGER:
                result = self._call_eagerly(step, args)
            elif step.is_variable:
                result = call_with_inputs(step, args, kwargs, numbers[position])
            else:
                result = step.function(*args, **kwargs)
            if step.name == "__len__" and self._may_shape_a_tensor(position):
                result = int(result)
            if step.kind is Kind.SIZE:
                self.sizes[position] = tuple(list_leaves(result))
                for size in self.sizes[position] if self._settles else ():
                    if isinstance(size, torch.SymInt) and size.node.expr.has(FloorDiv):
                        int(size)
            elif step.result is not None:
                self._keep_results(step, result, tensors)
        except Exception as error:
            attribute(error, step.location.path, step.location)
            raise

    def _may_shape_a_tensor(self, position: int) -> bool:
        """Whether a later step may have the plain int that `len` gave there, other than
        in arithmetic. Beside a symbol of the same value, it would only do harm."""
        (length,) = self._log.sizes[position]
        for step in self._log.steps[position + 1 :]:
            given = (*enumerate(step.args), *step.kwargs.items())
            leaves = list_leaves([x for slot, x in given if slot not in step.slots])
            if any(
                type(x) is int and x > 0 and x % max(length, 1) == 0 for x in leaves
            ):
                return True
        return False

    def _keep_results(self, step: Step, result: Any, tensors: Tensors) -> None:
        """Whether an op copies depends on strides, and those of fakes may differ."""
        slot, values = self._recorder.slot, self._log.values
        for number, tensor in step.pair(result):
            root = values[number].root
            if number in step.made and root == number:
                shared = [
                    n
                    for n in step.reads
                    if slot(tensors[n]).storage is slot(tensor).storage
                ]
                if (
                    not self._written.isdisjoint(
                        [root, *(values[n].root for n in shared)]
                    )
                    and shared
                ):
                    tensor = tensor.clone()
            elif root in self._written:
                bases = [n for n in step.reads if values[n].root == root]
                if (
                    bases
                    and slot(tensors[bases[0]]).storage is not slot(tensor).storage
                ):
                    raise NeedsStaticError(
                        f"`{step.name}` gives a view only for some sizes"
                    )
            tensors[number] = tensor

    def _call_block(self, block: Block, positions: range) -> None:
        steps = self._log.steps[positions.start : positions.stop]
        traced = [step for step in steps if step.kind is not Kind.CONSTANT]
        made = [number for step in traced for number in step.made]
        read = dict.fromkeys(number for step in traced for number in step.reads)
        given = [number for number in read if number not in set(made)]
        variable = [p for p in positions if p in self._numbers]
        inputs = [self._tensors[number] for number in given]
        inputs += [number for p in variable for number in self._numbers[p]]
        kept = [n for n in made if self._last_uses.get(n, -1) >= positions.stop]
        local = {number: index for index, number in enumerate(given + made)}
        key = (
            block.kind,
            describe_steps(block.kind, steps, positions.start, local, self._read_size),
            tuple(map(describe_input, inputs)),
            tuple(local[number] for number in kept),
        )
        if not traced:
            return
        if is_measured(self._log, given):
            raise Unshareable(block.kind, "it is given a selection")
        if key not in self._templates:
            self._templates[key] = self._trace_block(
                block, positions, given, inputs, kept
            )
        template, answers = self._templates[key]
        self.sizes.update(
            (positions.start + at, sizes) for at, sizes in answers.items()
        )
        if kept or template.forward[len(inputs) :]:
            self._recorder.move_to(block.location)
            outputs = template.call(block.location.path, inputs)
            self._tensors.update(zip(kept, outputs, strict=True))

    def _trace_block(
        self,
        block: Block,
        positions: range,
        given: list[int],
        inputs: list[Tensor],
        kept: list[int],
    ) -> tuple[Template, dict[int, Any]]:
        template, prefix = Template(block.kind, self._recorder), block.location.path
        fresh = iter([template.add_input(tensor) for tensor in inputs])
        tensors = {number: next(fresh) for number in given}
        numbers = {
            p: [next(fresh) for _ in self._numbers[p]]
            for p in positions
            if p in self._numbers
        }
        try:
            with self._recorder.into(template.recording):
                for position in positions:
                    location = self._log.steps[position].location
                    if f"{location.path}.".startswith(f"{prefix}."):
                        location = location._replace(
                            path=location.path[len(prefix) + 1 :]
                        )
                    self._recorder.move_to(location)
                    self._call(position, tensors, numbers)
        except Exception as error:
            raise Unshareable(block.kind, str(error)) from error
        with torch.enable_grad():
            template.finish([tensors[number] for number in kept])
        answers = {
            p - positions.start: self.sizes[p] for p in positions if p in self.sizes
        }
        return template, answers
