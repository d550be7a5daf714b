"""The forecast for a compiled model, and a profiler's times beside it."""

import collections
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dsx.errors import Error
from dsx.execution.compiled_graph import expect_cotangents
from dsx.model.engine import Engine
from dsx.native.devices import CPU
from dsx.planning import page, planner_client
from dsx.planning.auto import open_cluster
from dsx.planning.planner_client import Json
from dsx.units import format_seconds

_UPDATE = "(update)"
_MOST_ROWS = 64


class ModuleTime(NamedTuple):
    """Seconds a step, with the waits for its collectives. None is unknown."""

    measured: float | None
    predicted: float | None


def _count_calls(engine: Engine) -> int:
    graph = engine.last.graph
    return engine.last.micro_batches if graph and graph.loss_only else 1


def predict(engine: Engine, cluster: str | Path | None, html: Path | None) -> Json:
    """The plan of a step like the last, as if all ranks had this one's batch."""
    graph, ranks = engine.last.captured, engine.ranks
    if graph is None:
        raise Error("there is no step to predict yet; call the model first")
    message = engine.options.to_message()
    message["size_hints"] = engine.last.symbols
    message["cotangents"] = {"indices": expect_cotangents(graph)}
    message["microbatches"] = calls = _count_calls(engine)
    if engine.last.graph is not None:
        message["defer_logits"] = engine.last.graph.batch.defers_logits
    rows = max(engine.last.rows, 1)
    with open_cluster(engine, cluster) as name, tempfile.TemporaryDirectory() as folder:
        plans = planner_client.ask(
            graph.mlir(),
            name,
            message,
            searches=False,
            global_batch=rows * calls * ranks.data_count,
            micro_batch_rows=rows,
            dump_dir=folder if html else None,
        )
        if html:
            page.write_page(html, type(engine.model).__name__, plans, Path(folder))
    return plans


def _measure(engine: Engine, profile: Any) -> dict[str, float]:
    if not hasattr(profile, "events"):
        raise Error(
            f"`profile` must be a torch.profiler.profile, not {type(profile).__name__}"
        )
    clock = "cpu_time_total" if engine.ranks.device == CPU else "device_time_total"
    sums = collections.defaultdict[str, float](float)
    calls = collections.Counter[str]()
    for event in profile.events() or ():
        if event.name == "dsx::update":
            sums[_UPDATE] += getattr(event, clock) / 1e6
        elif event.name.startswith("dsx::") and event.cpu_children:
            calls[event.name] += 1
            for child in event.cpu_children:
                module = child.name.rpartition(": ")[0]
                sums[module] += getattr(child, clock) / 1e6
    forwards = max((n for name, n in calls.items() if "forward" in name), default=0)
    if not forwards:
        raise Error(
            "the profile holds no call of a compiled model; record whole steps with "
            "ProfilerActivity.CPU, and call dsx.explain after the profiler has stopped"
        )
    sums.pop("", None)
    return {name: t * _count_calls(engine) / forwards for name, t in sums.items()}


def compare(engine: Engine, profile: Any, plans: Json | None) -> dict[str, ModuleTime]:
    """By module, on this rank. Either source may be None."""
    measured = {} if profile is None else _measure(engine, profile)
    predicted = {}
    if plans is not None:
        place = plans["details"]["places"][engine.ranks.pipeline_index]
        predicted = place["module_times"] | {_UPDATE: place["time"]["update"]}
    return {
        name: ModuleTime(measured.get(name), predicted.get(name))
        for name in measured | predicted
    }


def describe_times(times: Mapping[str, ModuleTime]) -> Iterator[str]:
    """The longest first. A long table adds up modules that differ only in numbers."""
    rows = collections.defaultdict[str, list[ModuleTime]](list)
    for name, each in times.items():
        folded = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        rows[folded if len(times) > _MOST_ROWS else name].append(each)
        rows["total"].append(each)
    sums = {
        name: [sum(value or 0 for value in column) for column in zip(*row, strict=True)]
        for name, row in rows.items()
    }
    width = max(map(len, sums))
    yield f"{'module':<{width}}{'measured':>12}{'predicted':>12}{'ratio':>8}"
    for name, (measured, predicted) in sorted(sums.items(), key=lambda r: -max(r[1])):
        cells = (format_seconds(t) if t else "-" for t in (measured, predicted))
        ratio = f"{measured / predicted:.2f}" if measured and predicted else "-"
        yield f"{name:<{width}}{''.join(f'{cell:>12}' for cell in cells)}{ratio:>8}"
