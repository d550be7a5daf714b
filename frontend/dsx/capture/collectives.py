"""Traces the blocking collectives of `torch.distributed` over all ranks.

Each becomes an op with effects, which makes the same call when the program reaches it.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.capture import ir
from dsx.capture.monkeypatch import assigned, patched
from dsx.distributed.negotiation import situation
from dsx.distributed.waiting import COLLECTIVES

_NAME = "dsx::collective"


@torch.library.custom_op(
    _NAME, mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _collective(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], method: str, call: str
) -> list[Tensor]:
    """What a `method` of the process group makes of `outputs`. `call` has its options,
    and its arguments with the numbers of the tensors in their places."""
    kind, reduction, root, arguments = json.loads(call)
    options = getattr(c10d, kind)()
    options.asyncOp = False
    if reduction is not None:
        options.reduceOp = getattr(dist.ReduceOp, reduction)
    if root is not None:
        options.rootRank = root
    results = [x.clone(memory_format=torch.contiguous_format) for x in outputs]
    tensors = [*results, *(x.contiguous() for x in inputs)]
    given = tree_map_only(int, tensors.__getitem__, arguments)
    # The peers are in their programs too, and ask for nothing meanwhile.
    with assigned(situation, "is_apart", True):
        work = getattr(dist.group.WORLD, method)(*given, options)
    if work is not None:
        work.wait()
    return results


@_collective.register_fake
def _shapes(outputs: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in outputs]


OP = torch.ops.dsx.collective.default


def list_collectives(module: ir.Module) -> list[str]:
    """The methods that a graph calls."""
    ops = (op for function in module.functions for op in function.ops)
    return [op.attributes["args"][2] for op in ops if op.attributes.get("op") == _NAME]


def _wrap(method: str) -> Callable[..., Any]:
    original = getattr(dist.ProcessGroup, method)

    def record(group: Any, *args: Any, **kwargs: Any) -> Any:
        *arguments, options = *args, *kwargs.values()
        leaves = tree_leaves(arguments)
        reduction = options.reduceOp.op.name if hasattr(options, "reduceOp") else None
        if (
            group is not dist.group.WORLD
            or getattr(options, "asyncOp", True)
            or reduction == "PREMUL_SUM"
            or {type(each) for each in leaves} != {FakeTensor}
        ):
            return original(group, *args, **kwargs)
        numbers = iter(range(len(leaves)))
        outline = tree_map_only(Tensor, lambda _: next(numbers), arguments)
        root = getattr(options, "rootRank", None)
        call = json.dumps([type(options).__name__, reduction, root, outline])
        # Autograd does not see what a collective writes.
        tensors, count = [x.detach() for x in leaves], len(tree_leaves(arguments[0]))
        results = _collective(tensors[:count], tensors[count:], method, call)
        for output, result in zip(tensors, results, strict=False):
            output.copy_(result)
        return None

    return record


@contextlib.contextmanager
def whole_collectives() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for method in COLLECTIVES if dist.is_initialized() else ():
            if hasattr(dist.ProcessGroup, method):
                stack.enter_context(patched(dist.ProcessGroup, method, _wrap(method)))
        yield
