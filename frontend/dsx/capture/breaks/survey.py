"""Decides, from probes, the outline and the types of an eager module's results, and
writes the sizes that they saw as expressions in the sizes of the arguments."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from dsx.capture.breaks.prober import FILLS, Blank, Prober, Sample, Seen
from dsx.capture.breaks.site import Site, find_dtype
from dsx.capture.signals import UnfitError
from dsx.capture.sizes import Sizes
from dsx.capture.watch import Opaque

SHAPES_VARY = "returns shapes that depend on values"
WEIGHTS_CHANGE = "changes a parameter in place"
OUTLINE_VARIES = "returns Python values that depend on tensors or on chance"

Values = Mapping[sympy.Symbol, int]


def evaluate(size: Any, values: Values) -> Any:
    """A symbolic number, or a plain one, at these values of the symbols."""
    if isinstance(size, (int, float)):
        return size
    return size.node.pytype(size.node.expr.xreplace(values))


def _list_bases(sizes: Sequence[Any]) -> Iterator[Any]:
    for count in (1, 2, 3):
        for factors in itertools.combinations_with_replacement(sizes, count):
            base = factors[0]
            for factor in factors[1:]:
                base = base * factor
            yield base
    yield from (a + b for a, b in itertools.combinations(sizes, 2))


def _list_forms(base: Any, at: int, wanted: int) -> Iterator[Any]:
    """Functions of `base` that may give `wanted` where it is `at`."""
    if at > 0 and wanted > 0 and wanted % at == 0:
        yield base * (wanted // at)
    yield base + (wanted - at)
    if 0 < wanted < at:
        for divisor in sorted({at // wanted, -(-at // wanted)} - {1}):
            yield base // divisor
            yield (base + (divisor - 1)) // divisor


def fit(sizes: Sequence[Any], points: Sequence[tuple[Values, int]]) -> Any:
    """An expression in `sizes` that has the size of each point there, or None."""
    first, wanted = points[0]
    if all(size == wanted for _, size in points):
        return wanted
    for base in _list_bases(sizes):
        for form in _list_forms(base, evaluate(base, first), wanted):
            if all(evaluate(form, values) == size for values, size in points):
                return form
    return None


def _list_types(sample: Sample) -> list[Any]:
    return [(len(seen.shape), seen.dtype, seen.device) for seen in sample.tensors]


def _agree(a: Sample, b: Sample) -> bool:
    return a.outline == b.outline and _list_types(a) == _list_types(b)


class Survey:
    """`arguments` are the types of the tensors, and the numbers, among the site's
    operands."""

    def __init__(
        self, site: Site, prober: Prober, sizes: Sizes, arguments: Sequence[Any]
    ) -> None:
        self._site = site
        self._prober = prober
        self._sizes = sizes
        self._arguments = arguments
        numbers = itertools.chain.from_iterable(
            getattr(x, "shape", [x]) for x in arguments
        )
        symbolic = [x for x in numbers if not isinstance(x, int | float)]
        found = {symbol for x in symbolic for symbol in x.node.expr.free_symbols}
        self._hints = {s: sizes.get_hint(s) for s in sizes.variables if s in found}
        bases = [*symbolic, *map(sizes.get_integer, self._hints)]
        self._bases = {x.node.expr: x for x in bases if isinstance(x, torch.SymInt)}

    def freeze(self, symbols: Sequence[sympy.Symbol] | None = None) -> None:
        """Makes them static, by default all."""
        for symbol in self._hints if symbols is None else symbols:
            int(self._sizes.get_integer(symbol))

    def _probe(self, values: Values, fill: int) -> Sample:
        blanks = [
            Blank([evaluate(size, values) for size in x.shape], x.dtype)
            if hasattr(x, "shape")
            else Blank((), find_dtype(x), evaluate(x, values))
            for x in self._arguments
        ]
        return self._prober.probe(blanks, fill)

    def _vary_data(self) -> dict[int, Sample]:
        samples, failure = {}, None
        for fill in range(FILLS):
            try:
                samples[fill] = self._probe(self._hints, fill)
            except Opaque as signal:
                raise UnfitError(self._site.path, str(signal)) from None
            except Exception as error:
                failure = error
        if not samples:
            kind, line = type(failure).__name__, str(failure).partition("\n")[0]
            raise UnfitError(self._site.path, f"fails on made-up data ({kind}: {line})")
        return samples

    def _vary_size(
        self, symbol: sympy.Symbol, fill: int
    ) -> tuple[Values, Sample] | None:
        """Doubling and halving keep a size as divisible as it can be."""
        hint = self._hints[symbol]
        for other in (2 * hint, hint // 2) if hint < 64 else (hint // 2, 2 * hint):
            values = {**self._hints, symbol: other}
            try:
                if other > 1:
                    return values, self._probe(values, fill)
            except (Exception, Opaque):
                continue
        return None

    def run(self, is_static: bool) -> tuple[Site, list[Seen]]:
        """The site with what the probes saw, and results whose shapes are symbolic."""
        site = self._site
        samples = self._vary_data()
        if self._prober.has_changed_weights():
            raise UnfitError(site.path, WEIGHTS_CHANGE)
        if site.find_places(self._prober.quarantine.writes.values()):
            samples = self._vary_data()
        (fill, first), *_ = samples.items()
        for sample in samples.values():
            if not _agree(first, sample):
                raise UnfitError(site.path, OUTLINE_VARIES)
            if [t.shape for t in first.tensors] != [t.shape for t in sample.tensors]:
                raise UnfitError(site.path, SHAPES_VARY)
        if not all(seen.is_dense for seen in first.tensors):
            raise UnfitError(site.path, "returns a sparse or nested tensor")
        points: dict[sympy.Symbol, tuple[Values, Sample]] = {}
        for symbol in self._hints:
            point = None if is_static else self._vary_size(symbol, fill)
            if point is not None and _agree(first, point[1]):
                points[symbol] = point
            else:
                self.freeze([symbol])
        results = []
        for number, seen in enumerate(first.tensors):
            shape = [
                self._fit(
                    size,
                    {
                        s: (v, t.tensors[number].shape[dim])
                        for s, (v, t) in points.items()
                    },
                )
                for dim, size in enumerate(seen.shape)
            ]
            takes = any(each.tensors[number].requires_grad for each in samples.values())
            counts = {each.tensors[number].elements for each in samples.values()}
            needs_weight = seen.needs_weight or len(counts) > 1
            results.append(
                seen._replace(
                    shape=tuple(shape), requires_grad=takes, needs_weight=needs_weight
                )
            )
        shapes = [seen.shape for seen in first.tensors]
        is_static = all(self._sizes.replace(s).is_number for s in self._hints)
        site = site.copy(outline=first.outline, shapes=shapes, is_static=is_static)
        return site, results

    def _fit(self, size: int, points: dict[sympy.Symbol, tuple[Values, int]]) -> Any:
        bases = [x for x in self._bases.values() if not x.node.expr.is_number]
        found = fit(bases, [(self._hints, size), *points.values()])
        if found is not None:
            return found
        self.freeze([symbol for symbol, point in points.items() if point[1] != size])
        return size
