"""Runs a model's own initialisers for one tensor at a time.

They run on a twin of the model in which that tensor alone has memory. Its seed follows
from its name, so its values depend neither on the layout nor on who draws them.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsx.agreement import digest
from dsx.devices import CPU
from dsx.errors import Error
from dsx.state import boxes

_REMEDY = (
    "give its module a reset_parameters() that sets it, or build it off the meta device"
)


def _list_initializers(chain: Sequence[torch.nn.Module]) -> list[Callable[[], Any]]:
    """Of the last module of `chain`, which the others lead to from the root."""
    module = chain[-1]
    own = ("reset_parameters", "_reset_parameters")
    found = [getattr(module, name) for name in own if hasattr(module, name)]
    for owner in reversed(chain):
        if (method := getattr(owner, "_init_weights", None)) is None:
            continue
        if inspect.signature(method).parameters:
            return [*found, functools.partial(method, module)]
        if owner is module:
            found.append(method)
    return found


def _get_table(module: torch.nn.Module, key: str) -> dict[str, Any]:
    return module._parameters if key in module._parameters else module._buffers


class Initializers:
    def __init__(self, model: torch.nn.Module, seed: int) -> None:
        self._seed = seed
        tensors = (*model.parameters(), *model.buffers())
        self._twin = copy.deepcopy(model, {id(t): _make_meta(t) for t in tensors})

    @contextlib.contextmanager
    def _running(self, seed: int) -> Iterator[None]:
        """Undoes what initialisers do to the twin and to the generator."""
        modules = list(self._twin.modules())
        tables: list[dict[str, Any]] = [
            t for each in modules for t in (each._parameters, each._buffers) if t
        ]
        before = [dict(table) for table in tables]
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.random.fork_rng(devices=[]),
                CPU,
            ):
                torch.default_generator.manual_seed(seed)
                yield
        finally:
            for table, entries in zip(tables, before, strict=True):
                table.update(entries)

    def _run(self, name: str, start: torch.Tensor) -> torch.Tensor:
        """What the initialisers make of `start` in the place of `name`. Those of
        the modules around its own come later, as they do in a constructor."""
        *steps, key = name.split(".")
        chain = [self._twin]
        for step in steps:
            chain.append(chain[-1].get_submodule(step))
        table = _get_table(chain[-1], key)
        if table is chain[-1]._parameters:
            start = torch.nn.Parameter(start, table[key].requires_grad)
        with self._running(digest((self._seed, name)) % 2**63):
            table[key] = start
            for length in range(len(chain), 0, -1):
                for initializer in _list_initializers(chain[:length]):
                    initializer()
            result: torch.Tensor = table[key].detach()
        return result

    def fill(self, name: str, like: torch.Tensor, own: Sequence[boxes.Box]) -> None:
        def run(value: float) -> torch.Tensor:
            start = torch.full(like.shape, value, dtype=like.dtype, device=CPU)
            try:
                return self._run(name, start)
            except Exception as error:
                raise Error(
                    f"the initialisers of `{name}` raised {error!r}. They run with "
                    f"all other tensors on the meta device; {_REMEDY}"
                ) from error

        inexact = like.is_floating_point() or like.is_complex()
        whole = run(torch.nan if inexact else 0)
        if (
            whole.is_meta
            or whole.shape != like.shape
            or (whole.isnan().any() if inexact else not whole.equal(run(1)))
        ):
            raise Error(f"the model's initialisers leave `{name}` unset; {_REMEDY}")
        boxes.copy_from(whole, own)


def _make_meta(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(blank, tensor.requires_grad)
    return blank
