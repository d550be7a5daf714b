"""`save_state` and `load_state`: Accelerate's files, with the models and optimizers as
checkpoints of dsx in subfolders."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsx.api.grad_scaler import load_scaler
from dsx.capture.monkeypatch import assigned
from dsx.checkpoint import draft
from dsx.checkpoint.folder import MANIFEST, follow_latest
from dsx.checkpoint.foreign.load import is_foreign
from dsx.checkpoint.load import load
from dsx.checkpoint.save import save
from dsx.errors import Error
from dsx.model.engine import get_engine
from dsx.model.state_dicts import is_saving_alone
from dsx.state.step_hooks import list_stepped


def _list_parts(accelerator: Any) -> list[tuple[str, Any, Any]]:
    """The subfolder, the model and the optimizer of each checkpoint."""
    models = [get_engine(model, "run").model for model in accelerator._models]
    pairs = []
    for wrapper in accelerator._optimizers:
        held = set(map(id, list_stepped(wrapper)))
        owners = (m for m in models if not held.isdisjoint(map(id, m.parameters())))
        if not models:
            raise Error("the Accelerator has an optimizer but no model; prepare one")
        pairs.append((next(owners, models[0]), wrapper.optimizer))
    paired = [model for model, _ in pairs]
    pairs += [(model, None) for model in models if model not in paired]
    return [(f"dsx_{n}" if n else "dsx", *pair) for n, pair in enumerate(pairs)]


@contextlib.contextmanager
def _replacing(accelerator: Any, hooks: str, hook: Any) -> Iterator[None]:
    """Accelerate then sees no model and no optimizer, and tells `hook` the folder."""
    with (
        assigned(accelerator, "_models", []),
        assigned(accelerator, "_optimizers", []),
        assigned(accelerator, hooks, {0: hook}),
    ):
        yield


def saving(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    """A rank that is alone writes Accelerate's own files, with whole tensors."""
    parts, models = _list_parts(accelerator), accelerator._models
    if models and is_saving_alone(get_engine(models[0], "run")):

        def forget_earlier(_models: Any, _weights: Any, folder: str) -> None:
            for name, _, _ in parts:
                draft.discard(Path(folder, name))

        return accelerator.register_save_state_pre_hook(forget_earlier)
    hooks = list(accelerator._save_model_state_pre_hook.values())

    def write(_models: Any, _weights: Any, folder: str) -> None:
        weights = [model.state_dict() for model in models]
        for hook in hooks:
            hook(list(models), weights, folder)
        for name, model, optimizer in parts:
            save(Path(folder, name), model, optimizer)

    return _replacing(accelerator, "_save_model_state_pre_hook", write)


@contextlib.contextmanager
def loading(accelerator: Any) -> Iterator[None]:
    """A run under DDP, DeepSpeed or FSDP may have saved the folder."""
    parts, models = _list_parts(accelerator), accelerator._models
    hooks = list(accelerator._load_model_state_pre_hook.values())
    optimizers, schedulers = accelerator._optimizers, list(accelerator._schedulers)

    def read(left_to_accelerate: list[Any], folder: str) -> None:
        remaining = list(models)
        for hook in hooks:
            hook(remaining, folder)
        if Path(folder, "dsx", MANIFEST).exists():
            for name, model, optimizer in parts:
                load(Path(folder, name), model, optimizer)
            return
        load_scaler((get_engine(model, "run") for model in models), folder)
        if not is_foreign(follow_latest(Path(folder))):
            left_to_accelerate += remaining
            accelerator._optimizers += optimizers
        elif len(parts) != 1:
            raise Error(
                f"DeepSpeed or FSDP has written {folder}, and the Accelerator has "
                "several models or optimizers; call dsx.load for each"
            )
        elif state := load(folder, *parts[0][1:]).get("lr_scheduler"):
            for scheduler in schedulers:
                scheduler.load_state_dict(state)
            schedulers.clear()

    with (
        _replacing(accelerator, "_load_model_state_pre_hook", read),
        assigned(accelerator, "_schedulers", schedulers),
    ):
        yield
