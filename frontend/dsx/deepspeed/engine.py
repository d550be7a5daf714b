"""What `dsx.initialize` returns: DeepSpeed's loop around a compiled model."""

import contextlib
import itertools
import math
import os
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from dsx.api.compile import no_sync
from dsx.api.deepspeed_config.reader import Source
from dsx.api.deepspeed_config.settings import BatchSizes, Settings
from dsx.api.forward_backward import forward_backward
from dsx.api.metrics import metrics, note_grad_norm
from dsx.checkpoint import coordination
from dsx.checkpoint.folder import make_path
from dsx.checkpoint.foreign import deepspeed as foreign_deepspeed
from dsx.checkpoint.foreign.load import is_foreign
from dsx.checkpoint.load import load
from dsx.checkpoint.save import save
from dsx.deepspeed import tags
from dsx.deepspeed.accelerator import get_local_rank
from dsx.deepspeed.gradient_accumulation import divide_gradients, divided_already
from dsx.deepspeed.timer import ThroughputTimer
from dsx.errors import Error
from dsx.model.engine import get_engine
from dsx.model.whole_parameters import gathered_on_host
from dsx.optim.base import CompiledOptimizer
from dsx.state.remote.urls import Location
from dsx.state.step_hooks import list_stepped

Folder = str | os.PathLike[str]

_DEFAULT_CLIPPING = 1.0
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# Where a checkpoint's `extra` has the engine's state, beside the script's.
_OWN = "dsx.initialize"
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class _Getters(torch.nn.Module):
    """The part of the engine that only answers questions. What it does not have itself
    is the model's."""

    module: torch.nn.Module
    optimizer: Optimizer | None

    def __init__(
        self, model: torch.nn.Module, settings: Settings, sizes: BatchSizes
    ) -> None:
        super().__init__()
        self.module, self.training = model, model.training
        self._compiled = get_engine(model, "initialize")
        self._settings, self._sizes = settings, sizes
        ranks = self._compiled.ranks
        self.device, self.local_rank = ranks.device, get_local_rank()
        self.global_rank, self.world_size = ranks.index, ranks.count
        self.dp_world_size = ranks.data_count

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and hasattr(self.module, name):
                return getattr(self.module, name)
            raise

    def train_batch_size(self) -> int:
        return self._sizes.batch

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._sizes.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._sizes.accumulation

    def steps_per_print(self) -> int | None:
        return self._settings.steps_per_print

    def zero_optimization_stage(self) -> int:
        return self._compiled.options.zero

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def fp16_enabled(self) -> bool:
        return self._compiled.options.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._compiled.options.precision == "bf16"

    def get_lr(self) -> list[float]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group["lr"] for group in groups]

    def get_global_grad_norm(self) -> float | None:
        """Of the last step, before clipping."""
        return metrics(self.module).get("grad_norm")


class DeepSpeedEngine(_Getters):
    """Accumulates, clips, steps and logs as the configuration says.

    `module` is the compiled model, which dsx's own functions take.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | None,
        scheduler: Any,
        loader: Any,
        config: Source,
        settings: Settings,
        sizes: BatchSizes,
    ) -> None:
        super().__init__(model, settings, sizes)
        self.optimizer, self.lr_scheduler = optimizer, scheduler
        self.training_dataloader, self.config = loader, config
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self.micro_steps = 0
        self.tput_timer = ThroughputTimer(sizes.batch)
        self._boundary: bool | None = None
        self._was_applied = False
        self._batches: Iterator[Any] | None = None
        # Of this step so far, and only if a monitor wants it.
        self._loss: torch.Tensor | float | None = None
        self._clipping = self._settle_clipping(settings.clipping)
        settings.monitors.start(model)

    def _settle_clipping(self, asked: float | None) -> float:
        """The limit, or 0. One of dsx's optimizers clips within its step."""
        limit = _DEFAULT_CLIPPING if asked is None else asked
        if not isinstance(self.optimizer, CompiledOptimizer):
            return limit
        optimizer: Any = self.optimizer
        if (own := optimizer.max_grad_norm) is None:
            optimizer.clip_to(limit or None)
            return limit
        if asked is not None and own != (asked or math.inf):
            raise Error(
                f"the optimizer has max_grad_norm={own}, but `gradient_clipping` is "
                f"{asked}; keep one"
            )
        return own

    def gradient_clipping(self) -> float:
        return self._clipping

    def _get_optimizer(self, caller: str) -> Optimizer:
        if self.optimizer is None:
            raise Error(
                f"engine.{caller} needs an optimizer; add an `optimizer` block to the "
                "configuration, or pass one to dsx.initialize"
            )
        return self.optimizer

    # The loop.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.module(*args, **kwargs)
        if self._sizes.accumulation > 1 and torch.is_grad_enabled():
            return divide_gradients(outputs, self._sizes.accumulation)
        return outputs

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Returns the loss as divided by the number of accumulation steps."""
        self._get_optimizer("backward")
        if scale_wrt_gas and self._sizes.accumulation > 1:
            loss = loss / self._sizes.accumulation
        if self._settings.monitors:
            self._loss = loss.detach() + (0 if self._loss is None else self._loss)
        defers = (
            self._compiled.can_defer and not self.is_gradient_accumulation_boundary()
        )
        syncing = no_sync(self.module) if defers else contextlib.nullcontext()
        with divided_already(), syncing:
            loss.backward(retain_graph=retain_graph)
        return loss

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return no_sync(self.module)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self._sizes.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Call this before the backward. It holds until the next call."""
        self._boundary = is_boundary

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Ends a micro-batch. `lr_kwargs` are for the scheduler's step."""
        optimizer = self._get_optimizer("step")
        self._was_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(optimizer, lr_kwargs or {})
        self.micro_steps += 1

    def was_step_applied(self) -> bool:
        return self._was_applied

    def _count_overflows(self) -> int:
        state = self._compiled.parameters
        return state.loss_scale.skipped if state and state.loss_scale else 0

    def _update(self, optimizer: Optimizer, lr_kwargs: Mapping[str, Any]) -> None:
        if self._clipping and not isinstance(optimizer, CompiledOptimizer):
            held = list_stepped(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(held, self._clipping)
            note_grad_norm(self.module, norm)
        overflows, rate = self._count_overflows(), self.get_lr()[0]
        optimizer.step()
        optimizer.zero_grad()
        self.module.zero_grad()
        self._was_applied = self._count_overflows() == overflows
        if self._was_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.skipped_steps += not self._was_applied
        self.global_steps += 1
        self.global_samples += self._sizes.batch
        self.tput_timer.note_step()
        self._report(rate)

    def _report(self, rate: float) -> None:
        loss, self._loss = self._loss, None
        if monitors := self._settings.monitors:
            figures = {"lr": rate} | ({} if loss is None else {"train_loss": loss})
            figures["step"] = self.global_steps
            monitors.record(self.module, self.global_samples, figures)
        every = self.steps_per_print()
        if every and self.global_steps % every == 0 and self.global_rank == 0:
            counts = f"step={self.global_steps}, skipped={self.skipped_steps}"
            print(f"[dsx] {counts}, lr={self.get_lr()}", flush=True)

    # Whole steps, as a pipeline needs them.

    def _run_batch(self, data_iter: Iterator[Any] | None) -> torch.Tensor:
        if data_iter is None:
            if self.training_dataloader is None:
                raise Error(
                    "pass an iterator of micro-batches, or give dsx.initialize the "
                    "`training_data`"
                )
            epochs = itertools.repeat(self.training_dataloader)
            self._batches = self._batches or itertools.chain.from_iterable(epochs)
            data_iter = self._batches
        items = [next(data_iter) for _ in range(self._sizes.accumulation)]
        items = tree_map_only(torch.Tensor, lambda x: x.to(self.device), items)
        return forward_backward(self.module, items, getattr(self, "loss_fn", None))

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> torch.Tensor:
        """Takes a step's micro-batches through `dsx.forward_backward`, and updates."""
        optimizer = self._get_optimizer("train_batch")
        self.train()
        self._loss = loss = self._run_batch(data_iter)
        self._update(optimizer, {})
        self.micro_steps += self._sizes.accumulation
        return loss

    def eval_batch(self, data_iter: Iterator[Any]) -> torch.Tensor:
        self.eval()
        with torch.no_grad():
            return self._run_batch(data_iter)

    # Checkpoints. All ranks call these.

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """`dsx.save` into the subfolder `tag`, by default "global_step<N>"."""
        ranks = self._compiled.ranks
        folder = tags.locate_folder(ranks, save_dir, "engine.save_checkpoint")
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        own: dict[str, Any] = {key: getattr(self, key) for key in _COUNTERS}
        if self.lr_scheduler is not None:
            own["scheduler"] = self.lr_scheduler.state_dict()
        extra = dict(client_state or {})
        # Scripts often keep their parsed flags, and a checkpoint holds no objects.
        own["flags"] = {
            key: vars(extra.pop(key))
            for key in list(extra)
            if isinstance(extra[key], Namespace)
        }
        extra[_OWN] = own
        frozen = not exclude_frozen_parameters
        save(folder / name, self.module, self.optimizer, extra, frozen=frozen)
        if save_latest:
            tags.mark_latest(ranks, folder, name)
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, Any]:
        """The checkpoint's path and its `client_state`. Both are None, with a warning,
        if there is no `tag` and nothing has been saved. DeepSpeed itself may have
        written the checkpoint."""
        ranks = self._compiled.ranks
        folder = tags.locate_folder(ranks, load_dir, "engine.load_checkpoint")
        if (path := tags.find_checkpoint(ranks, folder, tag)) is None:
            if self.global_rank == 0:
                warnings.warn(f"{folder} has no `latest`; none loaded", stacklevel=2)
            return None, None
        with_optimizer = load_optimizer_states and not load_module_only
        extra = load(path, self.module, self.optimizer if with_optimizer else None)
        own = self._take_own(path, extra) if isinstance(extra, dict) else None
        if own is not None and not load_module_only:
            self._resume(own, load_lr_scheduler_states)
        return str(path), extra

    def _take_own(self, path: Location, extra: dict[str, Any]) -> dict[str, Any] | None:
        """Removes the engine's state, and leaves the `client_state`."""
        if (own := extra.pop(_OWN, None)) is not None:
            extra |= {key: Namespace(**flags) for key, flags in own["flags"].items()}
        elif is_foreign(path) and foreign_deepspeed.is_checkpoint(path):
            extra.setdefault(
                "global_samples", extra["global_steps"] * self._sizes.batch
            )
            own = {key: extra.pop(key) for key in _COUNTERS}
            if (scheduler := extra.pop("lr_scheduler", None)) is not None:
                own["scheduler"] = scheduler
        return own

    def _resume(self, state: dict[str, Any], with_scheduler: bool) -> None:
        for key in _COUNTERS:
            setattr(self, key, state[key])
        self.micro_steps = self.global_steps * self._sizes.accumulation
        self._loss = None
        self.module.zero_grad()
        if with_scheduler and self.lr_scheduler is not None and "scheduler" in state:
            self.lr_scheduler.load_state_dict(state["scheduler"])

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the whole `state_dict`, with its weights in the compute type."""
        kind = _TYPES.get(self._compiled.options.precision or "")
        named = dict(self.module.named_parameters(remove_duplicate=False))
        left_out = {n for n, p in named.items() if not p.requires_grad}
        left_out = left_out if exclude_frozen_parameters else set()

        def write() -> None:
            if self.global_rank > 0:
                return
            state, cast = {}, dict[int, torch.Tensor]()
            for name, tensor in self.module.state_dict().items():
                if name in left_out:
                    continue
                if kind and name in named and tensor.is_floating_point():
                    # Tied weights stay one tensor.
                    tensor = cast.setdefault(id(named[name]), tensor.to(kind))
                state[name] = tensor
            folder = make_path(save_dir, "engine.save_16bit_model")
            if isinstance(folder, Path):
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(state, folder / save_filename)
            else:
                with (folder / save_filename).open("wb") as file:
                    torch.save(state, file)  # type: ignore[arg-type]

        wanted = [p for name, p in named.items() if name not in left_out]
        with gathered_on_host(self._compiled, wanted):
            ranks = self._compiled.ranks
            coordination.run_step(ranks, "engine.save_16bit_model", write, slow=True)
        return True
