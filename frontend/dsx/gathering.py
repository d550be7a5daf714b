"""`dsx.gathered`: a compiled model as a plain module, for a while.

Stand-ins take the parameters' places. The real ones stay as they are, since
optimizers and live autograd graphs refer to them.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from dsx import memory
from dsx.engine import Engine, list_engines
from dsx.errors import Error
from dsx.ranks import Ranks
from dsx.state.lazy import LazyTensor
from dsx.state.parameters import Slot, list_slots
from dsx.state.sharded import ShardedTensor


def _find_engines(module: torch.nn.Module) -> list[Engine]:
    inside = {id(part) for part in module.modules()}
    return [
        engine
        for engine in list_engines()
        if any(id(part) in inside for part in engine.model.modules())
    ]


def _copy_whole(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.full_tensor()
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor.detach().clone()


def _make_stand_in(parameter: torch.Tensor, grads: bool) -> torch.nn.Parameter:
    stand_in = torch.nn.Parameter(_copy_whole(parameter), parameter.requires_grad)
    if grads and parameter.grad is not None:
        stand_in.grad = _copy_whole(parameter.grad)
    return stand_in


def _keep_first(
    target: torch.Tensor, edited: torch.Tensor | None, name: str, ranks: Ranks
) -> None:
    """Gives `target` the values of rank 0's `edited`."""
    whole = torch.empty(target.shape, dtype=target.dtype, device=target.device)
    with ranks.sharing_errors():
        if ranks.index == 0:
            if edited is None or edited.shape != target.shape:
                raise Error(
                    f"`{name}` was removed or resized inside dsx.gathered, which can "
                    "keep only new values; reshape the model before dsx.compile"
                )
            whole.copy_(edited)
    ranks.broadcast(whole, name)
    target.copy_(whole)


def _write_back(
    module: torch.nn.Module,
    originals: dict[str, torch.nn.Parameter],
    ranks: Ranks,
    grads: bool,
) -> None:
    edited = dict(module.named_parameters(remove_duplicate=False))
    for name, parameter in originals.items():
        stand_in = edited.get(name)
        _keep_first(parameter, stand_in, name, ranks)
        if grads and parameter.grad is not None:
            gradient = None if stand_in is None else stand_in.grad
            _keep_first(parameter.grad, gradient, f"{name}.grad", ranks)
    for name, buffer in module.named_buffers():
        ranks.broadcast(buffer, name)


@contextlib.contextmanager
def _standing_in(
    module: torch.nn.Module,
    engines: list[Engine],
    stand_ins: dict[int, torch.nn.Parameter],
) -> Iterator[None]:
    """`stand_ins` has them by the id of their parameter, and is emptied at the end."""
    # A tied parameter has places outside the submodule too.
    roots = [module, *(engine.model for engine in engines)]
    slots: list[Slot] = [
        slot for root in roots for slot in list_slots(root) if id(slot[2]) in stand_ins
    ]
    for owner, key, parameter in slots:
        owner._parameters[key] = stand_ins[id(parameter)]
    for engine in engines:
        engine.gathered += 1
    try:
        yield
    finally:
        for engine in engines:
            engine.gathered -= 1
        for owner, key, parameter in slots:
            owner._parameters[key] = parameter
        stand_ins.clear()
        memory.release_freed()


@contextlib.contextmanager
def gathered(
    module: torch.nn.Module,
    grads: bool = False,
    write: bool = False,
    rank0_only: bool = False,
) -> Iterator[None]:
    """Inside, a compiled model or a submodule of one is a plain module with whole
    parameters, and runs eagerly. All ranks must enter.

    Args:
        grads: the parameters come with their gradients.
        write: rank 0's edits are kept; otherwise all edits are dropped.
        rank0_only: only rank 0 holds the whole parameters.
    """
    engines = _find_engines(module)
    if not engines:
        raise Error(
            f"dsx.gathered needs a compiled model or a part of one, and this "
            f"{type(module).__name__} is neither; call dsx.compile first"
        )
    ranks = engines[0].ranks
    holds = ranks.index == 0 or not rank0_only
    originals = dict(module.named_parameters())
    stand_ins = {}
    with torch.inference_mode(False), torch.no_grad():
        for parameter in originals.values():
            stand_in = _make_stand_in(parameter, grads)
            if holds:
                stand_ins[id(parameter)] = stand_in

    with _standing_in(module, engines, stand_ins):
        yield
        if write:
            with torch.no_grad():
                _write_back(module, originals, ranks, grads)


@contextlib.contextmanager
def gathered_on_host(
    engine: Engine, parameters: Iterable[torch.nn.Parameter]
) -> Iterator[None]:
    """For saving: rank 0 has just these parameters whole, in the host's memory, so
    that they need not fit its GPU together. All ranks must enter."""
    stand_ins = {}
    with torch.inference_mode(False), torch.no_grad():
        for key, parameter in {id(each): each for each in parameters}.items():
            stand_in = _make_stand_in(parameter, grads=False)
            if engine.ranks.index == 0:
                stand_in.data = stand_in.data.cpu()
                stand_ins[key] = stand_in
    with _standing_in(engine.model, [engine], stand_ins):
        yield


@contextlib.contextmanager
def made_whole(engine: Engine) -> Iterator[None]:
    """For reading: as `gathered`, but a parameter that is whole is not copied. So one
    rank may enter alone if none is sharded."""
    with torch.inference_mode(False), torch.no_grad():
        stand_ins = {
            id(parameter): _make_stand_in(parameter, grads=False)
            for parameter in engine.model.parameters()
            if isinstance(parameter, ShardedTensor | LazyTensor)
        }
    with _standing_in(engine.model, [engine], stand_ins):
        yield
