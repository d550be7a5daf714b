"""What stands in `.grad` while a gradient is held back by `dsx.no_sync`.

It makes a read raise, where the gradient would otherwise look complete, and it
shows whether `zero_grad` has been called since.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from dsx.errors import Error
from dsx.state.sharded import allow_foreach

aten = torch.ops.aten


def refuse_deferred(name: str) -> NoReturn:
    raise Error(
        f"the gradient of `{name}` was held back by dsx.no_sync and has not been "
        "reduced. Run the last backward outside no_sync before you read gradients "
        "or step, or call zero_grad() to discard them"
    )


class DeferredGradient(torch.Tensor):
    owner: str
    on_zero: Callable[[], None]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, like: torch.Tensor, owner: str, on_zero: Callable[[], None]
    ) -> "DeferredGradient":
        self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        self.owner, self.on_zero = owner, on_zero
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredGradient({self.owner}, shape={list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        first = next(t for t in tree_leaves([args, kwargs]) if isinstance(t, cls))
        if op is aten.detach.default:
            return cls(first, first.owner, first.on_zero)
        if op is not aten.zero_.default:
            refuse_deferred(first.owner)
        first.on_zero()
        return first


# So that a list with one of these gets the error above, not one about foreach.
allow_foreach(DeferredGradient)
