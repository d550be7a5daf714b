"""`deepspeed.zero`'s two blocks."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dsx.errors import Error
from dsx.model.engine import list_engines
from dsx.model.whole_parameters import gathered
from dsx.state.fingerprints import take_fingerprint
from dsx.state.lazy import LazyTensor
from dsx.state.sharded import ShardedTensor


@contextlib.contextmanager
def Init(*args: Any, enabled: bool = True, **keywords: Any) -> Iterator[None]:  # noqa: N802
    """The model is built whole, as outside the block. dsx shards it later."""
    if enabled:
        warnings.warn(
            "under dsx, zero.Init builds the whole model on every rank. For one that "
            "does not fit, write `with torch.device('meta'):` in its place",
            stacklevel=3,
        )
    yield


def _find_holder(model: torch.nn.Module, wanted: set[int]) -> torch.nn.Module:
    """The smallest module that has them all."""
    for child in model.children():
        if wanted <= set(map(id, child.parameters())):
            return _find_holder(child, wanted)
    return model


@contextlib.contextmanager
def _refusing_lost_edits(parameters: list[torch.Tensor]) -> Iterator[None]:
    """The module holds stand-ins meanwhile, and only edits of those reach all ranks."""
    held = [p for p in parameters if not isinstance(p, LazyTensor)]
    before = [take_fingerprint(parameter) for parameter in held]
    yield
    for parameter, fingerprint in zip(held, before, strict=True):
        if take_fingerprint(parameter) != fingerprint:
            raise Error(
                "a parameter was changed inside zero.GatheredParameters through a "
                "reference from outside the block; reach it through its module, as in "
                "`layer.weight`"
            )


@contextlib.contextmanager
def GatheredParameters(  # noqa: N802
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: Any = None,
    enabled: bool = True,
) -> Iterator[None]:
    """`dsx.gathered` on the smallest module that holds `params`, if they are sharded
    or at stage 3. With `modifier_rank=0`, only that rank's edits count."""
    given = [params] if isinstance(params, torch.Tensor) else list(params)
    with contextlib.ExitStack() as stack:
        for engine in list_engines() if enabled else ():
            own = set(map(id, engine.model.parameters()))
            found = [parameter for parameter in given if id(parameter) in own]
            split = any(isinstance(p, ShardedTensor | LazyTensor) for p in found)
            if not found or not (split or engine.options.zero == 3):
                continue
            if modifier_rank not in (None, 0):
                raise Error(
                    f"modifier_rank={modifier_rank}, but dsx keeps rank 0's edits; "
                    "make them there"
                )
            holder = _find_holder(engine.model, set(map(id, found)))
            stack.enter_context(gathered(holder, write=modifier_rank == 0))
            if modifier_rank == 0:
                stack.enter_context(engine.ranks.sharing_errors())
                stack.enter_context(_refusing_lost_edits(found))
        yield
