"""A compiled step, bound to the tensors that it updates."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from dsx.compiler import compile_module
from dsx.engine import Engine, list_engines
from dsx.errors import Error
from dsx.optim.segments import Segment
from dsx.optim.update_module import write_update
from dsx.options import Options
from dsx.program import Program
from dsx.state.loss_scale import downstream


def _find_engine(segments: Sequence[Segment]) -> Engine | None:
    """A model whose ranks hold the other parts of the split segments, or if none is
    split, any model that they belong to."""
    split = {s.bucket.ranks for s in segments if s.bucket and s.axis}
    if len({ranks.axes for ranks in split}) > 1:
        raise Error(
            "these parameters belong to models with different shard_size; "
            "give each model an optimizer of its own"
        )
    owners = split or {s.bucket.ranks for s in segments if s.bucket}
    engines = (engine for engine in list_engines() if engine.ranks in owners)
    engine = next(engines, None)
    if split and engine is None:
        raise Error("the compiled model that these parameters belong to is gone")
    return engine


def _compile(text: str, engine: Engine | None) -> Program:
    if engine is None:
        return compile_module(text, Options().to_json())
    options = dataclasses.replace(engine.options, memory_budget=None, precision=None)
    with engine.ranks.compiling():
        return engine.compiler.compile(text, options.to_json(), "update")


def _read_gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient = parameter.grad
    assert gradient is not None
    return (gradient.to_dense() if gradient.is_sparse else gradient).contiguous()


class Update:
    """`get_state` gives a segment's flat state; `programs` is a cache by text."""

    def __init__(
        self,
        segments: list[Segment],
        clips: bool,
        get_state: Callable[[Segment], list[torch.Tensor]],
        programs: dict[str, Program],
    ) -> None:
        self.cohorts = list(dict.fromkeys(segment.cohort for segment in segments))
        engine = _find_engine(segments)
        self._mesh = engine.ranks.mesh if engine else None
        axes = engine.ranks.axes if engine else ()
        self._buckets = {segment.bucket for segment in segments if segment.bucket}
        self._scales = {b.loss_scale for b in self._buckets if b.loss_scale}
        self.skipped = False
        self._skips = bool(self._scales or downstream.scales)
        # The norm is also what shows an overflow.
        clips = clips or self._skips
        text = write_update(segments, self.cohorts, axes, clips, self._skips)
        if text not in programs:
            programs[text] = _compile(text, engine)
        self._function = programs[text].functions["update"]

        widths = [cohort.rule.settings for cohort in self.cohorts]
        self._settings = torch.zeros(sum(widths), dtype=torch.float64, device="cpu")
        self._limit = torch.zeros((), dtype=torch.float32, device="cpu")
        self._norm = torch.zeros_like(self._limit)
        self._inputs = list(torch.split(self._settings, widths)) + [self._limit] * clips
        self._symbols = []
        # Parameters in no bucket, and their input. Their tensors may change.
        self._loose: list[tuple[torch.Tensor, int]] = []
        for segment in segments:
            if segment.bucket is None:
                self._loose.append((segment.parameters[0], len(self._inputs)))
                pair = [segment.parameters[0]] * 2
            else:
                flats = segment.bucket.own, segment.bucket.get_gradients()
                pair = [flat[segment.own] for flat in flats]
            self._inputs += pair + get_state(segment)
            self._symbols.append(pair[0].numel())
        self._whole = [p for s in segments if not s.axis for p in s.parameters]

    def run(
        self, settings: Sequence[float], limit: float | None
    ) -> torch.Tensor | None:
        """Takes the cohorts' settings end to end. Returns the norm if it clips."""
        self._settings.copy_(self._settings.new_tensor(settings))
        self._limit.fill_(math.inf if limit is None else limit)
        inputs = self._inputs.copy()
        for parameter, index in self._loose:
            inputs[index : index + 2] = (
                parameter.contiguous(),
                _read_gradient(parameter),
            )
        function = self._function
        bound = [
            inputs[binding.number] if binding.role == "INPUT" else self._norm
            for binding in function.bindings
        ]
        function.executable.run("update", self._symbols, bound, [], 0, self._mesh)
        for parameter, index in self._loose:
            if inputs[index] is not parameter:
                parameter.copy_(inputs[index])
        for bucket in self._buckets:
            bucket.touch()
        torch.autograd.graph.increment_version(self._whole)
        self.skipped = self._skips and not math.isfinite(self._norm)
        downstream.note_step(self._scales, self.skipped)
        return None if limit is None else self._norm.clone()
