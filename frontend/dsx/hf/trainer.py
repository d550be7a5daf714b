"""`dsx.hf.Trainer`: the places where transformers' Trainer meets a compiled model."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers

from dsx import compat, optim, versions
from dsx.api.compile import compile
from dsx.api.grad_scaler import load_scaler
from dsx.api.metrics import note_grad_norm
from dsx.capture import randomness
from dsx.capture.inertness import plain_state
from dsx.capture.monkeypatch import assigned
from dsx.checkpoint.load import load
from dsx.checkpoint.save import save
from dsx.errors import Error
from dsx.execution.outputs import gather_outputs
from dsx.hf import arguments, checkpoints, trl_head
from dsx.hf.accelerator import Accelerator
from dsx.hf.deepspeed_file import DeepSpeedFile
from dsx.model.accumulation import run_micro_batches
from dsx.model.engine import Engine, find_engine, get_engine, unwrap
from dsx.model.outer_waves import OuterWaves
from dsx.model.whole_parameters import has_adapters
from dsx.optim.base import CompiledOptimizer
from dsx.state.meta.materialization import has_meta
from dsx.state.remote.urls import check_local

_COMPILED = {torch.optim.AdamW: optim.AdamW, torch.optim.SGD: optim.SGD}

# Under `dsx run`, that name then stands for the class below.
_Stock: Any = transformers.Trainer


@plain_state
class Trainer(_Stock):  # type: ignore[misc]
    """transformers' Trainer, with dsx in the place of DDP, FSDP or DeepSpeed.

    All ranks call `train`, `evaluate` and `predict`. A batch "per device" is that of
    one data rank.

    Args:
        dsx: keywords for `dsx.compile`. A DeepSpeed file under "config" may hold
            "auto". Leave them out for a model that is compiled already.
    """

    def __init__(
        self, *args: Any, dsx: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        versions.require_version("transformers")
        if not isinstance(dsx, Mapping | None):
            raise Error(
                f"dsx={dsx!r} must be a dict of dsx.compile's keywords, such as "
                "{'zero': 3}, or {'config': path} for a DeepSpeed file"
            )
        self._options = dict(dsx or {})
        # Under pp: the micro-batches of this step so far.
        self._waiting: list[dict[str, Any]] = []
        self._waves: OuterWaves | None = None
        self._restore_generators: Callable[[], None] | None = None
        # Another subclass may come next, with arguments and a model of its own making.
        initialize: Any = super().__init__
        if initialize.__func__ is _Stock.__init__ and not any(args[1:2]):
            given = keywords.get("args") or arguments.TrainingArguments("tmp_trainer")
            if len(args) < 2:
                keywords["args"] = given
            else:
                args = args[0], given, *args[2:]
        initialize(*args, **keywords)
        if self._file is not None:
            if self.optimizer or self.optimizer_cls_and_kwargs:
                self._file.report_replaced("optimizer")
            if self.lr_scheduler:
                self._file.report_replaced("scheduler")
            self._file.monitors.start(self.model)
        if self._engine.options.pp > 1 and not (
            self._is_pipelined() or self._looks_ahead()
        ):
            warnings.warn(
                "this Trainer makes its inputs as it goes, so it takes one micro-batch "
                "at a time, and only one stage of the pipeline works at once",
                stacklevel=2,
            )

    @property
    def _engine(self) -> Engine:
        return get_engine(self.model, "hf.Trainer")

    def _compile(self, model: torch.nn.Module) -> None:
        if find_engine(model) is None:
            if any(map(find_engine, model.modules())):
                raise Error(
                    "a part of the model is compiled already; wrap it, as peft does, "
                    "before dsx.compile, or leave the compiling to the Trainer"
                )
            options = self._options
            if self._file is not None:
                options = self._file.add_options(options)
            if not has_meta(model) and self.args.place_model_on_device is not False:
                model.to(self.args.device)
            compile(unwrap(model), **arguments.add_options(self.args, options))
        elif self._options or self._file is not None:
            raise Error(
                "the model is compiled already, so it cannot take the Trainer's `dsx` "
                "options or DeepSpeed file; pass the model as it was built"
            )
        engine = get_engine(model, "hf.Trainer")
        arguments.check_options(self.args, engine.options)
        if self._file is not None:
            self._file.settle_arguments(engine)

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        self._compile(model)
        self.accelerator.attach(get_engine(model, "hf.Trainer"))
        return model

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """That was done before it was compiled."""

    def _build_accelerator_args(self, **keywords: Any) -> dict[str, Any]:
        own = {"mixed_precision": "no", "dynamo_plugin": None}
        return super()._build_accelerator_args(**keywords) | own

    def create_accelerator_and_postprocess(self) -> None:
        """Here the stock constructor first has the model and the arguments."""
        is_first = not hasattr(self, "accelerator")
        if is_first:
            arguments.check(self.args)
            check_local(self.args.output_dir, "the Trainer's output_dir")
            config = self._options.pop("config", None)
            self._file = DeepSpeedFile.find(self.args, config)
            trl_head.install()
            if self.model is not None:
                self._compile(self.model)
        with (
            assigned(self.args, "fsdp_plugin_args", None),
            assigned(transformers.trainer, "Accelerator", Accelerator),
        ):
            super().create_accelerator_and_postprocess()
        if self.model is not None:
            self.accelerator.attach(self._engine)

    def get_total_train_batch_size(self, args: Any) -> int:
        rows = self._train_batch_size * args.gradient_accumulation_steps
        return rows * self._engine.ranks.data_count

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self._engine.ranks.batch_sharers

    def log(self, logs: dict[str, float], *args: Any, **keywords: Any) -> None:
        if self._file is not None and logs.keys() >= {"loss", "learning_rate"}:
            rows = self.state.global_step * self.get_total_train_batch_size(self.args)
            figures = {"train_loss": logs["loss"], "lr": logs["learning_rate"]}
            self._file.monitors.record(self.model, rows, figures)
        super().log(logs, *args, **keywords)

    # The optimizer.

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        kind, keywords = _Stock.get_optimizer_cls_and_kwargs(args, model)
        if kind not in _COMPILED:
            return kind, keywords
        return _COMPILED[kind], keywords | {"max_grad_norm": _get_limit(args)}

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self._file and not (self.optimizer or self.optimizer_cls_and_kwargs):
            limit = _get_limit(self.args)
            self.optimizer: Any = self._file.make_optimizer(self.model, limit)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self._file and not self.lr_scheduler:
            self.lr_scheduler: Any = self._file.make_scheduler(
                optimizer or self.optimizer, num_training_steps
            )
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _clips_in_its_step(self) -> bool:
        is_compiled = isinstance(self.optimizer, CompiledOptimizer)
        return is_compiled and self.optimizer.max_grad_norm == _get_limit(self.args)

    def _are_gradients_watched(self) -> bool:
        """Whether the script's code runs between the clipping and `zero_grad`."""
        optimizer, stock = self.optimizer, transformers.TrainerCallback
        hooks = (
            optimizer._optimizer_step_pre_hooks,
            optimizer._optimizer_step_post_hooks,
        )
        return any(hooks) or any(
            getattr(getattr(callback, event), "__func__", None)
            is not vars(stock)[event]
            for callback in self.callback_handler.callbacks
            for event in ("on_pre_optimizer_step", "on_optimizer_step")
        )

    def _clip_grad_norm(self, model: Any) -> Any:
        # The step would leave `.grad` unclipped, and clip what a callback made of it.
        if self._clips_in_its_step() and self._are_gradients_watched():
            self.optimizer.clip_to(None)
        return None if self._clips_in_its_step() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if self._clips_in_its_step():
            return None
        norm = super()._get_grad_norm(model, grad_norm)
        note_grad_norm(self.model, norm)
        return norm

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, *args: Any, **keywords: Any
    ) -> None:
        if self._clips_in_its_step():
            grad_norm = self.optimizer.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **keywords)

    # Steps.

    def _is_pipelined(self) -> bool:
        """Otherwise the loss comes from outside the model, and steps go in waves."""
        own = type(self).compute_loss is not _Stock.compute_loss
        outside = own or self.label_smoother or self.compute_loss_func
        return self._engine.options.pp > 1 and not outside

    def _looks_ahead(self) -> bool:
        """A subclass that prepares inputs in its own way may generate them."""
        is_plain = type(self)._prepare_inputs is _Stock._prepare_inputs
        return self._engine.options.pp > 1 and is_plain

    def get_batch_samples(self, *args: Any, **keywords: Any) -> Any:
        self._waiting.clear()
        batches, count = found = super().get_batch_samples(*args, **keywords)
        self._waves = None
        if self._looks_ahead() and not self._is_pipelined():

            def compute(batch: Any) -> Any:
                inputs = self._prepare_inputs(batch)
                return self.compute_loss(self.model, inputs, num_items_in_batch=count)

            losses = [vars(kind).get("compute_loss") for kind in type(self).__mro__]
            self._waves = OuterWaves(self._engine, compute, (self, losses), batches)
        return found

    def training_step(
        self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Under pp, the last micro-batch of a step runs them all."""
        if not self._is_pipelined():
            model.train()
            with self._waves.running_next() if self._waves else nullcontext():
                return super().training_step(model, inputs, num_items_in_batch)
        batch = dict(self._prepare_inputs(inputs))
        counts = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        if counts:
            batch["num_items_in_batch"] = num_items_in_batch
        self._waiting.append(batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = self._waiting, []
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        # As `compute_loss` and `training_step` scale each loss.
        over_ranks = counts and self.args.average_tokens_across_devices
        scale = self.accelerator.num_processes if over_ranks else 1
        scaled = compat.get_loss_is_scaled(self, _Stock)
        if not (counts if scaled is None else scaled):
            scale /= len(batches)
        # The result is summed over the data ranks, and the Trainer wants their mean.
        scale /= self._engine.ranks.data_count
        return run_micro_batches(self._engine, batches, None, scale)

    def prediction_step(self, *args: Any, **keywords: Any) -> Any:
        """All ranks must read a split output at the same point."""
        with torch.no_grad():
            return gather_outputs(super().prediction_step(*args, **keywords))

    # Checkpoints.

    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, **keywords: Any
    ) -> Any:
        if resume_from_checkpoint is True:
            folder = self.args.output_dir
            resume_from_checkpoint = checkpoints.find_last(self._engine, folder)
        return super().train(resume_from_checkpoint, *args, **keywords)

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False
    ) -> None:
        """Not in `_save`, which subclasses replace."""
        write = functools.partial(super().save_model, output_dir, _internal_call=True)
        checkpoints.write_whole(self._engine, write)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(
                commit_message="Model save", revision=self.args.hub_revision
            )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        name = f"checkpoint-{self.state.global_step}"
        folder = Path(self._get_output_dir(trial), name)
        checkpoints.disown(self._engine, folder, not self.args.save_only_model)
        super()._save_checkpoint(model, trial)
        # No rank may look for it before rank 0 has ended it.
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save(
            Path(output_dir, checkpoints.SUBFOLDER),
            self._engine.model,
            self.optimizer,
            {"scheduler": self.lr_scheduler.state_dict()},
            frozen=not has_adapters(self.model),
        )

    def _save_rng_state(self, output_dir: str) -> None:
        """`dsx.save` has kept the generators."""

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        if (state := checkpoints.find_state(checkpoint)) is None:
            super()._load_from_checkpoint(checkpoint, model)
        # In `train`, the weights come later, with the optimizer.
        elif not self.is_in_train:
            load(state, self._engine.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self._restore_generators = None
        if (state := checkpoints.find_state(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        extra = load(state, self._engine.model, self.optimizer)
        if state != Path(checkpoint):
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            self._restore_generators = randomness.bookmark(self._engine.ranks.device)
        # DeepSpeed or FSDP has written it, and DeepSpeed may have had the scheduler.
        elif (file := state / "scheduler.pt").exists():
            self.lr_scheduler.load_state_dict(torch.load(file, weights_only=True))
        else:
            self.lr_scheduler.load_state_dict(extra["lr_scheduler"])

    def _load_scaler(self, checkpoint: str) -> None:
        """That of a run without dsx. `dsx.load` has restored dsx's own."""
        if checkpoints.find_state(checkpoint) in (None, Path(checkpoint)):
            load_scaler([self._engine], checkpoint)

    def _load_rng_state(self, checkpoint: str) -> None:
        """Once more, since skipping the epoch's earlier batches draws numbers."""
        if self._restore_generators is None:
            super()._load_rng_state(checkpoint)
        else:
            self._restore_generators()

    def _load_best_model(self) -> None:
        if (state := checkpoints.find_state(self.state.best_model_checkpoint)) is None:
            super()._load_best_model()
        else:
            load(state, self._engine.model)


def _get_limit(args: Any) -> float:
    return args.max_grad_norm if args.max_grad_norm > 0 else math.inf
