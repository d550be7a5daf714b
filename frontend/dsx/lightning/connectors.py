"""Gives a Trainer or a Fabric dsx's strategy, where it would choose one."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from dsx.api.ddp_settings import refuse_comm_hook
from dsx.api.deepspeed_config.settings import interpret
from dsx.api.fsdp_settings import translate_fsdp
from dsx.errors import Error
from dsx.lightning.strategies import ForFabric, ForTrainer
from dsx.model.engine import has_any_run
from dsx.options.flags import VARIABLE
from dsx.options.keywords import check_keyword
from dsx.versions import require_version

_OF_TRAINER = "trainer.connectors.accelerator_connector", "_AcceleratorConnector"
_OF_FABRIC = "connector", "_Connector"
# By package: its distribution, its connector's module and class, and the mixin.
_PACKAGES = {
    "lightning.pytorch": ("lightning", *_OF_TRAINER, ForTrainer),
    "lightning.fabric": ("lightning", *_OF_FABRIC, ForFabric),
    "pytorch_lightning": ("pytorch_lightning", *_OF_TRAINER, ForTrainer),
    "lightning_fabric": ("pytorch_lightning", *_OF_FABRIC, ForFabric),
}
_CARRIED = "cluster_environment", "_checkpoint_io", "_process_group_backend", "_timeout"


class Strategy:
    """For the `strategy` of Lightning's Trainer or Fabric, in the place of DDP's.

    Args:
        options: keywords for `dsx.compile`. Mixed precision follows Lightning's.
    """

    def __init__(self, **options: Any) -> None:
        for name, value in options.items():
            check_keyword(name, value)
        self.options = options
        hook_connectors()


def _read_options(strategy: Any) -> dict[str, Any]:
    """Those that a script's own strategy stands for."""
    if isinstance(strategy, str):
        name, offloads = strategy, "offload" in strategy
        if name.startswith("fsdp"):
            return translate_fsdp({"cpu_offload": offloads})
        if not (found := re.match(r"deepspeed(?:_stage_(\d))?", name)):
            return {}
        zero = int(found[1] or 2)
        parts = ["optimizer", *["parameters"] * (zero == 3)]
        return {"zero": zero, "offload": parts if offloads else None}
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if "FSDPStrategy" in kinds:
        checkpoints = strategy._activation_checkpointing_kwargs
        renamed = {
            "activation_checkpointing": checkpoints,
            "mixed_precision_policy": strategy.mixed_precision,
        }
        return translate_fsdp(vars(strategy) | renamed)
    if "DeepSpeedStrategy" in kinds:
        if {"optimizer", "scheduler"} & strategy.config.keys():
            raise Error(
                "under Lightning, dsx takes no optimizer or scheduler from DeepSpeed's "
                "configuration; return them from configure_optimizers"
            )
        return interpret(strategy.config).options
    if "ModelParallelStrategy" in kinds:
        raise Error("dsx splits the model itself; use strategy='ddp', and --tp")
    if getattr(strategy, "_ddp_comm_hook", None) is not None:
        refuse_comm_hook()
    follows = getattr(strategy, "_ddp_kwargs", {}).get("broadcast_buffers")
    return {"broadcast_buffers": False} if follows is False else {}


def _make_strategy(given: Any, package: str) -> Any:
    """It shares its state with a script's own DDPStrategy, and has the methods of
    that one's class. Of another kind, only `_CARRIED` is kept."""
    mixin = _PACKAGES[package][-1]
    if isinstance(given, mixin):
        return given
    options = given.options if isinstance(given, Strategy) else _read_options(given)
    library = importlib.import_module(f"{package}.strategies")
    strategy = given
    if not isinstance(given, library.DDPStrategy) or isinstance(
        given, library.DeepSpeedStrategy
    ):
        strategy = library.DDPStrategy()
        for name in _CARRIED:
            if (value := getattr(given, name, None)) is not None:
                setattr(strategy, name, value)
    if strategy._timeout not in (None, library.DDPStrategy()._timeout):
        options = {"timeout": strategy._timeout.total_seconds()} | options
    made: Any = object.__new__(type("DsxStrategy", (mixin, type(strategy)), {}))
    made.__dict__ = vars(strategy)
    made._start_method = "popen"
    made.use_options(options)
    return made


def _wrap(initialize: Callable[..., None], package: str) -> Callable[..., None]:
    @functools.wraps(initialize)
    def init(connector: Any, **keywords: Any) -> None:
        given, is_launched = keywords["strategy"], VARIABLE in os.environ
        # Lightning advises a Trainer of one device, on rank 0, to test after training.
        is_alone = has_any_run() and (given, keywords["devices"]) == ("auto", 1)
        if is_alone or not (is_launched or isinstance(given, Strategy)):
            return initialize(connector, **keywords)
        if keywords.get("sync_batchnorm"):
            raise Error(
                "dsx's strategy takes no sync_batchnorm; call "
                "torch.nn.SyncBatchNorm.convert_sync_batchnorm on the model instead"
            )
        keywords["strategy"] = _make_strategy(given, package)
        # The launcher has the last word on the number of ranks.
        if is_launched and (in_host := int(os.environ.get("LOCAL_WORLD_SIZE", 0))):
            keywords["num_nodes"] = int(os.environ["WORLD_SIZE"]) // in_host
            devices = keywords["devices"]
            if not (isinstance(devices, list) and len(devices) == in_host):
                keywords["devices"] = in_host
        return initialize(connector, **keywords)

    return init


def hook_connectors() -> None:
    """Those of the packages that the script has imported."""
    for package, (distribution, module, name, _) in _PACKAGES.items():
        if (
            connector := getattr(sys.modules.get(f"{package}.{module}"), name, None)
        ) and (not hasattr(connector.__init__, "__wrapped__")):
            require_version(distribution)
            connector.__init__ = _wrap(connector.__init__, package)
