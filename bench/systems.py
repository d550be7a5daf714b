"""One training step under dsx and under each peer: forward, backward, clip, AdamW."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

from workloads import IGNORED

Step = Callable[[dict[str, torch.Tensor]], torch.Tensor]
LEARNING_RATE = 3e-4
MAX_NORM = 1.0


def fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return list(next(lists))


def plain_loop(model: Any, optimizer: torch.optim.Optimizer, clip: bool) -> Step:
    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = model(**batch).loss
        torch.autograd.backward(loss)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def start_dsx(model: nn.Module, compiled: bool, **options: Any) -> Step:
    import dsx

    dsx.compile(model, **options)
    optimizer = dsx.optim.AdamW(
        model.parameters(), lr=LEARNING_RATE, max_grad_norm=MAX_NORM
    )
    return plain_loop(model, optimizer, clip=False)


def start_dsx_on_mkl(model: nn.Module, compiled: bool, **options: Any) -> Step:
    """Shows the gain on a processor where oneDNN is no faster than the peers' MKL."""
    torch.backends.mkldnn.set_flags(False)
    return start_dsx(model, compiled, **options)


def _start_forward_backward(model: nn.Module, compiled: bool) -> Step:
    """Each rank's loss is its own mean, as the peers' is."""
    import dsx

    dsx.compile(model, zero=3)
    optimizer = dsx.optim.AdamW(
        model.parameters(), lr=LEARNING_RATE, max_grad_norm=MAX_NORM
    )

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        count = (batch["labels"][:, 1:] != IGNORED).sum() * dist.get_world_size()
        loss = dsx.forward_backward(model, [batch | {"num_items_in_batch": count}])
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _start_one_bit(model: nn.Module, compiled: bool) -> Step:
    """Its warm-up is the first step, which is not timed. A second moment from one
    step is no guide, so `eps` is large."""
    import dsx

    dsx.compile(model, transport="gloo")
    optimizer = dsx.optim.OneBitAdam(
        model.parameters(),
        lr=LEARNING_RATE,
        eps=1e-4,
        freeze_step=1,
        max_grad_norm=MAX_NORM,
    )
    return plain_loop(model, optimizer, clip=False)


def compile_blocks(model: nn.Module) -> None:
    """As torchtitan does: the peers' hooks stay outside the compiled code."""
    for block in find_blocks(model):
        block.compile()


def _ddp(model: nn.Module, compiled: bool) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    runner = torch.compile(wrapped) if compiled else wrapped
    return plain_loop(runner, fused_adamw(model), clip=True)


def shard_with_fsdp2(model: nn.Module, compiled: bool) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if compiled:
        compile_blocks(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*find_blocks(model), model]:
        fully_shard(module, mesh=mesh)


def _fsdp2(model: nn.Module, compiled: bool) -> Step:
    shard_with_fsdp2(model, compiled)
    return plain_loop(model, fused_adamw(model), clip=True)


def start_deepspeed(model: nn.Module, compiled: bool, **config: Any) -> Step:
    import deepspeed

    if compiled:
        compile_blocks(model)
    # A function, since the engine may replace parameters.
    adamw = partial(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=None if "optimizer" in config else adamw,
        config={
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": MAX_NORM,
            **config,
        },
    )

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def _index_hidden(
    model: Any,
    input_ids: torch.Tensor,
    labels: torch.Tensor,
    is_usable: Callable[[torch.Tensor], Any] = lambda hidden: True,
) -> Any:
    """Only the positions that have a target go through the head."""
    hidden = model.model(input_ids=input_ids).last_hidden_state[:, :-1]
    targets = labels[:, 1:]
    chosen = (targets != IGNORED) & is_usable(hidden)
    loss = cross_entropy(model.lm_head(hidden[chosen]), targets[chosen])
    return SimpleNamespace(loss=loss)


def _index_logits(model: Any, input_ids: torch.Tensor, labels: torch.Tensor) -> Any:
    logits = model.lm_head(model.model(input_ids=input_ids).last_hidden_state)[:, :-1]
    targets = labels[:, 1:]
    chosen = targets != IGNORED
    return SimpleNamespace(loss=cross_entropy(logits[chosen], targets[chosen]))


def _with_forward(
    forward: Callable[..., Any], system: str, model: nn.Module, compiled: bool
) -> Step:
    model.__class__ = type(type(model).__name__, (type(model),), {"forward": forward})
    return SYSTEMS[system](model, compiled)


# Each takes the model, and whether to use torch.compile.
SYSTEMS: dict[str, Callable[[nn.Module, bool], Step]] = {
    "dsx": partial(start_dsx, zero=3),
    "dsx-forward-backward": _start_forward_backward,
    "dsx-gloo": partial(start_dsx, zero=3, transport="gloo"),
    "dsx-mkl": partial(start_dsx_on_mkl, zero=3),
    "dsx-bf16": partial(start_dsx, zero=3, precision="bf16"),
    "dsx-fp16": partial(start_dsx, zero=3, precision="fp16"),
    "dsx-zero0": partial(start_dsx, transport="gloo"),
    "dsx-fp8": partial(start_dsx, zero=3, transport="gloo", fp8_comm=True),
    "dsx-zero++": partial(
        start_dsx,
        zero=3,
        transport="gloo",
        compress_weights="int8",
        compress_grads="loco",
    ),
    "dsx-1bit": _start_one_bit,
    "ddp": _ddp,
    "fsdp2": _fsdp2,
    "deepspeed": partial(start_deepspeed, zero_optimization={"stage": 3}),
}
# With a boolean index in the outermost forward. The last is a graph break.
_INDEXING: dict[str, Callable[..., Any]] = {
    "hidden": _index_hidden,
    "logits": _index_logits,
    "activations": partial(_index_hidden, is_usable=lambda x: x[..., 0] < 1e9),
    "item": partial(_index_hidden, is_usable=lambda x: x.max().item() < 1e9),
}
SYSTEMS |= {
    f"{system}-{name}": partial(_with_forward, forward, system)
    for system in ("dsx", "fsdp2")
    for name, forward in _INDEXING.items()
}
