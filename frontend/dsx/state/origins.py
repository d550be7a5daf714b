"""Which parameters still have the values that `dsx.compile` found. A script that builds
the model again gets those back, so a checkpoint may leave them out."""

import contextlib
from collections.abc import Iterator

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dsx.state.fingerprints import take_fingerprint
from dsx.state.lazy import LazyTensor
from dsx.state.quantized import find_codes

# A fingerprint of the rank's piece, or the source of a lazy parameter.
_origins = WeakIdKeyDictionary()


def note(parameter: torch.Tensor) -> None:
    if codes := find_codes(parameter):
        for part in codes.parts.values():
            note(part)
    elif not isinstance(parameter, LazyTensor):
        _origins[parameter] = take_fingerprint(parameter)
    elif (whole := parameter.contents.whole) is not None:
        _origins[parameter] = take_fingerprint(whole)
    else:
        _origins[parameter] = parameter.contents.source


def is_unchanged(parameter: torch.Tensor) -> bool:
    """As far as this rank can tell."""
    if codes := find_codes(parameter):
        return all(map(is_unchanged, codes.parts.values()))
    if (origin := _origins.get(parameter)) is None:
        return False
    if not isinstance(parameter, LazyTensor):
        return bool(origin == take_fingerprint(parameter))
    contents = parameter.contents
    if contents.whole is None:
        return origin is contents.source
    if origin is contents.source:
        origin = contents.fingerprint
    return bool(origin == take_fingerprint(contents.whole))


@contextlib.contextmanager
def following(parameter: torch.Tensor) -> Iterator[None]:
    """For a block that lays the same values out in another way."""
    unchanged = is_unchanged(parameter)
    _origins.pop(parameter, None)
    yield
    if unchanged:
        note(parameter)
