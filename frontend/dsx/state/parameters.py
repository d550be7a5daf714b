"""All of a model's parameters: made equal on all ranks, then laid out in buckets."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from dsx.capture import Graph
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native import devices, memory
from dsx.native.program import Program
from dsx.native.store import Store
from dsx.state.buckets import Bucket, Member, find_member
from dsx.state.coded import CodedTensor
from dsx.state.lazy import LazyTensor
from dsx.state.loss_scale import LossScale
from dsx.state.quantized import name_stored
from dsx.state.sharded import ShardedTensor

Slot = tuple[torch.nn.Module, str, torch.nn.Parameter]

# An error this old says little of the gradients now.
_CARRIED_CALLS = 1024
_CODES = ".codes"
_CHANGE_EARLIER = (
    "Change the model before dsx.compile, or copy values in, as load_state_dict does "
    "without assign=True"
)


def list_tensors(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Each parameter and buffer, once."""
    return [*model.named_parameters(), *model.named_buffers()]


def list_state(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """As `state_dict` does, but without its hooks, which may copy or reshape."""
    for path, module in model.named_modules(remove_duplicate=False):
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield f"{path}.{key}" if path else key, tensor


def list_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Each once. `modules()` makes their names too, which is slow at every step."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return modules


def list_slots(model: torch.nn.Module) -> list[Slot]:
    """Each place that holds a parameter. A tied one has several."""
    return [
        (module, key, parameter)
        for module in model.modules()
        for key, parameter in module._parameters.items()
        if parameter is not None
    ]


def check_compilable(model: torch.nn.Module) -> None:
    for name, tensor in list_tensors(model):
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"`{name}` is not initialised; call the model once, first")
        if not (tensor.is_meta or devices.is_supported(tensor.device)):
            raise Error(
                f"`{name}` is on {tensor.device}, and dsx runs on the CPU and on "
                "NVIDIA's GPUs; put the model on one of those before dsx.compile"
            )
        if isinstance(tensor, ShardedTensor | LazyTensor | CodedTensor) or find_member(
            tensor
        ):
            raise Error(
                f"`{name}` already belongs to a compiled model; compile one module "
                "that holds all the parts that share parameters"
            )


def find_device(model: torch.nn.Module) -> torch.device | None:
    """Where the parameters are, or else the first buffer."""
    places = {p.device: name for name, p in reversed([*model.named_parameters()])}
    if len(places) > 1:
        found = " and ".join(f"`{name}` on {place}" for place, name in places.items())
        raise Error(
            f"the model has {found}. Put all of it on this rank's device; dsx does "
            "the splitting"
        )
    return next(itertools.chain(places, (b.device for b in model.buffers())), None)


def copy_from_first_rank(tensors: list[tuple[str, torch.Tensor]], ranks: Ranks) -> None:
    if ranks.count == 1:
        return
    own = [
        f"`{name}` of {t.dtype}{list(t.shape)}" + " on meta" * isinstance(t, LazyTensor)
        for name, t in tensors
    ]
    lists = ranks.exchange(own, "the list of parameters")
    for rank, other in enumerate(lists):
        if other is lists[0]:
            continue
        for first, found in itertools.zip_longest(lists[0], other, fillvalue="nothing"):
            if first != found:
                raise Error(
                    f"the ranks have different models: where rank 0 has {first}, "
                    f"rank {rank} has {found}. Build the same model on all of them"
                )
    for name, tensor in tensors:
        if not isinstance(tensor, LazyTensor):
            ranks.broadcast(tensor, name)


class Parameters:
    """Moves a model's parameters into the buckets of its first program."""

    def __init__(
        self,
        model: torch.nn.Module,
        program: Program,
        ranks: Ranks,
        scaled: bool,
        store: Store,
    ) -> None:
        self.layout = program.layout
        self.keeps_deferred = program.keeps_deferred
        self.store = store
        self._slots = list_slots(model)
        self._named = dict(model.named_parameters())
        named: dict[str, Any] = dict(
            name_stored(model.named_parameters(remove_duplicate=False))
        )
        self.buckets = []
        with torch.inference_mode(False), torch.no_grad():
            self.loss_scale = LossScale(ranks.device) if scaled else None
            for layout in program.buckets:
                self.buckets.append(
                    Bucket(layout, named, ranks, store, self.loss_scale)
                )
                memory.release_freed()
        self._members = [m for bucket in self.buckets for m in bucket.members]
        self._device = ranks.device
        # By number: the tensor, and the calls that have used it.
        self.carried: dict[int, tuple[torch.Tensor, int]] = {}

    def agree_on_deferring(self, ranks: Ranks) -> None:
        """A budget judged at different sizes must not make ranks defer differently."""
        self.keeps_deferred = all(
            ranks.exchange(self.keeps_deferred, "the memory plan")
        )

    def take_carried(
        self, number: int, shape: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        """What programs keep from call to call: the error of a compression."""
        tensor, uses = self.carried.get(number, (None, 0))
        # One from a checkpoint may have been made for other hosts.
        if tensor is None or (tensor.shape, tensor.dtype) != (tuple(shape), dtype):
            tensor, uses = memory.allocate(shape, dtype, self._device), 0
        if uses % _CARRIED_CALLS == 0:
            tensor.zero_()
        self.carried[number] = tensor, uses + 1
        return tensor

    def restore_carried(self, carried: dict[int, tuple[torch.Tensor, int]]) -> None:
        self.carried = {
            n: (x.to(self._device), uses) for n, (x, uses) in carried.items()
        }

    def list_members(self, graph: Graph) -> dict[str, Member]:
        """Those of the graph's module, by its names for them. The script may have
        moved, wrapped or removed modules since the buckets were made."""
        named = name_stored(graph.call.model.named_parameters())
        found = ((name, find_member(parameter)) for name, parameter in named)
        own = set(self.buckets)
        members = {name: m for name, m in found if m is not None and m.bucket in own}
        for op in graph.list_weights():
            if op.target not in members and f"{op.target}{_CODES}" not in members:
                raise Error(
                    f"`{op.target}` was added or replaced after the model's first "
                    f"call. {_CHANGE_EARLIER}"
                )
        return members

    def name_as_laid_out(self, graph: Graph) -> None:
        names = {name: each.name for name, each in self.list_members(graph).items()}
        # A quantized weight is known by its codes.
        names |= {
            own.removesuffix(_CODES): name.removesuffix(_CODES)
            for own, name in names.items()
            if name not in self._named
        }
        graph.rename(self._named, names)

    def check_storage(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for member in self.buckets[number].members:
                member.check_storage()

    def check(self) -> None:
        """Raises if the buckets no longer stand for the model's parameters."""
        for module, key, parameter in self._slots:
            if module._parameters.get(key) is not parameter:
                raise Error(
                    f"{type(module).__name__}.{key} was replaced after the model's "
                    f"first call. {_CHANGE_EARLIER}"
                )
        for member in self._members:
            member.check_storage()
