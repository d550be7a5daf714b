"""An optimizer's step, compiled and bound to its tensors."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from dsx.errors import Error
from dsx.model.engine import Engine, list_engines
from dsx.model.reproducibility import refuse
from dsx.native import devices
from dsx.native.compiler import compile_module
from dsx.native.determinism import deterministic
from dsx.native.program import Program
from dsx.optim.segments import Segment
from dsx.optim.step_module import Moving, StepModule
from dsx.options import Options
from dsx.state.holdings import writing
from dsx.state.loss_scale import LossScale, downstream


def _find_engine(segments: Sequence[Segment]) -> Engine | None:
    """A model whose ranks hold the other parts of the split segments, or if none is
    split, any model that they belong to."""
    split = {s.bucket.ranks for s in segments if s.bucket and s.axes}
    if len({ranks.axes for ranks in split}) > 1:
        raise Error(
            "these parameters belong to models with different meshes; "
            "give each model an optimizer of its own"
        )
    owners = split or {s.bucket.ranks for s in segments if s.bucket}
    engines = (engine for engine in list_engines() if engine.ranks in owners)
    engine = max(engines, key=lambda each: each.options.reproducible, default=None)
    if split and engine is None:
        raise Error("the compiled model that these parameters belong to is gone")
    return engine


def _find_device(segments: Sequence[Segment]) -> torch.device:
    found = {segment.parameters[0].device for segment in segments}
    if len(found) > 1:
        raise Error(
            f"these parameters are on {' and '.join(sorted(map(str, found)))}; "
            "give those of each device an optimizer of their own"
        )
    return found.pop()


def _compile(
    text: str, engine: Engine | None, device: torch.device, by_rank: bool
) -> Program:
    if engine is None:
        options = Options(target=devices.find_target(device))
        return compile_module(text, options.to_json(), device)
    return engine.builder.compile_update(text, by_rank)


def _find_weights_and_gradients(segment: Segment) -> tuple[torch.Tensor, torch.Tensor]:
    if (bucket := segment.bucket) is not None:
        return bucket.own[segment.own], bucket.gradients.get()[segment.own]
    (parameter,) = segment.parameters
    gradient = parameter.grad
    assert gradient is not None
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    return parameter.contiguous(), gradient.contiguous()


class Update:
    """`get_state` gives a segment's flat state; `programs` is a cache."""

    def __init__(
        self,
        segments: list[Segment],
        clips: bool,
        get_state: Callable[[Segment], list[torch.Tensor]],
        programs: dict[tuple[str, torch.device], Program],
    ) -> None:
        self.cohorts = list(dict.fromkeys(segment.cohort for segment in segments))
        engine = _find_engine(segments)
        self.mesh = engine.ranks.mesh if engine else None
        axes = engine.ranks.axes if engine else ()
        self._buckets = list(dict.fromkeys(s.bucket for s in segments if s.bucket))
        self.device = _find_device(segments)
        self._is_reproducible = bool(engine and engine.options.reproducible)
        if self._is_reproducible and any(cohort.rule.coded for cohort in self.cohorts):
            raise refuse(
                "state_bits=8 scales by blocks of a rank's piece", "use state_bits=32"
            )
        self._skips = bool(self._find_scales())
        widths = [cohort.rule.settings for cohort in self.cohorts]
        # The cohorts' settings end to end, for the caller to fill.
        self.settings = torch.zeros(
            sum(widths), dtype=torch.float64, device=self.device
        )
        self._limit = self.settings.new_zeros((), dtype=torch.float32)
        self.norm = torch.zeros_like(self._limit)
        settings = dict(
            zip(self.cohorts, torch.split(self.settings, widths), strict=True)
        )
        # The norm is also what shows an overflow.
        limit = self._limit if clips or self._skips else None
        module = StepModule(segments, settings, limit, self._skips, axes, get_state)
        if (key := (module.text, self.device)) not in programs:
            by_rank = any(cohort.rule.needs_matrices for cohort in self.cohorts)
            programs[key] = _compile(module.text, engine, self.device, by_rank)
        self._function = programs[key].functions["update"]
        self._segments, self._symbols = segments, module.symbols
        self._bound = [
            module.inputs[binding.number] if binding.role == "INPUT" else self.norm
            for binding in self._function.bindings
        ]
        self._stepped = [p for s in segments for p in s.parameters]

    def _find_scales(self) -> set[LossScale]:
        return downstream.find_scales(
            bucket.gradients.loss_scale for bucket in self._buckets
        )

    def _launch(self) -> None:
        pairs = list(map(_find_weights_and_gradients, self._segments))

        def find(moving: Moving) -> torch.Tensor:
            whole = pairs[moving.segment][moving.is_gradient]
            return moving.span.cut(whole) if moving.span else whole

        bound = [find(x) if isinstance(x, Moving) else x for x in self._bound]
        self._function.executable.run("update", self._symbols, bound, [], 0, self.mesh)
        for segment, (weights, _) in zip(self._segments, pairs, strict=True):
            if segment.bucket is None and weights is not segment.parameters[0]:
                segment.parameters[0].copy_(weights)

    def run(self, limit: float | None) -> torch.Tensor | bool:
        """Returns whether it took the step, which only the device may know."""
        self._limit.fill_(math.inf if limit is None else limit)
        with (
            writing([m for bucket in self._buckets for m in bucket.aliased]),
            deterministic(self.device) if self._is_reproducible else nullcontext(),
        ):
            self._launch()
        for bucket in self._buckets:
            bucket.touch(narrowed_too=True)
        torch.autograd.graph.increment_version(self._stepped)
        if not self._skips:
            return True
        good = self.norm < math.inf
        downstream.note_step(self._find_scales(), good)
        return good
