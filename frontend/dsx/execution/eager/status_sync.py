"""After a program with eager modules, the ranks tell each other how those went."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsx.capture import randomness
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.execution.eager.callbacks import EagerRun, Misfit
from dsx.state.ledger import Ledger


class _Bookmark:
    """The state that a forward with eager modules may change, as it was before.

    Of `modules`, by their paths, it keeps buffers, attributes and the lengths of
    lists. `tensors` are others that the forward changes in place."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        tensors: Iterable[Tensor],
        device: torch.device,
    ) -> None:
        self._reset_generators = randomness.bookmark(device)
        self._buffers = {
            name: (buffer, buffer.detach().clone())
            for path, module in modules.items()
            for name, buffer in module.named_buffers(path)
            if buffer.layout == torch.strided
        }
        self._others = [(tensor, tensor.detach().clone()) for tensor in tensors]
        members = [each for module in modules.values() for each in module.modules()]
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, dict(table))
            for each in members
            for table in (vars(each), each._buffers)
        ]
        self._lists = [
            (value, len(value))
            for _, table in self._tables
            for value in table.values()
            if type(value) is list
        ]

    def go_back(self) -> None:
        self._reset_generators()
        for tensor, values in (*self._buffers.values(), *self._others):
            if tensor.shape == values.shape and not tensor.equal(values):
                tensor.detach().copy_(values)
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
        for items, length in self._lists:
            del items[length:]


class MisfitError(Exception):
    """Raised on all ranks, which have undone the call and are to capture it anew."""

    def __init__(self, misfits: Sequence[Misfit]) -> None:
        super().__init__(f"`{misfits[0].path}` {misfits[0].why}")
        self.misfits = misfits


def _share(ranks: Ranks, news: dict[str, Any], label: str) -> list[dict[str, Any]]:
    """Most steps have none, and cost one small collective."""
    news = {key: value for key, value in news.items() if value}
    if not ranks.gather(torch.tensor(len(news), device="cpu"), label).any():
        return [{}] * ranks.count
    return ranks.exchange(news, label)


def _describe_failure(runs: Sequence[EagerRun]) -> str | None:
    failure = next((run.failure for run in runs if run.failure is not None), None)
    return None if failure is None else f"{type(failure).__name__}: {failure}"


def _raise_failures(runs: Sequence[EagerRun], news: list[dict[str, Any]]) -> None:
    for run in runs:
        run.raise_failure()
    for rank, each in enumerate(news):
        if each.get("failure"):
            raise Error(f"in an eager module, rank {rank} raised {each['failure']}")


def _list_misfits(runs: Sequence[EagerRun], is_stale: bool) -> list[Misfit]:
    misfits = [run.misfit for run in runs if run.misfit is not None]
    if misfits or not is_stale:
        return misfits
    sites = (
        site
        for graph in dict.fromkeys(run.graph for run in runs)
        for site in graph.sites
    )
    return [Misfit(site.path, "may change what is read outside it") for site in sites]


@contextlib.contextmanager
def settling_forwards(
    ranks: Ranks,
    runs: Sequence[EagerRun],
    held: Sequence[torch.Tensor],
    written: Iterable[torch.Tensor],
    is_alone: bool = False,
) -> Iterator[None]:
    """The graphs read `held` from the model, and change `written` in place. With
    `is_alone` they need no peer, and none may be there."""
    if not runs:
        yield
        return
    modules = {site.path: site.module for run in runs for site in run.graph.sites}
    changing = {id(tensor): tensor for tensor in written}
    steady = [x for x in held if id(x) not in changing and not x.is_inference()]
    versions = [tensor._version for tensor in steady]
    bookmark = _Bookmark(modules, changing.values(), ranks.device)
    checks = [graph.call.read_state.snapshot() for graph in {run.graph for run in runs}]
    yield
    is_stale = versions != [x._version for x in steady] or any(
        check() for check in checks
    )
    own: dict[str, Any] = {
        "misfits": _list_misfits(runs, is_stale),
        "failure": _describe_failure(runs),
    }
    news = [own]
    if not is_alone and ranks.count > 1:
        news = _share(ranks, own, "how the eager modules' forwards went")
    # First, since the zeros after a misfit may have caused a failure.
    if misfits := [Misfit(*each) for rank in news for each in rank.get("misfits", ())]:
        bookmark.go_back()
        raise MisfitError(misfits)
    _raise_failures(runs, news)


def settle_backwards(
    ranks: Ranks, runs: Sequence[EagerRun], ledger: Ledger | None
) -> None:
    """A parameter that no rank has reached keeps the `.grad` that it had."""
    if not runs:
        return
    unreached = set.intersection(*(run.list_unreached() for run in runs))
    own = {"failure": _describe_failure(runs), "unreached": sorted(unreached)}
    news = _share(ranks, own, "how the eager modules' backwards went")
    _raise_failures(runs, news)
    # One stage of a pipeline may be all that knows.
    by_batch: list[set[str]] = [set() for _ in range(ranks.data_count)]
    for rank, each in enumerate(news):
        batch = rank // ranks.team_count % ranks.data_count
        by_batch[batch].update(each.get("unreached", ()))
    if ledger is not None:
        ledger.leave_out(set.intersection(*by_batch))
