"""A rank's piece of a sharded tensor, and how it gets the whole with its peers' help.

A piece has a history: a hash of where it came from and of what has been done to it.
Pieces of the same history belong together, so a rank that reads alone can name the ones
that it needs. If its peers have none, it reads what its own was computed from.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dsx.capture.modes import without_listeners
from dsx.distributed.hashing import digest
from dsx.distributed.negotiation import UNAVAILABLE, Proposal, Service, Wish, services
from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.native.memory import view_bytes
from dsx.state.places import Place

# Ops in a recipe. A running average would otherwise keep its whole past.
_LONGEST_RECIPE = 16
# Whole tensors that a forward or a backward keeps, for a loop over experts, say.
_MOST_RECENT = 2


class Keeper(Protocol):
    """What must hear of writes to a parameter's elements in its bucket."""

    parameter: Tensor

    def start_write(self) -> Tensor | None:
        """The result is for `finish_write`."""

    def finish_write(self, before: Tensor | None) -> None: ...

    def follow_ties(self) -> None: ...

    def assign(self, values: Tensor) -> None:
        """As `parameter.data = values` does."""


@contextlib.contextmanager
def writing(keepers: Iterable[Keeper | None]) -> Iterator[None]:
    """All ranks give the keepers of sharded parameters in the same order."""
    started = {keeper: keeper.start_write() for keeper in keepers if keeper}
    yield
    for keeper, before in started.items():
        keeper.finish_write(before)
    for keeper in started:
        keeper.follow_ties()


class Source:
    """An operand in a recipe, as it was then. This does not keep its memory."""

    __slots__ = ("history", "place", "recipe")

    def __init__(self, holding: "Holding") -> None:
        self.place, self.history = holding.place, holding.history
        self.recipe = holding.recipe


class Recipe(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    # It holds until the next backward or optimizer step.
    epoch: int
    length: int

    @staticmethod
    def write(op: Any, args: Any, kwargs: Any, epoch: int) -> "Recipe | None":
        sources = (x for x in (*args, *kwargs.values()) if type(x) is Source)
        length = 1 + sum(x.recipe.length for x in sources if x.recipe)
        is_short = length <= _LONGEST_RECIPE
        return Recipe(op, args, kwargs, epoch, length) if is_short else None


_live: weakref.WeakSet["Holding"] = weakref.WeakSet()
_recent: collections.OrderedDict[tuple[int, int], Tensor] = collections.OrderedDict()

_edited: weakref.WeakSet["Holding"] = weakref.WeakSet()
_fresh_edits: dict["Holding", None] = {}


class Holding:
    """A sharded tensor and its aliases share this.

    Attributes:
        is_state: whether it is a bucket's weights or gradients. Programs write to those
            unseen, on all ranks at once, so their history starts anew with each epoch.
        edited: the whole, if a forward on this rank has changed it. Peers may have
            made other changes, so the piece is left as it was; see `eager_parameters`.
    """

    def __init__(self, piece: Tensor, place: Place, origin: int) -> None:
        self.piece, self.place = piece, place
        self.keeper: Keeper | None = None
        self.is_state = False
        self.recipe: Recipe | None = None
        self.edited: Tensor | None = None
        self._origin = self._history = origin
        self._epoch = self.writes = 0
        _live.add(self)

    @classmethod
    def named(cls, piece: Tensor, place: Place, role: str) -> "Holding":
        """`role` tells apart the tensors that lie as one parameter does."""
        return cls(piece, place, digest((place.ranks.model, place.name, role)))

    @classmethod
    def derived(
        cls, piece: Tensor, place: Place, steps: int, recipe: Recipe | None
    ) -> "Holding":
        holding = cls(piece, place, hash((steps, place.ranks.negotiator.epoch)))
        holding.recipe = recipe
        return holding

    @property
    def history(self) -> int:
        if self.is_state and self._epoch != self.place.ranks.negotiator.epoch:
            return self._origin
        return self._history

    def note_write(self, steps: int) -> None:
        self.writes += 1
        self._history = hash((self.history, steps))
        self._epoch = self.place.ranks.negotiator.epoch
        self.recipe = self.edited = None

    def note_edit(self, whole: Tensor | None) -> None:
        self.edited = whole
        if whole is None:
            _edited.discard(self)
        else:
            _edited.add(self)
            _fresh_edits[self] = None

    def bookmark_edit(self) -> Callable[[], None]:
        """The result takes back those that forwards make from now on."""
        with without_listeners():
            before = None if self.edited is None else self.edited.clone()
        was_fresh = self in _fresh_edits

        def go_back() -> None:
            self.note_edit(before)
            if not was_fresh:
                _fresh_edits.pop(self, None)

        return go_back

    def become_state(self, like: "Holding", keeper: Keeper | None = None) -> None:
        """Takes the memory and the history of `like`, which may be itself."""
        self.piece, self.place, self.keeper = like.piece, like.place, keeper
        self._origin, self._history = like._origin, like._history
        self._epoch, self.is_state, self.recipe = like._epoch, True, None

    def leave_bucket(self) -> None:
        """It keeps its values in memory of its own."""
        self.note_write(hash((-1, self.place.ranks.negotiator.epoch)))
        self.piece, self.keeper, self.is_state = self.piece.clone(), None, False

    def rebind(self, piece: Tensor) -> None:
        self.piece = piece

    def read(self) -> Tensor:
        """The whole, in a new tensor."""
        if self.edited is not None:
            return self.edited.clone()
        whole = _request(self)
        return _follow(Source(self)) if whole is UNAVAILABLE else whole

    def borrow(self) -> Tensor:
        """The same for the time of one op, which must not change it."""
        if self.edited is not None:
            return self.edited
        key = self.history, self.place.ranks.negotiator.epoch
        if key not in _recent:
            while len(_recent) >= _MOST_RECENT:
                _recent.popitem(last=False)
            _recent[key] = self.read()
        _recent.move_to_end(key)
        return _recent[key]


def release_borrowed() -> None:
    _recent.clear()


def has_edits() -> bool:
    return bool(_edited)


def take_fresh_edits() -> list[Holding]:
    """Those that forwards have edited since this was last asked."""
    edited = list(_fresh_edits)
    _fresh_edits.clear()
    return edited


def _request(holding: Holding) -> Any:
    place, history = holding.place, holding.history
    proposal = Proposal(Wish.READ, f"reads all of `{place.name}`", history, history)
    return place.ranks.negotiator.request(place.ranks, proposal, holding, None)


def _follow(source: Source) -> Tensor:
    """Computes the whole from the wholes of its operands."""
    recipe, place = source.recipe, source.place
    if recipe is None or recipe.epoch != place.ranks.negotiator.epoch:
        raise Error(
            f"this rank reads `{place.name}`, or a tensor that was made of it, and "
            "another rank no longer has its piece of those values, or never had. Read "
            "it before all ranks change it, and keep `tensor.full_tensor()`; or have "
            "all ranks compute and read it"
        )

    def fetch(operand: Source) -> Tensor:
        own = _find(operand.place.ranks, operand.history)
        whole = UNAVAILABLE if own is None else _request(own)
        return _follow(operand) if whole is UNAVAILABLE else whole

    args, kwargs = tree_map_only(Source, fetch, (recipe.args, recipe.kwargs))
    whole: Tensor = recipe.op(*args, **kwargs)
    return whole


def _find(ranks: Ranks, history: int) -> Holding | None:
    """None too if two have that history by chance, and it is unclear which is meant."""
    found = [each for each in _live if each.history == history]
    found = [each for each in found if each.place.ranks is ranks]
    pieces = [view_bytes(each.piece.contiguous()) for each in found]
    is_clear = found and all(pieces[0].equal(other) for other in pieces[1:])
    return found[0] if is_clear else None


def _serve(holding: Holding, own: None) -> Tensor:
    with without_listeners(), torch.no_grad():
        return holding.place.gather(holding.piece)


services[Wish.READ] = Service(_find, _serve)
