"""The mistakes that a pass could make, each at every place where it would do harm.

A fault is a generator of pairs: an op that names the place, and a function that gives
the faulty module.
"""

import itertools
import re
from functools import partial

from faults.generic_ir import Op, edit, get_layout, list_types, with_layout

REDUCTIONS = ("all_reduce", "reduce_scatter")


class Module:
    def __init__(self, lines):
        self.lines = lines
        self.ops = [line for line in lines if isinstance(line, Op)]
        self.types = list_types(lines)
        self.definitions = {op.result: op for op in self.ops}
        self.waits = {op.operands[0]: op for op in self.find("wait")}
        self.positions = {id(op): at for at, op in enumerate(self.ops)}
        mesh = re.search(r"#dsx.mesh<(.*?)>", "".join(lines[-2:]))[1]
        self.axes = re.findall(r"(\w+) =", mesh)

    def find(self, *names):
        return [op for op in self.ops if op.name in names]

    def find_collectives(self, *names):
        starts = [op for op in self.ops if op.result in self.waits]
        return [
            (s, self.waits[s.result]) for s in starts if not names or s.name in names
        ]

    def define(self, value):
        return self.definitions[value.partition("#")[0]]

    def comes_before(self, first, second):
        return self.positions[id(first)] < self.positions[id(second)]

    def plan(self, place, replaced, renamed=()):
        return place, partial(edit, self.lines, replaced, renamed)

    def plan_removal(self, start, wait, also=()):
        replaced = [(start, []), (wait, []), *also]
        return self.plan(start, replaced, {wait.result: start.operands[0]})

    def list_pairs(self, ops):
        pairs = itertools.combinations(ops, 2)
        return [(a, b) for a, b in pairs if a.function == b.function]


def _is_activation(op):
    return "activation" in op.attributes


def _get_shape(type_):
    return re.search(r"\[.*\]", type_)[0]


def drop_reduction(module):
    for start, wait in module.find_collectives("all_reduce"):
        yield module.plan_removal(start, wait)


def forget_pending_sum(module):
    """The reduction is gone, and no type says that it is due."""
    for start, wait in module.find_collectives("all_reduce"):
        axis, terms, pending = start.get("axis"), {}, [start.operands[0]]
        while pending:
            value = pending.pop()
            if get_layout(module.types[value], axis) == "partial":
                op = module.define(value)
                terms[id(op)] = op
                pending += op.operands
        relabelled = [
            (op, [op.but(types=tuple(with_layout(t, axis, None) for t in op.types))])
            for op in terms.values()
        ]
        yield module.plan_removal(start, wait, relabelled)


def keep_own_term(module):
    """A rank cuts its piece from its own term in place of a reduce-scatter."""
    for start, wait in module.find_collectives("reduce_scatter"):
        split = re.search(r"dim (\d+)", start.attributes)
        where = f" <{{dim = {split[1] if split else 0} : i64, start = #dsx.size<0>}}>"
        own = Op("slice", start.operands, where, wait.types, wait.result)
        yield module.plan(start, [(start, []), (wait, [own])])


def double_reduction(module):
    for start, wait in module.find_collectives(*REDUCTIONS):
        kept = "activation, " * _is_activation(start)
        again = Op(
            "all_reduce",
            (wait.result,),
            f' <{{{kept}axis = "{start.get("axis")}"}}>',
            start.types,
            "%again",
        )
        twice = wait.but(operands=("%again",), result="%twice")
        yield module.plan(
            start, [(wait, [wait, again, twice])], {wait.result: "%twice"}
        )


def drop_gradient(module):
    for op in module.find("accumulate", "accumulate_local"):
        yield module.plan(op, [(op, [])])


def double_gradient(module):
    for op in module.find("accumulate"):
        yield module.plan(op, [(op, [op, op])])


def drop_exchange(module):
    """Ranks keep stale weights."""
    for start, wait in module.find_collectives("refresh"):
        target = f" <{{target = {start.get('target')}}}>"
        stale = Op("read", (), target, wait.types, wait.result)
        yield module.plan(start, [(start, []), (wait, [stale])])


def swap_kinds(module):
    for start, _ in module.find_collectives("all_reduce"):
        yield module.plan(start, [(start, [start.but(name="replicate")])])


def swap_axes(module):
    for start, _ in module.find_collectives():
        for axis in module.axes:
            if start.get("axis") not in (None, axis):
                yield module.plan(start, [(start, [start.set("axis", axis)])])


def swap_buckets(module):
    """Two buckets of one size each get what was gathered or reduced for the other."""
    ends = module.find("read", "refresh", "accumulate")
    for first, second in module.list_pairs(ends):
        alike = [
            (op.name, op.types, [module.types[each] for each in op.operands])
            for op in (first, second)
        ]
        if alike[0] == alike[1] and first.get("target") != second.get("target"):
            yield module.plan(
                first,
                [
                    (first, [first.set("target", second.get("target"))]),
                    (second, [second.set("target", first.get("target"))]),
                ],
            )


def swap_turns(module):
    """A bucket is gathered after the next, unlike on a rank that compiled apart."""
    gathers = [
        (start, module.define(start.operands[0]) if start.operands else None)
        for start, _ in module.find_collectives("all_gather", "refresh")
        if not _is_activation(start)
    ]
    for (first, source), (second, read) in itertools.pairwise(gathers):
        direct = all(op is None or op.name == "read" for op in (source, read))
        if direct and first.function == second.function and read is not source:
            moved = [
                op for op in (read, second) if op and module.comes_before(first, op)
            ]
            yield module.plan(
                first, [(first, [*moved, first]), *((m, []) for m in moved)]
            )


def swap_table_steps(module):
    """One rank of a pipeline sends, or receives, two messages in the wrong order."""
    for line in module.lines:
        found = isinstance(line, str) and re.search(r'steps = "(.*?)"', line)
        steps = found[1].split() if found else []
        for a, b in itertools.combinations(range(len(steps)), 2):
            if steps[a][0] in "<>" and steps[a].split(".")[0] == steps[b].split(".")[0]:
                swapped = list(steps)
                swapped[a], swapped[b] = steps[b], steps[a]
                faulty = line.replace(found[1], " ".join(swapped))
                yield module.plan(f"{steps[a]} and {steps[b]}", [(line, [faulty])])


def drop_message(module):
    for op in module.find("send"):
        yield module.plan(op, [(op, [])])


def drop_wait(module):
    """What the collective was given is used in place of its result."""
    for start, wait in module.find_collectives():
        given = [module.types[each] for each in start.operands[:1]]
        if given and _get_shape(given[0]) == _get_shape(wait.types[0]):
            yield module.plan(start, [(wait, [])], {wait.result: start.operands[0]})


def double_wait(module):
    for start, wait in module.find_collectives():
        yield module.plan(start, [(wait, [wait, wait.but(result="%twice")])])


def read_in_flight(module):
    """Weights are read where a refresh is still writing them."""
    for start, wait in module.find_collectives("refresh"):
        target = f" <{{target = {start.get('target')}}}>"
        early = Op("read", (), target, wait.types, "%early")
        yield module.plan(start, [(wait, [early, wait])], {wait.result: "%early"})


FAULTS = (
    drop_reduction,
    forget_pending_sum,
    keep_own_term,
    double_reduction,
    drop_gradient,
    double_gradient,
    drop_exchange,
    swap_kinds,
    swap_axes,
    swap_buckets,
    swap_turns,
    swap_table_steps,
    drop_message,
    drop_wait,
    double_wait,
    read_in_flight,
)
