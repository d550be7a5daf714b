"""`torch.compile(model, backend="dsx")`: each of Dynamo's graphs, on one device."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.model import autograd_requests, entry
from dsx.model.engine import Engine
from dsx.options import parse_options

# The others are about parameters or ranks, and Dynamo's graphs have neither.
_OPTIONS = ("recompute", "fullgraph", "dump_dir")


def _checkpoint(function: Callable[..., Any], *args: Any, **settings: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False)


def _keep_checkpoints(module: fx.GraphModule) -> None:
    """As the call that capture takes for a mark of what to recompute."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = _checkpoint
            part.recompile()


def _read_sizes_from_tensors(module: fx.GraphModule) -> list[bool]:
    """Dynamo passes sizes as integers, and each new one would cost a capture. The
    result says which of the arguments are left."""
    graph = module.graph
    arguments = list(graph.find_nodes(op="placeholder"))
    examples: list[Any] = [node.meta.get("example_value") for node in arguments]
    sources = {
        cast(Any, size).node.expr: (node, dim)
        for node, example in zip(arguments, examples, strict=True)
        if isinstance(example, torch.Tensor)
        for dim, size in enumerate(example.shape)
        if isinstance(size, torch.SymInt)
    }
    kept = [
        not (isinstance(example, torch.SymInt) and example.node.expr in sources)
        for example in examples
    ]
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node, example, keeps in zip(arguments, examples, kept, strict=True):
        if not keeps:
            with graph.inserting_before(start):
                size = graph.call_method("size", sources[example.node.expr])
            node.replace_all_uses_with(size)
            graph.erase_node(node)
    module.recompile()
    return kept


def _take_numbers_as_such(module: fx.GraphModule) -> set[int]:
    """Dynamo passes a float that may vary as a tensor, which the graph then reads. The
    result has the positions of those."""
    positions = set()
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if node.users and all(user.target == "item" for user in node.users):
            positions.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)
    module.recompile()
    return positions


class _Fragment(torch.nn.Module):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *args: Any) -> Any:
        return self.graph(*args)


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The model's parameters are arguments here, and stay where they are."""
    refused = [name for name in options or {} if name not in _OPTIONS]
    if refused or mode is not None:
        raise Error(
            f"torch.compile's backend dsx cannot take `{[*refused, 'mode'][0]}`. Its "
            f"options are {', '.join(_OPTIONS)}; for the others, use dsx.compile"
        )
    chosen = parse_options(options or {}, 1)
    # Dynamo reads what to pass from its own graph.
    module = fx.GraphModule(module, copy.deepcopy(module.graph))
    _keep_checkpoints(module)
    kept = _read_sizes_from_tensors(module)
    numbers = _take_numbers_as_such(module)
    fragment = _Fragment(module)
    entry.install(Engine(fragment, chosen, Ranks(chosen), None))
    autograd_requests.watch()

    def run(*args: Any) -> Any:
        left = enumerate(itertools.compress(args, kept))
        return fragment(*(x.item() if i in numbers else x for i, x in left))

    return run
