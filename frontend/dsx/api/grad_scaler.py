"""fp16's loss scale in the form of a `GradScaler`'s state, as libraries save it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from dsx.checkpoint import progress
from dsx.model.engine import Engine
from dsx.options.scale_schedule import Schedule

_FILE = "scaler.pt"
_OWN = "dsx"


def describe_scaler(engine: Engine) -> dict[str, Any]:
    """Empty if there is no scale yet. A `GradScaler` can load the result."""
    if (state := progress.describe(engine).get("loss_scale")) is None:
        return {}
    return {
        "scale": state["value"],
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": (engine.options.loss_scale or Schedule()).window,
        "_growth_tracker": state["clean"],
        _OWN: state,
    }


def restore_scaler(engine: Engine, saved: Mapping[str, Any]) -> None:
    """Before or after the model's first call."""
    if engine.options.precision != "fp16" or "scale" not in saved:
        return
    state = saved.get(_OWN) or {
        "value": saved["scale"],
        "clean": saved["_growth_tracker"],
    }
    tree = progress.describe(engine) | {"loss_scale": state}
    progress.restore(engine, tree, same_mesh=False)


def load_scaler(engines: Iterable[Engine], folder: str) -> None:
    """From the file that Accelerate and the Trainer write without dsx, if any."""
    if (file := Path(folder, _FILE)).exists():
        saved = torch.load(file, map_location="cpu", weights_only=True)
        for engine in engines:
            restore_scaler(engine, saved)
