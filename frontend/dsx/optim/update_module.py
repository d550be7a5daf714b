"""Writes an optimizer's step as a module for dsx-opt.

The inputs are, in order: the settings of each cohort; the limit on the norm, if
there is one; then each segment's weights, gradients and state. Segment `i` has the
size symbol `si`. The one output, if there is a limit, is the norm; each tied segment
then has a further symbol, for how much of it this rank counts. A step that `skips`
needs a limit, and changes nothing if the norm is not finite.
"""

import itertools
from collections.abc import Sequence

import torch

from dsx.errors import Error
from dsx.optim.segments import Cohort, Segment

_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}


def _format_type(segment: Segment, number: int) -> str:
    dtype = segment.parameters[0].dtype
    if dtype not in _TYPES:
        raise Error(f"dsx.optim cannot update parameters of {dtype}; use torch.optim")
    splits = ", ".join(f"{axis}: split 0" for axis in segment.axes)
    layout = f"{{{splits}}}" if splits else ""
    return f"{_TYPES[dtype]}[s{number}]{layout}"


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

    def declare(name: str, type_: str) -> str:
        indices[name] = next(numbers)
        lines.append(
            f"{name} = dsx.input {{index = {indices[name]}, shared}} : {type_}"
        )
        return name

    for number, cohort in enumerate(cohorts):
        declare(f"%settings{number}", f"f64[{cohort.rule.settings}]")
    if clips:
        declare("%limit", "f32[]")
    types = [_format_type(segment, number) for number, segment in enumerate(segments)]
    operands = [
        [
            declare(f"%{key}{number}", types[number])
            for key in ("weight", "grad", *segment.cohort.rule.state)
        ]
        for number, segment in enumerate(segments)
    ]

    if clips:
        grads, counted = [names[1] for names in operands], types.copy()
        tied = [number for number, segment in enumerate(segments) if segment.is_tied]
        for symbol, number in enumerate(tied, start=len(segments)):
            counted[number] = _format_type(segments[number], symbol)
            lines.append(
                f"%counted{number} = dsx.slice {grads[number]} {{dim = 0, start = "
                f"#dsx.size<0>}} : ({types[number]}) -> {counted[number]}"
            )
            grads[number] = f"%counted{number}"
        lines.append(
            f"%norm = dsx.grad_norm {', '.join(grads)} "
            f": ({', '.join(counted)}) -> f32[]"
        )
        lines.append("%scale = dsx.clip_scale %norm, %limit : f32[]")
        lines.append("dsx.output %norm {index = 0} : f32[]")
    else:
        lines.append("%scale = dsx.constant {value = 1.0} : f32[]")
    if skips:
        largest = torch.finfo(torch.float32).max
        lines.append(f"%largest = dsx.constant {{value = {largest!r}}} : f32[]")
        lines.append("%finite = dsx.le %norm, %largest : (f32[], f32[]) -> i1[]")
    if any(cohort.rule.maximize for cohort in cohorts):
        lines.append("%ascent = dsx.neg %scale : f32[]")

    for segment, names, type_ in zip(segments, operands, types, strict=True):
        rule = segment.cohort.rule
        written = [names[0], *names[2:]]
        results = [f"%new_{name[1:]}" for name in written]
        settings = f"%settings{cohorts.index(segment.cohort)}"
        scale = "%ascent" if rule.maximize else "%scale"
        attributes = f" {{{rule.attributes}}}" if rule.attributes else ""
        lines.append(
            f"{', '.join(results)} = {rule.op} {settings}, {scale}, {', '.join(names)}"
            f"{attributes} : (f64[{rule.settings}], f32[], "
            f"{', '.join([type_] * len(names))}) -> {', '.join([type_] * len(results))}"
        )
        for result, name in zip(results, written, strict=True):
            kept = f"%kept_{name[1:]}" if skips else result
            if skips:
                lines.append(
                    f"{kept} = dsx.select %finite, {result}, {name} "
                    f": (i1[], {type_}, {type_}) -> {type_}"
                )
            lines.append(f"dsx.assign {kept} {{index = {indices[name]}}} : {type_}")

    header = "dsx.format = 1 : i64"
    if mesh:
        axes = ", ".join(f"{name} = {size}" for name, size in mesh)
        header += f", dsx.mesh = #dsx.mesh<{axes}>"
    body = "".join(f"    {line}\n" for line in lines)
    return f"module attributes {{{header}}} {{\n  dsx.func @update {{\n{body}  }}\n}}\n"
