"""`save_state` and `load_state`: Accelerate's files, with the models and optimizers as
checkpoints of dsx in subfolders."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsx.capture.monkeypatch import assigned
from dsx.checkpoint.load import load
from dsx.checkpoint.save import save
from dsx.errors import Error


def _list_parts(accelerator: Any) -> list[tuple[str, Any, Any]]:
    """The subfolder, the model and the optimizer of each checkpoint."""
    models, pairs = accelerator._models, []
    for wrapper in accelerator._optimizers:
        held = {id(p) for group in wrapper.param_groups for p in group["params"]}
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
    parts, models = _list_parts(accelerator), accelerator._models
    hooks = list(accelerator._save_model_state_pre_hook.values())

    def write(_models: Any, _weights: Any, folder: str) -> None:
        weights = [model.state_dict() for model in models]
        for hook in hooks:
            hook(list(models), weights, folder)
        for name, model, optimizer in parts:
            save(Path(folder, name), model, optimizer)

    return _replacing(accelerator, "_save_model_state_pre_hook", write)


def loading(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    parts, models = _list_parts(accelerator), accelerator._models
    hooks = list(accelerator._load_model_state_pre_hook.values())

    def read(_models: Any, folder: str) -> None:
        if parts and not Path(folder, parts[0][0]).exists():
            raise Error(
                f"{folder} has no subfolder `dsx`, so it was not saved under dsx. For "
                "a checkpoint of DeepSpeed or FSDP, call dsx.load"
            )
        remaining = list(models)
        for hook in hooks:
            hook(remaining, folder)
        for name, model, optimizer in parts:
            load(Path(folder, name), model, optimizer)

    return _replacing(accelerator, "_load_model_state_pre_hook", read)
