"""`deepspeed.zero`'s two blocks."""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from dsx.errors import Error
from dsx.model.engine import Engine, list_engines
from dsx.model.whole_parameters import gathered
from dsx.state import step_hooks
from dsx.state.lazy import LazyTensor, swap_tensors
from dsx.state.meta.construction import deferring
from dsx.state.parameters import list_slots
from dsx.state.sharded import ShardedTensor
from dsx.state.step_hooks import Turn

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unregister_external_parameter",
]

_OUTSIDE = "zero.GatheredParameters with a modifier_rank; do that outside the block"
# The ids of the parameters that are whole for now.
_lent = set[int]()


class ZeroParamStatus(enum.Enum):
    """Of parameters with a `ds_id`. dsx's have none, and act as whole ones."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def register_external_parameter(module: torch.nn.Module, parameter: Any) -> None:
    """dsx all-gathers a parameter wherever it is used, without being told."""


unregister_external_parameter = register_external_parameter


@contextlib.contextmanager
def Init(*args: Any, enabled: bool = True, **keywords: Any) -> Iterator[None]:  # noqa: N802
    """Modules that are built inside take no memory until their weights are used. At a
    compiled model's first call, each rank draws or reads just its pieces."""
    with deferring() if enabled else contextlib.nullcontext():
        yield


def _find_holder(model: torch.nn.Module, wanted: set[int]) -> torch.nn.Module:
    """The smallest module that has them all."""
    for child in model.children():
        if wanted <= set(map(id, child.parameters())):
            return _find_holder(child, wanted)
    return model


@step_hooks.at(Turn.REFUSE)
def _refuse_step(optimizer: Optimizer) -> None:
    if _lent and not _lent.isdisjoint(map(id, step_hooks.list_stepped(optimizer))):
        raise Error(f"an optimizer cannot step inside {_OUTSIDE}")


@contextlib.contextmanager
def _lending(parameter: torch.Tensor, stand_in: torch.Tensor) -> Iterator[None]:
    """Meanwhile the script's own reference to `parameter` shares the memory of the
    stand-in that its module holds, so that edits through either are found."""
    writes = parameter.holding.writes if isinstance(parameter, ShardedTensor) else 0
    other = torch.nn.Parameter(stand_in.data, parameter.requires_grad)
    # The stand-in takes another version for an edit that it has missed.
    torch._C._autograd._unsafe_set_version_counter(
        (other,), (parameter._version + writes,)
    )
    address = other.data_ptr()
    swap_tensors(parameter, other)
    _lent.add(id(parameter))
    try:
        yield
    finally:
        _lent.remove(id(parameter))
        swap_tensors(parameter, other)
    if other.grad is not None:
        raise Error(f"a gradient cannot reach a parameter inside {_OUTSIDE}")
    if other.data_ptr() != address:
        stand_in.data = other.data


@contextlib.contextmanager
def _gathering(
    engine: Engine, parameters: dict[int, torch.Tensor], writes: bool
) -> Iterator[None]:
    holder = _find_holder(engine.model, set(parameters))
    slots = {id(each): (owner, key) for owner, key, each in list_slots(holder)}
    with gathered(holder, write=writes), contextlib.ExitStack() as stack:
        if writes:
            stack.enter_context(engine.ranks.sharing_errors())
            for number, parameter in parameters.items():
                owner, key = slots[number]
                stack.enter_context(_lending(parameter, owner.get_parameter(key)))
        yield


def _broadcast(parameter: torch.Tensor, source: int) -> None:
    values = parameter.detach().contiguous()
    if dist.get_backend() == "nccl":
        values = values.cuda()
    dist.broadcast(values, source)
    parameter.data.copy_(values)


@contextlib.contextmanager
def GatheredParameters(  # noqa: N802
    params: torch.Tensor | Iterable[torch.Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: Any = None,
    enabled: bool = True,
) -> Iterator[None]:
    """`dsx.gathered` on the smallest module that holds `params`, if they are sharded
    or at stage 3. All ranks get the edits of the `modifier_rank`."""
    given = [params] if isinstance(params, torch.Tensor | None) else params
    left = {id(p): p for p in given if p is not None} if enabled else {}
    # An outer block has those whole already.
    left = {key: p for key, p in left.items() if key not in _lent}
    with contextlib.ExitStack() as stack:
        for engine in list_engines():
            own = map(id, engine.model.parameters())
            found = {key: left.pop(key) for key in own if key in left}
            split = any(
                isinstance(p, ShardedTensor | LazyTensor) for p in found.values()
            )
            if not found or not (split or engine.options.zero == 3):
                continue
            if modifier_rank not in (None, 0):
                raise Error(
                    f"modifier_rank={modifier_rank}, but dsx keeps rank 0's edits; "
                    "make them there"
                )
            stack.enter_context(_gathering(engine, found, modifier_rank == 0))
        yield
    # Those of no compiled model, which may never be one.
    if modifier_rank is not None and dist.is_initialized():
        for parameter in (p for p in left.values() if not p.is_meta):
            _broadcast(parameter, modifier_rank)
