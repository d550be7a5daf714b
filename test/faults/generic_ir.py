"""IR in MLIR's generic form, as a list of lines that can be edited.

Operands take their types from their definitions, so no edit fails merely to parse.
"""

import dataclasses
import re

_OP = re.compile(r'\s*(?:(%\w+)(?::\d+)? = )?"dsx\.(\w+)"\((.*?)\)(.*?) : \((.*)')
_TYPE = re.compile(r"!dsx\.(?:tensor|token)<[^<>]*>")


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    operands: tuple[str, ...]
    attributes: str
    types: tuple[str, ...]
    result: str | None = None
    function: str = ""

    def get(self, attribute):
        found = re.search(rf'\b{attribute} = "?([^,}}" ]+)', self.attributes)
        return found and found[1]

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def set(self, attribute, value):
        pattern = rf'(\b{attribute} = "?)[^,}}" ]+'
        return self.but(attributes=re.sub(pattern, rf"\g<1>{value}", self.attributes))


def parse(text):
    """An `Op` for each op in a function, and the text of each other line."""
    lines, function = [], ""
    for line in text.splitlines():
        found = _OP.fullmatch(line)
        if start := re.search(r'"dsx.func".*sym_name = "(\w+)"', line):
            function = start[1]
        elif line.strip().startswith("})"):
            function = ""
        if not found or not function:
            lines.append(line)
            continue
        result, name, operands, attributes, signature = found.groups()
        types = tuple(_TYPE.findall(signature.partition(" -> ")[2]))
        operands = tuple(filter(None, operands.split(", ")))
        lines.append(Op(name, operands, attributes, types, result, function))
    return lines


def list_types(lines):
    types = {}
    for op in lines:
        for number, each in enumerate(op.types if isinstance(op, Op) else ()):
            types[op.result if len(op.types) == 1 else f"{op.result}#{number}"] = each
    return types


def write(lines):
    types = list_types(lines)

    def write_op(op):
        results = f"{op.result}:{len(op.types)} = " if op.types else ""
        given = ", ".join(types[operand] for operand in op.operands)
        return (
            f'{results}"dsx.{op.name}"({", ".join(op.operands)}){op.attributes} : '
            f"({given}) -> ({', '.join(op.types)})"
        )

    return "\n".join(write_op(x) if isinstance(x, Op) else x for x in lines) + "\n"


def edit(lines, replaced, renamed=()):
    """With each op in `replaced` giving way to a list of ops. The others use the new
    value for each that `renamed` has."""
    renamed = dict(renamed)
    by_identity = {id(op): ops for op, ops in replaced}
    edited = []
    for line in lines:
        if id(line) in by_identity:
            edited += by_identity[id(line)]
        elif isinstance(line, Op) and not renamed.keys().isdisjoint(line.operands):
            operands = tuple(renamed.get(each, each) for each in line.operands)
            edited.append(line.but(operands=operands))
        else:
            edited.append(line)
    return edited


def get_layout(type_, axis):
    found = re.search(rf"[{{ ]{re.escape(axis)}: ([^,}}]+)", type_)
    return found and found[1]


def with_layout(type_, axis, layout):
    """The type lying otherwise along `axis`, where None is replicated."""
    shape, _, rest = type_.removesuffix(">").removesuffix("}").partition("{")
    entries = dict(entry.split(": ") for entry in rest.split(", ") if entry)
    entries[axis] = layout
    listed = ", ".join(f"{a}: {how}" for a, how in sorted(entries.items()) if how)
    return f"{shape}{{{listed}}}>" if listed else f"{shape}>"
