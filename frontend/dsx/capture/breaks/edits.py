"""The changes that a call makes to containers among its arguments, as to a cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dsx.capture.structure import Container, Outline, list_fields
from dsx.capture.watch import MISSING

Edits = dict[tuple[int, str, Any], Any]
"""New values, by the number of the container, the kind of member and its key."""


def list_containers(outline: Outline, value: Any) -> Iterator[Any]:
    """In an order that is the same for all values of one outline."""
    if not isinstance(outline, Container):
        return
    yield value
    for key, item in outline.items.items():
        member = dict.get(value, key) if isinstance(value, dict) else value[key]
        yield from list_containers(item, member)
    for name, attribute in outline.attributes.items():
        yield from list_containers(attribute, list_fields(value)[name])


def _list_members(containers: list[Any]) -> Edits:
    members: Edits = {}
    for number, container in enumerate(containers):
        if isinstance(container, list):
            members[number, "list", None] = list(container)
        elif isinstance(container, dict):
            members.update({(number, "item", k): v for k, v in dict.items(container)})
        for name, value in list_fields(container).items():
            members[number, "attribute", name] = value
    return members


class EditLog:
    def __init__(self, containers: list[Any]) -> None:
        self._containers = containers
        self._before = _list_members(containers)

    def list_edits(self) -> Edits:
        now, edits = _list_members(self._containers), {}
        for key in self._before | now:
            old, new = self._before.get(key, MISSING), now.get(key, MISSING)
            if key[1] == "list":
                same = list(map(id, old)) == list(map(id, new))
            else:
                same = old is new
            if not same:
                edits[key] = new
        return edits


def apply_edits(containers: list[Any], edits: Edits) -> None:
    for (number, kind, key), value in edits.items():
        container = containers[number]
        if kind == "list":
            container[:] = value
        elif kind == "item" and value is MISSING:
            del container[key]
        elif kind == "item":
            container[key] = value
        elif value is MISSING:
            object.__delattr__(container, key)
        else:
            object.__setattr__(container, key, value)
