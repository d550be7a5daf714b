"""Writes an optimizer's step as a module for dsx-opt.

The inputs are, in order: the settings of each cohort; the limit on the norm, if
there is one; then each segment's weights, gradients and state. Segment `i` has the
size symbol `si`, unless it is compressed. The one output, if there is a limit, is the
norm; each tied segment then has a further symbol, for how much of it this rank counts.
A step that `skips` needs a limit, and changes nothing if the norm is not finite.
"""

import itertools
from collections.abc import Sequence

import torch

from dsx.native.update_modules import format_element, write_module
from dsx.optim.segments import Cohort, Segment


def _format_type(segment: Segment, size: str | int) -> str:
    splits = ", ".join(f"{axis}: split 0" for axis in segment.axes)
    layout = f"{{{splits}}}" if splits else ""
    return f"{format_element(segment.parameters[0].dtype)}[{size}]{layout}"


def _list_types(segment: Segment, number: int) -> list[str]:
    """Those of its weights, its gradients and its state."""
    rule = segment.cohort.rule
    size = segment.size if rule.compresses else f"s{number}"
    lengths = [None, None, *map(segment.count_state, rule.state)]
    return [_format_type(segment, size if n is None else n) for n in lengths]


def _format_attributes(segment: Segment) -> str:
    rule = segment.cohort.rule
    attributes = [rule.attributes] if rule.attributes else []
    if rule.compresses:
        attributes.append(f"width = {segment.block_width}")
        attributes += ['axis = "dp"'] * (segment.data_ranks > 1)
    return f" {{{', '.join(attributes)}}}" if attributes else ""


def write_update(
    segments: Sequence[Segment],
    cohorts: Sequence[Cohort],
    mesh: Sequence[tuple[str, int]],
    clips: bool,
    skips: bool,
) -> str:
    lines = []
    numbers = itertools.count()
    indices = {}

    def declare(name: str, type_: str, offloaded: bool = False) -> str:
        flags = "shared, offloaded" if offloaded else "shared"
        indices[name] = next(numbers)
        lines.append(
            f"{name} = dsx.input {{index = {indices[name]}, {flags}}} : {type_}"
        )
        return name

    for number, cohort in enumerate(cohorts):
        declare(f"%settings{number}", f"f64[{cohort.rule.settings}]")
    if clips:
        declare("%limit", "f32[]")
    types = [_list_types(segment, number) for number, segment in enumerate(segments)]
    operands = [
        [
            declare(f"%{key}{number}", types[number][index], segment.is_offloaded(key))
            for index, key in enumerate(["weight", "grad", *segment.cohort.rule.state])
        ]
        for number, segment in enumerate(segments)
    ]

    if clips:
        grads, counted = [names[1] for names in operands], [own[1] for own in types]
        tied = [number for number, segment in enumerate(segments) if segment.is_tied]
        for symbol, number in enumerate(tied, start=len(segments)):
            counted[number] = _format_type(segments[number], f"s{symbol}")
            lines.append(
                f"%counted{number} = dsx.slice {grads[number]} {{dim = 0, start = "
                f"#dsx.size<0>}} : ({types[number][1]}) -> {counted[number]}"
            )
            grads[number] = f"%counted{number}"
        lines.append(
            f"%norm = dsx.grad_norm {', '.join(grads)} "
            f": ({', '.join(counted)}) -> f32[]"
        )
        lines.append("%scale = dsx.clip_scale %norm, %limit : f32[]")
    else:
        lines.append("%scale = dsx.constant {value = 1.0} : f32[]")
    norm = "%norm"
    if skips and any(segment.has_local_gradients for segment in segments):
        # The norm is the rank's own, and an overflow on one concerns all.
        norm = "%poisoned"
        lines += [
            '%mean = dsx.average %norm {axis = "dp"} : f32[]',
            "%zero_or_nan = dsx.sub %mean, %mean : f32[]",
            "%poisoned = dsx.add %norm, %zero_or_nan : f32[]",
        ]
    if clips:
        lines.append(f"dsx.output {norm} {{index = 0}} : f32[]")
    if skips:
        largest = torch.finfo(torch.float32).max
        lines.append(f"%largest = dsx.constant {{value = {largest!r}}} : f32[]")
        lines.append(f"%finite = dsx.le {norm}, %largest : (f32[], f32[]) -> i1[]")
    if any(cohort.rule.maximize for cohort in cohorts):
        lines.append("%ascent = dsx.neg %scale : f32[]")

    for segment, names, own in zip(segments, operands, types, strict=True):
        rule = segment.cohort.rule
        written, kinds = [names[0], *names[2:]], [own[0], *own[2:]]
        results = [f"%new_{name[1:]}" for name in written]
        settings = f"%settings{cohorts.index(segment.cohort)}"
        scale = "%ascent" if rule.maximize else "%scale"
        lines.append(
            f"{', '.join(results)} = {rule.op} {settings}, {scale}, {', '.join(names)}"
            f"{_format_attributes(segment)} : (f64[{rule.settings}], f32[], "
            f"{', '.join(own)}) -> {', '.join(kinds)}"
        )
        for result, name, type_ in zip(results, written, kinds, strict=True):
            kept = f"%kept_{name[1:]}" if skips else result
            if skips:
                lines.append(
                    f"{kept} = dsx.select %finite, {result}, {name} "
                    f": (i1[], {type_}, {type_}) -> {type_}"
                )
            lines.append(f"dsx.assign {kept} {{index = {indices[name]}}} : {type_}")

    return write_module(lines, mesh)
