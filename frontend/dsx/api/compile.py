"""`dsx.compile`, and the two small functions that a training loop needs beside it."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from dsx.anomalies import check
from dsx.api import metrics
from dsx.api.deepspeed_config import settings
from dsx.capture.experts import is_transformers_experts
from dsx.distributed.connections import count_ranks, has_spare_cores, start_distributed
from dsx.distributed.ranks import Ranks
from dsx.distributed.topology import survey
from dsx.errors import Error
from dsx.model import autograd_requests, children, divergence, entry, loops
from dsx.model.engine import Engine, find_engine, get_engine, list_engines
from dsx.native.store import open_file
from dsx.nn import MoE
from dsx.options import Options, parse_options
from dsx.options.flags import add_launch_flags
from dsx.options.keywords import KEYWORDS
from dsx.planning import auto
from dsx.state import origins, saving, step_hooks
from dsx.state.buckets import agree_on_aliases
from dsx.state.meta import deferred, materialization
from dsx.state.parameters import (
    check_compilable,
    copy_from_first_rank,
    find_device,
    list_tensors,
)
from dsx.state.quantized import quantize_frozen
from dsx.state.remote.urls import check_local

Model = TypeVar("Model", bound=torch.nn.Module)


def _add_flags(model: torch.nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
    """`--ep` is for those of a script's models that have experts."""
    merged = add_launch_flags(keywords)
    if merged.get("ep") != keywords.get("ep") and not any(
        isinstance(each, MoE) or is_transformers_experts(each)
        for each in model.modules()
    ):
        del merged["ep"]
    return merged


def _check_that_ep_is_used() -> None:
    ranks = add_launch_flags({}).get("ep", 1)
    if ranks > 1 and all(engine.options.ep == 1 for engine in list_engines()):
        raise Error(
            f"--ep {ranks} finds nothing to split: no model so far has experts that "
            "dsx knows, from transformers or dsx.nn.MoE. Prepare the one that has them "
            "before the first call of another, or drop --ep"
        )


def _choose_options(
    model: torch.nn.Module, config: Any, keywords: dict[str, Any]
) -> Options:
    if config is None:
        return parse_options(_add_flags(model, keywords), count_ranks())
    asked = settings.interpret_for_compile(config)
    merged = _add_flags(model, settings.merge_options(asked, keywords))
    chosen = parse_options(merged, count_ranks())
    asked.check_data_ranks(chosen.dp)
    settings.check_no_accumulation(config, chosen.dp)
    return chosen


def _schedule_loss_scale(engine: Engine) -> None:
    assert engine.parameters is not None
    scale, schedule = engine.parameters.loss_scale, engine.options.loss_scale
    if scale is not None and schedule is not None:
        scale.follow(schedule)


def compile(model: Model, config: Any = None, **options: Any) -> Model:
    """Makes `model` run as a compiled, distributed program, and returns it.

    All ranks call this, and get rank 0's weights and buffers. Move the model to its
    device first, or build it on the meta device. It is captured and its parameters are
    sharded at its first call.

    `config` is a DeepSpeed configuration, as a dict or a path, that sets options too.
    """
    if not isinstance(model, torch.nn.Module):
        raise Error(f"dsx.compile takes a torch.nn.Module, not {type(model).__name__}")
    chosen = _choose_options(model, config, options)
    if find_engine(model):
        raise Error("this model is already compiled; call dsx.compile on it only once")
    on_cuda = any(p.is_cuda for p in model.parameters())
    if materialization.has_meta(model):
        on_cuda = materialization.choose_device(model).type == "cuda"
    start_distributed(chosen.timeout, on_cuda)
    ranks = Ranks(chosen)
    with ranks.sharing_errors():
        check_compilable(model)
        if (folder := chosen.offload_dir) is not None:
            check_local(folder, "offload_dir")
        file = None if folder is None else open_file(folder)
    scale = f" and {chosen.loss_scale}" if chosen.loss_scale else ""
    buffers = "" if chosen.broadcast_buffers else " and broadcast_buffers=False"
    offers = ranks.exchange(chosen.to_json() + scale + buffers, "the options")
    for rank, offer in enumerate(offers):
        if offer != offers[0]:
            raise Error(
                f"rank 0 has the options {offers[0]} but rank {rank} has {offer}; "
                "pass the same on all ranks"
            )
    deferred.watch_assignments()
    materialization.give_sources(model, chosen, ranks)
    with ranks.sharing_errors():
        device = find_device(model)
    if device is not None:
        ranks.use_device(device)
    shared = list_tensors(model)
    if not chosen.broadcast_buffers:
        shared = list(model.named_parameters())
    copy_from_first_rank(shared, ranks)
    if chosen.frozen_weights:
        with ranks.compiling():
            quantize_frozen(model, chosen.frozen_weights)
    if chosen.tp > 1 or chosen.auto:
        own = chosen.transport == "gloo" or has_spare_cores()
        background = all(ranks.exchange(own, "the kind of transport"))
        chosen = chosen.replace(background_transport=background)
    step_hooks.install()
    if chosen.detect_anomaly:
        check.install()
    engine = Engine(model, survey(model, chosen, ranks), ranks, file)
    entry.install(engine)
    engine.startup.after_layout(_check_that_ep_is_used)
    engine.startup.after_layout(lambda: _schedule_loss_scale(engine))
    engine.startup.after_layout(lambda: agree_on_aliases(model, ranks))
    for parameter in model.parameters():
        origins.note(parameter)
    children.attach(engine)
    loops.watch()
    try:
        auto.attach(engine, options.get("example"))
    except Error:
        entry.uninstall(engine)
        raise
    metrics.attach(engine)
    entry.wrap_methods(engine)
    saving.open_files_late()
    divergence.attach(engine)
    autograd_requests.watch()
    return model


compile.__doc__ = f"{compile.__doc__}\n    Options:\n" + "".join(
    f"        {name}: {keyword.help}.\n" for name, keyword in KEYWORDS.items()
)


def data_shard(model: torch.nn.Module) -> tuple[int, int]:
    """`(index, count)` for a sampler. Ranks with one index take the same batch."""
    ranks = get_engine(model, "data_shard").ranks
    return ranks.data_index, ranks.data_count


@contextlib.contextmanager
def no_sync(model: torch.nn.Module) -> Iterator[None]:
    """Backwards in the block keep their gradients on the rank, whole and unreduced,
    until the next backward outside it."""
    with get_engine(model, "no_sync").scope.deferring():
        yield
