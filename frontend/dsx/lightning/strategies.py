"""What dsx changes in Lightning's two DDP strategies, which start the ranks and write
the checkpoints. Lightning comes under two names, so these are mixins."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from dsx.api.compile import compile
from dsx.api.grad_scaler import describe_scaler, restore_scaler
from dsx.distributed.ranks import find_data_index
from dsx.model.engine import Engine, find_engine, get_engine
from dsx.options.flags import add_launch_flags, find_launch_layout
from dsx.state.meta.materialization import has_meta

_MIXED = {"bf16-mixed": "bf16", "16-mixed": "fp16"}


class _Compiling:
    world_size: int
    global_rank: int

    def use_options(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._engines: list[Engine] = []

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        options = find_launch_layout(self._options, self.world_size)
        index = find_data_index(options, self.global_rank)
        return {"num_replicas": options.dp, "rank": index}

    def _take_precision(self, plugin: Any) -> None:
        """Its autocast stays, for the step's own ops. dsx has the loss scale."""
        if precision := _MIXED.get(plugin.precision):
            self._options.setdefault("precision", precision)
            plugin.scaler = None
        if add_launch_flags(self._options).get("precision") == "fp16":
            plugin.state_dict = self._describe_scaler
            plugin.load_state_dict = self._restore_scaler

    def _describe_scaler(self) -> dict[str, Any]:
        """Lightning has one for all models."""
        return next(filter(None, map(describe_scaler, self._engines)), {})

    def _restore_scaler(self, state: Mapping[str, Any]) -> None:
        for engine in self._engines:
            restore_scaler(engine, state)

    def _compile(self, module: torch.nn.Module) -> torch.nn.Module:
        if find_engine(module) is None:
            compile(module, **self._options)
        self._engines.append(get_engine(module, "lightning.Strategy"))
        return module


class ForTrainer(_Compiling):
    """A step is the script's code, which calls the module or its children."""

    model: Any
    accelerator: Any
    precision_plugin: Any
    root_device: torch.device
    setup_optimizers: Any
    setup_precision_plugin: Any

    def setup(self, trainer: Any) -> None:
        """DDP's would wrap the model only to train it, and each time."""
        self._take_precision(self.precision_plugin)
        self.accelerator.setup(trainer)
        if find_engine(self.model) is None:
            self.precision_plugin.convert_module(self.model)
            if not has_meta(self.model):
                self.model.to(self.root_device)
        self._engines.clear()
        self._compile(self.model)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        return get_engine(self.model, "lightning.Strategy").accumulating()

    def teardown(self) -> None:
        """The model stays on its device, where its shards are."""
        self.accelerator.teardown()


class _Accumulation:
    def no_backward_sync(
        self, module: torch.nn.Module, enabled: bool
    ) -> contextlib.AbstractContextManager[None]:
        engine = get_engine(module, "lightning.Strategy")
        return engine.accumulating() if enabled else contextlib.nullcontext()


class ForFabric(_Compiling):
    precision: Any

    def use_options(self, options: Mapping[str, Any]) -> None:
        super().use_options(options)
        self._backward_sync_control = _Accumulation()

    def setup_environment(self) -> None:
        self._take_precision(self.precision)
        super().setup_environment()  # type: ignore[misc]

    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        return self._compile(module)
