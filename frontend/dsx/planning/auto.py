"""`auto=True`: rank 0 asks the planner, and all ranks take the options that it chose.

The data ranks decide which batch each rank loads. So the mesh can be chosen only in
`dsx.compile`, from an example, and the first call chooses just the rest.
"""

import contextlib
import dataclasses
import functools
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dsx.capture import Graph, Request
from dsx.capture.joined_graph import JoinedGraph
from dsx.errors import Error
from dsx.execution.compiled_graph import expect_cotangents
from dsx.execution.deferral import Deferral
from dsx.model.calls import rehearse_training
from dsx.model.engine import Engine
from dsx.model.entry import find_forward
from dsx.options.keywords import DEFAULTS
from dsx.planning import calibration, planner_client, text
from dsx.planning.planner_client import Json
from dsx.state import owners
from dsx.state.quantized import list_stored

_MESH = ("pp", "sp", "tp")
_CHOSEN = (*_MESH, "zero", "shard_size", "schedule", "sp_mode", "ep")
_MEMORY = ("recompute", "memory_budget")
_ROUNDS = 3
# Another mesh is worth a warning if it takes this share of the time, or less.
_WORTH_TELLING = 0.87

# By the number of ranks, the device and the transport.
_speeds: dict[tuple[int, torch.device, str], str] = {}
# The text of the cluster that was measured for a model, and the layout that it got.
_clusters = weakref.WeakKeyDictionary[Engine, str]()
_plans = weakref.WeakKeyDictionary[Engine, Json]()


def get_plan(engine: Engine) -> Json | None:
    return _plans.get(engine)


def _calibrate(engine: Engine) -> str:
    ranks, options = engine.ranks, engine.options
    key = (ranks.count, ranks.device, options.transport)
    if not all(ranks.exchange(key in _speeds, "the calibration")):
        aside = calibration.connect(ranks.count, options, ranks.device)
        _speeds[key] = calibration.describe_speeds(aside, _ROUNDS)
    stored = list_stored(engine.model.parameters())
    real = (p for p in stored if type(p) is torch.nn.Parameter)
    return _speeds[key] + calibration.describe_memory(
        ranks, sum(p.nbytes for p in real)
    )


@contextlib.contextmanager
def open_cluster(engine: Engine, cluster: str | Path | None) -> Iterator[str]:
    """`cluster`, or else what the engine was planned for, as dsx-opt takes it."""
    with tempfile.TemporaryDirectory() as folder:
        if cluster is None and engine in _clusters:
            cluster = Path(folder, "measured")
            cluster.write_text(_clusters[engine])
        name = cluster or engine.options.cluster
        yield planner_client.resize_cluster(str(name), engine.ranks.count)


@dataclasses.dataclass(frozen=True)
class _Step:
    """What is planned for. `calls` is 0 for the plain loop."""

    captured: Graph | JoinedGraph
    symbols: Sequence[int]
    rows: int
    calls: int
    global_batch: int

    def ask(self, engine: Engine, keeps_mesh: bool) -> Json:
        options = engine.options
        kept = options.given | ({*_MESH, "dp"} if keeps_mesh else set())
        # A compressing optimizer needs whole weights and each rank's own gradients.
        if any(
            owners.wants_local(id(p)) is not None for p in engine.model.parameters()
        ):
            kept |= {"zero", "ep"}
        free = {*_CHOSEN, "dp"} - kept
        message = {k: v for k, v in options.to_message(*kept).items() if k not in free}
        message["size_hints"] = self.symbols
        message["cotangents"] = {"indices": expect_cotangents(self.captured)}
        if not self.calls:
            message["microbatches"] = 1
        if isinstance(self.captured, Graph):
            message["defer_logits"] = Deferral(self.captured.module).pays(self.symbols)
        with open_cluster(engine, None) as cluster:
            return planner_client.ask(
                self.captured.mlir(),
                cluster,
                message,
                searches=True,
                global_batch=max(self.global_batch, 1),
                micro_batch_rows=max(self.rows, 1) if self.calls else None,
            )

    def advise(self, engine: Engine, plans: Json) -> str:
        """On a mesh that would be much better than the one that has to be kept."""
        free = set(_MESH) - engine.options.given
        if not free or engine.ranks.count == 1 or self.captured.has_breaks:
            return ""
        own = plans["layouts"][0]["step_time"] if plans["layouts"] else float("inf")
        for best in self.ask(engine, keeps_mesh=False)["layouts"][:1]:
            moves = best["data_ranks"] != engine.ranks.data_count
            if moves and best["step_time"] <= _WORTH_TELLING * own:
                gain = f"be {own / best['step_time']:.2f} times as fast"
                return (
                    f"{best['line']} with {text.describe_batch(best)} should "
                    f"{gain if plans['layouts'] else 'fit'}. auto=True changes the "
                    "number of data ranks only if dsx.compile is given an `example`"
                )
        return ""


def _find_best(engine: Engine, step: _Step, has_data: bool) -> tuple[Json, str]:
    """A layout, and any advice on a better one."""
    # What an eager module would cost when its neighbours are split is unknown.
    has_breaks = step.captured.has_breaks
    try:
        plans = step.ask(engine, keeps_mesh=has_data or has_breaks)
    except Error as error:
        kept = ". A model with graph breaks keeps pp, sp and tp as they are given"
        raise Error(
            f"auto=True: {error}{kept * (has_breaks and not has_data)}"
        ) from None
    advice = step.advise(engine, plans) if has_data else ""
    if plans["layouts"]:
        return plans["layouts"][0], advice
    if has_data and not torch.is_grad_enabled():
        advice = (
            "This first call only evaluates, and its batch was planned for as if it "
            "trained; train first, or give dsx.compile an `example`"
        )
    raise Error(f"auto=True: {plans['shortage']}. {advice}".rstrip(". "))


def _take_rates(engine: Engine) -> None:
    """Has the passes judge costs by the cluster, as rank 0 reads it."""
    own = None
    if engine.ranks.index == 0:
        with engine.ranks.sharing_errors(), open_cluster(engine, None) as cluster:
            own = planner_client.read_cluster(cluster)["rates"]
    engine.builder.amend(rates=engine.ranks.exchange(own, "the rates")[0])


def _choose(engine: Engine, step: _Step, has_data: bool) -> None:
    """Called by all ranks. With `has_data`, they have loaded their batches."""
    ranks, options = engine.ranks, engine.options
    if options.cluster is None:
        _clusters[engine] = _calibrate(engine)
    with ranks.compiling():
        own, advice = (
            _find_best(engine, step, has_data) if ranks.index == 0 else ({}, "")
        )
    best = ranks.exchange(own, "the plan")[0]
    if advice:
        warnings.warn(advice, stacklevel=2)
    names = (*_CHOSEN, *_MEMORY)
    best["options"] = {k: v for k, v in best["options"].items() if k in names}
    others = options.given - {*names, "auto", "cluster"}
    best["line"] = planner_client.format_line(best["options"], has_more=bool(others))
    chosen = {
        name: best["options"].get(name, DEFAULTS[name])
        for name in names
        if name not in options.given
    }
    _plans[engine] = best
    options = options.replace(dp=best["data_ranks"], **chosen)
    engine.builder.adopt(options, best["line"])
    if options.cluster is None:
        _take_rates(engine)


def _choose_at_first_call(
    engine: Engine,
    graph: Graph | JoinedGraph,
    own_sizes: Sequence[int],
    rows: int,
    loss_only: bool,
) -> None:
    calls = engine.last.micro_batches if loss_only else 0
    own = [rows, calls, list(own_sizes)]
    offers = engine.ranks.exchange(own, "the sizes of the first batch")
    rows, calls = (max(offer[index] for offer in offers) for index in (0, 1))
    alike = (sizes for *_, sizes in offers if len(sizes) == len(own_sizes))
    symbols = [max(sizes) for sizes in zip(*alike, strict=True)]
    whole = rows * max(calls, 1) * engine.ranks.data_count
    _choose(engine, _Step(graph, symbols, rows, calls, whole), has_data=True)


def _choose_from_example(engine: Engine, example: Any) -> None:
    is_list = not isinstance(example, Mapping)
    batches = example if is_list else [example]
    with engine.ranks.sharing_errors():
        if not batches or not all(isinstance(each, Mapping) for each in batches):
            raise Error(
                "`example` must be the data of a whole step, over all ranks: a dict of "
                "the model's keywords, or for dsx.forward_backward a list of them"
            )
    forward, widen = find_forward(engine).original, engine.precision.widen_inputs
    requests = (Request(forward, (), widen(dict(each)), is_list) for each in batches)
    largest = max(requests, key=lambda request: request.elements)
    engine.startup.find_device(largest.kwargs)
    (graph, symbols), rows = rehearse_training(engine, largest), largest.rows
    calls, whole = len(batches) * is_list, rows * len(batches)
    _choose(engine, _Step(graph, symbols, rows, calls, whole), has_data=False)


def attach(engine: Engine, example: Any) -> None:
    if engine.options.cluster is not None:
        _take_rates(engine)
    if example is not None:
        _choose_from_example(engine, example)
    elif engine.options.auto:
        engine.startup.plan_with(functools.partial(_choose_at_first_call, engine))
