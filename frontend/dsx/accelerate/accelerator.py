"""The Accelerator, with dsx in the place of DDP, FSDP or DeepSpeed."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import torch
from accelerate.utils.deepspeed import DummyScheduler

from dsx.accelerate import plugins, state
from dsx.accelerate.data_ranks import use_data_ranks
from dsx.accelerate.deepspeed_loop import DeepSpeedLoop
from dsx.accelerate.optimizers import (
    EngineOptimizer,
    EngineScheduler,
    Optimizer,
    Scheduler,
)
from dsx.api.compile import compile
from dsx.api.ddp_settings import refuse_comm_hook
from dsx.capture.monkeypatch import assigned
from dsx.distributed.connections import count_ranks
from dsx.distributed.ranks import find_data_index
from dsx.errors import Error
from dsx.model.engine import find_engine, get_engine, unwrap
from dsx.model.state_dicts import bring_to_host
from dsx.options import Options
from dsx.options.flags import find_launch_layout
from dsx.state.meta.materialization import has_meta
from dsx.state.remote.urls import check_local

_Stock: Any = accelerate.Accelerator
_REFUSED = {
    "parallelism_config": "launch with --tp or --sp",
    "torch_tp_plugin": "launch with --tp",
    "megatron_lm_plugin": "launch with --tp and --pp",
}


class BaseAccelerator(_Stock):  # type: ignore[misc]
    """What the Trainer needs too. Its processes are the data ranks."""

    _keywords: Mapping[str, Any]
    _layout: Options

    def use_options(self, keywords: Mapping[str, Any]) -> None:
        """Those with which it compiles each model."""
        self._keywords = keywords
        self._layout = find_launch_layout(keywords, count_ranks())
        use_data_ranks(self._layout)

    @property
    def num_processes(self) -> int:
        return int(self._layout.dp)

    @property
    def process_index(self) -> int:
        return find_data_index(self._layout, self.state.process_index)

    @property
    def _batch_sharers(self) -> int:
        return count_ranks() // self.num_processes

    @property
    def dispatch_batches(self) -> bool | None:
        """The dispatcher would cut a batch over all ranks."""
        return super().dispatch_batches if self._batch_sharers == 1 else False

    @property
    def optimizer_step_was_skipped(self) -> bool:
        states = (get_engine(model, "run").parameters for model in self._models)
        scales = (each.loss_scale for each in states if each and each.loss_scale)
        return any(scale.get_state()["skips_in_a_row"] > 0 for scale in scales)

    def prepare_model(
        self,
        model: torch.nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> torch.nn.Module:
        if find_engine(model) is None:
            places = (
                self.device_placement if device_placement is None else device_placement
            )
            if places and not has_meta(model):
                model.to(self.device)
            compile(unwrap(model), **self._keywords)
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        # A collator may draw random numbers, as that of masked language models does.
        seed = data_loader.worker_init_fn
        if isinstance(seed, functools.partial) and "rank" in seed.keywords:
            seed = functools.partial(seed, rank=self.process_index)
            data_loader.worker_init_fn = seed
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        engine = find_engine(model)
        with engine.accumulating() if engine else contextlib.nullcontext():
            yield

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Over one rank of those that share each batch."""
        if self._batch_sharers == 1 or reduction != "sum":
            return super().reduce(tensor, reduction, scale)

        def add_up(each: torch.Tensor) -> torch.Tensor:
            return self.gather(each[None]).sum(0, dtype=each.dtype)

        return accelerate.utils.recursively_apply(add_up, tensor)

    def check_trigger(self) -> bool:
        """Any rank may have set it, and not only the first that has its batch."""
        with assigned(self, "reduce", super().reduce):
            return bool(super().check_trigger())

    def get_state_dict(self, model: Any, unwrap: bool = True) -> dict[str, Any]:
        """Whole, on the host. A rank may call this alone."""
        return bring_to_host(model.state_dict())


class Accelerator(BaseAccelerator):
    """For a script's own loop."""

    _schedulers: list[Any]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        names = list(inspect.signature(_Stock.__init__).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | keywords
        for name, remedy in _REFUSED.items():
            if given.get(name) is not None:
                raise Error(f"dsx cannot honour `{name}`. Leave it out, and {remedy}")
        fsdp = given.pop("fsdp_plugin", None)
        options = plugins.read_fsdp(fsdp and vars(fsdp))
        self._plugin = plugins.find_deepspeed(
            given.pop("deepspeed_plugin", None) or given.pop("deepspeed_plugins", None)
        )
        self._layout = find_launch_layout({}, count_ranks())
        super().__init__(**given)
        if self.mixed_precision == "fp8":
            raise Error("for fp8, use mixed_precision='bf16' and --fp8-matmul")
        if self.mixed_precision != "no":
            options["precision"] = self.mixed_precision
        if self.ddp_handler is not None:
            if self.ddp_handler.comm_hook != "no":
                refuse_comm_hook()
            if not self.ddp_handler.broadcast_buffers:
                options["broadcast_buffers"] = False
        if self.init_handler is not None:
            # The handler has a shorter one of its own if the script gives none.
            seconds = self.init_handler.timeout.total_seconds()
            options["timeout"] = max(seconds, Options().timeout)
        self.scaler, self._own_options = None, options
        self._config: dict[str, Any] | None = None
        self._deepspeed: DeepSpeedLoop | None = None
        self._grad_norm: torch.Tensor | None = None
        self.use_options(options)
        if self._plugin is not None:
            # Scripts read and edit the configuration there.
            shown = {"deepspeed_plugin": self._plugin}
            self.state.__class__ = type("AcceleratorState", (type(self.state),), shown)
            self._follow_deepspeed()

    def _follow_deepspeed(self) -> None:
        config = plugins.read_deepspeed(self._plugin) if self._plugin else None
        if config is not None and config != self._config:
            steps: int = self.gradient_accumulation_steps
            self._config = config
            self._deepspeed = DeepSpeedLoop(config, self.mixed_precision, steps)
            self.gradient_accumulation_steps: int = self._deepspeed.steps
            self.use_options(self._own_options | self._deepspeed.options)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        self._follow_deepspeed()
        if self._deepspeed is None:
            return super().prepare(*args, device_placement=device_placement)
        shares = 1 if self.split_batches else self.num_processes
        given = self._deepspeed.replace_dummies(args, shares, self._models)
        for number, each in enumerate(args):
            if type(each) is DummyScheduler:
                given[number] = EngineScheduler(given[number], [])
                self._schedulers.append(given[number])
        return super().prepare(*given, device_placement=device_placement)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, Optimizer):
            kind = EngineOptimizer if self._deepspeed else Optimizer
            optimizer = kind(optimizer, lambda: self.optimizer_step_was_skipped)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        follows = self.step_scheduler_with_optimizer
        repeats = 1 if self.split_batches else self.num_processes
        self._schedulers.append(
            Scheduler(scheduler, self._optimizers, follows, repeats)
        )
        return self._schedulers[-1]

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        super().backward(loss, **keywords)
        if self._deepspeed is None or not self.sync_gradients:
            return
        for optimizer in self._optimizers:
            self._grad_norm = optimizer.update(self._deepspeed.limit)
        for each in () if self.optimizer_step_was_skipped else self._schedulers:
            if isinstance(each, EngineScheduler):
                each.scheduler.step()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """dsx's are never scaled."""

    def clip_grad_norm_(
        self, parameters: Any, max_norm: float, norm_type: float = 2
    ) -> torch.Tensor | None:
        """Under DeepSpeed's configuration, the backward has clipped by that."""
        if self._deepspeed is not None:
            return self._grad_norm
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def save_state(self, output_dir: Any = None, *args: Any, **keywords: Any) -> Any:
        check_local(output_dir or self.project_dir or "", "the folder of save_state")
        with state.saving(self):
            return super().save_state(output_dir, *args, **keywords)

    def load_state(self, input_dir: Any = None, *args: Any, **keywords: Any) -> None:
        with state.loading(self):
            super().load_state(input_dir, *args, **keywords)
