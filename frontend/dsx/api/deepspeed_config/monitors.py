"""Writes each step's figures to TensorBoard, CSV files, Weights & Biases and Comet."""

import csv
import importlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from dsx.api.deepspeed_config.checks import Checked
from dsx.api.metrics import metrics
from dsx.errors import Error
from dsx.model.engine import get_engine
from dsx.state.remote.urls import check_local

Block = dict[str, Any]
# Takes figures by name, and the number of samples so far.
Writer = Callable[[dict[str, float], int], None]


def _import(name: str, block: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Error(
            f"`{block}.enabled` is true, but {package} cannot be imported ({error}); "
            f"pip install {package}, or disable it"
        ) from error


def _make_folder(block: Block) -> Path:
    folder = Path(
        block.get("output_path", ""), block.get("job_name", "DeepSpeedJobName")
    )
    check_local(folder, "a monitor's `output_path`")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"cannot make the monitor's folder {folder}: {error.strerror}; give "
            "another `output_path`"
        ) from error
    return folder


def _open_csv(block: Block) -> Writer:
    folder = _make_folder(block)

    def write(figures: dict[str, float], samples: int) -> None:
        for name, value in figures.items():
            path = folder / f"{name.replace('/', '_')}.csv"
            with path.open("a", newline="") as file:
                header = [] if file.tell() else [["step", name.rpartition("/")[2]]]
                csv.writer(file).writerows([*header, [samples, value]])

    return write


def _open_tensorboard(block: Block) -> Writer:
    module = _import("torch.utils.tensorboard", "tensorboard", "tensorboard")
    writer = module.SummaryWriter(log_dir=str(_make_folder(block)))

    def write(figures: dict[str, float], samples: int) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, samples)
        writer.flush()

    return write


def _open_wandb(block: Block) -> Writer:
    wandb = _import("wandb", "wandb", "wandb")
    project = block.get("project", "deepspeed")
    wandb.init(project=project, group=block.get("group"), entity=block.get("team"))
    return lambda figures, samples: wandb.log(figures, step=samples)


def _open_comet(block: Block) -> Writer:
    names = ("api_key", "project", "workspace", "experiment_key", "mode", "online")
    comet = _import("comet_ml", "comet", "comet_ml")
    experiment = comet.start(**{name: block.get(name) for name in names})
    if "experiment_name" in block:
        experiment.set_name(block["experiment_name"])
    last = -math.inf

    def write(figures: dict[str, float], samples: int) -> None:
        nonlocal last
        if samples - last >= block.get("samples_log_interval", 100):
            last = samples
            experiment.log_metrics(figures, step=samples)

    return write


_OPENERS = {
    "tensorboard": _open_tensorboard,
    "csv_monitor": _open_csv,
    "wandb": _open_wandb,
    "comet": _open_comet,
}


class Monitors:
    """The enabled monitors, of which rank 0 alone writes. False if there is none."""

    def __init__(self, checked: Checked) -> None:
        names = [name for name in _OPENERS if checked.values.get(f"{name}.enabled")]
        self.blocks: dict[str, Block] = {name: checked.values[name] for name in names}
        self._writers: list[Writer] = []

    def __bool__(self) -> bool:
        return bool(self.blocks)

    def start(self, model: torch.nn.Module) -> None:
        """All ranks call this once with the compiled model, before `record`."""
        if not self.blocks:
            return
        ranks = get_engine(model, "metrics").ranks
        with ranks.compiling():
            if ranks.index == 0:
                self._writers = [_OPENERS[n](b) for n, b in self.blocks.items()]
        # So that all hear of a failure here.
        ranks.exchange(None, "the start of the monitors")

    def record(
        self, model: torch.nn.Module, samples: int, figures: Mapping[str, Any]
    ) -> None:
        """Writes `dsx.metrics(model)` and `figures`, such as "train_loss" and "lr",
        at the number of samples that all ranks have seen. It does not communicate."""
        if not self._writers:
            return
        found = metrics(model) | dict(figures)
        named = {f"Train/Samples/{k}": float(v) for k, v in found.items()}
        for write in self._writers:
            write(named, samples)
