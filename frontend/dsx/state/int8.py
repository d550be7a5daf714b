"""Holds the frozen weights of linear layers in int8, with a scale for each row."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsx.errors import Error
from dsx.state import boxes
from dsx.state.lazy import Contents, LazyTensor, replace_tensor

SCALE = "weight_scale"
_LARGEST = 127
_gives_floats = contextvars.ContextVar("gives_floats", default=True)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each value is within half of its row's scale."""
    wide = weight.detach().float()
    scale = wide.abs().amax(1, keepdim=True) / _LARGEST
    steps = (wide / scale.masked_fill(scale == 0, 1)).round()
    return steps.to(torch.int8), scale


def dequantize(steps: Tensor, scale: Tensor) -> Tensor:
    return steps.to(scale.dtype) * scale


def is_among(state: Mapping[str, Any]) -> bool:
    """Whether the tensors of a checkpoint, by name, have such a weight."""
    return any(
        t.dtype == torch.int8 and f"{n}_scale" in state for n, t in state.items()
    )


def _multiply(layer: nn.Linear, input: Tensor) -> Tensor:
    if not input.is_floating_point():
        raise Error(
            f"a layer that is held in int8 got {input.dtype}, perhaps because the "
            "model casts to the dtype of its weight; drop frozen_weights"
        )
    weight = dequantize(layer.weight, getattr(layer, SCALE))
    return nn.functional.linear(input, weight.to(input.dtype), layer.bias)


def _take_floats(layer: nn.Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`load_state_dict` would otherwise cut the values down to integers."""
    weight: Any = state.get(f"{prefix}weight")
    fits = weight is not None and weight.shape == layer.weight.shape
    if fits and torch.is_floating_point(weight):
        state[f"{prefix}weight"], state[prefix + SCALE] = quantize(weight)


def _give_floats(layer: nn.Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """So that what is saved from it loads into a model that dsx has not seen."""
    if _gives_floats.get():
        key = f"{prefix}weight"
        state[key] = dequantize(state[key], state.pop(prefix + SCALE))


@contextlib.contextmanager
def unconverted() -> Iterator[None]:
    """Inside, `state_dict` gives the int8 weights and their scales."""
    token = _gives_floats.set(False)
    try:
        yield
    finally:
        _gives_floats.reset(token)


def _read_steps(weight: LazyTensor, wanted: Sequence[boxes.Box]) -> None:
    boxes.copy_from(quantize(weight.read())[0], wanted)


def _convert(layer: nn.Linear) -> None:
    weight = layer.weight
    if isinstance(weight, LazyTensor) and weight.contents.whole is None:
        _, scale = quantize(weight.read())
        source = functools.partial(_read_steps, weight.with_contents(weight.contents))
        steps = LazyTensor(Contents(source), weight.shape, torch.int8, weight.device)
        replace_tensor(weight, steps)
    else:
        values, scale = quantize(weight)
        replace_tensor(weight, nn.Parameter(values, requires_grad=False))
    layer.register_buffer(SCALE, scale)
    layer.forward = functools.partial(_multiply, layer)  # type: ignore[method-assign]
    layer.register_load_state_dict_pre_hook(_take_floats)
    layer.register_state_dict_post_hook(_give_floats)


def hold_frozen_in_int8(model: nn.Module) -> None:
    """A tied weight, and one of a subclass of `nn.Linear`, may have other uses."""
    places = collections.Counter(
        id(p) for module in model.modules() for p in module._parameters.values()
    )
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and isinstance(layer.weight, nn.Parameter)
        and layer.weight.is_floating_point()
        and layer.weight.numel() > 0
        and not layer.weight.requires_grad
        and places[id(layer.weight)] == 1
    ]
    if not layers:
        raise Error(
            'frozen_weights="int8" finds no nn.Linear with a frozen weight of its own; '
            "freeze the base model before dsx.compile, or drop the option"
        )
    with torch.no_grad():
        for layer in layers:
            _convert(layer)
