"""Which dimensions become symbols, and what the trace assumed about them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._guards import SLoc
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

from dsx.capture import ir
from dsx.capture.locations import TORCH
from dsx.capture.monkeypatch import patched
from dsx.capture.signals import NEEDS_LENGTH, UntraceableError

# PyTorch treats a size of 1 apart, and code often takes one off a length.
_ORDINARY_SIZE = 7
_FUNCTIONAL = torch.nn.functional.__file__


class Dimension(NamedTuple):
    """Dimensions with equal keys share a symbol, which is traced at `hint`."""

    key: Hashable
    hint: int
    has_varied: bool


# The dimensions of each tensor argument. An int is static.
Plan = list[list[Dimension | int]]


class History:
    """The shapes that each argument had in earlier captures. One that `forgets` plans
    for a call by its own shapes alone."""

    def __init__(self, forgets: bool = False) -> None:
        self.forgets = forgets
        self._shapes: list[dict[str, tuple[int, ...]]] = []

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        if not self.forgets:
            self._shapes.append({name: tuple(t.shape) for name, t in tensors.items()})

    def outline(self, tensors: dict[str, torch.Tensor]) -> Hashable:
        """Equal for calls with the same static sizes, and the same shared symbols."""
        symbols: dict[Hashable, str] = {}
        return tuple(
            each
            if isinstance(each, int)
            else symbols.setdefault(each.key, f"s{len(symbols)}")
            for dimensions in next(self.plans(tensors))
            for each in dimensions
        )

    def plans(self, tensors: dict[str, torch.Tensor]) -> Iterator[Plan]:
        """Plans to try, from the most general down to static shapes."""
        data = [t for t in tensors.values() if not isinstance(t, torch.nn.Parameter)]
        one_row = next((t.shape[0] == 1 for t in data if t.dim()), False)
        rows = {(True, 1)} if one_row else set()
        similar = [seen for seen in self._shapes if seen.keys() == tensors.keys()]
        tried = []
        for widened in (rows | {(False, 2)}, rows, set()):
            plan = [
                self._plan(t, [seen[name] for seen in similar], widened)
                for name, t in tensors.items()
            ]
            if plan not in tried:
                tried.append(plan)
                yield plan
        static: Plan = [list(t.shape) for t in tensors.values()]
        by_rows = [
            [*dims[:1], *rest[1:]] for dims, rest in zip(tried[0], static, strict=True)
        ]
        if by_rows not in (*tried, static):
            yield by_rows
        if static not in tried:
            yield static

    def _plan(
        self,
        tensor: torch.Tensor,
        shapes: list[tuple[int, ...]],
        widened: set[tuple[bool, int]],
    ) -> list[Dimension | int]:
        image = tensor.dim() >= 4 and tensor.is_floating_point() and not self.forgets
        dimensions: list[Dimension | int] = []
        for dim, size in enumerate(tensor.shape):
            past = [s[dim] if len(s) == tensor.dim() else size for s in shapes]
            hint = _ORDINARY_SIZE if (dim == 0, size) in widened else size
            has_varied = any(earlier != size for earlier in past)
            is_steady = isinstance(tensor, torch.nn.Parameter) or (image and dim > 0)
            if hint < 2 or (is_steady and not has_varied):
                dimensions.append(size)
            else:
                dimensions.append(Dimension((dim, size, *past), hint, has_varied))
        return dimensions


def _asked_outside_torch() -> bool:
    """Whether the truth value of a size was taken by Python code outside PyTorch, or
    by its layers, which refuse some sizes."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.endswith("sym_node.py"):
        frame = frame.f_back
    converted = False
    while frame is not None and frame.f_code.co_filename == torch.__file__:
        frame, converted = frame.f_back, True
    if frame is None:
        return False
    file = frame.f_code.co_filename
    return converted and (file == _FUNCTIONAL or not file.startswith(TORCH))


def _is_shortcut(condition: sympy.Basic) -> bool:
    """Whether it only says that a special case, such as size 1, did not apply."""
    if isinstance(condition, (sympy.And, sympy.Or)):
        combine = all if isinstance(condition, sympy.And) else any
        return combine(map(_is_shortcut, condition.args))
    is_above_one = isinstance(condition, sympy.Ge) and condition.rhs == 2
    return is_above_one or isinstance(condition, sympy.Ne)


def _spell_out_padding(size: sympy.Basic) -> sympy.Basic:
    """Writes `(c - n % c) % c` so that sympy sees that adding `n` gives a multiple."""
    found = {}
    for outer in size.atoms(Mod, PythonMod):
        rest, chunk = outer.args[1] - outer.args[0], outer.args[1]
        if (
            chunk.is_Integer
            and isinstance(rest, Mod | PythonMod)
            and rest.args[1] == chunk
        ):
            length = rest.args[0]
            found[outer] = chunk * FloorDiv(length + chunk - 1, chunk) - length
    return size.xreplace(found)


class Sizes(ShapeEnv):
    """The symbols of one trace.

    PyTorch takes every symbol for at least 2, and its ops ask whether sizes are 1
    only to take shortcuts. A custom function's questions select what is computed, so
    they are all kept as guards, even those that the range alone answers.
    """

    def __init__(self) -> None:
        super().__init__(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self._decisions: dict[sympy.Basic, None] = {}
        self._dimensions: dict[Hashable, Any] = {}
        self._integers: dict[sympy.Symbol, tuple[Any, int]] = {}
        self._names: dict[sympy.Symbol, sympy.Expr] = {}
        self._settled: dict[sympy.Basic, sympy.Basic] = {}
        self._finals: dict[sympy.Basic, ir.Size] = {}
        self.variables: list[sympy.Symbol] = []
        # The lengths of selections, and those of their masks.
        self._measured: dict[sympy.Symbol, Any] = {}

    def _get_stack_summary(
        self, is_debug: bool = False, framework_loc: str | None = None
    ) -> tuple[SLoc, str]:
        """PyTorch's own imports most of its compiler, for logs that nobody reads."""
        return SLoc(framework_loc, None), ""

    def seeing_padding(self) -> contextlib.AbstractContextManager[None]:
        """Or the chunks of a padded length would have sizes that nothing simplifies."""
        modulo: Any = torch.SymInt.__mod__

        def take_rest(size: Any, divisor: Any) -> Any:
            rest = modulo(size, divisor)
            if not isinstance(rest, torch.SymInt) or rest.node.shape_env is not self:
                return rest
            spelt = _spell_out_padding(rest.node.expr)
            if spelt == rest.node.expr:
                return rest
            return self.create_symintnode(spelt, hint=cast(int, rest.node.hint))

        return patched(torch.SymInt, "__mod__", take_rest)

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        condition = sym_node.expr
        answer = super().evaluate_sym_node(sym_node, *args, **kwargs)
        if sym_node.pytype is bool and _asked_outside_torch():
            self._decisions[condition if answer else sympy.Not(condition)] = None
        return answer

    def dimension(self, dimension: Dimension | int) -> Any:
        if isinstance(dimension, int):
            return dimension
        if dimension.key not in self._dimensions:
            source, hint = ConstantSource(f"size{len(self.variables)}"), dimension.hint
            symbol = self.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self.variables.append(symbol)
            integer = self.create_symintnode(symbol, hint=hint, source=source)
            self._integers[symbol] = integer, hint
            self._dimensions[dimension.key] = integer
        return self._dimensions[dimension.key]

    def measure(self, elements: Any) -> Any:
        """A size of which nothing is known, and nothing may be assumed."""
        size = self.create_unbacked_symint()
        self.constrain_symbol_range(size.node.expr, 0, sys.maxsize - 1)
        self._measured[size.node.expr] = elements
        return size

    def get_integer(self, variable: sympy.Symbol) -> Any:
        return self._integers[variable][0]

    def get_hint(self, variable: sympy.Symbol) -> int:
        return self._integers[variable][1]

    def finish(self) -> list[sympy.Symbol]:
        """Names the variables that no guard replaced s0, s1, ..., and lists them."""
        # As after a loop over the chunks of a length, whose rest is then empty.
        self._settled = {
            guard.expr.lhs: guard.expr.rhs
            for guard in self.guards
            if isinstance(guard.expr, sympy.Eq)
            and isinstance(guard.expr.lhs, FloorDiv)
            and guard.expr.rhs.is_Integer
        }
        for variable in self.variables:
            for free in sorted(self.replace(variable).free_symbols, key=str):
                name = sympy.Symbol(f"s{len(self._names)}", **free.assumptions0)
                self._names.setdefault(free, name)
        symbols = list(self._names)
        if any(self.deferred_runtime_asserts.values()):
            raise UntraceableError(NEEDS_LENGTH)
        for index, (symbol, elements) in enumerate(self._measured.items()):
            if self.replace(symbol) != symbol:
                raise UntraceableError(NEEDS_LENGTH)
            self._names[symbol] = ir.Measured(index, self.final(elements))
        return symbols

    def final(self, value: Any) -> Any:
        """A number or size of the finished trace, in the graph's symbols."""
        if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return value
        if isinstance(value, torch.SymBool):
            return bool(value)
        expression = value.node.expr
        if expression not in self._finals:
            self._finals[expression] = expression.xreplace(self._settled).xreplace(
                self._names
            )
        expression = self._finals[expression]
        if isinstance(value, torch.SymInt):
            return ir.canonical(expression)
        return float(expression) if expression.is_number else expression

    def conditions(self, sizes: Iterable[ir.Size]) -> list[sympy.Basic]:
        """What must hold for the graph, whose tensors have these sizes, to be right."""
        original = {name: symbol for symbol, name in self._names.items()}
        found = [
            *self._decisions,
            *(guard.expr for guard in self.guards if not _is_shortcut(guard.expr)),
            *(sympy.Eq(*pair, evaluate=False) for pair in self.replacements.items()),
            *(sympy.Ge(size.xreplace(original), 1) for size in sizes),
        ]
        # Sympy knows that the symbols are positive and would drop these.
        positive = [sympy.Ge(s, 1, evaluate=False) for s in self.variables]
        return [c for c in dict.fromkeys(positive + found) if c is not sympy.true]

    def evaluator(self, expressions: Sequence[sympy.Basic]) -> Callable[..., list[Any]]:
        """A function from the values of the variables to those of the expressions."""
        printer = PythonPrinter()
        names = ", ".join(map(str, self.variables))
        body = ", ".join(printer.doprint(expression) for expression in expressions)
        return eval(f"lambda {names}: [{body}]", dict(SYMPY_INTERP))
