"""Notices when an eager parent, or the script, calls a module of a compiled model."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from dsx.capture import Request
from dsx.capture.modes import find_listener
from dsx.capture.session import break_running_call
from dsx.capture.signals import WholeModelError
from dsx.distributed.negotiation import is_in_autograd
from dsx.execution.context import eager_forward
from dsx.execution.outputs import gather_outputs
from dsx.model.calls import ModuleCall, is_lazy
from dsx.model.engine import Engine, list_engines
from dsx.model.entries import count_parameters
from dsx.state import step_hooks
from dsx.state.quantized import list_stored
from dsx.state.sharded import ShardedTensor
from dsx.state.step_hooks import Turn

# By the id of the module.
_owners: dict[int, weakref.ref[Engine]] = {}


def find_owner(module: Any) -> Engine | None:
    """That of a module whose call would now be one of its own."""
    if (owner := _owners.get(id(module))) is None or (engine := owner()) is None:
        return None
    if engine.scope.is_running or engine.scope.is_gathered:
        return None
    return engine if id(module) in engine.entries.seats else None


class _Interception:
    """Takes the place of the class attribute by which `Module.compile` redirects calls.
    So modules have no state of ours, which a copy or a pickle could take along."""

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        engine = find_owner(module)
        return engine and functools.partial(_call, engine, module)


def _is_most(engine: Engine, count: int) -> bool:
    return 2 * count > count_parameters(engine.model)


def stays_eager(engine: Engine, module: nn.Module) -> bool:
    is_foreign = threading.current_thread() is not engine.scope.thread
    if (
        (is_foreign and not is_in_autograd())
        or find_listener()
        or torch._C._get_tracing_state()
    ):
        return True
    # Code that decodes or inspects would wait for compiles, and gain little.
    return not (
        engine.parents.stack
        or torch.is_grad_enabled()
        or any(
            isinstance(each, ShardedTensor) for each in list_stored(module.parameters())
        )
    )


def _call(engine: Engine, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if stays_eager(engine, module):
        with eager_forward():
            return module._call_impl(*args, **kwargs)
    why = "the forward calls a module of another compiled model"
    break_running_call(why, WholeModelError)
    lays_out = False
    if engine.context is None and not engine.parents.stack:
        # A lesser part would leave the rest without its splits and stages.
        if is_lazy(engine.model) or _is_most(engine, count_parameters(module)):
            lays_out = engine.parents.meet(engine.model)
        if lays_out:
            engine.begin_call((args, kwargs))
    args, kwargs = engine.precision.widen_inputs(gather_outputs((args, kwargs)))
    is_read = engine.parents.reads_caches
    request = Request(module._call_impl, args, kwargs, is_cache_read=is_read)
    return ModuleCall(engine, engine.entries.get(module), request, lays_out).run()


@step_hooks.at(Turn.LAY_OUT)
def _lay_out(optimizer: Optimizer) -> None:
    """For a model that trains through its modules alone, before it has any state."""
    for engine in list_engines():
        if engine.context is not None or engine.scope.is_gathered:
            continue
        own = set(map(id, engine.model.parameters()))
        stepped = step_hooks.list_stepped(optimizer)
        if not any(id(each) in own and each.grad is not None for each in stepped):
            continue
        graphs = engine.startup.parts
        seen = {id(p): p.numel() for g in graphs for p in g.call.parameters.values()}
        is_plain = not (engine.ranks.splits_compute or engine.options.memory_budget)
        is_ready = bool(seen) and (is_plain or _is_most(engine, sum(seen.values())))
        if engine.startup.planner is None and any(
            engine.ranks.exchange(is_ready, "the modules that have been called")
        ):
            engine.begin_call(())
            joined = engine.startup.take_parts()
            engine.lay_out(joined, joined.symbols, 1, 1)


def attach(engine: Engine) -> None:
    def note_modules() -> None:
        for key in engine.entries.seats:
            _owners[key] = owner

    def forget(dead: weakref.ref[Engine]) -> None:
        for key in [key for key, each in _owners.items() if each is dead]:
            del _owners[key]

    owner = weakref.ref(engine, forget)
    nn.Module._compiled_call_impl = _Interception()  # type: ignore[assignment]
    engine.entries.listen(note_modules)
