"""Writes an optimizer's step as a module for dsx-opt.

The inputs are, in order: the settings of each cohort; the limit on the norm, if
there is one; then each segment's weights, gradients and state. Segment `i` has the
size symbol `si`, unless it is compressed. The one output, if there is a limit, is the
norm; each tied segment then has a further symbol, for how much of it this rank counts.
A step that `skips` needs a limit, and changes nothing if the norm is not finite.
"""

from collections.abc import Sequence

import torch

from dsx.capture.ir import SizeAttribute, Type, Value
from dsx.capture.update_builder import UpdateBuilder, make_vector
from dsx.errors import Error
from dsx.optim.segments import Cohort, Segment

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


def write_update(
    segments: Sequence[Segment],
    cohorts: Sequence[Cohort],
    mesh: Sequence[tuple[str, int]],
    clips: bool,
    skips: bool,
) -> str:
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
            b.assign(
                old, b.one("select", [finite, new, old], old.type) if skips else new
            )
    return b.mlir(mesh)
