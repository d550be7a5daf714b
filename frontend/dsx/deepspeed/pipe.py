"""`deepspeed.pipe`: a model as a list of layers. dsx cuts it into stages."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dsx.errors import Error


class LayerSpec:
    """A layer that is not built yet."""

    def __init__(self, typename: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.typename, self.module_args, self.module_kwargs = typename, args, kwargs

    def build(self) -> torch.nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """All with one `key` are one module, which `forward_fn(module, inputs)` calls.
    So they share every weight, and not just `tied_weight_attr`."""

    def __init__(
        self,
        key: str,
        typename: Callable[..., Any],
        *args: Any,
        forward_fn: Callable[..., Any] | None = None,
        tied_weight_attr: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(typename, *args, **kwargs)
        self.key, self.forward_fn = key, forward_fn


class _Tied(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, inputs: Any) -> Any:
        return self._call(self.module, inputs)


class PipelineModule(torch.nn.Module):
    """Calls `layers` in turn, each on the whole result of the one before."""

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int = 1,
        *,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        **others: Any,
    ) -> None:
        super().__init__()
        for name in (name for name, value in others.items() if value):
            raise Error(f"dsx's PipelineModule has no `{name}`; leave it out")
        if partition_method.lower() != "parameters":
            warnings.warn(
                f"dsx does not need partition_method={partition_method!r}, as it cuts "
                "stages by cost; pass `cut_at` to dsx.initialize to choose the cuts",
                stacklevel=2,
            )
        # A loss that is a module is no part of the model.
        self.__dict__["loss_fn"] = loss_fn
        self.options: dict[str, Any] = {"pp": num_stages}
        if activation_checkpoint_interval:
            self.options["recompute"] = "full"
        self._layers: list[Callable[[Any], Any]] = []
        tied: dict[str, torch.nn.Module] = {}
        for number, layer in enumerate(layers):
            if isinstance(layer, TiedLayerSpec):
                if layer.key not in tied:
                    tied[layer.key] = layer.build()
                module, call = tied[layer.key], layer.forward_fn
                layer = module if call is None else _Tied(module, call)
            elif isinstance(layer, LayerSpec):
                layer = layer.build()
            if isinstance(layer, torch.nn.Module):
                self.add_module(str(number), layer)
            self._layers.append(layer)

    def forward(self, *inputs: Any) -> Any:
        result = inputs[0] if len(inputs) == 1 else inputs
        for layer in self._layers:
            result = layer(result)
        return result
