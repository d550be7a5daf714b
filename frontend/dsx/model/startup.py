"""From `dsx.compile` to a model's first call, which moves its parameters to buckets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dsx.capture import Graph
from dsx.capture.joined_graph import JoinedGraph, Part
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.model.builder import Builder
from dsx.native import devices, runtime
from dsx.native.program import Program
from dsx.native.store import Store
from dsx.state.meta.materialization import settle_buffers
from dsx.state.parameters import Parameters, copy_from_first_rank, find_device

Planner = Callable[[Graph | JoinedGraph, Sequence[int], int, bool], None]
"""Chooses the options, given a graph, its sizes and rows, and whether only its loss
is wanted."""


class Startup:
    def __init__(
        self,
        model: torch.nn.Module,
        ranks: Ranks,
        builder: Builder,
        offload_file: runtime.OffloadFile | None,
    ) -> None:
        self._model, self._ranks, self._builder = model, ranks, builder
        self.offload_file = offload_file
        # Under `auto`, until it has run.
        self.planner: Planner | None = None
        # Why the first call left only some of the parameters in their buckets.
        self._failure: str | None = None
        self._waiting: list[Callable[[], None]] = []
        # The calls of submodules so far, by their graphs.
        self.parts: dict[Graph, Part] = {}
        # Not by name: an adapter's wrapper renames the layer inside it.
        self._shared = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))

    def after_layout(self, action: Callable[[], None]) -> None:
        self._waiting.append(action)

    def note_part(self, part: Part) -> None:
        self.parts.setdefault(part.fit.graph, part)

    def take_parts(self) -> JoinedGraph:
        parts, self.parts = self.parts, {}
        return JoinedGraph(self._model, list(parts.values()))

    def plan_with(self, planner: Planner | None) -> None:
        self.planner = planner

    def find_device(self, arguments: Any) -> None:
        """A model that holds no tensors runs where its first arguments are."""
        ranks, options = self._ranks, self._builder.options
        with ranks.sharing_errors():
            settle_buffers(self._model)
            given = (x.device for x in tree_leaves(arguments) if torch.is_tensor(x))
            device = find_device(self._model) or next(given, devices.CPU)
        if device != ranks.device or options.transport == "nccl":
            ranks.use_device(device)
        if device != devices.CPU:
            self._builder.amend(target=devices.find_target(device))
        elif options.cuda_graphs:
            raise Error("cuda_graphs needs a model on a GPU; move it, or drop this")

    def begin_call(self, arguments: Any) -> None:
        if self._failure is not None:
            raise Error(
                f"build the model anew, as its first call failed: {self._failure}"
            )
        self.find_device(arguments)
        # Those added since dsx.compile, as adapters may be, follow rank 0 too.
        named = self._model.named_parameters()
        if new := [(n, p) for n, p in named if p not in self._shared]:
            copy_from_first_rank(list(new), self._ranks)

    def take_parameters(self, program: Program) -> Parameters:
        ranks, scaled = self._ranks, self._builder.options.precision == "fp16"
        store = Store(ranks.device, self.offload_file)
        try:
            # Reading or drawing the values may take longer than the timeout.
            with ranks.compiling():
                parameters = Parameters(self._model, program, ranks, scaled, store)
            parameters.agree_on_deferring(ranks)
        except Error as error:
            self._failure = str(error)
            raise
        return parameters

    def finish(self) -> None:
        self.parts = {}
        # This may read an optimizer's state.
        with self._ranks.compiling():
            while self._waiting:
                self._waiting.pop(0)()
