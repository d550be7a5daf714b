"""One call of a model, and the tensors among its arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsx.capture.echo import Echo
from dsx.capture.signals import UntraceableError
from dsx.capture.structure import flatten, is_cache, list_leaves
from dsx.errors import Error

# The Hugging Face loss's denominator differs at every step.
COUNT = "num_items_in_batch"
SELECTION = "selection "


def _find_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss")
    if hasattr(output, "loss"):
        return output.loss
    return output[0] if isinstance(output, (tuple, list)) and output else output


def _find_lists(value: Any) -> Iterator[list[Any]]:
    if type(value) is list:
        yield value
    elif isinstance(value, tuple | Mapping):
        for item in value if isinstance(value, tuple) else value.values():
            yield from _find_lists(item)


class Request:
    """With `loss_only`, the call's result is its loss, which `loss_fn` may compute from
    the output and the `target`."""

    def __init__(
        self,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_only: bool = False,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        target: Any = None,
        is_weighted: bool = True,
        reads_values: bool = True,
        is_cache_read: bool = False,
    ) -> None:
        if type(kwargs.get(COUNT)) is int:
            devices = (
                v.device for v in (*args, *kwargs.values()) if torch.is_tensor(v)
            )
            count = torch.full((), kwargs[COUNT], device=next(devices, None))
            kwargs = {**kwargs, COUNT: count}
        self.forward, self.args, self.kwargs = forward, tuple(args), dict(kwargs)
        self.loss_only, self.loss_fn, self.target = loss_only, loss_fn, target
        # Whether the loss's terms are to be weighted, each by its own rule.
        self.is_weighted = loss_only and is_weighted
        self.echo = Echo()
        # By name, those of `tensors` that the call itself has made, and whether each
        # grows with the batch. See `selections`.
        self.selections: dict[str, bool] = {}
        # If not, the graph has to hold for any values, without the Python.
        self.reads_values = reads_values
        # By an eager parent.
        self._is_cache_read = is_cache_read
        leaves: list[tuple[str, Tensor]] = []
        try:
            for name, part in (
                ("args", self.args),
                ("", self.kwargs),
                ("target", target),
            ):
                flatten(part, name, leaves)
        except UntraceableError as error:
            raise Error(str(error)) from error
        # One that is passed twice has its first name.
        distinct = {id(tensor): name for name, tensor in reversed(leaves)}
        self.tensors = {n: t for n, t in leaves if distinct[id(t)] == n}

    def add_selection(self, indices: Tensor, grows: bool) -> str:
        name = f"{SELECTION}{len(self.selections)}"
        self.tensors[name], self.selections[name] = indices, grows
        return name

    def drop_selections(self) -> None:
        while self.selections:
            del self.tensors[self.selections.popitem()[0]]

    @property
    def rows(self) -> int:
        return next((len(t) for t in self.tensors.values() if t.dim() > 0), 1)

    def find_lists(self) -> Iterator[list[Any]]:
        """The outermost among the arguments."""
        return _find_lists(self.parts[1])

    def list_items(self) -> list[list[set[str]]]:
        """For each list among the arguments, the names of the tensors in each item.
        Empty unless the first tensor is in a list, which may then hold the samples."""
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        lists = [
            [
                {names[id(x)] for x in list_leaves(item) if id(x) in names}
                for item in each
            ]
            for each in self.find_lists()
        ]
        lists = [each for each in lists if any(each)]
        first = next((n for n, t in self.tensors.items() if t.dim() > 0), None)
        return lists if lists and any(first in item for item in lists[0]) else []

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    @property
    def parts(self) -> tuple[Any, Any]:
        """The code that it runs besides the model's modules, and the arguments."""
        return (self.forward, self.loss_fn), (self.args, self.kwargs, self.target)

    def list_numbers(self) -> set[float]:
        """Those that the caller has passed."""
        leaves = list_leaves((self.args, self.kwargs, self.target))
        return {leaf for leaf in leaves if type(leaf) in (int, float)}

    @property
    def wants_cache(self) -> bool:
        """Whether a key/value cache that it returns is to be computed. transformers
        fills one by default, which few who train ever read."""
        given = (*self.args, *self.kwargs.values())
        is_asked = self.kwargs.get("use_cache") or any(map(is_cache, given))
        return bool(is_asked) or self._is_cache_read or not torch.is_grad_enabled()

    def run(self) -> Any:
        output = self.forward(*self.args, **self.kwargs)
        if not self.loss_only:
            return output
        loss = self.loss_fn(output, self.target) if self.loss_fn else _find_loss(output)
        with torch._C.DisableTorchFunction():
            if not isinstance(loss, Tensor) or loss.dim() != 0:
                raise Error(
                    "found no scalar loss; pass labels so that the model returns one, "
                    "or a `loss_fn` that does"
                )
        return loss
