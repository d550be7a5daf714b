"""Batches that follow the mesh, even out lengths across ranks, and resume mid-epoch.

All ranks work out the same order from the seed, so nothing here communicates.
"""

import itertools
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data

from dsx.api.compile import data_shard
from dsx.errors import Error
from dsx.model.engine import find_engine

__all__ = ["Loader", "Sampler"]

Item = TypeVar("Item")
# Each run that had a part of the epoch: its batch over all ranks, and the samples that
# it took. A run with another batch sorts what is left in another way.
Stretches = list[list[int]]


def _check_whole(name: str, value: Any, least: int) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= value < 2**62):
        raise Error(f"{name}={value!r} must be a whole number, {least} or more")
    return int(value)


def _read_lengths(lengths: Any, size: int) -> np.ndarray:
    try:
        found = np.asarray(lengths).astype(np.float64)
    except (TypeError, ValueError):
        found = np.empty(())
    if found.shape != (size,) or not np.isfinite(found).all():
        raise Error(
            f"`lengths` must be a list of {size} numbers, one for each sample, such as "
            "[len(sample['input_ids']) for sample in dataset]"
        )
    return found


class Sampler(data.Sampler[list[int]]):
    """This data rank's batches of indices, for a loader's `batch_sampler`.

    All ranks get the same number of batches, and those that share a batch under pp, sp
    or tp get the same ones. A pass that comes to its end starts the next epoch.

    Args:
        model: a compiled model.
        batch_size: the rows of one data rank, or of one of the `micro_batches`.
        micro_batches: how many a step has over all ranks. They are then the same for
            any number of data ranks, which take them in consecutive runs. A rank has
            `per_step` of them, which `Loader` gives as one list.
        lengths: each sample's length, or any other cost. The ranks then get samples
            of like length at the same time.
        window: how many consecutive batches are sorted together for that. With 1, a
            step has the samples that it would have without `lengths`.
        drop_last: leave out the samples that do not fill a batch on all ranks.
            Otherwise the last batch is smaller, and a sample comes twice only for a
            rank that would have none.
    """

    def __init__(
        self,
        dataset: Sized,
        model: torch.nn.Module,
        batch_size: int,
        *,
        micro_batches: int | None = None,
        lengths: Sequence[float] | np.ndarray | torch.Tensor | None = None,
        window: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if isinstance(dataset, data.IterableDataset) or not isinstance(dataset, Sized):
            raise Error(
                "dsx.data.Sampler needs a dataset with a length and indices; cut a "
                "stream by `index, count = dsx.data_shard(model)` instead"
            )
        if lengths is None and window is not None:
            raise Error("`window` has no effect without `lengths`; pass those too")
        self._index, ranks = data_shard(model)
        self._is_grouped = micro_batches is not None
        engine = find_engine(model)
        if micro_batches is None and engine and engine.options.reproducible:
            raise Error(
                "the batches of a reproducible model must not depend on the number of "
                "ranks; pass micro_batches=, the number in a step over all ranks"
            )
        # A batch is dealt to so many seats, of which this rank has a run.
        self._count = ranks
        if micro_batches is not None:
            self._count = _check_whole("micro_batches", micro_batches, 1)
        if self._count < ranks:
            raise Error(
                f"micro_batches={micro_batches} leaves some of the {ranks} data ranks "
                "without one; it counts those of all ranks, so raise it"
            )
        run, rest = divmod(self._count, ranks)
        first, last = (n * run + min(n, rest) for n in (self._index, self._index + 1))
        self._seats = range(first, last)
        self._size = len(dataset)
        self._rows = _check_whole("batch_size", batch_size, 1) * self._count
        self._lengths = None if lengths is None else _read_lengths(lengths, self._size)
        self._window = _check_whole("window", 50 if window is None else window, 1)
        self._seed = _check_whole("seed", seed, 0)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        if len(self) == 0:
            each = f"on each of {ranks} data ranks"
            each = (
                f"in each of {micro_batches} micro-batches" if micro_batches else each
            )
            raise Error(
                f"{self._size} samples give no batch of {batch_size} {each}; add "
                "samples, or set drop_last=False"
            )
        self._is_read_ahead = False
        self._start_at(0, [])

    def _start_at(self, epoch: int, stretches: Stretches) -> None:
        self._epoch, self._earlier = epoch, [list(each) for each in stretches]
        if not self._earlier or self._earlier[-1][0] != self._rows:
            self._earlier.append([self._rows, 0])
        # Where a pass begins in this run's stretch, and how far it has come.
        self._first = self._taken = self._earlier.pop()[1]

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def per_step(self) -> int:
        """This rank's batches in a step."""
        return len(self._seats)

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of `epoch`, unless that is the current one."""
        if _check_whole("epoch", epoch, 0) != self._epoch:
            self._start_at(int(epoch), [])

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        whole, rest = divmod(self._size, self._rows)
        return (whole + bool(rest and not self._drop_last)) * self.per_step

    def _sort(self, order: np.ndarray, rows: int) -> np.ndarray:
        """Makes each run of `rows` samples alike in length."""
        if self._lengths is None or (end := len(order) - len(order) % rows) == 0:
            return order
        # The rest stays out, or drop_last would always drop the shortest.
        windows = np.arange(end) // rows // self._window
        batches = order[np.lexsort((-self._lengths[order[:end]], windows))]
        batches = batches.reshape(-1, rows)
        if self._shuffle:
            batches = batches[self._permute(len(batches))]
        return np.concatenate([batches.ravel(), order[end:]])

    def _permute(self, size: int) -> np.ndarray:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        return torch.randperm(size, generator=generator, device="cpu").numpy()

    def _deal(self, batch: np.ndarray) -> list[list[int]]:
        """This rank's parts of a step's samples."""
        if len(batch) < self._count:
            batch = np.resize(batch, self._count)
        if self._lengths is None:
            return [batch[seat :: self._count].tolist() for seat in self._seats]
        # To and fro, so that no rank has the longest of every round.
        rounds, seats = np.divmod(np.arange(len(batch)), self._count)
        seats = np.where(rounds % 2, self._count - 1 - seats, seats)
        falling = batch[np.argsort(-self._lengths[batch], kind="stable")]
        return [falling[seats == seat].tolist() for seat in self._seats]

    def _draw(self) -> Iterator[list[int]]:
        """The batches of a pass, which does not move the place."""
        order = self._permute(self._size) if self._shuffle else np.arange(self._size)
        for rows, taken in self._earlier:
            order = self._sort(order, rows)[taken:]
        order = self._sort(order, self._rows)[self._first :]
        end = len(order) - len(order) % self._rows * self._drop_last
        for start in range(0, end, self._rows):
            yield from self._deal(order[start : start + self._rows])

    def _follow(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Moves the place as the batches of a pass are handed out."""
        self._taken = self._first
        for number, batch in enumerate(batches):
            self._taken += self._rows * (number % self.per_step == 0)
            yield batch
        self._start_at(self._epoch + 1, [])

    def __iter__(self) -> Iterator[list[int]]:
        reader = type(sys._getframe(1).f_locals.get("self"))
        self._is_read_ahead = reader is data.dataloader._MultiProcessingDataLoaderIter
        yield from self._follow(self._draw())

    def _describe_order(self) -> dict[str, Any]:
        window = None if self._lengths is None else self._window
        given = {"seed": self._seed, "shuffle": self._shuffle, "window": window}
        return {"samples": self._size} | given

    def state_dict(self) -> dict[str, Any]:
        """The place after the last step that was begun, equal on all ranks."""
        if self._is_read_ahead:
            raise Error(
                "a DataLoader with workers reads ahead, so the sampler cannot tell how "
                "far training is; use dsx.data.Loader(dataset, sampler, num_workers=n)"
            )
        stretches = [*map(list, self._earlier), [self._rows, self._taken]]
        return {"epoch": self._epoch, "stretches": stretches} | self._describe_order()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass has the epoch's other samples, on any number of ranks."""
        own = self._describe_order()
        if not isinstance(state, Mapping) or {"epoch", "stretches", *own} - set(state):
            raise Error(f"{state!r:.80} is not the state_dict() of a dsx.data.Sampler")
        for name, value in own.items():
            if state[name] != value:
                raise Error(
                    f"the sampler was saved with {name}={state[name]} and now has "
                    f"{name}={value}, which gives another order. Build it as before, "
                    "or call set_epoch in the place of load_state_dict"
                )
        self._start_at(state["epoch"], state["stretches"])


class _Unfollowed:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler._draw()

    def __len__(self) -> int:
        return len(self.sampler)


class Loader(data.DataLoader[Any]):
    """A `DataLoader` whose workers may read ahead without moving the sampler's place.

    If the sampler has `micro_batches`, each item is a list: this rank's for one step.
    Ranks that share a batch seed their workers alike. `keywords` are `DataLoader`'s.
    """

    def __init__(self, dataset: Any, sampler: Sampler, **keywords: Any) -> None:
        if not isinstance(sampler, Sampler):
            raise Error(
                f"dsx.data.Loader takes a dsx.data.Sampler, not {sampler!r:.60}"
            )
        taken = ("batch_size", "shuffle", "drop_last", "batch_sampler", "generator")
        for name in keywords.keys() & {*taken, "in_order"}:
            raise Error(f"the sampler sets the batches and their order; drop `{name}`")
        self._place, self._seeds = sampler, torch.Generator()
        batches = _Unfollowed(sampler)
        super().__init__(
            dataset, batch_sampler=batches, generator=self._seeds, **keywords
        )

    def __iter__(self) -> Any:
        place = self._place
        place._is_read_ahead = False
        parts = [place._seed, place.epoch, place._first, place._index]
        self._seeds.manual_seed(int(np.random.SeedSequence(parts).generate_state(1)[0]))
        batches = place._follow(super().__iter__())
        if not place._is_grouped:
            return batches
        return iter(lambda: list(itertools.islice(batches, place.per_step)), [])

    def __len__(self) -> int:
        return len(self._place) // self._place.per_step
