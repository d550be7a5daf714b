"""Evaluates a captured module op by op, and checks every type on the way."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsx.capture import ir

_ELEMENTWISE = {
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "not": torch.bitwise_not,
} | {
    name: getattr(torch, name)
    for name in (
        *("neg", "abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "erf"),
        *("sin", "cos", "floor", "add", "sub", "mul", "div", "pow"),
        *("eq", "ne", "lt", "le"),
    )
}
_REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


@functools.cache
def _size(size: Any, symbols: tuple[int, ...]) -> int:
    if isinstance(size, int):
        return size
    return int(size.subs({s: symbols[int(s.name[1:])] for s in size.free_symbols}))


@dataclass
class Frame:
    """One run of a function."""

    module: ir.Module
    name: str
    inputs: list[Tensor]
    symbols: tuple[int, ...]
    weights: dict[str, Tensor]
    seed: int = 0
    values: dict[ir.Value, Any] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)
    assigned: dict[int, Tensor] = field(default_factory=dict)
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    # By the name of a parameter, or the index of an input.
    gradients: dict[str | int, Tensor] = field(default_factory=dict)

    def _phases(self) -> tuple[list[ir.Op], list[ir.Op]]:
        (ops,) = [f.ops for f in self.module.functions if f.name == self.name]
        cut = next((i for i, op in enumerate(ops) if op.name == "cotangent"), len(ops))
        return ops[:cut], ops[cut:]

    def forward(self) -> list[Tensor]:
        self._run(self._phases()[0])
        assert not self.gradients
        return [self.outputs[index] for index in range(len(self.outputs))]

    def backward(self, cotangents: dict[int, Tensor]) -> dict[str | int, Tensor]:
        self.cotangents = cotangents
        self._run(self._phases()[1])
        return self.gradients

    def _shape(self, value: ir.Value) -> list[int]:
        return [_size(size, self.symbols) for size in value.shape]

    def _run(self, ops: list[ir.Op]) -> None:
        for op in ops:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                results = self._evaluate(op, *(self.values[x] for x in op.operands))
            results = [results] if isinstance(results, Tensor) else results or []
            for value, result in zip(op.results, results, strict=True):
                if isinstance(result, Tensor):
                    found = (result.dtype, list(result.shape))
                    assert found == (value.dtype, self._shape(value)), op
                self.values[value] = result

    def _attribute(self, value: Any, operands: Any = ()) -> Any:
        if isinstance(value, ir.SizeAttribute):
            return _size(value.size, self.symbols)
        if isinstance(value, ir.Operand):
            return operands[value.position]
        if isinstance(value, ir.DenseArray):
            return list(value.items)
        if isinstance(value, list):
            return [self._attribute(item, operands) for item in value]
        return value

    def _random(self, stream: int, shape: Any) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed * 1000 + stream)
        return torch.rand(shape, generator=generator)

    def _evaluate(self, op: ir.Op, *x: Any) -> Any:
        if op.name in _ELEMENTWISE:
            assert len({operand.dtype for operand in x}) == 1, op
            return _ELEMENTWISE[op.name](*x)
        if op.name == "aten":
            return self._aten(op, list(x))
        a = {key: self._attribute(value) for key, value in op.attributes.items()}
        if op.name.startswith(("call", "input", "output", "assign", "gradient")):
            return self._structure(op, a, *x)
        shape, dtype = self._shape(op.results[0]), op.results[0].dtype
        match op.name:
            case "reached":
                return x[0]
            case "weight":
                return self.weights[op.target].detach()
            case "cotangent":
                return self.cotangents.get(a["index"], torch.zeros(shape, dtype=dtype))
            case "constant" | "literal":
                data = a.get("value", a.get("data"))
                wide = torch.float64 if dtype.is_floating_point else torch.int64
                tensor = torch.tensor(data, dtype=wide).to(dtype)
                return tensor.expand(shape) if "value" in a else tensor.view(shape)
            case "iota":
                trailing = [1] * (len(shape) - a["dim"] - 1)
                return torch.arange(shape[a["dim"]]).view(-1, *trailing).expand(shape)
            case "random":
                return self._random(a["stream"], shape)
            case "broadcast":
                return x[0].expand(shape)
            case "reshape":
                return x[0].reshape(shape)
            case "transpose":
                return x[0].permute(a["permutation"])
            case "slice":
                assert a["start"] >= 0
                return x[0].narrow(a["dim"], a["start"], shape[a["dim"]])
            case "concat":
                return torch.cat(x, a["dim"])
            case "reduce":
                return _REDUCTIONS[a["kind"]](x[0], a["dims"], keepdim=True).to(dtype)
            case "cast":
                return x[0].to(dtype)
            case "select":
                assert x[1].dtype == x[2].dtype
                return torch.where(*x)
            case "matmul":
                return x[0] @ x[1] + (x[2] if len(x) > 2 else 0)
            case "embedding":
                return x[0][x[1]]
            case "embedding_grad":
                rows, indices = x[0].reshape(-1, shape[1]), x[1].reshape(-1)
                rows = rows * (indices != a.get("padding", -1))[:, None]
                return torch.zeros(shape, dtype=dtype).index_add(0, indices, rows)
            case "route":
                experts = torch.arange(op.results[1].shape[0])
                assert 0 <= x[0].min() <= x[0].max() <= len(experts)
                return x[0].argsort(stable=True), (x[0] == experts[:, None]).sum(1)
            case "dispatch":
                return x[0][x[1]]
            case "combine":
                return x[0][x[1].argsort()]
            case "grouped_matmul":
                return (_by_expert(x[0], x[2]) @ x[1]).sum(0)
            case "grouped_matmul_grad":
                return _by_expert(x[0], x[2]).mT @ _by_expert(x[1], x[2])
            case "attention":
                return self._attention(a, *x)
            case "attention_grad":
                return _grads(
                    lambda *y: self._attention(a, *y)[0], x[0], x[3:], len(op.results)
                )
            case "cross_entropy":
                return _losses(*x, a["ignore"]), x[0].logsumexp(1)
            case "cross_entropy_grad":
                torch.testing.assert_close(x[1], x[2].logsumexp(1))
                return _grads(lambda *y: _losses(*y, a["ignore"]), x[0], x[2:], 1)
        raise AssertionError(f"the dialect has no {op.name}")

    def _structure(self, op: ir.Op, a: dict[str, Any], *x: Any) -> Any:
        match op.name:
            case "input":
                return self.inputs[a["index"]].detach().clone()
            case "output":
                self.outputs[a["index"]] = x[0]
            case "assign":
                self.assigned[a["index"]] = x[0]
            case "gradient" | "input_grad":
                key = op.target or a["index"]
                assert key not in self.gradients
                self.gradients[key] = x[0]
            case "call":
                seed = self.seed + len(self.values)
                frame = Frame(self.module, op.target, list(x), self.symbols, {}, seed)
                return [frame, *frame.forward()]
            case "call_grad":
                gradients = x[0].backward(dict(zip(a["outputs"], x[1:], strict=True)))
                return [gradients[index] for index in a["inputs"]]
        return None

    def _aten(self, op: ir.Op, operands: list[Tensor]) -> list[Any]:
        namespace, name = op.attributes["op"].split("::")
        name, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name)
        function = getattr(packet, overload or "default")
        operands = [x.clone(memory_format=torch.contiguous_format) for x in operands]
        args, kwargs = [], {}
        values = self._attribute(op.attributes["args"], operands)
        for argument, value in zip(function._schema.arguments, values, strict=True):
            value = "cpu" if argument.name == "device" and value else value
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                args.append(value)
        returned = function(*args, **kwargs)
        flat = torch.utils._pytree.tree_leaves(returned) if returned is not None else []
        flat += [operands[i] for i in self._attribute(op.attributes.get("writes", []))]
        picks = self._attribute(op.attributes.get("picks", range(len(op.results))))
        return [flat[index] for index in picks]

    def _attention(
        self, a: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Any = None
    ) -> tuple[Tensor, Tensor]:
        assert q.dim() == 4
        assert q.shape[0] == k.shape[0]
        assert k.shape[:3] == v.shape[:3]
        dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = q.to(wide) @ k.to(wide).mT * a["scale"]
        if mask is not None:
            assert mask.dim() == 4
            assert mask.dtype in (torch.bool, dtype)
            is_bias = mask.dtype != torch.bool
            scores = scores + mask if is_bias else scores.where(mask, -torch.inf)
        if a.get("causal"):
            scores = scores.where(torch.ones_like(scores).tril().bool(), -torch.inf)
        weights = torch._safe_softmax(scores, -1)
        if "dropout" in a:
            kept = self._random(a["stream"], scores.shape) >= a["dropout"]
            weights = weights * kept / (1 - a["dropout"])
        return (weights @ v.to(wide)).to(dtype), scores.logsumexp(-1)


def _by_expert(rows: Tensor, counts: Tensor) -> Tensor:
    """A copy of `rows` for each expert, with zeros for those of the others."""
    ends, index = counts.cumsum(0)[:, None], torch.arange(len(rows))
    own = (ends - counts[:, None] <= index) & (index < ends)
    return rows.where(own[..., None], 0)


def _losses(logits: Tensor, targets: Tensor, ignore: int) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits, targets, ignore_index=ignore, reduction="none"
    )


def _grads(function: Any, grad: Tensor, operands: Any, count: int) -> Any:
    wanted = [x.clone().requires_grad_() for x in operands[:count]]
    with torch.enable_grad():
        return torch.autograd.grad(function(*wanted, *operands[count:]), wanted, grad)
