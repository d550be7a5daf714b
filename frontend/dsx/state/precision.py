"""Presents a model to the precision pass as that expects it: in fp32."""

import collections
import contextlib
import functools
from typing import Any

import torch
from torch.optim.optimizer import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from dsx.native.memory import count_users, find_storage
from dsx.options import Options
from dsx.state import boxes, step_hooks
from dsx.state.aliases import find_span, overlap
from dsx.state.coded import CodedTensor
from dsx.state.lazy import Contents, LazyTensor, replace_tensor
from dsx.state.step_hooks import Turn

# The parameters that were in 16 bits before dsx.compile.
_widened = WeakIdKeyDictionary()


def _is_narrow(tensor: Any) -> bool:
    return getattr(tensor, "dtype", None) in (torch.float16, torch.bfloat16)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if _is_narrow(tensor) else tensor


def _can_wait(tensor: torch.Tensor) -> bool:
    """Whether nothing else can change its 16 bits meanwhile."""
    return (
        type(tensor) is torch.nn.Parameter
        and _is_narrow(tensor)
        and not tensor.is_sparse
        and count_users(tensor) == 1
    )


def _widen_ties(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By their ids, those that share a storage, as views of one wide copy of it."""
    groups = collections.defaultdict[int, list[torch.Tensor]](list)
    for tensor in tensors:
        if _is_narrow(tensor) and not (
            isinstance(tensor, LazyTensor | CodedTensor) or tensor.is_sparse
        ):
            groups[find_storage(tensor)].append(tensor)
    tied = {}
    for group in groups.values():
        spans = sorted(map(find_span, group), key=lambda span: span.start)
        if any(map(overlap, spans, spans[1:])):
            first = group[0].detach()
            count = first.untyped_storage().nbytes() // first.itemsize
            wide = first.as_strided([count], [1], 0).float()
            for each in group:
                layout = each.shape, each.stride(), each.storage_offset()
                tied[id(each)] = wide.as_strided(*layout)
    return tied


@step_hooks.at(Turn.PREPARE_STATE)
def _widen_state(optimizer: Optimizer) -> None:
    """State that an optimizer made earlier follows its parameter."""
    for parameter, state in optimizer.state.items() if _widened else ():
        if isinstance(parameter, torch.Tensor) and parameter in _widened:
            state.update({k: v.float() for k, v in state.items() if _is_narrow(v)})


class Precision:
    """With a precision, 16-bit parameters become their own fp32 masters here. If they
    may be sharded, a rank widens only its piece, once it knows that."""

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self._mixed = options.precision is not None
        may_shard = (
            options.auto or options.zero or options.pp * options.tp * options.ep > 1
        )
        narrow = [p for p in model.parameters() if _is_narrow(p)]
        if self._mixed and narrow:
            _widened.update(dict.fromkeys(narrow))
            tensors = [*model.parameters(), *model.buffers()]
            tied = _widen_ties(tensors)
            for tensor in tensors:
                gradient, tensor.grad = tensor.grad, None
                if isinstance(tensor, CodedTensor):
                    if _is_narrow(tensor):
                        tensor.convert(torch.float32, tensor.device)
                elif may_shard and _can_wait(tensor):
                    values = tensor.data
                    source = functools.partial(boxes.copy_from, values)
                    wide = (tensor.shape, torch.float32, tensor.device)
                    contents = Contents(source, narrow=values)
                    replace_tensor(tensor, LazyTensor(contents, *wide))
                elif not isinstance(tensor, LazyTensor):
                    tensor.data = _widen(tied.get(id(tensor), tensor.data))
                elif _is_narrow(tensor):
                    wide = (tensor.shape, torch.float32, tensor.device)
                    replace_tensor(tensor, LazyTensor(tensor.contents, *wide))
                tensor.grad = None if gradient is None else _widen(gradient)

    def widen_inputs(self, inputs: Any) -> Any:
        """Containers with nothing to widen stay the caller's own."""
        if not self._mixed:
            return inputs

        def needs_none(part: Any) -> bool:
            return not any(
                torch.is_tensor(x) and _is_narrow(x) for x in tree_leaves(part)
            )

        return tree_map_only(torch.Tensor, _widen, inputs, is_leaf=needs_none)

    def without_autocast(
        self, device: torch.device
    ) -> contextlib.AbstractContextManager[Any]:
        """The caller's autocast would hide matmuls from the pass."""
        if self._mixed:
            return torch.autocast(device.type, enabled=False)
        return contextlib.nullcontext()
