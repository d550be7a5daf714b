"""`dsx.initialize`."""

import dataclasses
import datetime
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import data

from dsx.api.compile import compile, data_shard
from dsx.api.deepspeed_config.reader import Source, naming
from dsx.api.deepspeed_config.settings import Settings, interpret, merge_options
from dsx.deepspeed.accelerator import get_accelerator, get_local_rank
from dsx.deepspeed.engine import DeepSpeedEngine
from dsx.deepspeed.launch import init_distributed
from dsx.deepspeed.pipe import PipelineModule
from dsx.distributed.connections import count_ranks
from dsx.errors import Error
from dsx.options import parse_options
from dsx.options.flags import add_launch_flags
from dsx.state.meta.materialization import has_meta


def _find_source(args: Any, config: Source | None, older: Source | None) -> Source:
    offers = {
        "config=": config,
        "config_params=": older,
        "--deepspeed_config": getattr(args, "deepspeed_config", None),
        "--deepscale_config": getattr(args, "deepscale_config", None),
    }
    given = {name: source for name, source in offers.items() if source is not None}
    if not given:
        raise Error(
            "dsx.initialize needs a configuration; pass config=, or `args` from a "
            "command line with --deepspeed_config FILE"
        )
    first, *others = given.values()
    if any(other != first for other in others):
        raise Error(f"dsx.initialize has both {' and '.join(given)}; keep one")
    return first


def _choose_options(
    model: torch.nn.Module, settings: Settings, keywords: dict[str, Any]
) -> dict[str, Any]:
    options = merge_options(settings, keywords)
    if not isinstance(model, PipelineModule):
        return options
    return merge_options(dataclasses.replace(settings, options=model.options), options)


def _place(model: torch.nn.Module) -> None:
    """DeepSpeed moves the model to the rank's GPU."""
    if get_accelerator().device_name() == "cuda":
        torch.cuda.set_device(get_local_rank())
        if not has_meta(model):
            model.to(torch.device("cuda", get_local_rank()))


def _make_optimizer(
    model: torch.nn.Module, given: Any, parameters: Any, settings: Settings
) -> Optimizer | None:
    if isinstance(given, Optimizer):
        return given
    parameters = list(model.parameters() if parameters is None else parameters)
    if given is None:
        return (
            settings.optimizer.make(parameters, model) if settings.optimizer else None
        )
    made = given(parameters) if callable(given) else given
    if not isinstance(made, Optimizer):
        raise Error(
            f"`optimizer` gives a {type(made).__name__}; pass a torch.optim.Optimizer, "
            "or a function that makes one from the parameters"
        )
    return made


def _make_scheduler(optimizer: Optimizer | None, given: Any, settings: Settings) -> Any:
    if optimizer is None:
        if given is not None or settings.scheduler is not None:
            raise Error(
                "there is a scheduler but no optimizer; add an `optimizer` block to "
                "the configuration, or pass one to dsx.initialize"
            )
        return None
    if given is None:
        return settings.make_scheduler(optimizer)
    made = given(optimizer) if callable(given) else given
    if not callable(getattr(made, "step", None)):
        raise Error(
            f"`lr_scheduler` gives a {type(made).__name__}, which has no step(); pass "
            "a scheduler, or a function that makes one from the optimizer"
        )
    return made


class _Loader(data.DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        return self.sampler


def _make_loader(
    model: torch.nn.Module, dataset: Any, rows: int, drop_last: bool, collate_fn: Any
) -> _Loader:
    """It has DeepSpeed's order, which is the same in each epoch unless the script
    calls `data_sampler.set_epoch`."""
    index, count = data_shard(model)
    sampler = data.DistributedSampler[Any](dataset, count, index)
    loader = _Loader(
        dataset, rows, sampler=sampler, collate_fn=collate_fn, drop_last=drop_last
    )
    if len(loader) == 0:
        raise Error(
            f"the {len(dataset)} samples of `training_data` give no batch of {rows} on "
            f"each of {count} data ranks; add samples"
        )
    return loader


def _check_arguments(model: Any, training_data: Any, meshes: dict[str, Any]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(
            f"dsx.initialize needs model=, an nn.Module, not {type(model).__name__}"
        )
    for name in (name for name, mesh in meshes.items() if mesh is not None):
        raise Error(
            f"dsx.initialize takes no `{name}`, as dsx splits the model itself. Pass "
            "the whole model, with tp=, sp= or pp="
        )
    streams = isinstance(training_data, data.IterableDataset | data.DataLoader)
    if streams or not isinstance(training_data, Sized | None):
        raise Error(
            f"`training_data` is a {type(training_data).__name__}, not a dataset with "
            "a length and indices; leave it out, and load the batches in the script"
        )


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Source | None = None,
    mesh_param: None = None,
    config_params: Source | None = None,
    **options: Any,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """As `deepspeed.initialize`: compiles `model` as a DeepSpeed configuration says,
    and returns `(engine, optimizer, loader, scheduler)`. All ranks call this.

    Args:
        args: parsed flags, which may name the configuration in `deepspeed_config`.
        optimizer: one in the place of the configuration's, or a function that makes
            one from `model_parameters`.
        model_parameters: parameters or groups of them; by default all of the model's.
        training_data: a dataset, for the loader of this data rank's micro-batches.
        lr_scheduler: one in the place of the configuration's, or a function that
            makes one from the optimizer. The engine steps it.
        config: a dict, the path of a JSON or Hjson file, or its text in base64.
        options: further keywords of `dsx.compile`.
    """
    _check_arguments(model, training_data, {"mpu": mpu, "mesh_param": mesh_param})
    assert model is not None
    source = _find_source(args, config, config_params)
    passed = {"optimizer": optimizer, "scheduler": lr_scheduler}
    unneeded = {k: "the script passes its own" for k, v in passed.items() if v}
    if training_data is None:
        unneeded["dataloader_drop_last"] = "the script has its own loader"
    settings = interpret(source, unneeded=unneeded)
    with naming(source):
        options = _choose_options(model, settings, options)
        chosen = parse_options(add_launch_flags(options), count_ranks())
        sizes = settings.settle_batch(chosen.dp)

    init_distributed(
        distributed_port=distributed_port,
        timeout=datetime.timedelta(seconds=chosen.timeout),
        dist_init_required=dist_init_required,
    )
    if hasattr(args, "local_rank"):
        args.local_rank = get_local_rank()
    _place(model)
    made = _make_optimizer(model, optimizer, model_parameters, settings)
    scheduler = _make_scheduler(made, lr_scheduler, settings)
    compile(model, **options)
    loader = None
    if training_data is not None:
        rows, drop_last = sizes.micro_batch, bool(settings.drop_last)
        loader = _make_loader(model, training_data, rows, drop_last, collate_fn)
    engine = DeepSpeedEngine(model, made, scheduler, loader, source, settings, sizes)
    return engine, made, loader, scheduler
