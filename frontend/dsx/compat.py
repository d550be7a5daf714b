"""What differs between the releases of PyTorch and transformers that dsx takes.

Each answer comes from what a release has, and not from its number, so that it holds for
pre-releases too.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor
from torch._decomp import decompositions
from torch.autograd.function import BackwardCFunction
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._pytree import tree_leaves

# PyTorch.

# Autograd calls a custom function's backward by one of these. 2.11 lacks the second.
BACKWARD_METHODS = [n for n in ("apply", "apply_boxed") if n in vars(BackwardCFunction)]

# The generator behind non-reentrant checkpoints. 2.11 lacks the suffix.
CHECKPOINT = "_checkpoint_without_reentrant_generator_impl"
if not hasattr(torch.utils.checkpoint, CHECKPOINT):
    CHECKPOINT = CHECKPOINT.removesuffix("_impl")
_CHECKPOINT_SIGNATURE = inspect.signature(getattr(torch.utils.checkpoint, CHECKPOINT))


def find_context_fn(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In a call of that generator, to which 2.11 passes it by position."""
    given = _CHECKPOINT_SIGNATURE.bind(*args, **kwargs).arguments
    return given.get("context_fn", torch.utils.checkpoint.noop_context_fn)


def _make_overridable(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if has_torch_function(tensors):
            return handle_torch_function(function, tensors, *args, **kwargs)
        return function(*args, **kwargs)

    return call


OVERRIDABLE_COLLECTIVES = {
    name: _make_overridable(function)
    for name in (
        *("broadcast", "reduce", "gather", "scatter", "reduce_scatter", "all_to_all"),
        *("all_reduce_coalesced", "all_gather_coalesced"),
    )
    if "has_torch_function"
    not in inspect.unwrap(function := getattr(dist, name)).__code__.co_names
}
"""For those that go past a `TorchFunctionMode`, as all of these do in 2.11."""

_one_layer_lstm = decompositions.one_layer_lstm


def decompose_lstm_layer(*args: Any, **kwargs: Any) -> Any:
    """That of 2.11 leaves the last states a dimension too many."""
    output, states = _one_layer_lstm(*args, **kwargs)
    return output, tuple(x[0] if x.dim() == 3 else x for x in states)


def name_varlen_arguments(args: Sequence[Any]) -> dict[str, Any]:
    """Those of `torch_attn::_varlen_attn`, with what later releases add to it."""
    schema = torch.ops.torch_attn._varlen_attn.default._schema
    named = {each.name: each.default_value for each in schema.arguments}
    named.update(zip(list(named), args, strict=False))
    if "return_lse" not in named:
        # It always returns that, and only its caller knows whether it is wanted.
        callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        caller = next((f for f in callers if f.f_code.co_name == "varlen_attn"), None)
        named["return_lse"] = not caller or caller.f_locals["return_aux"] is not None
    return {"seqused_k": None, "block_table": None} | named


# transformers.


def get_loss_is_scaled(trainer: Any, stock: type) -> bool | None:
    """A Trainer's attribute, which 5.17 does not heed yet."""
    name = "loss_is_scaled_for_ga"
    return getattr(trainer, name) if hasattr(stock, name) else None


def has_post_expert_norm(experts: Any) -> bool:
    """5.3 has no such experts."""
    return getattr(experts, "has_post_expert_norm", False)


def may_map_files(load_config: Any) -> bool:
    """`from_pretrained` takes `disable_mmap` from 5.6 on."""
    return not getattr(load_config, "disable_mmap", False)
