"""`dsx.save`."""

import contextlib
import errno
import functools
import os
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from dsx.checkpoint import coordination, generators, optimizers, progress, weights
from dsx.checkpoint.draft import Destination, Draft, RemoteDraft
from dsx.checkpoint.files import list_in_use
from dsx.checkpoint.folder import (
    HOOKED_FORMAT,
    PARTIAL_FORMAT,
    QUANTIZED_FORMAT,
    WHOLE_FORMAT,
    Permissions,
    RankFile,
    make_path,
)
from dsx.checkpoint.writer import Contribution
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.model.engine import Engine, get_engine
from dsx.native import memory
from dsx.native.devices import CPU
from dsx.optim import ZeroOneAdam
from dsx.state.buckets import follow_views
from dsx.state.remote.urls import Location, Url

_CALLER = "dsx.save"


def steps_alone(engine: Engine, optimizer: Optimizer | None) -> bool:
    """Whether data ranks have different weights between steps."""
    return engine.ranks.averages_weights or isinstance(optimizer, ZeroOneAdam)


def check_not_gathered(engine: Engine, caller: str) -> None:
    if engine.scope.is_gathered:
        raise Error(f"{caller} works on the shards; call it outside dsx.gathered")


def _choose_format(shared: weights.Tree) -> int:
    if "quantized" in shared:
        return QUANTIZED_FORMAT
    if (shared["hooks"] or {}).get("added") or (shared["optimizer"] or {}).get("added"):
        return HOOKED_FORMAT
    return PARTIAL_FORMAT if "left_out" in shared else WHOLE_FORMAT


def _collect(
    engine: Engine,
    optimizer: Optimizer | None,
    extra: Any,
    left_out: Collection[str] | None,
) -> tuple[Contribution, int]:
    """Sorts the state by who has it: all ranks, a replica of the model, or one. Also
    gives the format."""
    model, ranks = engine.model, engine.ranks
    shared = weights.describe(model, left_out)
    shared |= {"mesh": progress.describe_mesh(engine)}
    shared |= {"progress": progress.describe(engine), "optimizer": None}
    replica: weights.Tree = {}
    own = {"extra": extra, "random": generators.describe(ranks.device)}
    own["carried"] = shared["progress"].pop("carried")
    if optimizer is not None:
        tree = shared["optimizer"] = optimizers.describe(model, optimizer)
        own["errors"] = optimizers.take_out(tree, optimizers.RANK_ERROR)
        replica["errors"] = optimizers.take_out(tree, optimizers.REPLICA_ERROR)
    if steps_alone(engine, optimizer) and ranks.data_index > 0:
        replica["apart"] = {key: shared[key] for key in ("model", "optimizer")}
    contribution = Contribution(ranks)
    contribution.add("shared", shared, leader=0)
    leader = ranks.data_index * ranks.team_count
    contribution.add("replica", replica, leader, f"replica{ranks.data_index}.")
    contribution.add("own", own, ranks.index, f"rank{ranks.index}.")
    if optimizer is not None and (held := optimizers.describe_held(model, optimizer)):
        contribution.add("held", held, ranks.index, f"held{ranks.index}.")
    return contribution, _choose_format(shared)


# One block, kept from one background save to the next: new pages cost more than the
# copy.
_snapshots = weakref.WeakKeyDictionary[Engine, list[torch.Tensor]]()


def _find_room(engine: Engine, size: int) -> torch.Tensor:
    """Bytes for a background save's copy of the state."""
    parameters = engine.parameters
    # State that needs a disk has no room for a copy in memory.
    if (
        parameters
        and parameters.store.is_on_disk
        and any(b.layout.offloaded for b in parameters.buckets)
    ):
        return parameters.store.allocate(size, torch.uint8)
    if engine not in _snapshots:
        _snapshots[engine] = []
        engine.listeners.releases.append(_snapshots[engine].clear)
    kept = _snapshots[engine]
    if not kept or len(kept[0]) < size:
        kept.clear()
        kept.append(memory.allocate([size], torch.uint8, CPU))
    return kept[0][:size]


@contextlib.contextmanager
def _explaining(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = (
            "All ranks must be able to write there, on a file system that they share"
        )
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = (
                "The disk is full; make room for a whole checkpoint beside the last"
            )
        raise Error(
            f"cannot save to {path}: {error.strerror}. {remedy}. Whatever checkpoint "
            "was there is unharmed"
        ) from error


class _Job:
    """A save whose state has been collected. All ranks make and finish it."""

    def __init__(
        self,
        ranks: Ranks,
        path: Location,
        in_use: Collection[str],
        contribution: Contribution,
        version: int,
    ) -> None:
        self._path, self._contribution, self._version = path, contribution, version
        # Only rank 0 has one.
        self._draft: Draft | RemoteDraft | None = None

        @_explaining(path)
        def begin() -> list[Any] | None:
            if ranks.index > 0:
                return None
            self._draft = (
                RemoteDraft(path, in_use) if isinstance(path, Url) else Draft(path)
            )
            folder, *rest = self._draft.destination
            return [str(folder), *rest]

        folder, token, found = coordination.run_step(ranks, _CALLER, begin)[0]
        permissions = Permissions(*found) if found else None
        # Each rank has its own credentials.
        there = path if isinstance(path, Url) else Path(folder)
        self._destination = Destination(there, token, permissions)

    def finish(self, ranks: Ranks) -> None:
        draft, there = self._draft, self._destination

        @_explaining(self._path)
        def write() -> RankFile:
            file = there.locate(ranks.index)
            return self._contribution.write(file, there.permissions)

        @_explaining(self._path)
        def commit() -> None:
            if draft is not None:
                draft.commit([RankFile(*file) for file in files], self._version)

        try:
            files = coordination.run_step(ranks, _CALLER, write)
            coordination.run_step(ranks, _CALLER, commit)
        # After any other error a rank may still be writing. The next save clears up.
        except coordination.RefusedError:
            coordination.run_step(ranks, _CALLER, draft.abandon if draft else list)
            raise
        finally:
            if draft is not None:
                draft.close()


def save(
    path: str | os.PathLike[str] | Url,
    model: torch.nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    wait: bool = True,
    *,
    frozen: bool = True,
) -> Future[None] | None:
    """Writes a checkpoint that `dsx.load` reads under any layout. All ranks call this.

    The folder `path` holds the whole of its earlier checkpoint or the whole of this
    one, whenever a rank dies. Of jobs that save there at once, the last to finish wins.
    It may be an fsspec URL, such as "s3://bucket/run".

    Args:
        extra: numbers, strings, tensors and containers of them, for `dsx.load` to
            return. Each rank may have its own.
        wait: if False, the state is copied to host memory and written while training
            goes on. The result is then a future, which ends when the checkpoint is
            complete. The next save or load waits for it, and so does the process,
            which exits with 1 if it has failed and the script has not asked.
        frozen: if False, the parameters that need no gradient and have not changed
            since `dsx.compile` are left out, as suits adapters. `dsx.load` then leaves
            those as they are.
    """
    engine = get_engine(model, "save")
    ranks = engine.ranks
    folders: list[Location] = []
    collected: list[tuple[Contribution, int]] = []

    def offer() -> list[Any]:
        coordination.await_background()
        check_not_gathered(engine, _CALLER)
        folders.append(make_path(path, _CALLER))
        follow_views(model.parameters())
        call = [str(folders[0]), bool(wait), optimizer is None, bool(frozen)]
        untouched = [] if frozen else weights.list_untouched(model, optimizer)
        return [call, untouched, list_in_use()]

    def collect() -> int:
        left_out = None if frozen else set.intersection(*map(set, untouched))
        with torch.no_grad():
            collected.append(_collect(engine, optimizer, extra, left_out))
            contribution, _ = collected[0]
            if not wait:
                contribution.take_snapshot(functools.partial(_find_room, engine))
        return contribution.surplus

    offers = coordination.run_step(ranks, _CALLER, offer)
    calls, untouched, in_use = zip(*offers, strict=True)
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise Error(
                f"rank 0 saves to {calls[0][0]} and rank {rank} to {call[0]}; all "
                "must pass the same path, optimizer, `wait` and `frozen`"
            )
    if sum(coordination.run_step(ranks, _CALLER, collect)) != 0:
        raise Error(
            "the ranks' pieces do not add up to whole tensors; all must pass the same "
            "optimizer, and the same sharded tensors in `extra`"
        )
    job = _Job(ranks, folders[0], set().union(*in_use), *collected[0])
    if wait:
        job.finish(ranks)
        return None
    return coordination.start_in_background(
        functools.partial(job.finish, ranks.connect_aside())
    )
