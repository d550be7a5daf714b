"""One model's view of the job, with the few collectives that Python issues itself."""

import contextlib
import copy
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from dsx.distributed import connections
from dsx.errors import Error
from dsx.native import devices, runtime
from dsx.native.memory import view_bytes
from dsx.options import Options

WORLD = -1
"""Stands for all ranks where a mesh axis is asked for."""
_HOSTS = -2
_PIPELINE = 0


class Ranks:
    """Every collective here first checks that all ranks are issuing the same one."""

    def __init__(self, options: Options) -> None:
        self.count = options.dp * int(options.pp) * int(options.sp) * int(options.tp)
        self.index = 0
        self._options = options
        self.device = devices.CPU
        self.axes: tuple[tuple[str, int], ...] = ()
        # By index in a program's mesh: the axes, then names such as "dp.sp".
        self.axis_names: tuple[str, ...] = ()
        # The ranks that share a batch, if they have the whole model among them.
        self.replica = WORLD
        # Data ranks then keep their own gradients.
        self.averages_weights = options.averaging != "gradients"
        self.mesh: runtime.Mesh | None = None
        self.transports: dict[str, str] = {}
        if self.count > 1:
            connections.start_distributed(options.timeout)
            self._board = connections.get_switchboard(options.timeout)
            self.index = self._board.rank
            hosts = self._connect("all ranks", range(self.count))
            self._model = self._board.number_model()
            self.mesh = runtime.Mesh(hosts, self._model, options.timeout)
        self.divide(options)

    def divide(self, options: Options) -> None:
        """Gives the ranks their parts, which may change until `arrange`."""
        self._options = options
        self.data_count, self.pipeline_count = options.dp, int(options.pp)
        # The neighbours that work on one batch in one stage.
        self.team_count = int(options.sp) * int(options.tp)
        # Those of all stages.
        self.batch_sharers = self.pipeline_count * self.team_count
        # The pipeline's axis is the mesh's first.
        team = self.index // self.team_count
        self.pipeline_index, self.data_index = divmod(team, self.data_count)

    def _connect(
        self, name: str, members: Sequence[int], on_host: bool = False
    ) -> runtime.Transport:
        options, device = self._options, devices.CPU if on_host else self.device
        lane = "messages" if name == "pp" else ""
        connection = self._board.connect(
            members, options.transport, options.timeout, device, lane
        )
        self.transports[name] = connection.description
        return connection.transport

    def connect_aside(self) -> "Ranks":
        """The same ranks, for another thread to `exchange` with. All call this."""
        aside, options = copy.copy(self), self._options
        if self.mesh is not None:
            connection = self._board.connect(
                range(self.count), options.transport, options.timeout, lane="aside"
            )
            aside.mesh = runtime.Mesh(
                connection.transport, self._model, options.timeout
            )
        return aside

    def use_device(self, device: torch.device) -> None:
        """Called by all ranks, each with its own, before `arrange`."""
        with self.sharing_errors():
            devices.find_target(device)
            if device == devices.CPU and self._options.transport == "nccl":
                raise Error(
                    "transport='nccl' joins GPUs, and the model is on the CPU; move "
                    "it before dsx.compile, or leave `transport` out"
                )
        kinds = self.exchange(device.type, "the kind of device")
        if len(set(kinds)) > 1:
            raise Error(f"the ranks have their models on {kinds}; use one kind")
        before, self.device = self.device, device
        if self.mesh is not None and device != before:
            self.mesh.set_world(self._connect("all devices", range(self.count)))

    def arrange(
        self,
        axes: Sequence[tuple[str, int]],
        groups: Sequence[tuple[str, Sequence[int]]] = (),
        joints: Sequence[str] = (),
    ) -> None:
        """Connects the ranks along each axis of a program's mesh, along each of its
        joint axes, and those of each group of places in a pipeline."""
        self.axes = tuple(axes)
        self.axis_names = (*(name for name, _ in axes), *joints)
        if self.mesh is None:
            return
        transports: list[runtime.Transport | None] = [
            self._connect(name, self.list_members(axis))
            for axis, name in enumerate(self.axis_names)
        ]
        for name, places in groups:
            members = tuple(self.list_members(_PIPELINE)[place] for place in places)
            inside = self.index in members
            transports.append(self._connect(name, members) if inside else None)
        options = self._options
        if 1 < self.batch_sharers < self.count and (options.zero, options.ep) == (0, 1):
            self.replica = len(transports)
            transports.append(self._connect("a replica", self._list_batch_sharers()))
        self.mesh.set_axes(transports)
        in_stage = self.count // self.pipeline_count
        if self.pipeline_count > 1 and in_stage > 1:
            first = self.pipeline_index * in_stage
            peers = range(first, first + in_stage)
            self.mesh.set_peers(self._connect("the stage's hosts", peers, on_host=True))

    def list_members(self, axis: int) -> Sequence[int]:
        if axis == WORLD:
            return range(self.count)
        if axis == self.replica:
            return self._list_batch_sharers()
        if axis >= len(self.axes):
            return self._list_joint_members(self.axis_names[axis])
        size = self.axes[axis][1]
        stride = math.prod(ranks for _, ranks in self.axes[axis + 1 :])
        first = self.index - self.index // stride % size * stride
        return range(first, first + size * stride, stride)

    def _list_joint_members(self, name: str) -> Sequence[int]:
        """For "dp.sp", or its levels "dp.sp%8" within a host and "dp.sp/8" across."""
        whole, *level = re.split("([%/])", name)
        members = [self.index]
        for part in whole.split("."):
            along = self.list_members(self.axis_names.index(part))
            members = [m + other - self.index for m in members for other in along]
        if not level:
            return tuple(members)
        in_host = int(level[1])
        host, place = divmod(members.index(self.index), in_host)
        if level[0] == "/":
            return tuple(members[place::in_host])
        return tuple(members[host * in_host : (host + 1) * in_host])

    def _list_batch_sharers(self) -> Sequence[int]:
        return tuple(
            rank
            for rank in range(self.count)
            if rank // self.team_count % self.data_count == self.data_index
        )

    def list_data_peers(self) -> Sequence[int]:
        """The ranks that have this one's part of the model, and other batches."""
        first = self.index - self.data_index * self.team_count
        return range(first, first + self.data_count * self.team_count, self.team_count)

    def locate(self, axis: int) -> tuple[int, int]:
        """This rank's place along `axis`, and the number of ranks there."""
        members = self.list_members(axis)
        return members.index(self.index), len(members)

    def is_first(self, among: Collection[int]) -> bool:
        """Whether this rank is first along all axes but those that `among` cover."""
        covered = {part for axis in among for part in self.axis_names[axis].split(".")}
        return all(
            name in covered or self.locate(axis)[0] == 0
            for axis, (name, _) in enumerate(self.axes)
        )

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block raises, so does each peer at its next collective."""
        try:
            yield
        except Exception as error:
            # No peer that carries on has this header, so each raises and shows it.
            if self.mesh is not None:
                with contextlib.suppress(Error):
                    self.mesh.agree(f"raised {type(error).__name__}: {error}", 0)
            raise

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """If the block raises, the connections break, so that no peer waits on."""
        try:
            yield
        except BaseException as error:
            if self.mesh is not None:
                kind = type(error).__name__
                self.mesh.abort(f"rank {self.index} raised {kind}: {error}")
            raise

    def excused(self) -> contextlib.AbstractContextManager[None]:
        """Peers wait for this block however long it takes, while the process runs."""
        if self.mesh is None:
            return contextlib.nullcontext()
        return self._board.excused(self._options.timeout)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """The same, and they raise if it does."""
        with self.sharing_errors(), self.excused():
            yield

    def _communicate(
        self,
        kind: str,
        axis: int,
        input: torch.Tensor | None,
        output: torch.Tensor,
        label: str,
        blocking: bool = False,
    ) -> None:
        """With `blocking`, a GPU's failure raises here and not at a later call."""
        if self.mesh is None:
            return
        if output.is_cpu and axis == WORLD:
            self.mesh.collective(kind, _HOSTS, input, output, label, blocking)
            return
        # The state of a sharded parameter may have been moved off its device.
        there = output.to(self.device)
        input = None if input is None else input.to(self.device)
        self.mesh.collective(kind, axis, input, there, label, blocking)
        if there is not output:
            output.copy_(there)

    def gather(self, part: torch.Tensor, label: str, axis: int = WORLD) -> torch.Tensor:
        """Each rank's `part`, stacked."""
        if self.mesh is None:
            return part[None]
        parts = part.new_empty(self.locate(axis)[1], *part.shape)
        self._communicate("ALL_GATHER", axis, part.contiguous(), parts, label)
        return parts

    def exchange(self, value: Any, label: str) -> list[Any]:
        """Each rank's `value`, as it comes back from JSON."""
        text = json.dumps(value).encode()
        length = int(self.gather(torch.tensor(len(text), device="cpu"), label).max())
        part = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
        return [json.loads(bytes(row)) for row in self.gather(part, label).tolist()]

    def merge(self, tensor: torch.Tensor, label: str, axis: int) -> None:
        """Combines contiguous tensors of which at most one is not zero at any place."""
        # Adding bytes keeps every bit, as adding floats would not.
        self._communicate("ALL_REDUCE", axis, None, view_bytes(tensor), label, True)

    def average(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        mean = (tensor / self.count).contiguous()
        self._communicate("ALL_REDUCE", WORLD, None, mean, label)
        return mean

    def broadcast(
        self, tensor: torch.Tensor, label: str, blocking: bool = True
    ) -> None:
        """Overwrites `tensor` with rank 0's."""
        if self.mesh is None:
            return
        target = tensor.detach()
        dense = target.contiguous()
        self._communicate("BROADCAST", WORLD, None, view_bytes(dense), label, blocking)
        # An expanded buffer cannot be written, but is equal on all ranks as a rule.
        if dense is not target and not dense.equal(target):
            target.copy_(dense)

    def start_messages(
        self,
        sends: bool,
        places: Sequence[int],
        tensors: Sequence[torch.Tensor],
        label: str,
    ) -> int:
        """Starts to send contiguous tensors to `places` in the pipeline, or to
        receive them from one. They must live until the ticket has been awaited."""
        assert self.mesh is not None
        return self.mesh.start_messages(_PIPELINE, sends, places, tensors, label)

    def wait(self, ticket: int) -> None:
        assert self.mesh is not None
        self.mesh.wait(_PIPELINE, ticket)

    def spread(self, tensors: Sequence[torch.Tensor], source: int, label: str) -> None:
        """Overwrites contiguous tensors with those at one place of the pipeline."""
        sends = self.pipeline_index == source
        others = [place for place in range(self.pipeline_count) if place != source]
        places = others if sends else [source]
        self.wait(self.start_messages(sends, places, tensors, label))
