"""The part of `dsx.explain` that says what has run in eager PyTorch, and why."""

from collections.abc import Iterator
from typing import NamedTuple

from dsx.capture.breaks.policy import Break
from dsx.execution.compiled_graph import CompiledGraph
from dsx.model.engine import Engine
from dsx.units import format_bytes


class Eager(NamedTuple):
    """A module that runs eagerly. `flops` are those of all its forwards so far."""

    kind: str
    cause: Break
    cost: str
    flops: float


def _list_graphs(engine: Engine) -> Iterator[CompiledGraph]:
    for entry in engine.entries:
        for graph in entry.cache.graphs:
            yield from graph.list_forms()


def _say_time(seconds: float | None) -> str:
    return f"; its last forward took {1000 * seconds:.3g} ms" if seconds else ""


def find(engine: Engine) -> dict[str, Eager]:
    """By path, as the most recently used graph has them."""
    found: dict[str, Eager] = {}
    for entry in engine.entries:
        record = entry.eager
        if record and (record.cause.is_lasting or not entry.cache.graphs):
            cost = (
                "its own ops run eagerly, and the modules that it calls by themselves"
            )
            found[entry.seat.path] = Eager(
                type(entry.module).__name__,
                record.cause,
                cost + _say_time(record.seconds),
                record.flops * record.calls,
            )
    everything = max(sum(p.numel() for p in engine.model.parameters()), 1)
    for graph in _list_graphs(engine):
        for site in graph.captured.sites:
            weights = site.slots.parameters
            size = format_bytes(sum(p.numel() * p.element_size() for p in weights))
            share = sum(p.numel() for p in weights) / everything
            cost = f"{size} of weights ({share:.0%}) are gathered as a unit"
            own = Eager(
                type(site.module).__name__,
                site.cause,
                cost + _say_time(site.seconds),
                0,
            )
            path = f"{graph.seat.path}.{site.path}".lstrip(".")
            own = found.setdefault(path, own)
            found[path] = own._replace(
                flops=own.flops + (site.flops or 0) * graph.runs.total()
            )
    return found


def _count_flops(engine: Engine, is_compiled: bool) -> float:
    """Of the graphs, at their last sizes, in the calls that their programs have or have
    not served."""
    return engine.ranks.team_count * sum(
        graph.runs[is_compiled]
        * graph.program.executable.forward_flops(graph.last_symbols)
        for graph in _list_graphs(engine)
        if graph.runs[is_compiled]
    )


def _count_all(engine: Engine) -> float:
    eager = sum(each.flops for each in find(engine).values())
    return eager + _count_flops(engine, True) + _count_flops(engine, False)


def find_compiled_share(engine: Engine) -> float:
    total = _count_all(engine)
    return _count_flops(engine, True) / total if total else 1.0


def describe(engine: Engine) -> Iterator[str]:
    total = _count_all(engine) or 1
    yield f"  {find_compiled_share(engine):.1%} of the forward FLOPs have run compiled"
    if alone := _count_flops(engine, False):
        seats = (graph.seat for graph in _list_graphs(engine) if graph.runs[False])
        names = list(dict.fromkeys(seat.describe() for seat in seats))
        more = f" and {len(names) - 3} more" if names[3:] else ""
        yield (
            f"  {alone / total:.1%} have run eagerly in {', '.join(names[:3])}{more}, "
            "as not all ranks made those calls"
        )
    if (waves := engine.waves).child or waves.pipelined:
        child = waves.child or engine.entries.root.seat
        yield (
            f"  {waves.pipelined} of the last {waves.count} micro-batches have "
            f"overlapped in the stages of {child.describe()}"
        )
    found = find(engine)
    for entry in engine.entries:
        if entry.is_loop and (cause := entry.find_refusal(is_weighted=True)):
            yield f"  the layers of {entry.seat.describe()} run by themselves"
            yield f"    reason: {cause.reason}"
        if (record := entry.eager) and entry.seat.path not in found:
            yield f"  {record.calls} calls of {entry.seat.describe()} have run eagerly"
            yield f"    reason: {record.cause.reason}"
    for path, each in found.items():
        name = f"`{path}`" if path else "the model's own forward"
        share = f"{each.flops / total:.1%} of the FLOPs"
        yield f"  graph break: {name} ({each.kind}), {share}"
        yield f"    reason: {each.cause.reason}"
        if each.cause.widening:
            yield f"    no smaller, because {each.cause.widening}"
        yield f"    cost: {each.cost}"
