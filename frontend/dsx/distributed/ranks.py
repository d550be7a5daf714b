"""One model's view of the job, with the few collectives that Python issues itself."""

import contextlib
import copy
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from dsx.distributed import connections, shutdown, waiting
from dsx.distributed.hashing import digest
from dsx.distributed.negotiation import Negotiator, Proposal
from dsx.errors import Error
from dsx.native import devices, runtime
from dsx.native.memory import view_bytes
from dsx.native.program import Axis
from dsx.options import Options

WORLD = -1
"""Stands for all ranks where a mesh axis is asked for."""
_HOSTS = -2
_PIPELINE = 0


def find_data_index(options: Options, rank: int) -> int:
    """The ranks with one index share a batch."""
    return int(rank // (options.sp * options.tp) % options.dp)


class Ranks:
    """Every collective here first checks that all ranks are issuing the same one."""

    def __init__(
        self, options: Options, board: connections.Switchboard | None = None
    ) -> None:
        """Without a `board`, the process is a rank of torch.distributed's job."""
        self._options = options
        self.count: int = options.dp * self.batch_sharers
        self.index = 0
        self.device = devices.CPU
        # As in a program's mesh: the axes, and then groups of ranks along them.
        self._entries: Sequence[Axis] = ()
        # The ranks that share a batch, if they have the whole model among them.
        self.replica = WORLD
        self.mesh: runtime.Mesh | None = None
        self.transports: dict[str, str] = {}
        self.negotiator, self.model = Negotiator(), 0
        # That of the last steps, which a peer may read after this rank has dropped it.
        self.kept_states: dict[int, Any] = {}
        # The script's way to average the gradient of a parameter, given its name.
        self.hook: Callable[[torch.Tensor, str], torch.Tensor] | None = None
        if self.count == 1:
            return
        if board is None:
            connections.start_distributed(options.timeout)
            waiting.wait_for_peers(options.timeout)
        self._board = board or connections.get_switchboard(options.timeout)
        self.negotiator, self.index = self._board.negotiator, self._board.rank
        hosts = self._connect("all ranks", range(self.count), is_control=True)
        self.model = self._board.number_model()
        self.mesh = runtime.Mesh(hosts, self.model, options.timeout)
        self.negotiator.attach(self.mesh, self.index)
        self.negotiator.add_model(self.model, self)
        self._job = runtime.Mesh(hosts, 0, options.timeout)
        self.negotiator.attach(self._job, self.index)
        if board is None:
            waiting.open_room(self.negotiator, hosts, options.timeout)
            shutdown.register()

    def propose(self, proposal: Proposal) -> list[int] | None:
        """See `Negotiator.propose`."""
        if self.mesh is None:
            return [proposal.detail]
        details = self.negotiator.propose(self.mesh, proposal)
        return details and details * (self.count // len(details))

    def propose_for_all_models(self, proposal: Proposal) -> None:
        """Peers may make it for another model."""
        self.negotiator.propose(self._job, proposal)

    def end_lap(self) -> None:
        """All ranks have just met, though perhaps for different models."""

        def gather(own: torch.Tensor) -> torch.Tensor:
            parts = own.new_empty(self.count, *own.shape)
            self._job.collective("ALL_GATHER", _HOSTS, own, parts, "the pace", False)
            return parts

        self.negotiator.pace.end_lap(self.pipeline_index, gather)

    def use_hook(self, hook: Callable[[torch.Tensor, str], torch.Tensor]) -> None:
        self.hook = hook

    def keep_state(self, owner: object, state: Any) -> None:
        self.kept_states[id(owner)] = state

    def divide(self, options: Options) -> None:
        """Gives the ranks their parts, which may change until `arrange`."""
        self._options = options

    @property
    def data_count(self) -> int:
        return int(self._options.dp)

    @property
    def pipeline_count(self) -> int:
        return int(self._options.pp)

    @property
    def team_count(self) -> int:
        """The neighbours that work on one batch in one stage."""
        return int(self._options.sp * self._options.tp)

    @property
    def batch_sharers(self) -> int:
        """Those of all stages."""
        return self.pipeline_count * self.team_count

    @property
    def pipeline_index(self) -> int:
        return self.index // (self.team_count * self.data_count)

    @property
    def data_index(self) -> int:
        return find_data_index(self._options, self.index)

    @property
    def splits_compute(self) -> bool:
        """Whether a rank needs others for more than its weights."""
        return self.batch_sharers > 1 or self._options.ep > 1

    @property
    def is_reproducible(self) -> bool:
        return bool(self._options.reproducible)

    @property
    def averages_weights(self) -> bool:
        """Data ranks then keep their own gradients."""
        return bool(self._options.averaging != "gradients")

    @property
    def axes(self) -> tuple[tuple[str, int], ...]:
        return tuple(e[:2] for e in self._entries if not (e.among or e.parts))

    @property
    def axis_names(self) -> list[str]:
        return [entry.name for entry in self._entries]

    def _connect(
        self, name: str, members: Sequence[int], is_control: bool = False
    ) -> runtime.Transport:
        options, device = self._options, devices.CPU if is_control else self.device
        stream, is_gpu = runtime.find_stream(name), device != devices.CPU
        lane = f"stream {stream}" if stream and (name == "pp" or is_gpu) else ""
        connection = self._board.connect(
            members, options.transport, options.timeout, device, lane, is_control
        )
        self.transports[name] = connection.description
        return connection.transport

    def connect_aside(self) -> "Ranks":
        """The same ranks, for another thread to `exchange` with. All call this."""
        aside, options = copy.copy(self), self._options
        if self.mesh is not None:
            connection = self._board.connect(
                range(self.count),
                options.transport,
                options.timeout,
                lane="aside",
                is_control=True,
            )
            aside.mesh = runtime.Mesh(connection.transport, self.model, options.timeout)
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
            raise Error(
                f"the ranks have their models on {sorted(set(kinds))}; use one kind"
            )
        before, self.device = self.device, device
        is_large = self.count > connections.MOST_MESHED
        if self.mesh is not None:
            self.negotiator.pace.follow(device)
        if self.mesh is not None and (device != before or is_large):
            self.mesh.set_world(self._connect("all devices", range(self.count)))

    def arrange(self, entries: Sequence[Axis], is_replicated: bool = False) -> None:
        """Connects the ranks of each entry of a program's mesh."""
        self._entries = entries
        if self.mesh is None:
            return
        transports = [
            self._connect(entry.name, members) if self.index in members else None
            for entry, members in zip(
                entries, map(self.list_members, range(len(entries))), strict=True
            )
        ]
        if 1 < self.batch_sharers < self.count and is_replicated:
            self.replica = len(transports)
            transports.append(self._connect("a replica", self._list_batch_sharers()))
        self.mesh.set_axes(transports)
        in_stage = self.count // self.pipeline_count
        if self.pipeline_count > 1 and in_stage > 1:
            first = self.pipeline_index * in_stage
            peers = range(first, first + in_stage)
            self.mesh.set_peers(
                self._connect("the stage's hosts", peers, is_control=True)
            )

    def list_members(self, axis: int) -> Sequence[int]:
        if axis == WORLD:
            return range(self.count)
        if axis == self.replica:
            return self._list_batch_sharers()
        entry = self._entries[axis]
        if entry.among:
            return tuple(self.list_members(_PIPELINE)[place] for place in entry.among)
        if entry.parts:
            return self._list_joint_members(entry)
        stride = math.prod(ranks for _, ranks in self.axes[axis + 1 :])
        first = self.index - self.index // stride % entry.ranks * stride
        return range(first, first + entry.ranks * stride, stride)

    def _list_joint_members(self, entry: Axis) -> Sequence[int]:
        members, in_host = [self.index], entry.host_ranks
        for along in map(self.list_members, entry.parts):
            members = [m + other - self.index for m in members for other in along]
        if not in_host:
            # As the job's own connection names them, so that this is that one.
            world = range(self.count)
            return world if members == list(world) else tuple(members)
        host, place = divmod(members.index(self.index), in_host)
        if entry.across_hosts:
            return tuple(members[place::in_host])
        return tuple(members[host * in_host : (host + 1) * in_host])

    def _list_batch_sharers(self) -> Sequence[int]:
        return tuple(
            rank
            for rank in range(self.count)
            if find_data_index(self._options, rank) == self.data_index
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
        covered = {
            part for axis in among for part in self._entries[axis].parts or [axis]
        }
        others = set(range(len(self.axes))) - covered
        return all(self.locate(axis)[0] == 0 for axis in others)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block raises, so does each peer at its next collective."""
        try:
            yield
        except Exception as error:
            # Once, though blocks lie within each other.
            if self.mesh is not None and not vars(error).get("_dsx_is_shared"):
                vars(error)["_dsx_is_shared"] = True
                with contextlib.suppress(Error):
                    self.mesh.report_failure(f"raised {type(error).__name__}: {error}")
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
        return self._board.rendezvous.excused(self._options.timeout)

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
        if output.is_cpu and axis == WORLD and self.device != devices.CPU:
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
        """Each rank's `value`, as it comes back from JSON. Equal values travel once, or
        not at all if there is no other, and come back as one object."""
        text = json.dumps(value).encode()
        own = torch.tensor([digest(text), len(text)], device="cpu")
        keys = list(map(tuple, self.gather(own, label).tolist()))
        distinct = list(dict.fromkeys(keys))
        if len(distinct) == 1:
            return [json.loads(text)] * self.count
        ends = list(itertools.accumulate(length for _, length in distinct))
        spans = {
            key: slice(end - key[1], end)
            for key, end in zip(distinct, ends, strict=True)
        }
        texts = bytearray(ends[-1])
        if keys.index(keys[self.index]) == self.index:
            texts[spans[keys[self.index]]] = text
        self.merge(torch.frombuffer(texts, dtype=torch.uint8), label, WORLD)
        values = {key: json.loads(texts[span]) for key, span in spans.items()}
        return [values[key] for key in keys]

    def merge(self, tensor: torch.Tensor, label: str, axis: int) -> None:
        """Combines contiguous tensors of which at most one is not zero at any place."""
        # Adding bytes keeps every bit, as adding floats would not.
        self._communicate("ALL_REDUCE", axis, None, view_bytes(tensor), label, True)

    def average(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        mean = (tensor / self.count).contiguous()
        self.add_up(mean, label)
        return mean

    def add_up(self, tensor: torch.Tensor, label: str) -> None:
        """An all-reduce of a contiguous tensor, in place."""
        self._communicate("ALL_REDUCE", WORLD, None, tensor, label)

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

    def spread(self, tensors: Sequence[torch.Tensor], source: int, label: str) -> None:
        """Overwrites contiguous tensors with those at one place of the pipeline."""
        sends = self.pipeline_index == source
        others = [place for place in range(self.pipeline_count) if place != source]
        places = others if sends else [source]
        assert self.mesh is not None
        ticket = self.mesh.start_messages(sends, places, tensors, label)
        self.mesh.wait(_PIPELINE, ticket)
