"""Every op, with each dimension of each operand and result pinned to a split, gives
what it gives whole. Where its rule promises to follow a split, nothing is gathered.

The pins are generated: even and uneven cuts, empty pieces, granules, several
segments, reversed ones and repeats.
"""

import dataclasses
import json
import random
import re
import subprocess

import pytest
import torch

from dsx.distributed.ranks import Ranks
from dsx.native.compiler import DSX_OPT, compile_module
from dsx.native.program import Axis
from dsx.options import Options
from eager import count_ranks
from launch import launch
from splitting import naming


@dataclasses.dataclass
class Case:
    """`follows` has, for each operand and result, the digits of the dimensions that
    the rule splits. Integers are drawn below `limit`. An op `in_backward` takes
    cotangents. One among two sp ranks gives its operand `rolled` by so many rows."""

    op: str
    operands: str
    results: str
    follows: str
    limit: int = 2
    granule: int = 1
    in_backward: bool = False
    rolled: int | None = None

    @property
    def ports(self):
        return re.findall(r"\w+\[[^]]*\]", f"{self.operands} {self.results}")

    @property
    def arity(self):
        return self.operands.count("[")


def aten(name, *args, flags=""):
    listed = ", ".join(a if isinstance(a, str) else f"#dsx.operand<{a}>" for a in args)
    return f'aten {{op = "aten::{name}", args = [{listed}]{flags}}}'


M, I1 = "f32[6, 7]", "i1[6, 7]"
Q, KV, LSE = "f32[5, 8, 3, 4]", "f32[5, 4, 3, 4]", "f32[5, 8, 3]"
ONE, BIAS = "f32[5, 1, 3, 4]", "f32[1, 8, 3, 3]"
DROP = "{scale = 0.5, causal, dropout = 0.3, stream = 0}"
UNARY = "neg abs exp log sqrt rsqrt sigmoid tanh erf sin cos floor"
CASES = [
    *(Case(op, M, M, "01 01") for op in UNARY.split()),
    *(Case(op, f"{M} f32[7]", M, "01 0 01") for op in ("add", "sub", "mul", "div")),
    *(Case(op, f"f32[6, 1] {M}", M, "0 01 01") for op in ("pow", "max", "min")),
    *(Case(op, f"{M} {M}", I1, "01 01 01") for op in ("eq", "ne", "lt", "le")),
    *(Case(op, f"{I1} {I1}", I1, "01 01 01") for op in ("and", "or")),
    Case("not", I1, I1, "01 01"),
    Case("cast", M, "f64[6, 7]", "01 01"),
    Case("select", f"i1[7] {M} f32[]", M, "0 01 - 01"),
    Case("constant {value = 2.0}", "", M, "01"),
    Case("iota {dim = 1}", "", "i64[6, 7]", "01"),
    Case("random {stream = 3}", "", "f32[5, 6, 7]", "012"),
    Case("broadcast", "f32[6, 1]", "f32[5, 6, 7]", "0 012"),
    Case(
        "transpose {permutation = array<i64: 2, 0, 1>}",
        "f32[5, 6, 7]",
        "f32[7, 5, 6]",
        "012 012",
    ),
    Case("reshape", "f32[5, 6, 7]", "f32[30, 7]", "012 1"),
    Case("reshape", "f32[4, 18]", "f32[4, 3, 6]", "0 012"),
    Case("slice {dim = 1, start = #dsx.size<4>}", "f32[5, 12]", "f32[5, 4]", "0 0"),
    Case("concat {dim = 1}", "f32[5, 4] f32[5, 8]", "f32[5, 12]", "0 0 0"),
    Case(
        'reduce {kind = "sum", dims = array<i64: 0, 2>}',
        "f32[5, 6, 7]",
        "f32[1, 6, 1]",
        "012 1",
    ),
    Case('reduce {kind = "max", dims = array<i64: 1>}', M, "f32[6, 1]", "0 0"),
    Case("matmul", f"f32[5, 6] {M} f32[7]", "f32[5, 7]", "01 01 0 01"),
    Case("matmul", "f32[4, 5, 6] f32[4, 6, 7]", "f32[4, 5, 7]", "012 012 012"),
    Case("embedding", "f32[11, 6] i64[4, 5]", "f32[4, 5, 6]", "01 01 012", 11),
    Case(
        "embedding_grad {padding = 7}",
        "f32[4, 5, 6] i64[4, 5] f32[11, 6]",
        "f32[11, 6]",
        "012 01 01 01",
        11,
    ),
    Case(
        "cross_entropy {ignore = 3}", "f32[9, 7] i64[9]", "f32[9] f32[9]", "01 0 0 0", 7
    ),
    Case(
        "cross_entropy_grad {ignore = 3}",
        "f32[9] f32[9] f32[9, 7] i64[9]",
        "f32[9, 7]",
        "0 0 01 0 01",
        7,
    ),
    Case(
        f"attention {DROP}",
        f"{Q} {KV} {KV} i1[5, 1, 1, 3]",
        f"{Q} {LSE}",
        "01 01 01 0 01 01",
        granule=2,
    ),
    Case(f"attention {DROP}", f"{Q} {ONE} {ONE}", f"{Q} {LSE}", "01 0 0 01 01"),
    Case(
        f"attention_grad {DROP}",
        f"{Q} {Q} {LSE} {Q} {ONE} {ONE} {BIAS}",
        f"{Q} {ONE} {ONE} {BIAS}",
        "01 01 01 01 0 0 1 01 0 0 1",
    ),
    Case(aten("softplus", 0, "1", "20", flags=", elementwise"), M, M, "01 01"),
    Case(aten("topk", 0, "2", "-1", "true", "true"), M, "f32[6, 2] i64[6, 2]", "0 0 0"),
    Case(aten("gather", 0, "1", 1, "false"), f"{M} i64[6, 2]", "f32[6, 2]", "0 0 0", 7),
    Case(
        aten("scatter_add", 0, "1", 1, 2), f"{M} i64[6, 2] f32[6, 2]", M, "0 0 0 0", 7
    ),
    Case(aten("scatter.value", 0, "1", 1, "2.0"), f"{M} i64[6, 2]", M, "0 0 0", 7),
    *(Case(aten(op, 0, "0", "unit"), M, M, "1 1") for op in ("cumsum", "cumprod")),
    *(
        Case(aten(op, 0, "1", "true"), M, "i64[6, 1]", "0 0")
        for op in ("argmax", "argmin")
    ),
    *(
        Case(aten(op, 0, "1", "true"), M, "f32[6, 1] i64[6, 1]", "0 0 0")
        for op in ("max.dim", "min.dim")
    ),
    Case("reached", f"{M} f32[5]", M, "01 - 01", in_backward=True),
    Case(aten("flip", 0, "[0, 1]"), M, M, "- -"),
    Case("grouped_matmul", "f32[9, 6] f32[3, 6, 7] i64[3]", "f32[9, 7]", "1 12 - 1", 4),
    Case(
        "grouped_matmul_grad",
        "f32[9, 6] f32[9, 7] i64[3]",
        "f32[3, 6, 7]",
        "1 1 - 12",
        4,
    ),
]

# Sorted rows mean something only between a dispatch and its combine.
EXPERTS = """
%order, %counts = dsx.route %x1 : (i64[9]) -> i64[9], i64[3]
%sorted = dsx.dispatch %x0, %order : (f32[9, 6], i64[9]) -> f32[9, 6]
%products = dsx.grouped_matmul %sorted, %x2, %counts
    : (f32[9, 6], f32[3, 6, 7], i64[3]) -> f32[9, 7]
%y0 = dsx.combine %products, %order : (f32[9, 7], i64[9]) -> f32[9, 7]
%y1 = dsx.grouped_matmul_grad %sorted, %products, %counts
    : (f32[9, 6], f32[9, 7], i64[3]) -> f32[3, 6, 7]
"""
CASES.append(
    Case(
        EXPERTS,
        "f32[9, 6] i64[9] f32[3, 6, 7]",
        "f32[9, 7] f32[3, 6, 7]",
        "0 0 - 0 -",
        4,
    )
)

# What the pass for sp leaves to the one for tp, on a rank's half of the rows.
HALF = "f32[3, 8, 7]{sp: varying}"
OWN_ROWS = f"""
%own = dsx.slice %x0 {{dim = 0, start = #dsx.size<3*sp>}} : (f32[6, 8, 7]) -> {HALF}"""
ROWS, COLUMNS = (
    "#dsx.split<sp = 2, dim 0, [2 of 3]>",
    "#dsx.split<sp = 2, dim 1, [2 of 4]>",
)
TRADE = f"""{OWN_ROWS}
%traded = dsx.reshard %own {{axis = "sp", from = {ROWS}, to = {COLUMNS}}}
    : ({HALF}) -> f32[6, 4, 7]{{sp: varying}}
%y0 = dsx.reshard %traded {{axis = "sp", from = {COLUMNS}}}
    : (f32[6, 4, 7]{{sp: varying}}) -> f32[6, 8, 7]
"""
ROTATE = f"""{OWN_ROWS}
%passed = dsx.rotate %own {{axis = "sp"}} : {HALF}
%y0 = dsx.reshard %passed {{axis = "sp", from = {ROWS}}} : ({HALF}) -> f32[6, 8, 7]
"""
REPEATS = """
%apart = dsx.reshape %x0 : (f32[24, 7]) -> f32[6, 4, 7]
%own = dsx.slice %apart {dim = 1, start = #dsx.size<2*sp>}
    : (f32[6, 4, 7]) -> f32[6, 2, 7]{sp: varying}
%rows = dsx.reshape %own : (f32[6, 2, 7]{sp: varying}) -> f32[12, 7]{sp: varying}
%y0 = dsx.reshard %rows
    {axis = "sp", from = #dsx.split<sp = 2, dim 0, [2 of 2] times 6>}
    : (f32[12, 7]{sp: varying}) -> f32[24, 7]
"""
MOVES = [
    Case(TRADE, "f32[6, 8, 7]", "f32[6, 8, 7]", "2 2", rolled=0),
    Case(ROTATE, "f32[6, 8, 7]", "f32[6, 8, 7]", "12 12", rolled=3),
    Case(REPEATS, "f32[24, 7]", "f32[24, 7]", "01 01", granule=4, rolled=0),
]


def get_shape(type_):
    return json.loads(type_[type_.index("[") :])


def list_cuts(size, granule, draw):
    """The plain cut, and then stranger ones."""
    yield (
        f"[{size // granule} of {granule}]" if size % granule == 0 else f"[{size} of 1]"
    )
    first = draw.choice([4, draw.randrange(1, size)]) if size > 4 else 1
    yield f"[{first} of 1, {size - first} of 1{draw.choice(['', ' reversed'])}]"
    if divisors := [d for d in range(2, size) if size % d == 0]:
        d = draw.choice(divisors)
        yield f"[{size // d} of {d}]"
        yield f"[{size // d} of 1] times {d}"


def list_pins(case, ranks):
    """Each is a port, its split, and whether the op must follow that."""
    draw = random.Random(f"{case.op} {ranks}")
    for port, (type_, follows) in enumerate(
        zip(case.ports, case.follows.split(), strict=True)
    ):
        for dim, size in enumerate(get_shape(type_)):
            granule = case.granule if size in (8, 24) else 1
            for number, cut in enumerate(
                list_cuts(size, granule, draw) if size > 1 else ()
            ):
                split = f"#dsx.split<tp = {ranks}, dim {dim}, {cut}>"
                yield port, split, number == 0 and str(dim) in follows


def write_op(case):
    if "\n" in case.op:
        return case.op
    name, _, attributes = case.op.partition(" ")
    names = [f"%x{i}" for i in range(case.arity)]
    results = [f"%y{i}" for i in range(len(case.ports) - case.arity)]
    return (
        f"{', '.join(results)} = dsx.{name} {', '.join(names)} {attributes} : "
        f"({', '.join(case.ports[: case.arity])}) -> "
        f"{', '.join(case.ports[case.arity :])}"
    )


def write_module(case, pins):
    """A copy of the op for each pin."""
    forward, lines, outputs = [], [], 0
    reads, writes = (
        ("cotangent", "input_grad") if case.in_backward else ("input", "output")
    )
    for copy, (pinned, split, _) in enumerate(pins):
        before, after = [], []
        for port, type_ in enumerate(case.ports):
            is_operand = port < case.arity
            name = f"%x{port}" if is_operand else f"%y{port - case.arity}"
            pin = f"dsx.pin %v{port} {{split = {split}}} : {type_}"
            if is_operand:
                index = copy * case.arity + port
                edge = f"{{index = {index}}} : {type_}"
                if case.in_backward:
                    forward.append(f"%i{index} = dsx.input {edge}")
                    forward.append(f"dsx.output %i{index} {edge}")
                source = f"dsx.{reads} {edge}"
                before += (
                    [f"%v{port} = {source}", f"{name} = {pin}"]
                    if port == pinned
                    else [f"{name} = {source}"]
                )
                continue
            if port == pinned:
                after.append(f"%p{port} = {pin.replace(f'%v{port}', name)}")
                name = f"%p{port}"
            index = copy * case.arity if case.in_backward else outputs
            after.append(f"dsx.{writes} {name} {{index = {index}}} : {type_}")
            outputs += 1
        text = "\n".join([*before, write_op(case), *after])
        lines.append(re.sub(r"%\w+", rf"\g<0>_{copy}", text))
    body = "\n".join(forward + lines)
    mesh = "" if case.rolled is None else ", dsx.mesh = #dsx.mesh<sp = 2>"
    step = f"dsx.func @step {{\n{body}\n}}"
    return f"module attributes {{dsx.format = 1{mesh}}} {{ {step} }}"


def draw_tensor(type_, limit):
    shape = get_shape(type_)
    if type_.startswith("f32"):
        return torch.rand(shape) + 0.5
    return (
        torch.randint(limit, shape)
        if type_.startswith("i64")
        else torch.rand(shape) < 0.7
    )


def run(case, program, inputs, mesh):
    name, reads, writes = (
        ("backward", "COTANGENT", "INPUT_GRAD")
        if case.in_backward
        else ("forward", "INPUT", "OUTPUT")
    )
    function = program.functions[name]
    tensors = [
        inputs[binding.number % len(inputs)]
        if binding.role == reads
        else torch.full(shape, 3).to(binding.dtype)
        for binding, shape in zip(function.bindings, function.shapes(()), strict=True)
    ]
    function.executable.run(name, [], tensors, [], 7, mesh)
    return [
        tensors[function.positions[writes, n]] for n in sorted(function.numbers(writes))
    ]


def run_whole(case, inputs):
    if case.rolled is not None:
        return [inputs[0].roll(case.rolled, 0)]
    whole = compile_module(write_module(case, [(-1, "", False)]), Options().to_json())
    return run(case, whole, inputs, None)


def compare_with_whole(cases, sp=1):
    tp = count_ranks() // sp
    options = Options(tp=tp)
    ranks = Ranks(Options(sp=sp, tp=tp))
    ranks.arrange([Axis("sp", sp)] * (sp > 1) + [Axis("tp", tp)])
    for case in cases:
        torch.manual_seed(0)
        inputs = [draw_tensor(type_, case.limit) for type_ in case.ports[: case.arity]]
        expected = run_whole(case, inputs)
        assert expected
        pins = list(list_pins(case, tp))
        with naming(case.op):
            program = compile_module(write_module(case, pins), options.to_json())
            program.executable.set_rank(ranks.index)
            found = iter(run(case, program, inputs, ranks.mesh))
        for pin in pins:
            for wanted in expected:
                with naming((case.op, pin)):
                    torch.testing.assert_close(
                        next(found), wanted, rtol=1e-5, atol=1e-5
                    )


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.full), 3])
def test_an_op_split_in_any_way_equals_the_op_whole(ranks):
    launch(ranks, compare_with_whole, CASES)


@pytest.mark.parametrize("tp", [2, pytest.param(3, marks=pytest.mark.full)])
def test_a_move_along_another_axis_split_in_any_way_equals_the_move_whole(tp):
    launch(2 * tp, compare_with_whole, MOVES, 2)


@pytest.mark.parametrize("case", CASES + MOVES, ids=lambda case: case.op.split()[0])
def test_an_op_follows_the_splits_of_its_rule(case):
    """So that the test above does not pass by gathering everything."""
    pins = [pin for pin in list_pins(case, 3) if pin[2] and pin[0] < case.arity]
    if not pins:
        pins = [pin for pin in list_pins(case, 3) if pin[2]] or [
            next(list_pins(case, 3))
        ]
    printed = subprocess.run(
        [DSX_OPT, "--dsx-tensor-parallel=ranks=3"],
        input=write_module(case, pins),
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert ("cannot be split" in printed) == (not pins[0][2])
    assert "{tp: " in printed
