"""The C++ runtime. Calls that may block release the GIL and raise dsx.Error."""

from collections.abc import Callable, Sequence

import torch

declared_options: list[tuple[str, str, bool, str | None, str, str, str, bool]]
"""Of each field of Options.proto: its name, its type, whether it is a list, its
default, its help, its page, its choices, and whether it may be a keyword."""

bucket_bytes: int
"""Of a bucket, on a fast link."""

class Options:
    """See options/Effects.h."""
    def __init__(self, json: str, /) -> None: ...
    def find_error(self) -> str | None: ...
    def shares_size_hints(self) -> bool: ...
    def shares_memory_plan(self) -> bool: ...
    def print_used(self) -> str: ...

def format_bytes(count: float, /) -> str: ...
def parse_bytes(text: str, /) -> int | None: ...
def arena_bytes() -> int: ...
def release_arena() -> None: ...
def allocate(shape: Sequence[int], dtype: torch.dtype, /) -> torch.Tensor:
    """An uninitialised tensor, with pages of its own where it is large."""

def swap_tensors(first: torch.Tensor, second: torch.Tensor, /) -> None: ...
def swap_memory(first: torch.Tensor, second: torch.Tensor, /) -> None:
    """Between their storages, which must be of one size and device."""

class OffloadFile:
    def __init__(self, folder: str, /) -> None: ...
    def allocate(self, size: int, /) -> torch.Tensor:
        """Zero bytes, mapped from the file."""
    @staticmethod
    def release_pages() -> None: ...

class SharedSegment:
    @staticmethod
    def create(ranks: int, /) -> SharedSegment: ...
    @staticmethod
    def open(address: str, ranks: int, /) -> SharedSegment: ...
    @property
    def address(self) -> str: ...

MOST_MESHED: int

def find_store_interval(timeout: float, /) -> float: ...
def list_tree_neighbours(rank: int, ranks: int, /) -> list[int]: ...

class Transport:
    @staticmethod
    def shared(
        segment: SharedSegment,
        rank: int,
        members: Sequence[int],
        is_excused: Callable[[int], bool],
        worker: bool,
        spin: bool,
    ) -> Transport: ...
    @staticmethod
    def tree(
        edges: dict[int, object],
        rank: int,
        members: Sequence[int],
        is_excused: Callable[[int], bool],
        announce: Callable[[int, float], None],
        trace: Callable[[int], int],
        /,
    ) -> Transport: ...
    @staticmethod
    def gloo(
        group: object, members: Sequence[int], is_excused: Callable[[int], bool], /
    ) -> Transport: ...
    @staticmethod
    def staged(host: Transport, device: torch.device, /) -> Transport:
        """For tensors on `device`, which go through the host's memory."""
    @property
    def broken(self) -> bool: ...

class Handshake:
    @property
    def model(self) -> int: ...
    @property
    def hash(self) -> int: ...
    @property
    def terms(self) -> list[int]: ...

class Ruling:
    GRANTED: Ruling
    WAITS: Ruling
    REFUSED: Ruling

class Mark: ...

class WaitClock:
    def follow(self, device: torch.device, /) -> None: ...
    def mark(self) -> Mark: ...
    def read(self, mark: Mark, blocks: bool, /) -> tuple[float, float] | None:
        """The seconds that had passed by then, and those of waiting."""

class Mesh:
    def __init__(self, hosts: Transport, model: int, timeout: float, /) -> None: ...
    def set_world(self, world: Transport, /) -> None: ...
    def set_peers(self, peers: Transport, /) -> None: ...
    def set_axes(self, axes: Sequence[Transport | None], /) -> None: ...
    def start_messages(
        self,
        sends: bool,
        peers: Sequence[int],
        tensors: Sequence[torch.Tensor],
        label: str,
        /,
    ) -> int:
        """To or from each of these places in the pipeline, as one group."""
    def wait(self, axis: int, ticket: int, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def set_clock(self, clock: WaitClock, /) -> None: ...
    def set_timeout(self, timeout: float, /) -> None: ...
    def set_mediator(
        self,
        mediator: Callable[[list[Handshake], Callable[[int], list[int]]], Ruling],
        /,
    ) -> None: ...
    def agree(self, activity: str, hash: int, /) -> None: ...
    def propose(
        self, activity: str, hash: int, terms: Sequence[int], /
    ) -> list[list[int]] | None:
        """See Mesh.h."""
    def report_failure(self, reason: str, /) -> None: ...
    def collective(
        self,
        kind: str,
        axis: int,
        input: torch.Tensor | None,
        output: torch.Tensor,
        label: str,
        blocking: bool,
        /,
    ) -> None:
        """Runs one collective along `axis`, or over all ranks: -1 for tensors on the
        model's device, -2 for those on the host. Unless `blocking`, a GPU may still
        be at it on return."""
    @property
    def bytes_sent(self) -> int: ...

class Executable:
    def __init__(self, file: bytes, /) -> None: ...
    def set_rank(self, rank: int, /) -> None: ...
    def count_replayed(self) -> int:
        """The instructions that have run in graphs."""
    def describe(self) -> str:
        """The Program message as JSON, without its code."""
    def shapes(self, function: str, symbols: Sequence[int], /) -> list[list[int]]:
        """The shape of each binding."""
    def arena_bytes(self, function: str, symbols: Sequence[int], /) -> int: ...
    def memory_usage(
        self, symbols: Sequence[int], accumulates: bool, /
    ) -> list[tuple[int, int, int, int]]:
        """For each rank of the pipeline; see MemoryUsage.h."""
    def recomputed_flops(self, symbols: Sequence[int], /) -> float: ...
    def forward_flops(self, symbols: Sequence[int], /) -> float: ...
    def signature(self, symbols: Sequence[int], finishes: bool, /) -> int: ...
    def usage(self, symbols: Sequence[int], /) -> list[str]:
        """A table of each module's parameters, FLOPs and memory."""
    def collectives(
        self, function: str, symbols: Sequence[int], /
    ) -> list[tuple[str, int, int, int | None, str]]:
        """The label, axis, whole bytes, condition and source of each."""
    def run_schedule(
        self,
        place: int,
        part: str,
        programs: Sequence[Executable],
        mesh: Mesh,
        call: Callable[[int, str], None],
        bind_messages: Callable[[int, str], Sequence[torch.Tensor | None]],
        release: Callable[[int, str, int], None],
        /,
    ) -> None:
        """Its "forwards", its "backwards" or "all"; see ScheduleExecutor.h."""
    def run(
        self,
        function: str,
        symbols: Sequence[int],
        bindings: Sequence[torch.Tensor | None],
        conditions: Sequence[bool],
        seed: int,
        mesh: Mesh | None,
        measured: Sequence[int] = (),
        call_back: Callable[[str, int, list[torch.Tensor], list[torch.Tensor]], None]
        | None = None,
        /,
    ) -> tuple[list[int], dict[int, torch.Tensor]]:
        """Returns the measured sizes, and by binding the activations that it allocated.
        `call_back` gets a kind, an index, tensors to read and tensors to fill, which
        are valid until it returns."""

# These three are only in builds with the CUDA back end.
class Gpu:
    def __init__(self, device: torch.device, driver_library: str, /) -> None: ...
    @property
    def chip(self) -> str: ...
    @property
    def identity(self) -> str:
        """The same in all processes that use this GPU."""
    @property
    def arena_bytes(self) -> int: ...
    def release_arena(self) -> None: ...
    def return_outgrown(self, nbytes: int, /) -> None: ...
    def allocate_pinned(self, size: int, /) -> torch.Tensor:
        """Bytes of the host's memory, as a tensor of the GPU."""
    def load(self, file: bytes, /) -> Executable: ...
    def create_stream(self) -> int:
        """A CUstream that is never destroyed."""
    def replay_graphs(
        self,
        executable: Executable,
        record: Callable[[Callable[[], None]], tuple[object, int]],
        /,
    ) -> None:
        """`record` returns what owns a graph of some work, and its CUgraphExec."""

class Lane:
    """A stream of communicators. They break together, and with the sibling's."""
    def __init__(
        self, gpu: Gpu, nccl_library: str, sibling: Lane | None = None
    ) -> None: ...
    @property
    def broken(self) -> bool: ...

class NcclTransport(Transport):
    def __init__(
        self,
        lane: Lane,
        rank: int,
        members: Sequence[int],
        store: object,
        timeout: float,
        /,
    ) -> None: ...
    def abort(self, reason: str, /) -> None:
        """Stops queued collectives, and waits for no peer."""
    def close(self) -> None:
        """Lets queued collectives finish, and disconnects."""

no_data_message: str
"""What a read of a stand-in's memory raises."""

class StandInFactory:
    """Makes plain tensors that have a shape and a device, but no memory."""
    def __init__(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        /,
    ) -> None: ...
    def make(self) -> torch.Tensor: ...

class Script:
    """The steps of a log, each with its key and its result. No call has an empty
    key."""
    def add_stand_in(self, key: bytes, factory: StandInFactory, /) -> None: ...
    def add_tensor(self, key: bytes, number: int, /) -> None: ...
    def add_sizes(
        self,
        key: bytes,
        kind: type,
        indices: Sequence[int],
        origins: tuple[object, ...],
        /,
    ) -> None:
        """Without `origins`, the ints are plain."""
    def add_constant(self, key: bytes, value: object, /) -> None: ...

class Follower:
    """Appends the tensors of one call of a model to `values`, as they appear.
    `arguments` gives the index of each tensor argument by its id. `owner` is that of
    the call's sizes, whose class is `size`."""

    position: int
    """That of the next step."""
    context: int
    """A part of each key."""

    def __init__(
        self,
        values: list[torch.Tensor],
        arguments: dict[int, int],
        owner: object,
        size: type,
        /,
    ) -> None: ...
    def encode(self, function: object, args: object, kwargs: object, /) -> bytes | None:
        """Equal for calls that compute the same in the present modes of PyTorch, as
        long as their functions live. None if an argument cannot be compared."""
    def add(self, factory: StandInFactory, /) -> torch.Tensor: ...
    def add_argument(self, tensor: torch.Tensor, index: int, /) -> None: ...
    def find(self, tensor: object, /) -> int:
        """Its place in `values`, or -1."""
    def follow(self, script: Script | None, sizes: list[int], /) -> None: ...
    def make_interceptor(
        self, fallback: Callable[..., object], /
    ) -> Callable[..., object]:
        """A mode's `__torch_function__` that answers the script's next call, and passes
        any other on."""
    def list_live(self) -> tuple[int, ...]:
        """The stand-ins that something besides `values` refers to."""
    def truncate(self, count: int, /) -> None:
        """Forgets the values after the first `count`."""
    def release(self) -> None:
        """Forgets them all, and lets later calls reuse the stand-ins."""

def find_stream(axis: str) -> int: ...
def scan(operands: Sequence[torch.Tensor], chunk: int) -> list[torch.Tensor]: ...
def scan_grad(operands: Sequence[torch.Tensor], chunk: int) -> list[torch.Tensor]: ...
