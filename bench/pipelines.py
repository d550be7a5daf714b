"""One step of a two-rank pipeline under dsx and under torch.distributed.pipelining.

Each row of the batch is a micro-batch. The peer needs the model rewritten as stages,
and gets it here for Llama, at the cuts that even out the matmuls best.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from systems import LEARNING_RATE, MAX_NORM, Step, fused_adamw

MICRO_BATCHES = 8
# The peer's schedule of each kind, and the stages of each rank. Its ZB-H1 is the
# interleaved form with one stage a rank.
_PEER_SCHEDULES = {
    "gpipe": ("ScheduleGPipe", [[0], [1]]),
    "1f1b": ("Schedule1F1B", [[0], [1]]),
    "interleaved": ("ScheduleInterleaved1F1B", [[0, 2], [1, 3]]),
    "zb": ("ScheduleInterleavedZeroBubble", [[0], [1]]),
    "zbv": ("ScheduleZBVZeroBubble", [[0, 3], [1, 2]]),
}
# For each count of stages, the half-layers that they start with. The output layer costs
# as much as 2.5 of the 16.
_PEER_CUTS = {2: [0, 9, 16], 4: [0, 5, 10, 14, 16]}


def _dsx(model: nn.Module, compiled: bool, **options: str) -> Step:
    import dsx

    dsx.compile(model, pp=dist.get_world_size(), **options)
    optimizer = dsx.optim.AdamW(
        model.parameters(), lr=LEARNING_RATE, max_grad_norm=MAX_NORM
    )

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        rows = batch["input_ids"].chunk(MICRO_BATCHES)
        loss = dsx.forward_backward(
            model, [{"input_ids": r, "labels": r} for r in rows]
        )
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _dsx_on_the_peers_libraries(model: nn.Module, compiled: bool) -> Step:
    """Shows the compiler's gain apart from those of shared memory and oneDNN."""
    torch.backends.mkldnn.set_flags(False)
    return _dsx(model, compiled, schedule="zbv", transport="gloo")


class _HalfLayer(nn.Module):
    """The attention or the MLP of a layer, with its norm and its residual sum."""

    def __init__(self, layer: Any, attends: bool) -> None:
        super().__init__()
        self.attends = attends
        self.norm = layer.input_layernorm if attends else layer.post_attention_layernorm
        self.inner = layer.self_attn if attends else layer.mlp

    def forward(self, x: torch.Tensor, rotary: Any) -> Any:
        if self.attends:
            return x + self.inner(self.norm(x), rotary, None)[0]
        return x + self.inner(self.norm(x))


class _Stage(nn.Module):
    def __init__(self, model: Any, start: int, stop: int) -> None:
        super().__init__()
        layers = model.model.layers
        self.rotary = model.model.rotary_emb
        self.enter = model.model.embed_tokens if start == 0 else nn.Identity()
        self.halves = nn.ModuleList(
            _HalfLayer(layers[half // 2], half % 2 == 0) for half in range(start, stop)
        )
        last = stop == 2 * len(layers)
        self.leave = nn.Sequential(*([model.model.norm, model.lm_head] if last else []))

    def forward(self, x: torch.Tensor) -> Any:
        x = self.enter(x)
        rotary = self.rotary(x, torch.arange(x.shape[1])[None])
        for half in self.halves:
            x = half(x, rotary)
        return self.leave(x)


def _compute_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    shifted = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), shifted.flatten())


def _peer(model: nn.Module, compiled: bool, schedule: str) -> Step:
    from torch.distributed import pipelining

    name, places = _PEER_SCHEDULES[schedule]
    own, count = places[dist.get_rank()], sum(map(len, places))
    cuts = _PEER_CUTS[count]
    parts = nn.ModuleList(_Stage(model, *cuts[n : n + 2]) for n in own)
    # The other rank's layers go.
    model._modules.clear()
    if compiled:
        # A split backward runs a compiled graph twice.
        torch._functorch.config.donated_buffer = False
        for part in parts:
            part.compile()
    cpu = torch.device("cpu")
    stages = [
        pipelining.PipelineStage(part, number, count, cpu)
        for part, number in zip(parts, own, strict=True)
    ]
    runner = getattr(pipelining, name)(
        stages[0] if schedule in ("gpipe", "1f1b") else stages,
        MICRO_BATCHES,
        torch.compile(_compute_loss) if compiled else _compute_loss,
    )
    parameters, optimizer = list(parts.parameters()), fused_adamw(parts)

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        losses: list[torch.Tensor] = []
        runner.step(
            *([batch["input_ids"]] if 0 in own else []),
            target=batch["labels"] if count - 1 in own else None,
            losses=losses,
            return_outputs=False,
        )
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        sums = torch.tensor([norm**2, sum(loss.item() for loss in losses)])
        dist.all_reduce(sums)
        nn.utils.clip_grads_with_norm_(parameters, MAX_NORM, sums[0].sqrt(), True)
        optimizer.step()
        optimizer.zero_grad()
        return sums[1] / MICRO_BATCHES

    return step


PIPELINES: dict[str, Callable[[nn.Module, bool], Step]] = {
    **{f"dsx-{name}": partial(_dsx, schedule=name) for name in _PEER_SCHEDULES},
    "dsx-zbv-gloo-mkl": _dsx_on_the_peers_libraries,
    **{f"torch-{name}": partial(_peer, schedule=name) for name in _PEER_SCHEDULES},
}
