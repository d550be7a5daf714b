"""Runs autograd under the recorder, which gives a function its backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.capture.monkeypatch import patched
from dsx.capture.recorder import Recorder
from dsx.capture.signals import NESTED_BACKWARD, UntraceableError
from dsx.compat import BACKWARD_METHODS


def _is_ours(function: type) -> bool:
    """PyTorch generates the function of a custom op, and names it after the op."""
    is_generated = function.__name__.startswith("GeneratedBackwardFor_dsx_")
    runs_users_code = getattr(function, "runs_users_code", False)
    return is_generated or (
        function.__module__.startswith("dsx.") and not runs_users_code
    )


@contextlib.contextmanager
def _marking_custom_backwards(recorder: Recorder) -> Iterator[None]:
    """Puts `dsx.reached` on all that enters and leaves a user's backward."""

    def run(apply: Any, node: Any, grads: tuple[Any, ...]) -> Any:
        arrived = [g for g in tree_leaves(grads) if isinstance(g, torch.Tensor)]
        # A real backward, as on another thread, is none of the trace's business.
        traced = any(id(grad) in recorder.recording.slots for grad in arrived)
        if not traced or _is_ours(node._forward_cls):
            return apply(node, *grads)

        def mark(tensor: torch.Tensor) -> torch.Tensor:
            marked = recorder.dense_like(tensor)
            recorder.emit("dsx.reached", [tensor, arrived], [marked])
            return marked

        results = apply(node, *tree_map_only(torch.Tensor, mark, grads))
        return tree_map_only(torch.Tensor, mark, results)

    def wrap(apply: Any) -> Any:
        return lambda node, *grads: run(apply, node, grads)

    with contextlib.ExitStack() as stack:
        for name in BACKWARD_METHODS:
            apply = vars(BackwardCFunction)[name]
            stack.enter_context(patched(BackwardCFunction, name, wrap(apply)))
        yield


def differentiate(
    recorder: Recorder, outputs: dict[int, torch.Tensor], inputs: list[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    """Records the backward from a cotangent for each output, to the inputs."""
    if not outputs or not inputs:
        return [None] * len(inputs)
    cotangents = []
    for index, output in outputs.items():
        cotangents.append(recorder.dense_like(output))
        recorder.emit("dsx.cotangent", [index], cotangents[-1:])
    # Not `torch.autograd.grad`, whose own checks of the shapes are slow on symbols.
    with _marking_custom_backwards(recorder):
        grads = torch.autograd.graph._engine_run_backward(
            tuple(outputs.values()),
            tuple(cotangents),
            True,  # Keep the graph: a block may be differentiated for other outputs.
            False,
            tuple(inputs),
            True,
            accumulate_grad=False,
        )
    if any(tensor.grad is not None for tensor in inputs):
        raise UntraceableError(NESTED_BACKWARD)
    return grads
