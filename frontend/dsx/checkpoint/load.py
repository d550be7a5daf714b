"""`dsx.load`."""

import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from dsx.checkpoint import (
    coordination,
    generators,
    optimizers,
    progress,
    values,
    weights,
)
from dsx.checkpoint.folder import follow_latest, make_path
from dsx.checkpoint.foreign.load import ForeignLoad, is_foreign
from dsx.checkpoint.save import check_not_gathered, steps_alone
from dsx.checkpoint.weights import Tree
from dsx.errors import Error
from dsx.model.engine import Engine, find_engine
from dsx.state.remote.urls import Location, Url

_CALLER = "dsx.load"


def _list_keys(tree: Any) -> list[str]:
    keys: list[str] = []
    values.map_tensors(tree, lambda stored: keys.append(stored.key))
    return keys


class _Load:
    """Changes nothing before `apply`. A model that is not compiled has no `engine`,
    and is loaded by each process on its own."""

    def __init__(
        self,
        path: Location,
        model: torch.nn.Module,
        optimizer: Optimizer | None,
        engine: Engine | None,
    ) -> None:
        from dsx.checkpoint.reader import Reader

        self.reader = reader = Reader(path)
        self.identity, self._engine = reader.files[0].name, engine
        shared = reader.get_tree("shared")
        if optimizer is None:
            shared["optimizer"] = None
        elif shared["optimizer"] is None:
            optimizers.refuse_absent(path)
        else:
            for rank in range(len(reader.files)):
                held = reader.get_tree("held", rank) or {}
                optimizers.put_back(shared["optimizer"], held)
        self._common_keys = _list_keys(shared)
        self._mesh, self._progress = shared["mesh"], shared["progress"]
        self._same_mesh = bool(engine and progress.describe_mesh(engine) == self._mesh)
        self._counterpart = self._find_counterpart()
        self._own = reader.get_tree("own", self._counterpart or 0)
        if not self._same_mesh:
            self._own |= {"errors": {}, "carried": None}
        if engine is not None and engine.ranks.data_count == self._mesh["dp"]:
            self._add_replica(shared, engine, optimizer)
        self._actions: list[Callable[[], None]] = [weights.plan(model, shared)]
        if optimizer is not None:
            tree = shared["optimizer"]
            optimizers.put_back(tree, self._own.get("errors", {}))
            self._actions.append(optimizers.plan(model, optimizer, tree, engine))
        self._first_random = reader.get_tree("own")["random"]
        keys = _list_keys([shared, self._own, self._first_random])
        self._own_keys = set(keys).difference(self._common_keys)

    def _find_first_rank(self, data_index: int) -> int:
        return int(data_index * self._mesh["sp"] * self._mesh["tp"])

    def _find_counterpart(self) -> int | None:
        """The saving rank that took this one's batches."""
        if self._engine is None:
            return 0
        ranks = self._engine.ranks
        sharers = math.prod(self._mesh[name] for name in ("pp", "sp", "tp"))
        shape = (ranks.data_count, ranks.batch_sharers, ranks.pipeline_count)
        if shape == (self._mesh["dp"], sharers, self._mesh["pp"]):
            return ranks.index
        if ranks.data_index < self._mesh["dp"]:
            return self._find_first_rank(ranks.data_index)
        return None

    def _add_replica(
        self, shared: Tree, engine: Engine, optimizer: Optimizer | None
    ) -> None:
        first = self._find_first_rank(engine.ranks.data_index)
        replica = self.reader.get_tree("replica", first)
        # Ranks that average their gradients would never come together again.
        if steps_alone(engine, optimizer):
            shared |= replica.get("apart", {})
        if optimizer is not None:
            optimizers.put_back(shared["optimizer"], replica["errors"])

    def _choose_random_states(self, summaries: list[dict[str, int]]) -> Tree:
        """Under another number of data ranks, generators that the script has seeded
        alike stay alike, and the others stay different."""
        assert self._engine is not None
        states = {} if self._counterpart is None else dict(self._own["random"])
        if self._engine.ranks.data_count != self._mesh["dp"]:
            for name, first in self._first_random.items():
                if len({summary.get(name) for summary in summaries}) == 1:
                    states[name] = first
        return states

    def _read_extra(self) -> Any:
        if self._engine is None or self._engine.ranks.data_count == self._mesh["dp"]:
            return values.read_tensors(self._own["extra"])
        ranks = range(len(self.reader.files))
        extras = [self.reader.get_tree("own", rank)["extra"] for rank in ranks]
        prints = [values.encode(each, "", self._fingerprint) for each in extras]
        if self._engine.ranks.index == 0 and prints.count(prints[0]) < len(prints):
            warnings.warn(
                f"the ranks that saved {self.reader.path} had different `extra`, and "
                "this job has another number of data ranks, so all get rank 0's",
                stacklevel=2,
            )
        return values.read_tensors(extras[0])

    def _fingerprint(self, name: str, stored: Any) -> str:
        return str(self.reader.list_checksums(stored.key))

    def prepare(self) -> None:
        """Does all that a corrupt file could make fail."""
        ranks = self._engine.ranks if self._engine else None
        share = (ranks.index, ranks.count) if ranks else (0, 1)
        self.reader.verify(self._common_keys, *share)
        self.reader.verify(self._own_keys)
        self.extra = self._read_extra()

    def apply(self, summaries: list[dict[str, int]]) -> None:
        for action in self._actions:
            action()
        if (engine := self._engine) is not None:
            tree = self._progress | {"carried": self._own["carried"]}
            progress.restore(engine, tree, self._same_mesh)
            states = self._choose_random_states(summaries)
            generators.restore(engine.ranks.device, states)


def load(
    path: str | os.PathLike[str] | Url,
    model: torch.nn.Module,
    optimizer: Optimizer | None = None,
) -> Any:
    """Continues from what `dsx.save` wrote, under any layout, and returns its `extra`.

    All ranks call this, before or after the model's first call. A checkpoint that is
    corrupt, or does not fit, raises and changes nothing. `path` is a folder or an
    fsspec URL.

    `path` may also be a checkpoint that DeepSpeed or FSDP wrote. No code in its pickles
    is run. The result is then a dict of what it holds beside the model and the
    optimizer.
    """
    if not isinstance(model, torch.nn.Module):
        raise Error(f"dsx.load takes a torch.nn.Module, not {type(model).__name__}")
    engine = find_engine(model)
    model, ranks = (engine.model, engine.ranks) if engine else (model, None)
    opened: list[_Load | ForeignLoad] = []

    def open_files() -> list[Any]:
        coordination.await_background()
        if engine is not None:
            check_not_gathered(engine, _CALLER)
        folder = follow_latest(make_path(path, _CALLER))
        kind = ForeignLoad if is_foreign(folder) else _Load
        opened[:] = [kind(folder, model, optimizer, engine)]
        call = [opened[0].identity, optimizer is None]
        return [call, generators.summarize(ranks.device) if ranks else {}]

    with torch.inference_mode(False), torch.no_grad():
        offers, before = coordination.run_step(ranks, _CALLER, open_files), None
        # Another job may have saved between one rank's look and another's.
        while (calls := [call for call, _ in offers]).count(calls[0]) < len(calls):
            if calls == before:
                raise Error(
                    "the ranks load different checkpoints, or only some an optimizer; "
                    "all must pass the same"
                )
            offers, before = coordination.run_step(ranks, _CALLER, open_files), calls
        summaries = [summary for _, summary in offers]
        coordination.run_step(ranks, _CALLER, opened[0].prepare, slow=True)
        coordination.run_step(
            ranks, _CALLER, lambda: opened[0].apply(summaries), slow=True
        )
    return opened[0].extra
