"""A script of plain PyTorch: DistributedDataParallel, its sampler, torch.compile."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.data import DistributedSampler

from dsx.api.compile import compile
from dsx.api.ddp_settings import refuse_comm_hook
from dsx.distributed.connections import count_ranks
from dsx.distributed.ranks import find_data_index
from dsx.errors import Error
from dsx.model.engine import find_engine, get_engine
from dsx.options.flags import find_launch_layout

# These only tune DDP's own machinery.
_UNNEEDED = (
    "find_unused_parameters",
    "check_reduction",
    "gradient_as_bucket_view",
    "static_graph",
    "skip_all_reduce_unused_params",
    "bucket_cap_mb",
)


class DistributedDataParallel(nn.Module):
    """A compiled model, with DDP's `module`, `no_sync` and `state_dict` keys."""

    def __init__(
        self,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = True,
        **others: Any,
    ) -> None:
        super().__init__()
        if others.get("process_group") is torch.distributed.group.WORLD:
            others.pop("process_group", None)
        if others.get("init_sync"):
            del others["init_sync"]
        for name, value in others.items():
            if name not in _UNNEEDED and value is not None:
                raise Error(
                    f"under dsx run, DistributedDataParallel takes no `{name}`; leave "
                    "it out"
                )
        if find_engine(module) is None:
            compile(module, broadcast_buffers=broadcast_buffers)
        self.module, self.device_ids = module, device_ids
        self.require_backward_grad_sync = True

    @property
    def device(self) -> torch.device:
        return get_engine(self.module, "run").ranks.device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            args, kwargs = torch.distributed.utils._recursive_to(
                (args, kwargs), self.device, False
            )[0]
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with get_engine(self.module, "run").accumulating():
            yield

    def join(self, *args: Any, **keywords: Any) -> NoReturn:
        raise Error(
            "under dsx run, DistributedDataParallel has no `join`; give all ranks the "
            "same number of batches, as DistributedSampler does"
        )

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        refuse_comm_hook()


def _share_batches() -> None:
    """Under pp, sp and tp, a sampler over all ranks goes over the data ranks."""
    initialize = DistributedSampler.__init__

    @functools.wraps(initialize)
    def init(
        sampler: Any,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if torch.distributed.is_initialized() and num_replicas in (None, count_ranks()):
            options = find_launch_layout({}, count_ranks())
            own = torch.distributed.get_rank() if rank is None else rank
            num_replicas, rank = options.dp, find_data_index(options, own)
        initialize(sampler, dataset, num_replicas, rank, *args, **kwargs)

    DistributedSampler.__init__ = init  # type: ignore[assignment]


def _disable_torch_compile() -> None:
    """dsx compiles the model, and TorchDynamo would trace into dsx."""
    original = torch.compile

    def leave_eager(model: Any) -> Any:
        # A module gets torch.compile's wrapper, with `_orig_mod` and its keys.
        return torch.compiler.disable(model) if isinstance(model, nn.Module) else model

    @functools.wraps(original)
    def unless_dsx(model: Any = None, **keywords: Any) -> Any:
        # Switched off, it gives no wrapper.
        is_off = keywords.get("disable") or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
        if is_off or keywords.get("backend") == "dsx":
            return original(model, **keywords)
        return leave_eager if model is None else leave_eager(model)

    in_place = nn.Module.compile

    @functools.wraps(in_place)
    def compile_module(module: nn.Module, **keywords: Any) -> None:
        """It would take the place of dsx's way into the module."""
        if keywords.get("backend") == "dsx":
            in_place(module, **keywords)

    torch.compile = unless_dsx
    nn.Module.compile = compile_module  # type: ignore[assignment]


def take_over() -> None:
    for module in (nn.parallel, nn.parallel.distributed):
        vars(module)["DistributedDataParallel"] = DistributedDataParallel
    _share_batches()
    _disable_torch_compile()
