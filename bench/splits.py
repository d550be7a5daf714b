"""One step with tensor, sequence or expert parallelism, under dsx and its peers.

PyTorch's context parallelism is not among them: it has no attention for the CPU.
"""

import contextlib
import importlib
import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from systems import (
    LEARNING_RATE,
    MAX_NORM,
    Step,
    compile_blocks,
    fused_adamw,
    plain_loop,
    start_deepspeed,
    start_dsx,
    start_dsx_on_mkl,
)
from variants import RANKS


def _shift(labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.pad(labels[:, 1:], (0, 1), value=-100)


def _plan_llama(vocabulary: bool, sequence: bool) -> dict[str, Any]:
    """torchtitan's plan. Each half-layer takes its input once, for one reduction."""
    from torch.distributed.tensor import Replicate, Shard, parallel

    whole = Replicate()
    between = Shard(1) if sequence else whole
    layer: dict[str, Any] = {
        "self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": whole},
        ),
        "mlp": parallel.PrepareModuleInput(
            input_layouts=between, desired_input_layouts=whole
        ),
    }
    for name in ("q", "k", "v"):
        layer[f"self_attn.{name}_proj"] = parallel.ColwiseParallel()
    for name in ("gate", "up"):
        layer[f"mlp.{name}_proj"] = parallel.ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        layer[name] = parallel.RowwiseParallel(output_layouts=between)
    plan = {f"model.layers.*.{name}": style for name, style in layer.items()}
    if sequence:
        for name in ("input_layernorm", "post_attention_layernorm"):
            plan[f"model.layers.*.{name}"] = parallel.SequenceParallel()
        plan["model.norm"] = parallel.SequenceParallel()
    if vocabulary:
        plan["model.embed_tokens"] = parallel.RowwiseParallel(
            input_layouts=whole, output_layouts=between
        )
        plan["lm_head"] = parallel.ColwiseParallel(
            input_layouts=between, use_local_output=False
        )
    return plan


def _update_shards(model: nn.Module) -> Callable[[], None]:
    """Clips and steps on the local tensors, which spares DTensor's dispatch."""
    from torch.distributed.tensor import DTensor

    def local(tensor: Any) -> Any:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def layout(tensor: Any) -> Any:
        return tensor.placements if isinstance(tensor, DTensor) else ()

    parameters = list(model.parameters())
    is_split = [local(p).shape != p.shape for p in parameters]
    shards = [local(p.detach()) for p in parameters]
    optimizer = torch.optim.AdamW(shards, lr=LEARNING_RATE, fused=True)

    @torch.no_grad()
    def update() -> None:
        split: list[Any] = []
        whole: list[Any] = []
        partial_sums = []
        for parameter, shard, flag in zip(parameters, shards, is_split, strict=True):
            grad: Any = parameter.grad
            if flag and layout(grad) != layout(parameter):  # As the embedding's is.
                grad = grad.redistribute(placements=layout(parameter))
            shard.grad = local(grad)
            (split if flag else whole).append(shard.grad)
            if any(placement.is_partial() for placement in layout(grad)):
                partial_sums.append(shard.grad)
        # One message for the norm and for the gradients of the layers' norms.
        square = nn.utils.get_total_norm(split, foreach=True)[None] ** 2
        sums = torch.cat([square, *partial_sums])
        dist.all_reduce(sums)
        square, *pieces = sums.split([1, *map(len, partial_sums)])
        for gradient, piece in zip(partial_sums, pieces, strict=True):
            gradient.copy_(piece)
        norm = (square[0] + nn.utils.get_total_norm(whole, foreach=True) ** 2).sqrt()
        nn.utils.clip_grads_with_norm_(shards, MAX_NORM, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        model.zero_grad()

    return update


def _torch_tp(
    model: nn.Module, compiled: bool, vocabulary: bool = False, sequence: bool = False
) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel, parallelize_module

    mesh = init_device_mesh("cpu", (RANKS,))
    parallelize_module(model, mesh, _plan_llama(vocabulary, sequence))
    if compiled:
        compile_blocks(model)
    if compiled and vocabulary:
        # A compiled block loses the gradient of a collective that is still pending.
        embedding = model.get_submodule("model.embed_tokens")
        embedding.register_forward_hook(lambda module, args, output: output.clone())
    update = _update_shards(model)

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens, targets = batch["input_ids"], _shift(batch["labels"]).flatten()
        # The model would count the positions of its own part of the sequence.
        logits = model(tokens, position_ids=torch.arange(tokens.shape[1])[None]).logits
        with loss_parallel() if vocabulary else contextlib.nullcontext():
            loss: Any = nn.functional.cross_entropy(logits.flatten(0, 1), targets)
            loss.backward()
        update()
        return loss.detach().to_local() if vocabulary else loss.detach()

    return step


def _deepspeed_ulysses(model: nn.Module, compiled: bool) -> Step:
    """DeepSpeed's attention, with DDP to sum the gradients."""
    import deepspeed

    deepspeed.init_distributed("gloo")
    ulysses = importlib.import_module("deepspeed.runtime.sequence_parallel.ulysses_sp")
    ulysses.UlyssesSPAttentionHF.register_with_transformers(
        model, "sdpa", RANKS, micro_batch_size=1
    )
    if compiled:
        compile_blocks(model)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    inner = plain_loop(wrapped, fused_adamw(model), clip=True)

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        targets = _shift(batch["labels"])
        positions = torch.arange(targets.shape[1])[None]
        whole = batch | {"shift_labels": targets, "position_ids": positions}
        own = {k: v.chunk(RANKS, 1)[dist.get_rank()] for k, v in whole.items()}
        # The mean over the ranks is then the mean over the targets.
        return inner(own | {"num_items_in_batch": (targets != -100).sum() / RANKS})

    return step


def _transformers_ep(model: Any, compiled: bool) -> Step:
    """It splits a model only while loading it, and puts the rest under FSDP2."""
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        model.save_pretrained(folder[0])
        model._modules.clear()
        dist.barrier()
        split = {"ep_size": RANKS, "fsdp_size": RANKS}
        model = type(model).from_pretrained(folder[0], distributed_config=split).train()
        dist.barrier()
    if compiled:
        compile_blocks(model)
    # FSDP2 may move its shards in the first forward.
    make_update = cache(partial(_update_shards, model))

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = model(**batch).loss
        torch.autograd.backward(loss)
        make_update()()
        return loss.detach()

    return step


SPLITS: dict[str, Callable[[nn.Module, bool], Step]] = {
    "dsx-tp": partial(start_dsx, tp=RANKS),
    "dsx-tp-gloo": partial(start_dsx, tp=RANKS, transport="gloo"),
    "dsx-tp-mkl": partial(start_dsx_on_mkl, tp=RANKS),
    "torch-tp": _torch_tp,
    "torch-tp-vocabulary": partial(_torch_tp, vocabulary=True),
    "torch-tp-vocabulary-sequence": partial(_torch_tp, vocabulary=True, sequence=True),
    "dsx-ulysses": partial(start_dsx, sp=RANKS, sp_mode="ulysses"),
    "dsx-ulysses-gloo": partial(
        start_dsx, sp=RANKS, sp_mode="ulysses", transport="gloo"
    ),
    "dsx-ulysses-mkl": partial(start_dsx_on_mkl, sp=RANKS, sp_mode="ulysses"),
    "dsx-ring": partial(start_dsx, sp=RANKS, sp_mode="ring"),
    "deepspeed-ulysses": _deepspeed_ulysses,
    "dsx-ep": partial(start_dsx, ep=RANKS),
    "dsx-ep-gloo": partial(start_dsx, ep=RANKS, transport="gloo"),
    "dsx-ep-mkl": partial(start_dsx_on_mkl, ep=RANKS),
    "dsx-dp": start_dsx,
    "transformers-ep": _transformers_ep,
    "deepspeed-ep": partial(
        start_deepspeed,
        expert_parallel={
            "enabled": True,
            "autoep_size": RANKS,
            "preset_model": "mixtral",
        },
    ),
}
