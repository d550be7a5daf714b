"""`dsx.explain`: what a compiled model holds, sends and has compiled, on this rank."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from dsx.api import breaks
from dsx.errors import Error
from dsx.execution.compiled_graph import CompiledGraph
from dsx.model.engine import Engine, get_engine
from dsx.native.devices import count_arena_bytes
from dsx.native.program import Function, Program
from dsx.native.store import is_offloaded
from dsx.planning import auto, comparison
from dsx.planning.planner_client import Json
from dsx.planning.text import describe_time
from dsx.state.quantized import list_stored
from dsx.units import format_bytes, format_seconds

_CONDITIONS = {
    "REDUCING": "unless under no_sync",
    "DEFERRING": "under no_sync",
    "FINISHING": "in the last micro-batch",
    "STALE": "after the weights change",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A snapshot. Print it for the whole story."""

    compiles: int
    """Graphs compiled, of the model and of modules that run by themselves. Blocks that
    share a program count once, and a further backward of one graph in `variants`."""
    variants: int
    graph_breaks: int
    """The modules that run in eager PyTorch."""
    bytes_sent: int
    weight_bytes: int
    gradient_bytes: int
    deferred_bytes: int
    activation_bytes: int
    arena_bytes: int
    """Shared by all models of the process."""
    offloaded_bytes: int
    """The weights and gradients that are off the device, and not counted above."""
    recomputed_flops: int
    """Of the matmuls and attention that the last call's backward recomputes."""
    loss_scale: float
    """1 unless the precision is fp16."""
    skipped_steps: int
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Under `auto`, the keywords of the layout, which can take its place."""
    predicted_step_time: float | None = None
    predicted_memory_bytes: int | None = None
    """These two are this rank's, and known with a cluster."""
    module_times: Mapping[str, comparison.ModuleTime] = dataclasses.field(
        default_factory=dict
    )
    """With a profile or a cluster."""
    details: tuple[str, ...] = ()
    replayed: int = 0
    """The instructions that have run in CUDA graphs."""
    compiled_share: float = 1.0
    """Of the FLOPs of the matmuls, convolutions and attention in all forwards."""

    def __repr__(self) -> str:
        return "\n".join(self.details)


def _count_bytes(
    tensors: Iterable[torch.Tensor | None], offloaded: bool = False
) -> int:
    present = (tensor for tensor in tensors if tensor is not None)
    return sum(t.nbytes for t in present if is_offloaded(t) == offloaded)


def _describe_plan(engine: Engine, report: Report) -> Iterator[str]:
    options, graph, program = engine.options, engine.last.graph, engine.last.program
    if program is None:
        return
    roles = {role for bucket in program.buckets for role in bucket.offloaded}
    parts = {
        "optimizer": "GRADIENTS" in roles,
        "parameters": "WEIGHT_COPY" in roles,
        "activations": any(f.offloads_activations for f in program.forwards),
    }
    if chosen := ", ".join(name for name, offloaded in parts.items() if offloaded):
        place = options.offload_dir or "the host's memory"
        yield f"Offloaded to {place}: {chosen}"
    elif options.offload and not options.offload_dir:
        yield "Offloaded: nothing, as the CPU's memory is the host's; give offload_dir"
    if report.recomputed_flops:
        yield f"Recomputed in a backward: {report.recomputed_flops:.3g} FLOPs"
    if engine.budget is not None and graph is not None:
        usage = graph.count_memory(graph.batch._replace(sizes=graph.last_symbols))
        terms = ", ".join(f"{k} {format_bytes(v)}" for k, v in usage._asdict().items())
        limit = format_bytes(engine.budget.limit)
        yield f"Budget: {limit}; the last call needs {terms}"


def _describe_function(
    title: str, function: Function, program: Program, symbols: tuple[int, ...]
) -> Iterator[str]:
    executable = function.executable
    collectives = executable.collectives(function.name, symbols)
    arena = format_bytes(executable.arena_bytes(function.name, symbols))
    yield f"  {title}: arena {arena}, {len(collectives)} collectives"
    for label, axis, size, condition, source in collectives:
        line = f"    {label} over {program.mesh[axis].name}, {format_bytes(size)}"
        if condition is not None:
            kind = function.conditions[condition].kind
            line += f", {_CONDITIONS.get(kind, kind)}"
        yield f"{line}  ({source})" if source else line


def _describe_graph(graph: CompiledGraph, place: int) -> Iterator[str]:
    symbols = graph.last_symbols
    sizes = ", ".join(f"s{i}={size}" for i, size in enumerate(symbols))
    entry = "forward_backward" if graph.loss_only else graph.seat.describe()
    yield f"Graph of {entry}" + (f", last run with {sizes}" if sizes else "")
    yield "  Modules, on a rank that holds them, for one call"
    yield from (f"    {line}" for line in graph.program.executable.usage(symbols))
    for (cotangents, local), program in graph.variants.items():
        for name, function in program.functions.items():
            if function.pipeline_rank not in (None, place):
                continue
            if function in program.backwards:
                title = f"{name} from outputs {list(cotangents)}"
                title += ", with local gradients" * local
                yield from _describe_function(title, function, program, symbols)
            elif program is graph.program:
                yield from _describe_function(name, function, program, symbols)
    for remark in dict.fromkeys([*graph.captured.remarks, *graph.program.remarks]):
        yield f"  remark: {remark}"


def _describe(engine: Engine, report: Report) -> Iterator[str]:
    ranks = engine.ranks
    yield f"{type(engine.model).__name__} on rank {ranks.index} of {ranks.count}"
    yield f"Device: {ranks.device}"
    if engine.parameters is None:
        yield "Mesh: fixed at the first call, which has not come yet"
    else:
        axes = ", ".join(f"{name} = {size}" for name, size in ranks.axes)
        yield f"Mesh: {axes or 'one rank'}"
    if (plan := auto.get_plan(engine)) is not None:
        seconds = format_seconds(plan["step_time"])
        yield f"Chosen by auto=True, for steps of {seconds}: {plan['line']}"
    if engine.pipeline is not None:
        yield f"Pipeline: {engine.options.schedule}, as simulated for the last call"
        for place, schedule in enumerate(engine.pipeline.last_schedules):
            yield f"  {place}: {schedule.stages}; idle {schedule.idle_percent}%"
            yield f"     {schedule.timeline}"
    for name, transport in ranks.transports.items():
        yield f"Transport of {name}: {transport}"
    if engine.options.host_ranks:
        yield f"Ranks in each host: {engine.options.host_ranks}"
    if engine.options.link_bytes:
        carried = format_bytes(engine.options.link_bytes)
        yield f"Link: latency times bandwidth is about {carried}, which sizes buckets"
    yield f"Sent so far: {format_bytes(report.bytes_sent)}"
    if engine.options.precision == "fp16":
        scale, skipped = report.loss_scale, report.skipped_steps
        yield f"Precision: fp16, loss scale {scale:g}, skipped steps: {skipped}"
    elif engine.options.precision:
        yield f"Precision: {engine.options.precision}"
    if engine.options.cuda_graphs:
        yield f"Instructions replayed in CUDA graphs so far: {report.replayed}"
    yield "Memory on this rank"
    for name, size in (
        ("weights", report.weight_bytes),
        ("gradients", report.gradient_bytes),
        ("deferred gradients", report.deferred_bytes),
        ("saved activations", report.activation_bytes),
        ("arena (of the whole process)", report.arena_bytes),
        ("offloaded weights, gradients", report.offloaded_bytes),
    ):
        yield f"  {name:<30}{format_bytes(size):>11}"
    yield from _describe_plan(engine, report)
    yield (
        f"Compiles: {report.compiles}, further backward variants: {report.variants}, "
        f"graph breaks: {report.graph_breaks}"
    )
    yield from breaks.describe(engine)
    for term in engine.last.loss_terms:
        _, file, line, *_ = term.location
        source = f" at {Path(file).name}:{line}" if file else ""
        yield f"  term of the loss{source}: {term.describe()}"
    for entry in engine.entries:
        module = f" ({entry.seat.describe()})" if entry.seat.path else ""
        for reason in entry.cache.recompile_reasons:
            yield f"  compiled again{module}: {reason}"
    for graph in _list_graphs(engine):
        yield from _describe_graph(graph, ranks.pipeline_index)


def _list_graphs(engine: Engine) -> list[CompiledGraph]:
    """Of those that share a program, the first."""
    graphs: dict[object, CompiledGraph] = {}
    for entry in engine.entries:
        for graph in entry.cache.graphs:
            for form in graph.list_forms():
                if form is graph or form.runs:
                    graphs.setdefault(form.program.executable, form)
    return list(graphs.values())


def _describe_times(report: Report, plans: Json | None) -> Iterator[str]:
    if plans is not None:
        layout = plans["layouts"][0]
        seconds = format_seconds(layout["step_time"])
        yield f"Predicted step: {seconds}; {describe_time(layout)}"
    if report.module_times:
        hint = "; pass a cluster from `dsx calibrate` for predictions" * (not plans)
        yield f"Time of a step on this rank, by module{hint}"
        yield from (f"  {x}" for x in comparison.describe_times(report.module_times))


def _predict(
    engine: Engine, profile: Any, cluster: str | Path | None, html: str | Path | None
) -> Json | None:
    if cluster is not None or (auto.get_plan(engine) and (html or profile is not None)):
        return comparison.predict(engine, cluster, Path(html) if html else None)
    if html:
        raise Error(
            'a page shows predictions, which need a cluster; pass one such as "h100", '
            "or a file from `dsx calibrate`"
        )
    return None


def explain(
    model: torch.nn.Module,
    profile: Any = None,
    cluster: str | Path | None = None,
    html: str | Path | None = None,
) -> Report:
    """A printable report on a compiled model. It does not communicate, but under
    fp16 it waits for a GPU.

    With a `torch.profiler.profile` of whole steps, it gives each module's measured
    time. With a `cluster`, or under `auto`, it predicts that time too, and can write
    the plan to `html`.
    """
    engine = get_engine(model, "explain")
    plans = _predict(engine, profile, cluster, html)
    if profile is not None and engine.last.program is None:
        raise Error("the model has not run, so the profile cannot be of it")
    buckets = engine.parameters.buckets if engine.parameters else []
    weights = [
        held
        for bucket in buckets
        for held in (
            bucket.weights,
            bucket.narrowed if bucket.copy is None else bucket.copy,
        )
    ]
    errors = engine.context.list_carried() if engine.context else []
    scale = engine.parameters.loss_scale if engine.parameters else None
    pools = engine.context.activations.values() if engine.context else []
    gradients, flops = [bucket.gradients.reduced for bucket in buckets], 0
    if (program := engine.last.program) is not None:
        flops = round(program.executable.recomputed_flops(engine.last.symbols))
    graphs = _list_graphs(engine)
    report = Report(
        compiles=engine.entries.root.cache.compiles + engine.builder.child_compiles,
        variants=sum(len(graph.variants) - 1 for graph in graphs),
        graph_breaks=len(breaks.find(engine)),
        compiled_share=breaks.find_compiled_share(engine),
        bytes_sent=engine.ranks.mesh.bytes_sent if engine.ranks.mesh else 0,
        weight_bytes=_count_bytes(weights)
        if weights
        else sum(p.nbytes for p in list_stored(model.parameters())),
        gradient_bytes=_count_bytes([*gradients, *errors]),
        deferred_bytes=_count_bytes(bucket.gradients.deferred for bucket in buckets),
        activation_bytes=sum(pool.nbytes for pool in pools),
        arena_bytes=count_arena_bytes(engine.ranks.device),
        offloaded_bytes=_count_bytes([*weights, *gradients], offloaded=True),
        recomputed_flops=flops,
        loss_scale=scale.value if scale else 1.0,
        skipped_steps=scale.skipped if scale else 0,
        options=(auto.get_plan(engine) or {}).get("options", {}),
        module_times=comparison.compare(engine, profile, plans),
        replayed=sum(graph.count_replayed() for graph in graphs),
    )
    if plans is not None:
        place = plans["details"]["places"][engine.ranks.pipeline_index]
        report = dataclasses.replace(
            report,
            predicted_step_time=plans["layouts"][0]["step_time"],
            predicted_memory_bytes=place["memory"]["total"],
        )
    details = (*_describe(engine, report), *_describe_times(report, plans))
    return dataclasses.replace(report, details=details)
