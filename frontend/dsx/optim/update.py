"""An optimizer's step: written as a module, compiled, and bound to its tensors."""

import math
from collections.abc import Callable, Sequence

import torch

from dsx.capture.ir import SizeAttribute, Type, Value
from dsx.capture.update_builder import UpdateBuilder, make_vector
from dsx.errors import Error
from dsx.model.engine import Engine, list_engines
from dsx.native import devices
from dsx.native.compiler import compile_module
from dsx.native.program import Program
from dsx.optim.segments import Cohort, Segment
from dsx.options import Options
from dsx.state.holdings import writing
from dsx.state.loss_scale import LossScale, downstream

_SCALAR = Type(torch.float32, ())


def _declare(b: UpdateBuilder, segment: Segment, number: int) -> list[Value]:
    """Its weights, its gradients and its state."""
    rule, dtype = segment.cohort.rule, segment.parameters[0].dtype
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise Error(f"dsx.optim cannot update parameters of {dtype}; use torch.optim")
    usual = make_vector(dtype, number, segment.axes)
    if rule.compresses:
        usual = usual._replace(shape=(segment.size,))
    lengths = {"weight": None, "grad": None}
    return [
        b.input(
            usual if length is None else usual._replace(shape=(length,)),
            shared=True,
            offloaded=segment.is_offloaded(key),
        )
        for key, length in [
            *lengths.items(),
            *((k, segment.count_state(k)) for k in rule.state),
        ]
    ]


def _find_norm(
    b: UpdateBuilder, segments: Sequence[Segment], grads: list[Value]
) -> Value:
    tied = [number for number, segment in enumerate(segments) if segment.is_tied]
    for symbol, number in enumerate(tied, start=len(segments)):
        grad = grads[number]
        counted = make_vector(grad.dtype, symbol, grad.axes)
        grads[number] = b.one("slice", [grad], counted, dim=0, start=SizeAttribute(0))
    return b.one("grad_norm", grads, _SCALAR)


def _write_update(
    segments: Sequence[Segment],
    cohorts: Sequence[Cohort],
    mesh: Sequence[tuple[str, int]],
    clips: bool,
    skips: bool,
) -> str:
    """The step as a module for dsx-opt.

    The inputs are, in order: the settings of each cohort; the limit on the norm, if
    there is one; each segment's weights, gradients and state; then the 16-bit weights
    of those that keep them. Segment `i` has the size symbol `si`, unless it is
    compressed. The one output, if there is a limit, is the norm; each tied segment then
    has a further symbol, for how much of it this rank counts. A step that `skips` needs
    a limit, and changes nothing if the norm is not finite.
    """
    b = UpdateBuilder()
    settings = {
        cohort: b.input(Type(torch.float64, (cohort.rule.settings,)), shared=True)
        for cohort in cohorts
    }
    limit = b.input(_SCALAR, shared=True) if clips else None
    operands = [_declare(b, segment, number) for number, segment in enumerate(segments)]
    scale, finite = b.one("constant", [], _SCALAR, value=1.0), None
    if clips:
        norm = _find_norm(b, segments, [own[1] for own in operands])
        scale = b.one("clip_scale", [norm, limit], _SCALAR)
        if skips and any(segment.has_local_gradients for segment in segments):
            # The norm is the rank's own, and an overflow on one concerns all.
            mean = b.one("average", [norm], _SCALAR, axis="dp")
            norm = norm + b.one("sub", [mean, mean], _SCALAR)
        b.output(norm)
        finite = norm <= torch.finfo(torch.float32).max if skips else None
    for segment, own in zip(segments, operands, strict=True):
        rule, written = segment.cohort.rule, [own[0], *own[2:]]
        attributes: dict[str, object] = dict(rule.attributes)
        if rule.compresses:
            attributes["width"] = segment.block_width
            attributes["axis"] = "dp" if segment.data_ranks > 1 else None
        given = [settings[segment.cohort], -scale if rule.maximize else scale, *own]
        results = b.emit(rule.op, given, [old.type for old in written], attributes)
        for new, old in zip(results, written, strict=True):
            kept = b.one("select", [finite, new, old], old.type) if skips else new
            b.assign(old, kept)
            if old is own[0] and segment.narrowed is not None:
                narrow = old.type._replace(dtype=segment.narrowed.dtype)
                b.assign(b.input(narrow, shared=True), b.one("cast", [kept], narrow))
    return b.mlir(mesh)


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
    engine = next(engines, None)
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


def _compile(text: str, engine: Engine | None, device: torch.device) -> Program:
    if engine is None:
        options = Options(target=devices.find_target(device))
        return compile_module(text, options.to_json(), device)
    return engine.builder.compile_update(text)


def _read_gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient = parameter.grad
    assert gradient is not None
    return (gradient.to_dense() if gradient.is_sparse else gradient).contiguous()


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
        self._skips = bool(self._find_scales())
        # The norm is also what shows an overflow.
        clips = clips or self._skips
        text = _write_update(segments, self.cohorts, axes, clips, self._skips)
        if (text, self.device) not in programs:
            programs[text, self.device] = _compile(text, engine, self.device)
        self._function = programs[text, self.device].functions["update"]

        widths = [cohort.rule.settings for cohort in self.cohorts]
        # The cohorts' settings end to end, for the caller to fill.
        self.settings = torch.zeros(
            sum(widths), dtype=torch.float64, device=self.device
        )
        self._limit = self.settings.new_zeros((), dtype=torch.float32)
        self.norm = torch.zeros_like(self._limit)
        self._inputs = list(torch.split(self.settings, widths)) + [self._limit] * clips
        self._symbols = []
        # Where each segment's weights and gradients go. Those may move between steps.
        self._places: list[tuple[Segment, int]] = []
        for segment in segments:
            self._places.append((segment, len(self._inputs)))
            self._inputs += [self.norm, self.norm, *get_state(segment)]
            self._symbols.append(segment.size)
        self._inputs += [s.narrowed for s in segments if s.narrowed is not None]
        self._symbols += [
            size * segment.bucket.is_first_holder()
            for segment, size in zip(segments, self._symbols, strict=True)
            if segment.bucket and segment.is_tied and clips
        ]
        self._stepped = [p for s in segments for p in s.parameters]

    def _find_scales(self) -> set[LossScale]:
        return downstream.find_scales(
            bucket.gradients.loss_scale for bucket in self._buckets
        )

    def _launch(self) -> None:
        inputs = self._inputs.copy()
        for segment, index in self._places:
            if (bucket := segment.bucket) is not None:
                pair = bucket.own[segment.own], bucket.gradients.get()[segment.own]
            else:
                (parameter,) = segment.parameters
                pair = parameter.contiguous(), _read_gradient(parameter)
            inputs[index : index + 2] = pair
        function = self._function
        bound = [
            inputs[binding.number] if binding.role == "INPUT" else self.norm
            for binding in function.bindings
        ]
        function.executable.run("update", self._symbols, bound, [], 0, self.mesh)
        for segment, index in self._places:
            if segment.bucket is None and inputs[index] is not segment.parameters[0]:
                segment.parameters[0].copy_(inputs[index])

    def run(self, limit: float | None) -> torch.Tensor | bool:
        """Returns whether it took the step, which only the device may know."""
        self._limit.fill_(math.inf if limit is None else limit)
        with writing([m for bucket in self._buckets for m in bucket.aliased]):
            self._launch()
        for bucket in self._buckets:
            bucket.touch(narrowed_too=True)
        torch.autograd.graph.increment_version(self._stepped)
        if not self._skips:
            return True
        good = self.norm < math.inf
        downstream.note_step(self._find_scales(), good)
        return good
