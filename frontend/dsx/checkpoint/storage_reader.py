"""A checkpoint as a storage of `torch.distributed.checkpoint`."""

import collections
import os
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from dsx.checkpoint.folder import MANIFEST, make_path
from dsx.checkpoint.reader import Reader


class Storage(StorageReader):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.reset(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is None:
            return
        self._reader = Reader(make_path(checkpoint_id, "make_storage_reader"))
        shared = self._reader.get_tree("shared")
        self._keys = {key: key for key in self._reader.tensors} | {
            f"model.{name}": shared["model"][first].key
            for name, first in shared["tied"].items()
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        tensors = self._reader.tensors
        return Metadata({name: tensors[key] for name, key in self._keys.items()})

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(
        self, plan: LoadPlan, planner: LoadPlanner
    ) -> torch.futures.Future[None]:
        def deliver(item: ReadItem, part: torch.Tensor) -> None:
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(part))

        by_key = collections.defaultdict(list)
        for item in plan.items:
            by_key[self._keys[item.storage_index.fqn]].append(item)
        for key, items in by_key.items():
            self._reader.copy(key, items, deliver)
        done = torch.futures.Future[None]()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return (make_path(checkpoint_id, "make_storage_reader") / MANIFEST).is_file()
