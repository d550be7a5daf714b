"""The names of a model's state."""

from collections.abc import Iterator

import torch


def list_tensors(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Each parameter and buffer, once."""
    return [*model.named_parameters(), *model.named_buffers()]


def list_state(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """As `state_dict` does, but without its hooks, which may copy or reshape."""
    for path, module in model.named_modules(remove_duplicate=False):
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield f"{path}.{key}" if path else key, tensor
