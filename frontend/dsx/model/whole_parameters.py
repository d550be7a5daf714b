"""`dsx.gathered`: a compiled model as a plain module, for a while.

Stand-ins take the parameters' places. The real ones stay as they are, since
optimizers and live autograd graphs refer to them.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    Optimizer,
)

from dsx.distributed.ranks import WORLD, Ranks
from dsx.errors import Error
from dsx.model.engine import Engine, list_engines
from dsx.native import memory
from dsx.state import step_hooks
from dsx.state.buckets import follow_views
from dsx.state.buffer_edits import BufferEdits
from dsx.state.eager_parameters import overwrite
from dsx.state.lazy import LazyTensor
from dsx.state.parameters import Slot, list_slots
from dsx.state.quantized import find_codes
from dsx.state.sharded import ShardedTensor
from dsx.state.stand_ins import StandIn, check_no_hooks, copy_whole, set_gradient
from dsx.state.step_hooks import Turn

# The stand-ins of blocks that have ended, by their ids.
_retired = weakref.WeakValueDictionary[int, torch.Tensor]()
_open_blocks: list["_Block"] = []


def _find_engines(module: torch.nn.Module) -> list[Engine]:
    inside = {id(part) for part in module.modules()}
    return [
        engine
        for engine in list_engines()
        if any(id(part) in inside for part in engine.model.modules())
    ]


def _list_stepped(optimizer: Optimizer) -> set[int]:
    return set(map(id, step_hooks.list_stepped(optimizer)))


@step_hooks.at(Turn.REFUSE)
def _refuse_retired(optimizer: Optimizer) -> None:
    if _retired and not _list_stepped(optimizer).isdisjoint(_retired):
        raise Error(
            f"this {type(optimizer).__name__} got its parameters inside dsx.gathered, "
            "where they are copies that end with the block; make it outside"
        )


@step_hooks.at(Turn.WRITE_WEIGHTS)
def _keep_edits(optimizer: Optimizer) -> None:
    for block in _open_blocks:
        block.before_step(optimizer)


@step_hooks.at(Turn.REPORT)
def _refresh(optimizer: Optimizer) -> None:
    for block in _open_blocks:
        block.after_step(optimizer)


@contextlib.contextmanager
def _standing_in(
    module: torch.nn.Module,
    engines: list[Engine],
    stand_ins: dict[int, torch.nn.Parameter],
) -> Iterator[list[Slot]]:
    """`stand_ins` has them by the id of their parameter, and is emptied at the end."""
    # A tied parameter has places outside the submodule too.
    roots = [module, *(engine.model for engine in engines)]
    slots: list[Slot] = [
        slot for root in roots for slot in list_slots(root) if id(slot[2]) in stand_ins
    ]
    for owner, key, parameter in slots:
        owner._parameters[key] = stand_ins[id(parameter)]
    try:
        with contextlib.ExitStack() as stack:
            for engine in engines:
                stack.enter_context(engine.scope.gathered())
            yield slots
    finally:
        for owner, key, parameter in slots:
            owner._parameters[key] = parameter
        # A module that was made inside may have taken a stand-in over.
        parameters = {id(stand_ins[id(each)]): each for _, _, each in slots}
        for owner, key, tensor in (s for root in roots for s in list_slots(root)):
            owner._parameters[key] = parameters.get(id(tensor), tensor)
        stand_ins.clear()
        memory.release_freed()


class _Block:
    """Keeps the parameters and their stand-ins alike. All ranks make one, and those
    that do not hold the stand-ins take part in the all-gathers."""

    def __init__(
        self,
        module: torch.nn.Module,
        ranks: Ranks,
        grads: bool,
        write: bool,
        rank0_only: bool,
    ) -> None:
        self._ranks, self._write = ranks, write
        self._parameters = dict(module.named_parameters())
        # By the id of the parameter, and by that of the stand-in.
        self.stand_ins: dict[int, StandIn] = {}
        self._by_tensor: dict[int, StandIn] = {}
        self.slots: list[Slot] = []
        follow_views(self._parameters.values())
        for name, parameter in self._parameters.items():
            stand_in = StandIn(name, parameter, ranks, rank0_only)
            stand_in.show_gradient(whole=grads)
            if ranks.index == 0 or not rank0_only:
                stand_in.note_values()
                self.stand_ins[id(parameter)] = stand_in
                self._by_tensor[id(stand_in.tensor)] = stand_in
            else:
                stand_in.close()

    def _find_replacements(self) -> dict[int, torch.Tensor]:
        """What the script has put in the stand-ins' places."""
        found: dict[int, torch.Tensor] = {}
        for owner, key, parameter in self.slots:
            stand_in, current = (
                self.stand_ins[id(parameter)],
                owner._parameters.get(key),
            )
            if current is None or current.shape != parameter.shape:
                problem = "removed or resized"
            elif current is stand_in.tensor:
                continue
            elif id(current) in self._by_tensor:
                problem = "tied to another parameter"
            else:
                found[id(parameter)] = current
                continue
            raise Error(
                f"`{stand_in.name}` was {problem} inside dsx.gathered, which can keep "
                "only new values; do that before dsx.compile, or to a copy.deepcopy of "
                "the model"
            )
        return found

    def _list_edits(self) -> dict[str, torch.Tensor | None]:
        """This rank's new values by name. A gradient that was cleared has None."""
        edits: dict[str, torch.Tensor | None] = {}
        replacements = self._find_replacements()
        for key, stand_in in self.stand_ins.items():
            if key in replacements:
                edits[stand_in.name] = replacements[key]
            elif stand_in.is_edited():
                stand_in.check_current()
                edits[stand_in.name] = stand_in.tensor
            if stand_in.is_gradient_edited():
                edits[f"{stand_in.name}.grad"] = stand_in.tensor.grad
        return edits

    def keep_edits(self) -> None:
        """Of the ranks that have edited a tensor, the first one's values count."""
        ranks = self._ranks
        with ranks.sharing_errors():
            edits = {} if self._write and ranks.index > 0 else self._list_edits()
        own = {name: values is not None for name, values in edits.items()}
        flags = {s.name: s.tensor.requires_grad for s in self.stand_ins.values()}
        flags = {
            n: f for n, f in flags.items() if f != self._parameters[n].requires_grad
        }
        offers = ranks.exchange([own, flags], "the end of dsx.gathered")
        sources: dict[str, int | None] = {}
        for rank, (offer, _) in enumerate(offers):
            for name, has_values in offer.items():
                sources.setdefault(name, rank if has_values else None)
        for name, parameter in self._parameters.items():
            for _, flags in reversed(offers):
                parameter.requires_grad_(flags.get(name, parameter.requires_grad))
            if name in sources:
                parameter.copy_(self._spread(name, parameter, edits, sources))
            if (key := f"{name}.grad") in sources:
                is_cleared = sources[key] is None
                gradient = (
                    None if is_cleared else self._spread(key, parameter, edits, sources)
                )
                set_gradient(parameter, gradient)

    def check_no_hooks(self) -> None:
        """They would end with the stand-ins."""
        with self._ranks.sharing_errors():
            for stand_in in self.stand_ins.values():
                check_no_hooks(stand_in.name, stand_in.tensor)
        # Where a peer learns of that error.
        self._ranks.exchange(None, "the hooks in dsx.gathered")

    def keep_own_edits(self) -> None:
        """After an exception, when the other ranks may be anywhere."""
        for stand_in in self.stand_ins.values():
            if stand_in.is_edited():
                overwrite(stand_in.parameter, stand_in.tensor)
            if stand_in.is_gradient_edited():
                set_gradient(stand_in.parameter, stand_in.tensor.grad)

    def _spread(
        self,
        name: str,
        like: torch.Tensor,
        edits: Mapping[str, Any],
        sources: Mapping[str, int | None],
    ) -> torch.Tensor:
        whole = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        if sources[name] == self._ranks.index:
            whole.copy_(edits[name].to_dense())
        self._ranks.merge(whole, name, WORLD)
        return whole

    def _is_stepped_by(self, optimizer: Optimizer) -> bool:
        return not _list_stepped(optimizer).isdisjoint(
            map(id, self._parameters.values())
        )

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer) -> None:
        if self._is_stepped_by(optimizer):
            self.keep_edits()

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        for parameter in (
            self._parameters.values() if self._is_stepped_by(optimizer) else ()
        ):
            whole = copy_whole(parameter)
            if stand_in := self.stand_ins.get(id(parameter)):
                stand_in.refresh(whole)

    def before_forward(self, module: torch.nn.Module, args: Any) -> None:
        for tensor in module._parameters.values():
            if stand_in := self._by_tensor.get(id(tensor)):
                stand_in.check_current()

    def close(self) -> None:
        for stand_in in self.stand_ins.values():
            _retired[id(stand_in.tensor)] = stand_in.tensor
            stand_in.close()


@contextlib.contextmanager
def gathered(
    module: torch.nn.Module,
    grads: bool = False,
    write: bool = False,
    rank0_only: bool = False,
) -> Iterator[None]:
    """Inside, a compiled model or a submodule of one is a plain module with whole
    parameters, and runs eagerly. All ranks must enter and leave.

    Edits are kept: of the ranks that edit a tensor, the first one's. Casts and moves
    are undone. A backward through what ran inside, on all ranks, adds the averaged
    gradients to the parameters'.

    Args:
        grads: gradients are whole too.
        write: only rank 0's edits count, and all ranks get its buffers.
        rank0_only: only rank 0 holds the whole parameters.
    """
    engines = _find_engines(module)
    if not engines:
        raise Error(
            f"dsx.gathered needs a compiled model or a part of one, and this "
            f"{type(module).__name__} is neither; call dsx.compile first"
        )
    ranks = engines[0].ranks
    with torch.inference_mode(False), torch.no_grad():
        block = _Block(module, ranks, grads, write, rank0_only)
    tensors = {key: each.tensor for key, each in block.stand_ins.items()}
    buffers = BufferEdits(module, ranks, spreads=ranks.count > 1 and not write)
    with (
        _standing_in(module, engines, tensors) as block.slots,
        contextlib.closing(block),
        register_module_forward_pre_hook(block.before_forward),
    ):
        _open_blocks.append(block)
        try:
            with buffers.watching():
                yield
        except BaseException:
            if ranks.count == 1 or not (write or rank0_only):
                with torch.inference_mode(False), torch.no_grad():
                    block.keep_own_edits()
            raise
        finally:
            _open_blocks.remove(block)
        with torch.inference_mode(False), torch.no_grad():
            block.keep_edits()
            block.check_no_hooks()
            buffers.spread()
        for name, buffer in module.named_buffers() if write else ():
            ranks.broadcast(buffer, name)


def has_adapters(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def list_saved(model: Any) -> list[torch.nn.Parameter]:
    """What `save_pretrained` may write. peft leaves out the frozen base, but for the
    embeddings of a vocabulary that has grown."""
    if not has_adapters(model):
        return list(model.parameters())
    saved = [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or model.peft_config.keys() & name.split(".")
    ]
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            saved += getattr(model, getter)().parameters()
    return saved


@contextlib.contextmanager
def gathered_on_host(
    engine: Engine, parameters: Iterable[torch.nn.Parameter], holder: int = 0
) -> Iterator[None]:
    """For saving: the `holder` has just these parameters whole, in the host's memory,
    so that they need not fit its GPU together."""
    stand_ins = {}
    follow_views(engine.model.parameters())
    with torch.inference_mode(False), torch.no_grad():
        for key, parameter in {id(each): each for each in parameters}.items():
            whole = copy_whole(parameter)
            if engine.ranks.index == holder:
                stand_ins[key] = torch.nn.Parameter(
                    whole.cpu(), parameter.requires_grad
                )
    with _standing_in(engine.model, [engine], stand_ins):
        yield


@contextlib.contextmanager
def made_whole(engine: Engine) -> Iterator[None]:
    """For reading: as `gathered`, but a parameter that is whole is not copied, and
    edits are not looked for. So one rank may enter alone. Quantized weights stay so."""
    follow_views(engine.model.parameters())
    with contextlib.ExitStack() as stack:
        with torch.inference_mode(False), torch.no_grad():
            stand_ins = [
                StandIn(name, parameter, engine.ranks)
                for name, parameter in engine.model.named_parameters()
                if isinstance(parameter, ShardedTensor | LazyTensor)
            ]
            tensors = {id(each.parameter): each.tensor for each in stand_ins}
            for parameter in engine.model.parameters():
                if codes := find_codes(parameter):
                    tensors[id(parameter)] = codes.copy_whole()
        stack.enter_context(_standing_in(engine.model, [engine], tensors))
        for stand_in in stand_ins:
            stack.callback(stand_in.close)
        yield
