"""Which of a graph's outputs were computed from which, as far as gradients go."""

from collections.abc import Iterable, Sequence

from dsx.capture import ir

# Lowering merges chains of these, so another output may skip the last link.
_MERGED = ("reshape", "transpose")


def _spread(ops: Sequence[ir.Op], values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and all that is computed from them."""
    reached = set(values)
    for op in ops:
        if not reached.isdisjoint(op.operands):
            reached.update(op.results)
    return reached


class OutputFlow:
    def __init__(self, module: ir.Module) -> None:
        (step,) = (each for each in module.functions if each.name == "step")
        self._ops = step.ops
        self._outputs: dict[int, ir.Value] = {}
        self._cotangents: dict[int, list[ir.Value]] = {}
        # For messages.
        self.names: dict[int, str] = {}
        for op in step.ops:
            if op.name == "cotangent":
                self._cotangents[op.attributes["index"]] = op.results
            elif op.name == "output":
                number = op.attributes["index"]
                self._outputs[number] = op.operands[0]
                self.names[number] = f"`{op.attributes.get('name') or number}`"
        self._answers: dict[tuple[int, int], bool] = {}

    def passes_through(self, later: int, earlier: int) -> bool:
        """Whether the gradient of one output may add to that of another."""
        if (later, earlier) not in self._answers:
            answer = later != earlier and self._trace(later, earlier)
            self._answers[later, earlier] = answer
        return self._answers[later, earlier]

    def _trace(self, later: int, earlier: int) -> bool:
        source = self._outputs[earlier]
        while source.op.name in _MERGED:
            source = source.op.operands[0]
        if self._outputs[later] not in _spread(self._ops, [source]):
            return False
        # The forward does not show a `detach()`, but then the backwards never meet.
        one, other = (
            _spread(self._ops, self._cotangents.get(number, ()))
            for number in (later, earlier)
        )
        return not one.isdisjoint(other)
